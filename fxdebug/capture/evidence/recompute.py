"""Having a value's tensor again after it was freed, by running the few ops that made it from live ones."""

from collections.abc import Callable

from torch import Tensor

from fxdebug.capture import specs
from fxdebug.capture.private_draws import rerunning_an_op
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.safety.interrupts import suppress
from fxdebug.tensors import reading
from fxdebug.tensors.containers import find_tensors, replace

_MAX_OPS = 96
_MAX_DEPTH = 32  # so that one long chain, which leads nowhere, leaves ops for the short ones


class Tensors:
    """The dense data of a tape's values, for the length of one explanation."""

    def __init__(self, tape: Tape, max_ops: int = _MAX_OPS) -> None:
        self.tape = tape
        self._found: dict[Value, Tensor | None] = {}
        self._ops_left, self._depth = max_ops, 0

    def of(self, value: Value) -> Tensor | None:
        """A value's tensor: the live one, or else one that is computed again."""
        if not self.tape.readable:
            return None
        if value not in self._found:
            live = None if value.is_stale else reading.dense(value.tensor())
            self._found[value] = live if live is not None else self.again(value)
        return self._found[value]

    def maker(self, value: Value) -> Op | None:
        value = value.same_as or value
        return self.tape.ops[value.op] if OUTSIDE < value.op < len(self.tape.ops) else None

    def again(self, value: Value) -> Tensor | None:
        """Compute a value anew from its op's operands, if that is sure to give the same."""
        if self._depth >= _MAX_DEPTH or self._ops_left <= 0:
            return None
        self._ops_left, self._depth = self._ops_left - 1, self._depth + 1
        result = self.rerun(value, self.of)
        self._depth -= 1
        return reading.dense(result) if result is not None and result.dtype == value.dtype else None

    def rerun(self, value: Value, operand: Callable[[Value], Tensor | None]) -> Tensor | None:
        """What the value's op makes of other operands, unless it draws random numbers or gives another shape."""
        op = self.maker(value)
        if op is None or value not in op.outputs or not op.spec.repeatable or op.spec.role == "empty":
            return None
        operands: dict[Value, Tensor] = {}
        for given in op.inputs:
            if (tensor := operand(given)) is None:
                return None
            operands[given] = tensor
        with suppress(RuntimeError, ValueError, TypeError, IndexError):  # an argument wasn't kept
            with rerunning_an_op() as draws:
                result = _run(op, operands)[op.outputs.index(value)]
            return result if not draws.has_drawn and result.shape == value.shape else None
        return None


def _run(op: Op, operands: dict[Value, Tensor]) -> list[Tensor]:
    function = next(function for function, spec in specs.known.items() if spec == op.spec)
    if op.targets or op.spec.hidden_writes is not None:
        operands = {value: tensor.clone() for value, tensor in operands.items()}
    args, kwargs = replace((op.args, op.kwargs or {}), Value, operands.get)
    result = function(*args, **kwargs)
    return [found.tensor for found in find_tensors(args[0] if result is None else result)]
