"""FSDP's private API: where a unit's whole weights are, and how to run the unit without FSDP.

Nothing here imports FSDP, which takes long. It is only asked for once the job has.
"""

import functools
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

_PACKAGE = "torch.distributed.fsdp"

Fill = Callable[["Unit"], None]  # gives a unit its whole weights, through its `put_in`


class ParameterGroup:
    """A unit of `fully_shard`, which gathers each weight into a tensor of its own."""

    def __init__(self, group: Any) -> None:
        self.key = group

    def weights(self) -> list[Tensor]:
        """Its whole weights, or none while it is sharded."""
        return [one._unsharded_param for one in self.key.fsdp_params] if self.key.is_unsharded else []

    def hidden_shards(self) -> list[Tensor]:
        """Its sharded weights, if its modules hold the whole ones in their place."""
        return [one.sharded_param for one in self.key.fsdp_params] if self.key.is_unsharded else []

    def gradients(self) -> list[Tensor | None]:
        """Those of its whole weights, while they wait to be reduced."""
        return [one._unsharded_param.grad for one in self.key.fsdp_params if hasattr(one, "_unsharded_param")]

    def size(self) -> int:
        """The bytes of its whole weights."""
        weights = self.key.fsdp_params
        return sum(one._orig_size.numel() * (one.param_dtype or one.sharded_param.dtype).itemsize for one in weights)

    def is_plain(self) -> bool:
        """False if an extension, such as that for float8, makes its whole weights."""
        return not any(hasattr(one._sharded_local_tensor, "fsdp_post_all_gather") for one in self.key.fsdp_params)

    def put_in(self, weights: list[Tensor]) -> None:
        for one, weight in zip(self.key.fsdp_params, weights, strict=True):
            one._setattr_on_modules(nn.Parameter(weight, one.sharded_param.requires_grad))


class FlatParameter:
    """A unit of `FullyShardedDataParallel`, whose weights are views of one tensor."""

    def __init__(self, handle: Any) -> None:
        self.key = handle

    def weights(self) -> list[Tensor]:
        return [self.key.flat_param]

    def hidden_shards(self) -> list[Tensor]:
        return []

    def gradients(self) -> list[Tensor | None]:
        return [self.key.flat_param.grad]

    def size(self) -> int:
        return self.key.flat_param._unpadded_unsharded_size.numel() * self.key._fwd_bwd_param_dtype.itemsize

    def is_plain(self) -> bool:
        return self.key._fsdp_extension is None

    def put_in(self, weights: list[Tensor]) -> None:
        flat = self.key.flat_param
        whole = nn.Parameter(weights[0], flat.requires_grad)
        for (name, module, _), view in zip(flat._param_infos, self.key._get_unflat_views(whole), strict=True):
            self._assign(module, name, view)
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            self._assign(module, name, getattr(first_module, first_name))
        whole.expand_as(whole)  # as FSDP does, so that the graph has the nodes of the real one

    def _assign(self, module: nn.Module, name: str, view: Any) -> None:
        vars(module)[name] = view
        if name in module._parameters:
            module._parameters[name] = view


Unit = ParameterGroup | FlatParameter


def is_imported() -> bool:
    return f"{_PACKAGE}.fully_sharded_data_parallel" in sys.modules


def after_gathering() -> list[tuple[Any, str]]:
    """The functions, as (owner, attribute), that leave a unit whole just before it runs."""
    return [(_group_class(), "wait_for_unshard"), (_part("fully_sharded_data_parallel"), "_pre_forward_unshard")]


def before_reducing() -> list[tuple[Any, str]]:
    """Likewise, those that begin once a unit's whole gradients are there."""
    return [(_group_class(), "post_backward"), (_part("_runtime_utils"), "_post_backward_reshard")]


def unit_among(args: tuple[Any, ...]) -> Unit | None:
    """The unit that one of those functions is called for."""
    if isinstance(args[0], _group_class()):
        return ParameterGroup(args[0])
    return None if args[1] is None else FlatParameter(args[1])


def units_of(module: nn.Module) -> list[Unit]:
    """The units that a call of this very module gathers."""
    if _is_a_wrapper(module):
        return [FlatParameter(module._handle)] if module._handle else []
    state = _state_of(module)
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [ParameterGroup(group) for group in groups if group is not None]


