"""Every use of torch's private API, so that a new torch release has few files to check.

The files beside this one have those of the compiler that `compare` needs, of fx's graphs, of the DataLoader, of
torch.distributed and of FSDP. One more private name stands elsewhere: fx reads `_is_impure` off the classes in
tracing/runtime.py.
"""

import contextlib
import functools
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils import _python_dispatch, checkpoint

from fxdebug.safety.interrupts import Steps, ensuring, let_through, suppress, switch

Result = TypeVar("Result")

_C: Any = torch._C
_eval_frame = _C._dynamo.eval_frame
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_version_of = operator.attrgetter("_version")
_module_call = nn.Module._wrapped_call_impl


@switch
def _no_torch_function() -> Steps[None]:
    """`DisableTorchFunction` for Python 3.14, where an interrupt right after a C `__enter__` skips its `__exit__`."""
    with _C._EnableTorchFunction():  # which also puts the state back when it is freed
        _C.DisableTorchFunction().__enter__()
        yield


no_torch_function: Any = _C.DisableTorchFunction if sys.version_info < (3, 14) else _no_torch_function
with_torch_function = _C._EnableTorchFunction
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
next_sequence_nr: Callable[[], int] = _C._autograd._get_sequence_nr
# An autograd node's rank by age within its thread. The engine runs the youngest first.
sequence_nr: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
running_autograd_node: Callable[[], Any] = _C._current_autograd_node
backward_pass_id: Callable[[], int] = _C._current_graph_task_id
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
dynamo_callback: Callable[[], Any] = _eval_frame.get_eval_frame_callback
set_dynamo_callback: Callable[[Any], Any] = _eval_frame.set_eval_frame
_mode_at = _C._get_function_stack_at
are_modes_enabled: Callable[[], bool] = _C._is_torch_function_mode_enabled  # and there is one
accelerator: Callable[[], torch.device | None] = _C._accelerator_getAccelerator
pop_mode = _C._pop_torch_function_stack
push_mode = _C._push_on_torch_function_stack
CAN_READ_SAVED_TENSORS = hasattr(_C._autograd.SavedTensor, "unpack_hook")  # to see that no hook would run
AccumulateGrad = _C._functions.AccumulateGrad
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator
StopRecomputation = checkpoint._StopRecomputationError
flatten_together: Callable[[list[Tensor]], Tensor] = _C._nn.flatten_dense_tensors
each_norm = torch._foreach_norm
copy_each = torch._foreach_copy_
find_nonfinite = torch._amp_foreach_non_finite_check_and_unscale_

# What the patches replace, as (owner, attribute). Each is looked up anew on every use, so a patch also
# reaches code that imported `grad` before it went in.
_VMAP: Any = sys.modules[torch.vmap.__globals__["vmap_impl"].__module__]
VMAP_ENTER, VMAP_LEAVE = (_VMAP, "_vmap_increment_nesting"), (_VMAP, "_vmap_decrement_nesting")
VMAP_BATCH, VMAP_UNBATCH = (_VMAP, "_add_batch_dim"), (_VMAP, "_remove_batch_dim")
BATCHING_STEPS = (VMAP_BATCH[1], VMAP_UNBATCH[1])  # which an exported graph has nodes for
MODULE_CALL = (nn.Module, "_call_impl")
ENGINE_CALL = (torch.autograd, "_engine_run_backward")
METHOD_DISPATCH = (torch._tensor, "handle_torch_function")  # from those methods that are written in Python
MODE_POP = (torch.overrides, "_pop_mode_temporarily")  # around each call of a mode from torch's Python code
TOTAL_NORM = (nn.utils.clip_grad, "_get_total_norm")  # the two halves of `clip_grad_norm_`
CLIP_TO_NORM = (nn.utils.clip_grad, "_clip_grads_with_norm_")
# From torch 2.14 `Function.apply` is the C++ one, and a stored `apply` no longer passes any patch.
APPLY_IS_NATIVE = not isinstance(torch.autograd.Function.__dict__["apply"], classmethod)
FUNCTION_APPLY = (torch.autograd.Function if APPLY_IS_NATIVE else torch.autograd.function._SingleLevelFunction, "apply")

