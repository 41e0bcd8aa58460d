"""A recorder for runs that must leave no mark: `record`, `trace` and the replay of guard mode."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fxdebug.capture import compat, ops
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.tape import OUTSIDE, Op, RawStack, Tape, Value
from fxdebug.capture.values import Values


class CarefulRecorder(Recorder):
    """Has each module's state saved before it runs, and each outside tensor before it is written."""

    runs_eagerly = True

    def __init__(self, tape: Tape, values: Values, preserved: Preserved) -> None:
        super().__init__(tape, values)
        self.preserved = preserved

    def run(self, call: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any) -> Any:
        if module is not None:
            with compat.no_torch_function():
                self.preserved.module(module)
        return super().run(call, module, args, kwargs)

    def begin(self, spec: ops.Spec, args: Any, kwargs: Any, stack: RawStack) -> Op | None:
        op = super().begin(spec, args, kwargs, stack)
        for value in op.targets if op and spec.role != "view" else ():
            if self.is_outside(value) and (tensor := value.ref()) is not None:
                with compat.no_torch_function():
                    self.preserved.write(tensor)
        return op

    def is_outside(self, value: Value) -> bool:
        """Whether the value's memory was there before the run."""
        outsiders = (*self.tape.inputs, *self.tape.outsiders)
        return value.op == OUTSIDE or (value.memory is not None and any(v.memory is value.memory for v in outsiders))
