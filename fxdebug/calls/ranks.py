"""What fxdebug needs to know of torch.distributed. Nothing here waits for another rank."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fxdebug import compat, compat_distributed, compat_fsdp
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors import screen

_IS_AVAILABLE = dist.is_available()

# Each DDP that a check has met, with its key in the ranks' store once this rank has said that it raises for it.
_keys: WeakTable[DistributedDataParallel, str] = WeakTable()
_keys_made: Counter[str] = Counter()  # by the model's class


def has_peers() -> bool:
    return _IS_AVAILABLE and dist.is_initialized() and dist.get_world_size() > 1


def place() -> tuple[int, int] | tuple[None, None]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if has_peers() else (None, None)


def on_rank(rank: int | None) -> str:
    """What a message adds to name its rank, if it has one."""
    return "" if rank is None else f" on rank {rank}"


def syncs_gradients(module: nn.Module | None) -> bool:
    """False within the `no_sync` of the DDP that this module is, or that is calling it."""
    ddp = module if isinstance(module, DistributedDataParallel) else compat_distributed.running_ddp()
    if ddp is None:
        return True
    _keys.setdefault(ddp, "")
    return bool(ddp.require_backward_grad_sync)


def is_replicated(modules: Sequence[nn.Module]) -> bool:
    """Whether DDP gives every rank the same gradients for some of these modules' parameters."""
    return bool(_replicated(modules))


def say_that_it_raises(modules: Sequence[nn.Module]) -> None:
    """Let the other ranks know that this one is checked too. Call it before the reduction."""
    _meet(modules)
    if all(key for _, key in _keys.items()):
        return
    for ddp, _ in _replicated(modules):
        if not _keys[ddp]:
            name = name_of(ddp.module)
            _keys_made[name] += 1
            _keys[ddp] = f"fxdebug/{name}/{_keys_made[name]}"
            compat_distributed.default_store().add(f"{_keys[ddp]}/{dist.get_rank()}", 1)


def will_all_raise(modules: Sequence[nn.Module]) -> bool:
    """Whether every rank has a non-finite gradient in these modules, and has said that it raises for one."""
    for ddp, parameters in _replicated(modules):
        keys = [f"{_keys[ddp]}/{rank}" for rank in range(dist.get_world_size())]
        if screen.read_gradients(parameters)[1] is not None and compat_distributed.default_store().check(keys):
            return True
    return False


def _meet(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        if isinstance(ddp := compat.compiled_original(module) or module, DistributedDataParallel):
            _keys.setdefault(ddp, "")


def _replicated(modules: Sequence[nn.Module]) -> list[tuple[DistributedDataParallel, list[Tensor]]]:
    """Each DDP over all the ranks, with those of these modules' parameters that it reduces."""
    _meet(modules)
    own = {id(parameter) for module in modules for parameter in module.parameters()}
    found = []
    for ddp, _ in _keys.items():
        parameters = [parameter for parameter in compat_distributed.reduced_parameters(ddp) if id(parameter) in own]
        if parameters and ddp.process_group.size() == dist.get_world_size():
            found.append((ddp, parameters))
    return found


def reduce_gradients(modules: Iterable[nn.Module]) -> bool:
    """False if FSDP's gradient sync is switched off anywhere in these modules."""
    return all(compat_fsdp.reduces_gradients(part) for module in modules for part in module.modules())


def without_wrappers(invocation: Invocation) -> Invocation:
    """A call of the model inside `torch.compile` and DDP. DDP, whose forward would broadcast, stays in the paths."""
    if invocation.module is None or (inner := _unwrapped(invocation.module)) is invocation.module:
        return invocation
    outer = compat.compiled_original(invocation.module) or invocation.module
    if outer is inner:
        return dataclasses.replace(invocation, module=inner)
    return dataclasses.replace(invocation, module=outer, call=lambda _, /, *args, **kwargs: inner(*args, **kwargs))


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := compat.compiled_original(module)) is not None or isinstance(module, DistributedDataParallel):
        module = module.module if inner is None else inner  # type: ignore[assignment]
    return module