# Torch's functions that stand between the user's line and one single op or module call.
PASSAGES = frozenset({"handle_torch_function", "wrapped", "fn", "_fn", "__call__", "_wrapped_call_impl", "apply"})
COMPILE_WRAPPER_KEY = "dynamo_ctx"  # in the `__dict__` of the module that `torch.compile` returns
NEEDS_SAVED_TENSORS = "saved tensor hooks"  # in the errors of code that can't run under `saving_nothing`
TANGENT = "tangents"  # how AOTAutograd begins the name of a backward graph's incoming gradient
DYNAMO = "torch._dynamo"
COMPILED_CHILD = "_orig_mod"  # the name under which that module holds the original
# The higher-order ops that just call their subgraph, past any mode, and the block of the user's that each stands for
BLOCK_OPS = {
    "wrap": "wrap",
    "wrap_with_autocast": "autocast",
    "wrap_activation_checkpoint": "checkpoint",
    "tag_activation_checkpoint": "checkpoint",
}

_STOCK_MODULES = frozenset(cls for cls in vars(nn).values() if isinstance(cls, type) and cls is not nn.Module)
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks
_GLOBAL_PRE_HOOKS = nn.modules.module._global_forward_pre_hooks


# Modes


def is_only_mode(mode: object) -> bool:
    return function_mode_count() == 1 and _mode_at(0) is mode and are_modes_enabled()


def is_top_mode(mode: object) -> bool:
    count = function_mode_count()
    return count > 0 and _mode_at(count - 1) is mode


def runs_plainly() -> bool:
    """Whether an op is just that op: no mode, transform, autocast or tracer is on."""
    is_intercepted = function_mode_count() or dispatch_mode_count() or in_func_transform()
    return not (is_intercepted or _C._is_any_autocast_enabled() or _C._is_tracing())


def is_any_autocast_on() -> bool:
    return _C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")  # which the first leaves out


def has_mode(mode: object) -> bool:
    return id(mode) in map(id, map(_mode_at, range(function_mode_count())))


def active_modes_and_hooks() -> list[Any]:
    """What this thread's ops pass through: its function and dispatch modes, and its hooks for saved tensors."""
    modes = [*map(_mode_at, range(function_mode_count())), *_dispatch_modes()]
    return [*modes, _C._autograd._top_saved_tensors_default_hooks(True)]


def remove_mode(mode: object) -> None:
    """Take a mode off this thread's stack, wherever it stands."""
    if has_mode(mode):
        above = []
        while (top := pop_mode()) is not mode:
            above.append(top)
        for other in reversed(above):
            push_mode(other)


@switch
def with_mode(mode: object) -> Steps[None]:
    with ensuring(lambda: remove_mode(mode)):
        push_mode(mode)
        yield


@switch
def top_mode_popped() -> Steps[Any]:
    mode = _mode_at(function_mode_count() - 1)
    try:
        pop_mode()
        yield mode
    finally:
        push_mode(mode)


@switch
def without_mode(mode: object) -> Steps[None]:
    """Take a mode off for a block. It goes back to its own place, since one above it pops whatever is on top."""
    modes = list(map(_mode_at, range(function_mode_count())))
    above = list(itertools.dropwhile(lambda other: other is not mode, modes))

    def put_back() -> None:
        for other in above:
            remove_mode(other)
            push_mode(other)

    with ensuring(put_back):
        remove_mode(mode)
        yield


@switch
def with_dispatch_mode(mode: object) -> Steps[None]:
    """`with mode`, which an interrupt could leave on for good."""
    outer = _dispatch_modes()
    with ensuring(lambda: _set_dispatch_modes(outer)):
        _C._push_on_torch_dispatch_stack(mode)
        yield


@switch
def without_dispatch_modes() -> Steps[None]:
    outer = _dispatch_modes()
    with ensuring(lambda: _set_dispatch_modes(outer)):
        _set_dispatch_modes([])
        yield


def _dispatch_modes() -> list[Any]:
    return list(map(_C._get_dispatch_stack_at, range(dispatch_mode_count())))


def _set_dispatch_modes(modes: list[Any]) -> None:
    while dispatch_mode_count():
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)


@switch
def unobserved() -> Steps[None]:
    """Hide the block's ops from autograd and every mode and transform. Selective checkpointing counts what it sees."""
    modes = without_dispatch_modes() if dispatch_mode_count() else contextlib.nullcontext()
    had_grad = torch.is_grad_enabled()
    with no_torch_function(), modes, _C._DisableFuncTorch():
        try:
            _C._set_grad_enabled(False)  # an interrupt could leave `no_grad` on
            yield
        finally:
            _C._set_grad_enabled(had_grad)


