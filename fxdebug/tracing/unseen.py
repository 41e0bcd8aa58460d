"""Noticing all that a traced model does to tensors past the recorder, which a graph would silently leave out.

Three nets catch it, whatever the means. A tensor must be an input, an op's result, plain data or older than the
run. Its memory must not change between the ops that use it. And no kernel may be run on it between them.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.tracing.memory import Memory, Origin, storage_of
from fxdebug.tracing.obstacles import THROUGH_A_STORAGE, UNSEEN_CODE, Obstacles, Place, here


class Watch(compat.EagerDispatchMode):
    """Its mode is on between the recorded calls, and inside the opaque ones."""

    supports_higher_order_operators = True

    def __init__(self, memory: Memory, obstacles: Obstacles) -> None:
        super().__init__()
        self.memory = memory
        self.is_aside = False
        self.handed: set[int] | None = None  # inside an opaque call: the ids of the blocks that it was given
        self.height = -1  # of the stack of modes, when it is on top
        self._obstruct = obstacles.add

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.no_torch_function():  # or the recorder would take this for a call of the model's
            result = func(*args, **(kwargs or {}))
            if not self.is_aside:
                self._note_kernel(func, _operands([*args, *(kwargs or {}).values()]), result)
        return result

    def before(self, operands: Iterable[Tensor], place: Place) -> None:
        """These are about to be used."""
        for tensor in operands:
            if self.memory.is_worth_a_look(tensor) and self.memory.has_changed(tensor):
                block = self.memory.block_of(tensor)
                means = f"through {block.lent_by}" if block and block.lent_by else f"by NumPy or {UNSEEN_CODE}"
                self._obstruct(f"a tensor was written {means} before its use", place)

    def after(self, operands: Iterable[Tensor], written: Iterable[Tensor], place: Place) -> None:
        """Whatever a recorded call did to its operands, the graph will do too."""
        for tensor in written:
            self.memory.forget_contents(tensor)
            block = self.memory.block_of(tensor)
            if block is not None and block.array is not None and block.array() is not None:
                self._obstruct(f"an array from {block.lent_by} changes with its tensor, which is written", place)
        for tensor in filter(self.memory.is_worth_a_look, operands):
            self.memory.has_changed(tensor)

    def lend(self, tensor: Tensor, lender: str, result: Any) -> None:
        """The tensor's memory has been handed out of torch."""
        if (block := self.memory.block_of(tensor)) is not None:
            block.lent_by = lender
            if isinstance(result, np.ndarray):
                block.array = weakref.ref(result)

    def _note_kernel(self, func: Any, operands: list[Any], result: Any) -> None:
        packet = getattr(func, "overloadpacket", None)
        if self.handed is not None:
            if any(self.memory.is_of_the_run(x) and id(self.memory.block_of(x)) not in self.handed for x in operands):
                self._object("a custom Function or a scripted part uses a tensor that it wasn't passed")
        elif packet is torch.ops.aten.lift_fresh:
            self.memory.add(result, Origin.DATA)
        elif packet is torch.ops.aten.empty:
            self.memory.add(result, Origin.BLANK)
        elif any(isinstance(item, torch.UntypedStorage | torch.TypedStorage) for item in operands):
            self._object(THROUGH_A_STORAGE)
        elif not getattr(func, "is_view", False) and any(storage_of(item) is not None for item in operands):
            self._object(f"it runs {func} in a way that trace can't see, as an extension does")

    def _object(self, cause: str) -> None:
        self._obstruct(cause, here())


@switch
def watching(watch: Watch) -> Steps[None]:
    def leave() -> None:
        if compat.dispatch_mode_count() >= watch.height:
            watch.__exit__(None, None, None)

    watch.height = compat.dispatch_mode_count() + 1
    with ensuring(leave):
        watch.__enter__()
        yield


@switch
def standing_aside(watch: Watch) -> Steps[None]:
    """Under any dispatch mode torch picks other kernels for some ops, so this one leaves the stack if it can."""
    was_aside, has_left = watch.is_aside, False
    try:
        watch.is_aside = True
        if not was_aside and compat.dispatch_mode_count() == watch.height:
            has_left = True
            watch.__exit__(None, None, None)
        yield
    finally:
        watch.is_aside = was_aside
        if has_left and compat.dispatch_mode_count() < watch.height:
            watch.__enter__()


@switch
def inside_a_node(watch: Watch, operands: Iterable[Tensor]) -> Steps[None]:
    """For the body of an opaque call."""
    outer = watch.handed
    try:
        with compat.no_torch_function():
            watch.handed = {id(watch.memory.block_of(tensor)) for tensor in operands}
        yield
    finally:
        watch.handed = outer


def _operands(items: Iterable[Any]) -> list[Any]:
    return [part for item in items for part in (item if isinstance(item, list | tuple) else (item,))]
