"""The sink of a checked tape: it hands each blame to the policy."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from fxdebug.blame.blame import Blame
from fxdebug.blame.exception import is_failure
from fxdebug.blame.gradient import blame_received
from fxdebug.calls.errors import is_reported
from fxdebug.calls.recording import Sink, blame_for, sinks
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Tape
from fxdebug.job.model import Check
from fxdebug.reporting import policy, publish
from fxdebug.reporting.policy import Ending
from fxdebug.safety import faults
from fxdebug.tensors import screen

_MAX_SPENT = 8  # backward passes


def report_exception(recorder: Recorder, error: BaseException) -> None:
    if is_failure(error) and not is_reported(error):
        with faults.contained("find the failing node"):
            blame = blame_for(recorder, error)
            sinks[blame.tape].take_exception(blame, error)


class Reporter(Sink):
    is_spent = False  # the recorded code has run a backward pass that freed the graph

    def __init__(self, check: Check) -> None:
        self.check = check

    def prepare(self, tape: Tape) -> None:
        tape.is_screened, tape.is_measured = self.check.presumed is None, self.check.is_measured
        tape.reads_at_once = self.check.reads_at_once

    def take_nonfinite(self, blame: Blame, results: Any) -> BaseException | None:
        return policy.end_forward(self.check, self.traced_back(blame), results)

    def take_exception(self, blame: Blame, error: BaseException) -> None:
        publish.report_failure(self.check, blame, error)

    def end_backward(self, watched: BackwardPass, blame: Blame | None) -> BaseException | None:
        error = policy.end_backward(self._ending(watched, blame))
        if not watched.call.retains_graph:
            self._retire_old_tapes(watched.tapes)
        return error

    def end_step(self, call: EngineCall) -> None:
        self.is_spent = call.accumulates and not call.retains_graph

    def _ending(self, watched: BackwardPass, blame: Blame | None) -> Ending:
        checks = checks_of(watched.tapes)
        modules = {tape: tape.models() for tape in checks}
        ending = Ending(list(checks.values()), [m for top in modules.values() for m in top], watched.call.accumulates)
        if blame is not None:
            ending.blamed = checks.get(blame.tape, self.check), blame
        is_in_a_parameter = blame is not None and blame.leaf is not None and blame.leaf.is_parameter
        if ending.is_reduced and not is_in_a_parameter:
            _look_for_received(ending, checks, modules)
        if ending.blamed is not None or watched.is_silent or watched.is_routine:
            ending.note_nonfinite(watched)
        return ending

    def _retire_old_tapes(self, just_spent: Sequence[Tape]) -> None:
        """A running total of losses keeps every step's graph, and so its tapes. Empty all but the last few."""
        spent = self.check.ledger.spent
        spent.append(list(map(weakref.ref, just_spent)))
        if len(spent) <= _MAX_SPENT:
            return
        for ref in spent.popleft():
            tape = ref()
            if tape is not None and not (tape.is_recording or tape.is_cited):
                sinks.pop(tape)
                tape.retire()


def checks_of(tapes: Sequence[Tape]) -> dict[Tape, Check]:
    """Those of the tapes that are checked, which a dry run's is not."""
    return {tape: sink.check for tape in tapes if isinstance(sink := sinks.get(tape), Reporter)}


def _look_for_received(ending: Ending, checks: dict[Tape, Check], modules: dict[Tape, list[nn.Module]]) -> None:
    """What the reduction brings passes none of our hooks, and shows only in `.grad`."""
    for tape, check in checks.items():
        _, bad = screen.read_gradients([p for module in modules[tape] for p in module.parameters()])
        if bad is not None:
            ending.blamed = ending.blamed or (check, blame_received(tape, *bad))
            return
