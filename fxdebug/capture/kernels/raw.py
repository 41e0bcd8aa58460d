"""Triton's and other raw kernels make no torch call. They show only in that they ask for tensors' addresses."""

from fxdebug.capture import specs
from fxdebug.capture.tape import UNREAD, Op, Tape, Value
from fxdebug.schema import ops
from fxdebug.tensors.reading import FLOATING


class RawKernel:
    """The calls of `data_ptr` between two ops. They are a node if one is of a blank tensor, for a result."""

    def __init__(self, first: Op, tape: Tape) -> None:
        self.op = Op(specs.RAW_KERNEL, first.scope, first.stack)
        self._tape = tape

    def take(self, operand: Value) -> Value | None:
        """Add an operand whose address was taken. Returns its new value, if the kernel is to write it."""
        op, tape, tensor = self.op, self._tape, operand.ref()
        if operand in op.inputs or operand in op.outputs:
            return None
        op.inputs.append(operand)
        op.args.append(operand)
        is_blank = tape.function_of(operand) in ops.BLANKS
        if tensor is None or not is_blank or operand.dtype not in FLOATING or operand.memory is not None:
            return None
        if not op.outputs:
            tape.ops.append(op)
        result = Value(tensor, op.outputs[0].op if op.outputs else len(tape.ops) - 1)
        result.taint, operand.overwritten = UNREAD, True
        op.outputs, op.several = (*op.outputs, result), bool(op.outputs)
        return result