def call_unobserved(function: Callable[..., Result], *args: Any) -> Result:
    """`unobserved` for the paths of a healthy step, at a third of its cost."""
    if dispatch_mode_count() or in_func_transform():
        with unobserved():
            return function(*args)
    had_grad = torch.is_grad_enabled()
    with no_torch_function():
        try:
            _C._set_grad_enabled(False)
            return function(*args)
        finally:
            _C._set_grad_enabled(had_grad)


@switch
def grad_mode(*, has_grad: bool, is_inference: bool) -> Steps[None]:
    """What `inference_mode` and `set_grad_enabled` do together, which an interrupt could leave half done."""
    has_threads = _C._is_multithreading_enabled()
    with _C._InferenceMode(is_inference):  # which sets these two as well, and puts them back
        _C._set_grad_enabled(has_grad)
        _C._set_multithreading_enabled(has_threads)
        yield


@switch
def saving_nothing() -> Steps[None]:
    """Let autograd build its graph, and keep none of the tensors that a backward pass would need."""

    def refuse(nothing: None) -> Tensor:
        raise RuntimeError(f"{NEEDS_SAVED_TENSORS} have dropped this tensor")

    if not _C._autograd._saved_tensors_hooks_is_enabled():
        yield
        return
    try:
        _C._autograd._push_saved_tensors_default_hooks(lambda tensor: None, refuse)
        yield
    finally:
        _C._autograd._pop_saved_tensors_default_hooks()


def sized_as_if_all_true() -> contextlib.AbstractContextManager[None]:
    """Let `nonzero` and a mask's selection work on meta tensors."""
    from torch.fx.experimental import _config

    return _config.patch(meta_nonzero_assume_all_nonzero=True)  # type: ignore[attr-defined]


@switch
def backward_on_this_thread() -> Steps[None]:
    """Keep a backward pass on this thread. Each device's own thread knows nothing of this one's state."""
    had_threads = _C._is_multithreading_enabled()
    try:
        _C._set_multithreading_enabled(False)
        yield
    finally:
        _C._set_multithreading_enabled(had_threads)


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def runs_torchs_code_alone(module: nn.Module) -> bool:
    """Whether no hook and no `forward` of the instance's own stands between a module's call and its class."""
    state = module.__dict__
    hooked = state["_forward_hooks"] or state["_forward_pre_hooks"] or _GLOBAL_HOOKS or _GLOBAL_PRE_HOOKS
    return not hooked and "forward" not in state


def hook_tables_in_use(modules: list[nn.Module], parameters: list[Tensor]) -> list[dict[int, Any]]:
    """Those that hold a hook, of these modules and weights and of all modules. Every guarded call asks."""
    groups = itertools.chain([global_hooks()], map(hook_tables, modules), map(_gradient_hook_tables, parameters))
    return list(filter(None, itertools.chain.from_iterable(groups)))


def module_after_its_forward(frame: FrameType) -> nn.Module | None:
    """The module whose forward hooks this frame of torch's is running, if it is such a frame."""
    is_torchs = frame.f_code.co_name == "inner" and frame.f_code.co_filename == _module_call.__code__.co_filename
    return frame.f_locals.get("self") if is_torchs and frame.f_locals.get("result") is not None else None


def notes_on_hooks(module: nn.Module) -> dict[str, Any]:
    """A dict that lives as long as the module, and is none of its attributes. Its copies and pickles take it along."""
    return vars(module._forward_hooks) if hasattr(module._forward_hooks, "__dict__") else {}


def global_hooks() -> tuple[dict[int, Any], ...]:
    """The tables of the hooks that run for every module."""
    home = nn.modules.module
    return _GLOBAL_HOOKS, _GLOBAL_PRE_HOOKS, home._global_backward_hooks, home._global_backward_pre_hooks


def registries_of(module: nn.Module) -> list[dict[Any, Any]]:
    """Those of a module's tables of children, parameters and buffers that hold anything."""
    tables = (module._modules, module._parameters, module._buffers)
    return [table for table in tables if isinstance(table, dict) and table]


