"""A recorder for runs that must leave no mark: `record`, `trace` and the replay of guard mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture import specs
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.tape import OUTSIDE, Op, RawStack, Value


class RestoringRecorder(Recorder):
    """Has each module's state saved before it runs, and each outside tensor before it is written."""

    runs_eagerly = True

    def __init__(self, preserved: Preserved) -> None:
        self.preserved = preserved

    def run(self, call: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any) -> Any:
        if module is not None:
            with compat.no_torch_function():
                self.preserved.module(module)
        return super().run(call, module, args, kwargs)

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: RawStack) -> Op | None:
        op = super().begin(spec, args, kwargs, stack)
        if op is not None:
            for tensor in self._outside([*op.written_in_place, *(update.old for update in op.updates)]):
                self.preserved.may_write(tensor)
            if op.spec.role == "view" and op.spec.name != "requires_grad":
                for tensor in self._outside(op.targets):
                    self.preserved.may_reshape(tensor)
        if kwargs:
            for item in kwargs.values():
                if isinstance(item, torch.Generator):
                    self.preserved.contents.add(item)
        return op

    def size_read(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any) -> None:
        super().size_read(spec, func, args, kwargs)
        if spec.name == "grad" and not spec.target.endswith("__get__"):
            self.preserved.gradient(args[0])

    def finish(self, op: Op, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        for tensor in self._outside(op.written_in_place):
            self.preserved.has_written(tensor)
        super().finish(op, func, args, kwargs, result)

    def _outside(self, written: Sequence[Value]) -> list[Tensor]:
        """The tensors among them whose memory was there before the run."""
        if not written:
            return []
        shared = {value.memory for value in (*self.tape.inputs, *self.tape.outsiders)} - {None}
        outside = (value.ref() for value in written if value.op == OUTSIDE or value.memory in shared)
        return [tensor for tensor in outside if tensor is not None]
