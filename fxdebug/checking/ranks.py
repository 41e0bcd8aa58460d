"""What fxdebug needs to know of torch.distributed. Nothing here communicates."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fxdebug import compat
from fxdebug.checking.invocation import Invocation

_IS_AVAILABLE = dist.is_available()


def has_peers() -> bool:
    return _IS_AVAILABLE and dist.is_initialized() and dist.get_world_size() > 1


def place() -> tuple[int, int] | tuple[None, None]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if has_peers() else (None, None)


def syncs_gradients(module: nn.Module | None) -> bool:
    """False within the `no_sync` of the DDP that this module is, or that is calling it."""
    ddp = module if isinstance(module, DistributedDataParallel) else compat.running_ddp()
    return ddp is None or bool(ddp.require_backward_grad_sync)


def reduce_gradients(modules: Iterable[nn.Module]) -> bool:
    """False if FSDP's gradient sync is switched off anywhere in these modules."""
    return all(compat.reduces_gradients(part) for module in modules for part in module.modules())


def communicates(module: nn.Module) -> bool:
    """Whether the module is known to run collectives that a replay couldn't leave half done."""
    is_sharded = type(module).__name__ == "FullyShardedDataParallel" or hasattr(module, "set_requires_gradient_sync")
    return is_sharded and has_peers()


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


class NoCollectives(compat.TorchDispatchMode):
    """Stops a replay at its first collective, which no other rank would answer."""

    was_hit = False

    def __enter__(self) -> "NoCollectives":
        self._is_on = has_peers()
        return super().__enter__() if self._is_on else self

    def __exit__(self, *details: Any) -> None:
        if self._is_on:
            super().__exit__(*details)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self.was_hit = True
            raise RuntimeError(f"a replay may not run the collective {func}")
        return func(*args, **(kwargs or {}))
