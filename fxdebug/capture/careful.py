"""A recorder for runs that must leave no mark: `record`, `trace` and the replay of guard mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxdebug.capture import compat, ops, places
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
        for value in op.inputs if op and spec.name in places.UPDATES_OPERANDS else ():
            is_untouched = value.requires_grad and (op.kwargs or {}).get("max_norm") is None  # type: ignore[union-attr]
            if value.op == OUTSIDE and not is_untouched and (tensor := value.ref()) is not None:
                self.preserved.may_write(tensor)
        for item in (kwargs or {}).values():
            if isinstance(item, torch.Generator):
                self.preserved.contents.add(item)
        return op

    def size_read(self, spec: ops.Spec, func: Any, args: Any, kwargs: Any) -> None:
        super().size_read(spec, func, args, kwargs)
        if spec.name == "grad" and not spec.target.endswith("__get__"):
            self.preserved.gradient(args[0])

    def is_outside(self, value: Value) -> bool:
        """Whether the value's memory was there before the run."""
        outsiders = (*self.tape.inputs, *self.tape.outsiders)
        return value.op == OUTSIDE or (value.memory is not None and any(v.memory is value.memory for v in outsiders))
