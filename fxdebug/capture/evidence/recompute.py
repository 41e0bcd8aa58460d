"""Having a value's tensor again after it was freed, by running the few ops that made it from live ones."""

from typing import Any

from torch import Tensor

from fxdebug.capture import specs
from fxdebug.capture.private_draws import rerunning_an_op
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.safety.interrupts import suppress
from fxdebug.tensors import reading
from fxdebug.tensors.containers import find_tensors, replace

_MAX_OPS = 32


class Tensors:
    """The dense data of a tape's values, for the length of one explanation."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._found: dict[Value, Tensor | None] = {}
        self._ops_left = _MAX_OPS

    def of(self, value: Value) -> Tensor | None:
        """A value's tensor: the live one, or else one that is computed again."""
        if value not in self._found:
            live = None if value.is_stale else reading.dense(value.tensor())
            self._found[value] = live if live is not None else self.again(value)
        return self._found[value]

    def maker(self, value: Value) -> Op | None:
        value = value.same_as or value
        return self.tape.ops[value.op] if OUTSIDE < value.op < len(self.tape.ops) else None

    def again(self, value: Value) -> Tensor | None:
        """Compute a value anew from its op's operands, if that is sure to give the same."""
        op = self.maker(value)
        if op is None or value not in op.outputs or not op.spec.repeatable or op.spec.role == "empty":
            return None
        self._ops_left -= 1
        if self._ops_left < 0 or any(self.of(operand) is None for operand in op.inputs):
            return None
        with suppress(RuntimeError, ValueError, TypeError, IndexError):  # an argument wasn't kept
            with rerunning_an_op() as draws:
                result = self._run(op)[op.outputs.index(value)]
            is_same = not draws.has_drawn and (result.shape, result.dtype) == (value.shape, value.dtype)
            return reading.dense(result) if is_same else None
        return None

    def _run(self, op: Op) -> list[Tensor]:
        function = next(function for function, spec in specs.known.items() if spec == op.spec)
        writes = bool(op.targets) or op.spec.hidden_writes is not None

        def operand(value: Value) -> Any:
            tensor = self.of(value)
            return tensor.clone() if writes and tensor is not None else tensor

        args, kwargs = replace((op.args, op.kwargs or {}), Value, operand)
        result = function(*args, **kwargs)
        return [found.tensor for found in find_tensors(args[0] if result is None else result)]
