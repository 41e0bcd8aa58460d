"""The handler of a program's step, in which each guarded or separately checked call is one node."""

import weakref
from collections.abc import Sequence
from typing import Any

from fxdebug.blame.blame import Blame
from fxdebug.blame.graph_cuts import explain_refusal
from fxdebug.blame.offending_values import explain_values
from fxdebug.blame.output import judge
from fxdebug.calls.recording import handlers
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.job.check import Check
from fxdebug.program.bad_outputs import BadOutput
from fxdebug.program.folded_calls import FoldedCall, unfold_behind
from fxdebug.program.unread_call import UnreadCall
from fxdebug.reporting.policy import BackwardResult, Blamed
from fxdebug.reporting.reporter import Reporter


class StepReporter(Reporter):
    unread: UnreadCall | None = None
    is_kept = False  # with its calls, though its tape has ended
    _bad_loss: Blame | None = None

    def __init__(self, check: Check, recorder: Recorder) -> None:
        super().__init__(check)
        self.folded: dict[Op, FoldedCall] = {}
        self.bad_outputs: list[BadOutput] = []  # which the caller may yet mask
        self.separate_check: Check | None = None  # one with the user's own options, whose result has a gradient
        self._recorder = weakref.ref(recorder)  # which holds the tape

    @property
    def has_an_unread_call(self) -> bool:  # type: ignore[override]
        return self.unread is not None

    def move_to(self, host: Recorder) -> None:
        """Let another recorder stand for the one that is leaving this tape, so that calls can still be unfolded."""
        self._recorder = weakref.ref(host)
        self.is_kept = True

    def let_go(self) -> None:
        self.unread = None
        for folded in self.folded.values():
            folded.let_go()

    def mark_failed(self) -> None:
        super().mark_failed()
        self._share_failure()

    def blame_unread_call(self, error: Exception) -> Blame | None:
        unread, self.unread, recorder = self.unread, None, self._recorder()
        return None if unread is None or recorder is None else unread.blame_failed_kernel(recorder, error)

    def take_nonfinite(self, blame: Blame, results: Any) -> BaseException | None:
        if any(folded.check.failed for folded in self.folded.values()):
            self.check.mark_failed()
        if results is not None and self.separate_check is not None and not self.check.failed:
            self._bad_loss = self.explained(blame)  # whether that check raises depends on the gradients
            return None
        error = super().take_nonfinite(blame if self.check.failed else self.explained(blame), results)
        self._share_failure()
        return error

    def take_exception(self, blame: Blame, error: BaseException) -> None:
        self.look_behind(blame)
        super().take_exception(blame, error)

    def look_behind(self, blame: Blame) -> None:
        """Put the replays of the folded calls that led to an exception in their places."""
        readers = [op for op in (blame.red, *blame.reads.ops) if isinstance(op, Op)]
        operands = [value for op in readers for value in op.inputs]
        if blame.phase == "forward" and blame.tape.readable and self._unfold(blame, operands):
            explain_values(blame)
            explain_refusal(blame)

    def wants(self, blame: Blame) -> bool:
        """False for the node of a guarded call, whose own replay says more."""
        return not (isinstance(blame.red, Op) and blame.red in self.folded)

    def end_backward(self, watched: BackwardPass, blame: Blame | None) -> BaseException | None:
        error = super().end_backward(watched, blame)
        bad_loss, self._bad_loss = self._bad_loss, None
        if bad_loss is not None and not (self.separate_check and self.separate_check.failed):
            error = super().take_nonfinite(bad_loss, None) or error
        self._share_failure()
        return error

    def folded_behind(self, origin: Op | Value | None) -> FoldedCall | None:
        """The folded call that returned this value, if one did."""
        recorder = self._recorder()
        if recorder is None or not isinstance(origin, Value) or not OUTSIDE < origin.op < len(recorder.tape.ops):
            return None
        return self.folded.get(recorder.tape.ops[origin.op])

    def drop_outputs_from(self, origin: Op | Value | None) -> None:
        """Forget the bad outputs with this origin, which another report explains."""
        self.bad_outputs = [one for one in self.bad_outputs if not any(origin in value.faults for value in one.bad)]

    def _backward_result(self, watched: BackwardPass, blame: Blame | None) -> BackwardResult:
        result = super()._backward_result(watched, blame)
        if self.separate_check is not None and result.blamed is not None:
            check, blame = result.blamed
            if check is self.check:
                check = self.separate_check
            result.blamed = Blamed(check, self._bad_loss or blame)
        return result

    def explained(self, blame: Blame) -> Blame:
        """The blame for a value, once the folded calls that it came from have been replayed."""
        origin = handlers.get(blame.tape)
        if origin is not self and isinstance(origin, StepReporter) and origin.is_kept:
            return origin.explained(blame)
        escaped = [stop for stop in blame.path[-1:] if isinstance(stop, Value)]
        if self.check.presumed_repeat is None and self._unfold(blame, escaped):
            message, bad_results = blame.message, blame.bad_results
            blame = judge(blame.tape, escaped, "", None) or blame
            blame.message, blame.bad_results = message, bad_results
        if handlers.get(blame.tape) is self and (folded := self.folded_behind(blame.red)) and folded.why_folded:
            blame.notes.append(folded.why_folded)
        return blame

    def _unfold(self, blame: Blame, values: Sequence[Value]) -> bool:
        recorder = self._recorder()
        if recorder is None or recorder.tape is not blame.tape or not self.folded:
            return False
        return unfold_behind(recorder, self.folded, values)

    def _share_failure(self) -> None:
        for folded in self.folded.values():
            if self.check.failed and folded.check.is_folded:
                folded.check.mark_failed()