hook_tables: Callable[[nn.Module], tuple[dict[int, Any], ...]] = operator.attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_gradient_hook_tables = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def survey(root: nn.Module) -> tuple[list[nn.Module], list[nn.Module], list[Tensor], list[Tensor]]:
    """The modules under a root; those that may run the user's code; the buffers; the parameters."""
    modules, custom, buffers, parameters, seen = [root], [], [], [], {id(root), id(None)}
    for module in modules:
        state = module.__dict__
        if state["_parameters"]:
            parameters += state["_parameters"].values()
        if state["_modules"]:
            for child in state["_modules"].values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        if type(module) not in _STOCK_MODULES or state["_forward_hooks"] or state["_forward_pre_hooks"]:
            custom.append(module)
        # In training a norm only writes its statistics, and in evaluation it only reads them.
        if state["_buffers"] and not isinstance(module, nn.modules.batchnorm._NormBase):
            buffers += [buffer for buffer in state["_buffers"].values() if buffer is not None]
    return modules, custom, buffers, [parameter for parameter in parameters if parameter is not None]


def module_versions(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The format version that a state dict notes for each module, by path."""
    return getattr(state_dict, "_metadata", {})


# Tensors


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that this process holds: all of a `vmap` batch, or a DTensor's own shard.

    Any op on a DTensor itself might be a collective, which hangs unless every rank joins in.
    """
    data: Any = tensor
    while _C._functorch.is_functorch_wrapped_tensor(data):
        data = _C._functorch.get_unwrapped(data)
    if type(data) is not Tensor and hasattr(data, "placements") and hasattr(data, "_local_tensor"):
        return unwrapped(data._local_tensor)
    if type(data) is not Tensor and type(data).__name__ == "AsyncCollectiveTensor":
        return data.trigger_wait()  # every rank has started that collective already
    return data


class EagerDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode under which nothing is compiled, so that it needn't import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def enter_vmap(size: int, randomness: str) -> int:
    """Open a level of `vmap`, and return its number."""
    _VMAP.lazy_load_decompositions()
    return getattr(*VMAP_ENTER)(size, randomness)


def parts_inside(tensor: Any) -> list[Tensor]:
    """A DTensor's own shard and the result of a collective, which their wrappers hand out with no torch call."""
    is_async = type(tensor).__name__ == "AsyncCollectiveTensor"
    inner = tensor.elem if is_async else getattr(tensor, "_local_tensor", None)
    return [] if inner is None else [inner, *parts_inside(inner)]


def plain_data(tensor: Tensor) -> Tensor | None:
    """The ordinary tensor that holds this one's values here, or None if they can't be read."""
    data: Any = unwrapped(tensor)
    if type(data).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        is_jagged = data.is_nested and isinstance(data._values, Tensor)
        return plain_data(data._values) if is_jagged else None
    if data.is_meta or _C._functorch.is_legacy_batchedtensor(data) or data._is_zerotensor() or is_freed(data):
        return None
    return data


def has_storage(tensor: Tensor) -> bool:
    """Whether a dense tensor has memory to read. It has none if it is empty, freed, or a stand-in of `vmap`'s."""
    if not _C._has_storage(tensor) or tensor._is_zerotensor():
        return False
    return bool(tensor.numel() and tensor.untyped_storage().nbytes())


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was shrunk to nothing, as FSDP does. Reading it then would crash the process."""
    try:
        return tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0
    except RuntimeError as error:  # sparse and wrapped tensors have no storage of their own
        let_through(error)
        return False


def has_foreign_memory(tensor: Tensor) -> bool:
    """Whether another library, such as NumPy, owns its memory or has been handed it."""
    return _C._has_storage(tensor) and not tensor.untyped_storage().resizable()


def have_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether none of these dense tensors is empty or freed. It is quick enough for every step."""
    try:
        return all(map(_C.StorageBase.nbytes, map(Tensor.untyped_storage, tensors)))
    except RuntimeError as error:  # a wrapped tensor
        let_through(error)
        return False


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is a stand-in made by `vmap`, `grad` or the like."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor))


def stored_values(sparse: Tensor) -> Tensor:
    """A sparse tensor's specified elements, without coalescing it."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def shares_memory(a: Tensor, b: Tensor) -> bool:
    try:
        return bool(_C._is_alias_of(a, b))
    except RuntimeError as error:  # sparse and batched tensors have no storage
        let_through(error)
        return False


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def version(tensor: Tensor) -> int:
    """How often the tensor was written in place. Inference tensors don't count, and give -1."""
    try:
        return tensor._version
    except RuntimeError as error:
        let_through(error)
        return -1


def versions(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(_version_of, tensors))
    except RuntimeError as error:
        let_through(error)
        return list(map(version, tensors))


def set_version(tensor: Tensor, count: int) -> None:
    if count >= 0:
        _C._autograd._unsafe_set_version_counter((tensor,), (count,))


# Operators


def schemas_of(operator: Any) -> list[Any]:
    """The schema of an overload in `torch.ops`, or those of all that share a name. Nothing else has any."""
    if isinstance(operator, OpOverloadPacket):
        return list(operator._schemas.values())
    return [operator._schema] if isinstance(operator, OpOverload) else []


def plain_kernel(operator: Any) -> Any:
    """A higher-order op's kernel of ordinary ops and Python, which autograd can follow. Else None."""
    kernels = operator.py_kernels if isinstance(operator, HigherOrderOperator) else {}
    return kernels.get(_C.DispatchKey.CompositeExplicitAutograd)


# Autograd


def is_graph_retained() -> bool:
    """Whether the running backward pass leaves its graph fit for another."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def in_backward() -> bool:
    """Whether the autograd engine is running this code, as in a checkpoint's recomputation."""
    return bool(_C._current_graph_task_id() != -1)


def native_apply(function: type) -> Callable[..., Any]:
    """The C++ `apply` of a custom autograd Function."""
    return _C._FunctionBase.__dict__["apply"].__get__(None, function)


def input_count(node: Any) -> int:
    """How many gradients an autograd node takes."""
    return len(node._input_metadata)


def gradient_shape(node: Any, slot: int) -> tuple[int, ...]:
    """The sizes of a gradient that an autograd node takes."""
    return tuple(node._input_metadata[slot].shape)


def gradient_dtypes(node: Any) -> list[torch.dtype]:
    return [described.dtype for described in node._input_metadata]


def metadata(tensor: Tensor) -> dict[str, Any]:
    """The dict in which the tensor's autograd node lets anyone keep notes. For a leaf, a dict that nothing holds."""
    node: Any = tensor.grad_fn
    return {} if node is None else node.metadata


def free_gently(node: Any) -> None:
    """Keep the freeing of a deep graph from overflowing the C stack.

    Torch frees nodes in a loop only until Python has looked at them, and from then on by recursion. A node
    that also holds its children in a tuple hands them to Python's own freeing, which limits its depth.
    """
    node.metadata["fxdebug.children"] = node.next_functions


def gradient_slot(tensor: Tensor) -> tuple[int, int] | None:
    """Where the tensor's gradient enters autograd's graph: a node's sequence number and an input of it."""
    try:
        node = tensor.grad_fn
    except RuntimeError as error:  # a view whose base was since written in a way that autograd rejects
        let_through(error)
        return None
    return None if node is None else (sequence_nr(node), tensor.output_nr)


def is_op_result(tensor: Tensor) -> bool:
    """Whether one of autograd's own ops made the tensor, in memory that is no view of another's."""
    return not (tensor.is_leaf or tensor._is_view() or isinstance(tensor.grad_fn, _C._FunctionBase))


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """The tables of its hooks."""
    with no_torch_function():
        return [table for table in _gradient_hook_tables(tensor) if table is not None]


def hooks_after_accumulation(leaf: Tensor) -> list[Callable[..., Any]]:
    with no_torch_function():
        return list((leaf._post_accumulate_grad_hooks or {}).values())


def saved_tensor_names(node: Any) -> list[str]:
    """What a built-in autograd node has saved that can be read without side effects, such as `self`."""
    names = []
    for raw in dir(node):
        if raw.startswith("_raw_saved_") and raw != "_raw_saved_tensors":
            with suppress(RuntimeError):
                # Under checkpointing or offloading, reading one runs a hook, and may do so only once.
                if getattr(getattr(node, raw), "unpack_hook", True) is None:
                    names.append(raw.removeprefix("_raw_saved_"))
    return names


def saved_tensor_has_hook(node: Any, name: str) -> bool:
    """Whether to read it would run a hook, as under checkpointing. A saved number has none."""
    return getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None


def saved_tensor(node: Any, name: str) -> Any:
    """A tensor that the node has saved. If it was written or freed since, this raises as the node's formula would."""
    return getattr(node, f"_saved_{name}")


def saved_data(node: Any) -> list[Tensor]:
    """The tensors that a node still keeps for its backward pass. No hook runs, and torch 2.9 shows none."""
    found = []
    for name in _raw_saved_names(type(node)):  # type: ignore[arg-type]
        with suppress(RuntimeError):
            saved = getattr(node, name)
            found += [getattr(one, "data", None) for one in (saved if isinstance(saved, tuple) else (saved,))]
    return [data for data in found if isinstance(data, Tensor)]


@functools.lru_cache(maxsize=1024)
def _raw_saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def function_class(node: Any) -> type | None:
    """The custom autograd Function whose backward this node is."""
    return getattr(type(node), "_forward_cls", None)


def is_built_in(node: Any) -> bool:
    """Whether the node's formula is one of torch's own, and no custom Function's in Python or C++."""
    return getattr(_C._functions, type(node).__name__, None) is type(node)


def has_custom_function(nodes: Iterable[Any]) -> bool:
    return any(issubclass(kind, _C._FunctionBase) for kind in set(map(type, nodes)))


def loss_scale(scaler: Any) -> Tensor | None:
    return scaler._scale if scaler.is_enabled() else None


def found_overflow(scaler: Any, optimiser: Any) -> bool:
    """Whether a GradScaler has just skipped this optimiser's step. It has read these flags already."""
    state = scaler._per_optimizer_states.get(id(optimiser), {})
    return any(flag.item() for flag in state.get("found_inf_per_device", {}).values())


def skips_by_itself(optimiser: Any) -> bool:
    return bool(getattr(optimiser, "_step_supports_amp_scaling", False))


def has_unpack_hooks(node: Any) -> bool:
    """Whether running a built-in autograd node again might run a hook, as under checkpointing."""
    saved = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    groups = [entry if isinstance(entry, tuple) else (entry,) for entry in saved]
    return any(getattr(item, "unpack_hook", True) is not None for group in groups for item in group)


# Memory


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """The identity and the size in bytes of a dense tensor's storage."""
    storage = tensor.untyped_storage()
    return storage._cdata, storage.nbytes()


def allocated_on(kind: str, index: int) -> int:
    """The bytes that torch's tensors take on an accelerator. It waits for nothing, and raises if none are counted."""
    if kind == "mps":
        return torch.mps.current_allocated_memory()
    if not _C._accelerator_isAllocatorInitialized():
        return 0
    return int(_C._accelerator_getDeviceStats(index)["allocated_bytes"]["all"]["current"])


# Compilers


def is_being_traced() -> bool:
    """Whether one of torch's own tracers is running the model on stand-ins."""
    call = nn.Module.__call__
    if call is not _module_call and getattr(call, "__code__", _module_call.__code__).co_name == "module_call_wrapper":
        return True
    if dispatch_mode_count() and _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None:
        return True
    return bool(is_compiling() or _C._is_tracing() or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))


