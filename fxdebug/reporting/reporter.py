"""The handler of a checked tape: it hands each blame to the policy."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from fxdebug.blame.blame import Blame
from fxdebug.blame.exception import is_failure
from fxdebug.blame.gradient import blame_received
from fxdebug.calls.errors import is_reported
from fxdebug.calls.recording import FailureHandler, blame_for, handlers
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Tape
from fxdebug.job.check import Check
from fxdebug.reporting import policy, publish
from fxdebug.reporting.policy import BackwardResult, Blamed
from fxdebug.safety import faults
from fxdebug.tensors import screen

_KEPT_PASSES = 8


def report_exception(recorder: Recorder, error: BaseException) -> None:
    """Report the exception that has ended a recording, unless it has its report."""
    if is_failure(error) and not is_reported(error):
        with faults.contained("find the failing node"):
            blame = blame_for(recorder, error)
            handlers[blame.tape].take_exception(blame, error)


class Reporter(FailureHandler):
    has_freed_its_graph = False  # the recorded code has, with a backward pass

    def __init__(self, check: Check) -> None:
        self.check = check

    def prepare(self, tape: Tape) -> None:
        tape.is_screened = self.check.presumed_repeat is None
        tape.is_measured = self.check.plan.is_measured
        tape.reads_at_once = self.check.plan.reads_at_once

    def take_nonfinite(self, blame: Blame, results: Any) -> BaseException | None:
        error = policy.end_forward(self.check, self.traced_back(blame), results)
        origin = handlers.get(blame.tape)
        if self.check.failed and isinstance(origin, Reporter):  # a backward pass will go through its tape too
            origin.mark_failed()
        return error

    def mark_failed(self) -> None:
        self.check.mark_failed()

    def take_exception(self, blame: Blame, error: BaseException) -> None:
        publish.report_failure(self.check, blame, error)

    def end_backward(self, watched: BackwardPass, blame: Blame | None) -> BaseException | None:
        error = policy.end_backward(self._backward_result(watched, blame))
        if not watched.call.retains_graph:
            self._retire_old_tapes(watched.tapes)
        return error

    def end_step(self, call: EngineCall) -> None:
        self.has_freed_its_graph = call.accumulates and not call.retains_graph

    def _backward_result(self, watched: BackwardPass, blame: Blame | None) -> BackwardResult:
        checks = checks_of(watched.tapes)
        modules = {tape: tape.models() for tape in checks}
        result = BackwardResult(
            list(checks.values()), [m for top in modules.values() for m in top], watched.call.accumulates
        )
        if blame is not None:
            result.blamed = Blamed(checks.get(blame.tape, self.check), blame)
        is_in_a_parameter = blame is not None and blame.leaf is not None and blame.leaf.is_parameter
        if result.is_reduced and not is_in_a_parameter:
            _look_for_received(result, checks, modules)
        if result.blamed is not None or watched.is_silent or watched.is_routine:
            result.note_nonfinite(watched)
        return result

    def _retire_old_tapes(self, latest: Sequence[Tape]) -> None:
        """Empty the tapes of all but the last few passes. A running total of losses would keep every step's."""
        kept = self.check.model.old_tapes
        kept.append(list(map(weakref.ref, latest)))
        if len(kept) <= _KEPT_PASSES:
            return
        for ref in kept.popleft():
            tape = ref()
            if tape is not None and not (tape.is_recording or tape.is_cited):
                handlers.pop(tape)
                tape.retire()


def checks_of(tapes: Sequence[Tape]) -> dict[Tape, Check]:
    """The check of each tape that has one. A dry run's has none."""
    return {tape: handler.check for tape in tapes if isinstance(handler := handlers.get(tape), Reporter)}


def _look_for_received(result: BackwardResult, checks: dict[Tape, Check], modules: dict[Tape, list[nn.Module]]) -> None:
    """Look in `.grad` for a NaN that the reduction across ranks brought, since that passes none of our hooks."""
    for tape, check in checks.items():
        _, bad = screen.read_gradients([p for module in modules[tape] for p in module.parameters()])
        if bad is not None:
            result.blamed = result.blamed or Blamed(check, blame_received(tape, *bad))
            return
