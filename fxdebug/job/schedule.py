"""Which of one model's calls are traced, which are guarded, and which of those are recorded as samples."""

import enum
import threading
from collections.abc import Hashable, Iterable

from fxdebug.capture.tape import Taint, Value
from fxdebug.job.incidents import Incidents

FIRST_CALLS = 10

_SAMPLED_EVERY = 97  # calls that train. A prime, so that it doesn't fall into step with a job's own periods.
_SAMPLED_WHILE_TURNING = 4
_A_LONG_WHILE = 1000  # calls
_ROUTINE_GAP = 500  # calls between two overflows. A GradScaler tries a larger scale after 2,000 steps.


class Way(enum.Enum):
    STUDIED = enum.auto()  # traced, to learn from
    CLOSELY = enum.auto()  # traced, and read at once on an accelerator too
    TRACED = enum.auto()
    SAMPLED = enum.auto()  # guarded, and recorded for the history and to learn from
    GUARDED = enum.auto()


class Pace:
    obstacle = ""  # what the model does that a replay couldn't repeat unnoticed, so that it stays traced
    is_routine = False  # the latest sample was not the first of its kind
    _calls = 0
    _traced_until = 0
    _closely_until = FIRST_CALLS
    _overflowed_at = -_ROUTINE_GAP
    _unsampled = 0  # calls that trained, since the latest sample
    _largest = 0  # the most elements that such a call was given
    _counted = _turns = 0  # as the incidents had them at the latest call

    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        self._thread: int | None = None
        self._kinds: set[Hashable] = set()  # of the calls that were samples

    def choose(self, step: int, kind: Hashable, trained_on: int | None) -> Way:
        """`step` counts the calls of this part of the model. `trained_on` is the inputs' size, in grad mode."""
        self._calls += 1
        if self._thread != (thread := threading.get_ident()):
            self.obstacle = self.obstacle or "it is called from several threads" * (self._thread is not None)
            self._thread = thread
        if self._counted != self._incidents.counted:
            self._counted = self._incidents.counted
            self.trace_next(FIRST_CALLS)
        # Memory runs out at a new largest batch, and in a backward pass only a trace shows where.
        is_the_largest = trained_on is not None and trained_on > self._largest
        self._largest = max(self._largest, trained_on or 0)
        if step <= FIRST_CALLS:
            self.is_routine = False
            return Way.STUDIED
        if self._calls <= self._closely_until:
            return Way.CLOSELY
        if self.obstacle or self._calls <= self._traced_until:
            return Way.TRACED
        if is_the_largest:
            return Way.CLOSELY
        self._unsampled += trained_on is not None
        every = _SAMPLED_EVERY if self._turns == self._incidents.turns else _SAMPLED_WHILE_TURNING
        if kind in self._kinds and self._unsampled < every:
            return Way.GUARDED
        self.is_routine = kind in self._kinds
        self._kinds.add(kind)
        self._unsampled, self._turns = 0, self._incidents.turns
        return Way.SAMPLED

    def trace_next(self, calls: int) -> None:
        self._traced_until = max(self._traced_until, self._calls + calls)

    def note_overflow(self) -> None:
        """A gradient has overflowed under a loss scale. Only a trace shows whether a smaller scale would cure it.

        So the next calls are traced. If overflows are too frequent to be routine, that goes on until the next is due.
        """
        if self._calls <= self._closely_until:
            return
        gap, self._overflowed_at = self._calls - self._overflowed_at, self._calls
        self._closely_until = self._calls + max(FIRST_CALLS, 2 * gap if gap < _ROUTINE_GAP else 0)

    def distrust_replays(self) -> None:
        """One has failed to explain a failure, or has no room to be prepared. That may pass."""
        self.trace_next(_A_LONG_WHILE)

    def note_output(self, results: Iterable[Value], *, are_meant: bool) -> None:
        """Only a trace can tell a value that is meant from one that isn't, or follow it to the caller's mask."""
        taints = [value.taint for value in results if isinstance(value.taint, Taint)]
        if not any(taint.bounds.flag != "-inf" or taint.whole for taint in taints):
            return
        if are_meant:
            self.distrust_replays()
        else:
            self.trace_next(FIRST_CALLS)
