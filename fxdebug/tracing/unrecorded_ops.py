"""Noticing all that a traced model does to tensors past the recorder, which a graph would silently leave out.

Three checks catch it, whatever the means. A tensor must be an input, an op's result, plain data or older than the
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
from fxdebug.tensors.containers import walk
from fxdebug.tracing.memory import Memory, Origin, storage_of
from fxdebug.tracing.obstacles import THROUGH_A_STORAGE, UNSEEN_CODE, Obstacles, Place, here


class Monitor(compat.EagerDispatchMode):
    """Notices unrecorded kernels and writes. Its mode is on between the recorded calls, and inside opaque ones."""

    supports_higher_order_operators = True

    def __init__(self, memory: Memory, obstacles: Obstacles) -> None:
        super().__init__()
        self.memory = memory
        self.is_paused = False
        self.passed_blocks: set[int] | None = None  # inside an opaque call: the ids of the blocks that it was given
        self.height = -1  # of the stack of modes, when it is on top
        self._obstacles = obstacles

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.no_torch_function():  # or the recorder would take this for a call of the model's
            result = func(*args, **(kwargs or {}))
            if not self.is_paused:
                operands = [item for _, item, is_end in walk((args, kwargs), enters_objects=False) if is_end]
                self._note_kernel(func, operands, result)
        return result

    def before(self, operands: Iterable[Tensor], place: Place) -> None:
        """Check that tensors which are about to be used have not been written since their last use."""
        for tensor in operands:
            if self.memory.should_check(tensor) and self.memory.has_changed(tensor):
                block = self.memory.block_of(tensor)
                means = f"through {block.exposed_by}" if block and block.exposed_by else f"by NumPy or {UNSEEN_CODE}"
                self._obstacles.add(f"a tensor was written {means} before its use", place)

    def after(self, operands: Iterable[Tensor], written: Iterable[Tensor], place: Place) -> None:
        """Accept what a recorded call did to its operands, since the graph will do it too."""
        for tensor in written:
            self.memory.forget_contents(tensor)
            block = self.memory.block_of(tensor)
            if block is not None and block.array is not None and block.array() is not None:
                self._obstacles.add(
                    f"an array from {block.exposed_by} changes with its tensor, which is written", place
                )
        for tensor in filter(self.memory.should_check, operands):
            self.memory.has_changed(tensor)

    def note_exposed(self, tensor: Tensor, means: str, result: Any) -> None:
        """Note that the tensor's memory has been handed out of torch."""
        if (block := self.memory.block_of(tensor)) is not None:
            block.exposed_by = means
            if isinstance(result, np.ndarray):
                block.array = weakref.ref(result)

    def _note_kernel(self, func: Any, operands: list[Any], result: Any) -> None:
        packet = getattr(func, "overloadpacket", None)
        if self.passed_blocks is not None:
            blocks = {id(self.memory.block_of(item)) for item in operands if self.memory.is_of_the_run(item)}
            if not blocks <= self.passed_blocks:
                self._obstacles.add("a custom Function or a scripted part uses a tensor that it wasn't passed", here())
        elif packet is torch.ops.aten.lift_fresh:
            self.memory.add(result, Origin.DATA)
        elif packet is torch.ops.aten.empty:
            self.memory.add(result, Origin.UNINITIALISED)
        elif any(isinstance(item, torch.UntypedStorage | torch.TypedStorage) for item in operands):
            self._obstacles.add(THROUGH_A_STORAGE, here())
        elif not getattr(func, "is_view", False) and any(storage_of(item) is not None for item in operands):
            self._obstacles.add(f"it runs {func} in a way that trace can't see, as an extension does", here())


@switch
def monitoring(monitor: Monitor) -> Steps[None]:
    def leave() -> None:
        if compat.dispatch_mode_count() >= monitor.height:
            monitor.__exit__(None, None, None)

    monitor.height = compat.dispatch_mode_count() + 1
    with ensuring(leave):
        monitor.__enter__()
        yield


@switch
def paused(monitor: Monitor) -> Steps[None]:
    """Pause the monitor, off the stack of modes if it can leave: under any mode torch picks other kernels."""
    was_paused, has_left = monitor.is_paused, False
    try:
        monitor.is_paused = True
        if not was_paused and compat.dispatch_mode_count() == monitor.height:
            has_left = True
            monitor.__exit__(None, None, None)
        yield
    finally:
        monitor.is_paused = was_paused
        if has_left and compat.dispatch_mode_count() < monitor.height:
            monitor.__enter__()


@switch
def inside_an_opaque_call(monitor: Monitor, operands: Iterable[Tensor]) -> Steps[None]:
    """Within the block, kernels may use only these tensors of the run."""
    outer = monitor.passed_blocks
    try:
        with compat.no_torch_function():
            monitor.passed_blocks = {id(monitor.memory.block_of(tensor)) for tensor in operands}
        yield
    finally:
        monitor.passed_blocks = outer