def hide_from_dynamo(function: Any, *, callees_too: bool) -> None:
    """Keep Dynamo from compiling this function as a frame of its own."""
    action = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if this is such a wrapper."""
    return module._modules.get(COMPILED_CHILD) if COMPILE_WRAPPER_KEY in module.__dict__ else None


def compiled_function_original(function: Any) -> Any:
    """The function that `torch.compile` wrapped, or None."""
    original = None
    while (inner := getattr(function, "_torchdynamo_orig_callable", None)) is not None:
        original = function = inner
    return original


def compile_in_place_of(holder: Any, function: Any) -> None:
    """Have `torch.compile(holder)` compile this function. It would inline a callable that is no function itself."""
    holder._torchdynamo_orig_callable, holder._torchdynamo_wrapper_id = function, id(holder)


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called on it."""
    return module.__dict__.get("_compiled_call_impl") is not None


@switch
def forced_eager() -> Steps[None]:
    """Make compiled code run eagerly."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    if eval_frame is None:  # so nothing is compiled
        yield
        return
    with ensuring(functools.partial(eval_frame._set_stance, eval_frame._stance)):
        torch.compiler.set_stance("force_eager")
        yield


def name_being_compiled() -> str:
    """The class or function whose frame Dynamo is compiling."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:  # the backend was called by hand
        return "graph"
    variables = [frame.f_locals.get("self"), *frame.f_locals.values()]
    if isinstance(args := frame.f_locals.get("args"), tuple):  # a forward behind a decorator
        variables += args[:1]
    module = next((variable for variable in variables if isinstance(variable, nn.Module)), None)
    name = re.sub(r"^torch_dynamo_resume_in_|_at_\d+$|[<>]", "", frame.f_code.co_name)
    return name if module is None else type(module).__name__
