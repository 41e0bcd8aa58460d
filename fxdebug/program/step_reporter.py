"""The sink of a program's step, in which each guarded or separately checked call is one node."""

import weakref
from collections.abc import Sequence
from typing import Any

from fxdebug.blame.behind import explain_values
from fxdebug.blame.blame import Blame
from fxdebug.blame.cuts import explain_refusal
from fxdebug.blame.output import judge
from fxdebug.calls.recording import sinks
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.job.model import Check
from fxdebug.program.folded_calls import Guest, unfold_behind
from fxdebug.reporting.policy import Ending
from fxdebug.reporting.reporter import Reporter


class StepReporter(Reporter):
    _bad_loss: Blame | None = None

    def __init__(self, check: Check, recorder: Recorder) -> None:
        super().__init__(check)
        self.guests: dict[Op, Guest] = {}
        self.trained_guest: Check | None = None  # one with the user's own options, whose result has a gradient
        self._recorder = weakref.ref(recorder)  # which holds the tape

    def take_nonfinite(self, blame: Blame, results: Any) -> BaseException | None:
        self.check.failed |= any(guest.check.failed for guest in self.guests.values())
        if results is not None and self.trained_guest is not None and not self.check.failed:
            self._bad_loss = self.explained(blame)  # whether that check raises depends on the gradients
            return None
        error = super().take_nonfinite(blame if self.check.failed else self.explained(blame), results)
        self._share_failure()
        return error

    def take_exception(self, blame: Blame, error: BaseException) -> None:
        self.look_behind(blame)
        super().take_exception(blame, error)

    def look_behind(self, blame: Blame) -> None:
        """For an exception: put the replays of the guests that led to it in their places."""
        readers = [op for op in (blame.red, *blame.reads.ops) if isinstance(op, Op)]
        operands = [value for op in readers for value in op.inputs]
        if blame.phase == "forward" and blame.tape.readable and self._unfold(blame, operands):
            explain_values(blame)
            explain_refusal(blame)

    def wants(self, blame: Blame) -> bool:
        """A guarded call's own replay says more than its node does."""
        return not (isinstance(blame.red, Op) and blame.red in self.guests)

    def end_backward(self, watched: BackwardPass, blame: Blame | None) -> BaseException | None:
        error = super().end_backward(watched, blame)
        bad_loss, self._bad_loss = self._bad_loss, None
        if bad_loss is not None and not (self.trained_guest and self.trained_guest.failed):
            error = super().take_nonfinite(bad_loss, None) or error
        self._share_failure()
        return error

    def guest_behind(self, origin: Op | Value | None) -> Guest | None:
        recorder = self._recorder()
        if recorder is None or not isinstance(origin, Value) or not OUTSIDE < origin.op < len(recorder.tape.ops):
            return None
        return self.guests.get(recorder.tape.ops[origin.op])

    def _ending(self, watched: BackwardPass, blame: Blame | None) -> Ending:
        ending = super()._ending(watched, blame)
        if self.trained_guest is not None and ending.blamed is not None:
            check, blame = ending.blamed
            ending.blamed = self.trained_guest if check is self.check else check, self._bad_loss or blame
        return ending

    def explained(self, blame: Blame) -> Blame:
        """The blame for a value, once the guests that it came from have been replayed."""
        escaped = [stop for stop in blame.path[-1:] if isinstance(stop, Value)]
        if self.check.presumed is None and self._unfold(blame, escaped):
            message, blame = blame.message, judge(blame.tape, escaped, "", None) or blame
            blame.message = message
        if sinks.get(blame.tape) is self and (guest := self.guest_behind(blame.red)) and guest.why_folded:
            blame.notes.append(guest.why_folded)
        return blame

    def _unfold(self, blame: Blame, values: Sequence[Value]) -> bool:
        recorder = self._recorder()
        if recorder is None or recorder.tape is not blame.tape or not self.guests:
            return False
        return unfold_behind(recorder, self.guests, values)

    def _share_failure(self) -> None:
        for guest in self.guests.values() if self.check.failed else ():
            guest.check.failed |= guest.check.is_a_node
