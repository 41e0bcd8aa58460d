"""The tracker that a tape gets: the usual one, one that also measures, or one that screens nothing."""

from torch import Tensor

from fxdebug.capture.nonfinite.positions import RealCall
from fxdebug.capture.nonfinite.taint import Tracker
from fxdebug.capture.tape import UNREAD, Op, Tape, Value
from fxdebug.tensors import screen


class _MeasuringTracker(Tracker):
    """Also notes how large each result is, for the history."""

    def screen(self, op: Op, value: Value, tensor: Tensor, call: RealCall, slot: int) -> None:
        super().screen(op, value, tensor, call, slot)
        if value.taint is None and (bounds := screen.read(tensor)) is not None:
            value.peak = bounds.largest


class IdleTracker(Tracker):
    """Leaves each result to be read if anyone asks."""

    def screen(self, op: Op, value: Value, tensor: Tensor, call: RealCall, slot: int) -> None:
        value.taint = UNREAD

    def before_write(self, op: Op) -> None:
        pass


def tracker_for(tape: Tape) -> type[Tracker]:
    if not tape.is_screened:
        return IdleTracker
    return _MeasuringTracker if tape.is_measured else Tracker