def shards_and_wholes(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Each weight that `fully_shard` has gathered, in its two forms. Its module holds only one at a time."""
    groups = [unit.key for part in model.modules() for unit in units_of(part) if isinstance(unit, ParameterGroup)]
    weights = (one for group in groups for one in group.fsdp_params if hasattr(one, "_unsharded_param"))
    return [(one.sharded_param, one._unsharded_param) for one in weights]


def is_gathered_from_outside(modules: Collection[nn.Module]) -> bool:
    """Whether these modules, which are running, have weights of a unit that is none of theirs."""
    own = [unit for module in modules for unit in units_of(module)]
    held = [item for module in modules for item in (*module._parameters.values(), *vars(module).values())]
    bases = {id(item._base): item._base for item in held if isinstance(item, Tensor)}
    flat = {key for key, base in bases.items() if hasattr(base, "_is_flat_param")}
    if flat - {id(unit.key.flat_param) for unit in own if isinstance(unit, FlatParameter)}:
        return True
    others = set(sys.modules["torch.distributed._composable_state"]._module_state_mapping).difference(modules)
    wholes = {id(weight) for module in others for unit in units_of(module) for weight in unit.weights()}
    return not wholes.isdisjoint(map(id, held))


def reduces_gradients(module: nn.Module) -> bool:
    """Whether its gradients are synced, which they aren't if `fully_shard` has been told not to."""
    return all(getattr(unit.key, "reduce_grads", True) for unit in units_of(module))


def take_over(module: nn.Module, fill: Fill) -> None:
    """Have the module run on what `fill` gives. Of all that FSDP does around it, only the moves and casts are left.

    This changes its hooks, and the attributes and parameters of the modules under it.
    """
    if _is_a_wrapper(module):
        vars(module)["forward"] = functools.partial(_run_wrapped, module, fill)
    before = functools.partial(_before_forward, fill)
    for table, substitute in ((module._forward_pre_hooks, before), (module._forward_hooks, _after_forward)):
        table.update({key: substitute for key, hook in table.items() if _is_fsdps(hook)})


def _before_forward(fill: Fill, module: nn.Module, args: Any, kwargs: Any) -> Any:
    state = _state_of(module)
    if state._is_root:
        args, kwargs = _moved(args, kwargs, state._device)
    if state._mp_policy.cast_forward_inputs:
        args, kwargs = _cast((args, kwargs), state._mp_policy.param_dtype)
    for unit in units_of(module):
        fill(unit)
        idle = types.SimpleNamespace(post_backward=lambda: None)  # so that the graph has the nodes of the real one
        args, kwargs = _group_class()._register_post_backward_hook(idle, args, kwargs)
    return args, kwargs


def _after_forward(module: nn.Module, args: Any, result: Any) -> Any:
    return _cast(result, _state_of(module)._mp_policy.output_dtype)


def _run_wrapped(wrapper: Any, fill: Fill, /, *args: Any, **kwargs: Any) -> Any:
    precision = wrapper.mixed_precision
    casts = precision.cast_forward_inputs and wrapper._handle
    if wrapper._is_root:
        args, kwargs = _moved(args, kwargs, wrapper.compute_device)
        casts = casts or precision.cast_root_forward_inputs
    if casts and (wrapper.training or not wrapper._use_full_prec_in_eval):
        args, kwargs = _cast((args, kwargs), precision.param_dtype)
    for unit in units_of(wrapper):
        fill(unit)
    return wrapper.module(*args, **kwargs)


def _moved(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    return (args, kwargs) if device.type == "cpu" else _apply(lambda tensor: tensor.to(device), (args, kwargs))


def _cast(item: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return item
    return _apply(functools.partial(_part("_fully_shard._fsdp_common")._cast_fp_tensor, dtype), item)


def _apply(change: Callable[[Tensor], Tensor], item: Any) -> Any:
    return sys.modules["torch.distributed.utils"]._apply_to_tensors(change, item)


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_PACKAGE)


def _is_a_wrapper(module: Any) -> bool:
    return "_fsdp_wrapped_module" in vars(module)["_modules"]


def _state_of(module: Any) -> Any:
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None


def _group_class() -> Any:
    return _part("_fully_shard._fsdp_param_group").FSDPParamGroup


def _part(name: str) -> Any:
    return sys.modules[f"{_PACKAGE}.{name}"]
