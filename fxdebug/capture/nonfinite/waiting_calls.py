"""The small calls whose screens wait on a device, held so that a bad result can be examined as on the CPU."""

import math

from torch import Tensor

from fxdebug.capture.nonfinite.positions import RealCall
from fxdebug.capture.tape import Op, Value

_BUDGET = 32 << 20  # bytes
_LARGEST = _BUDGET // 8  # of one call, so that a few large ones leave room for the small ones of a loss


class HeldCalls:
    """The results and operands of such calls, up to a budget."""

    def __init__(self) -> None:
        self._calls: dict[Value, tuple[Tensor, RealCall, int]] = {}
        self._bytes = 0

    def add(self, op: Op, value: Value, tensor: Tensor, call: RealCall, slot: int) -> None:
        if op.targets or op.spec.role == "opaque" or self._bytes > _BUDGET:
            return
        size = sum(math.prod(v.shape) * v.dtype.itemsize for v in (value, *op.inputs) if not v.is_parameter)
        if type(size) is int and 0 <= size <= _LARGEST:
            self._calls[value] = tensor, call, slot
            self._bytes += size

    def get(self, op: Op, value: Value) -> tuple[Tensor, RealCall, int] | None:
        """The result, its call and its slot, unless one of the tensors has been written since."""
        return None if any(v.is_stale for v in (value, *op.inputs)) else self._calls.get(value)
