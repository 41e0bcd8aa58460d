"""Trace mode: record the real call, and report what its tape shows, forward and backward."""

import weakref
from typing import Any

from torch import nn

from fxdebug import faults
from fxdebug.blame.blame import Blame
from fxdebug.blame.exception import is_failure
from fxdebug.blame.gradient import blame_received
from fxdebug.blame.output import close_output
from fxdebug.capture import context
from fxdebug.capture.backward.hooks import BackwardPass, is_scaled
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Tape
from fxdebug.checking import policy, publish
from fxdebug.checking.errors import is_reported
from fxdebug.checking.invocation import Invocation
from fxdebug.checking.ledger import Check
from fxdebug.checking.policy import Ending
from fxdebug.checking.recording import Sink, blame_for, close_recording, open_recording, sinks
from fxdebug.interrupts import ensuring
from fxdebug.tensors import screen

_MAX_SPENT = 8  # backward passes


def run(check: Check, invocation: Invocation) -> Any:
    recorder = Recorder()
    try:
        open_recording(recorder, invocation, check.ledger.options, Reporter(check))
    except Exception as fault:
        faults.contain(fault, "start recording")
        return invocation.run()
    try:
        with context.recording(recorder, check.ledger.options.out_dir):
            result = recorder.run(invocation.call, invocation.module, invocation.args, invocation.kwargs)
        to_raise = _judge_output(recorder, result)
        close_recording(recorder)
    except BaseException as error:
        with ensuring(lambda: close_recording(recorder)):
            report_exception(recorder, error)
        raise
    if to_raise is not None:
        raise to_raise
    return result


def _judge_output(recorder: Recorder, result: Any) -> BaseException | None:
    try:
        blame = close_output(recorder, result)
        return None if blame is None else sinks[recorder.tape].take_nonfinite(blame, result)
    except Exception as fault:
        faults.contain(fault, "judge this call's output")
        return None


def report_exception(recorder: Recorder, error: BaseException) -> None:
    if is_failure(error) and not is_reported(error):
        with faults.contained("find the failing node"):
            blame = blame_for(recorder, error)
            sinks[blame.tape].take_exception(blame, error)


class Reporter(Sink):
    """The sink of a checked call's tape."""

    def __init__(self, check: Check) -> None:
        self.check = check

    def take_nonfinite(self, blame: Blame, results: Any) -> BaseException | None:
        return policy.end_forward(self.check, self.traced_back(blame), results)

    def take_exception(self, blame: Blame, error: BaseException) -> None:
        publish.report_failure(self.check, blame, error)

    def end_backward(self, watched: BackwardPass, blame: Blame | None) -> BaseException | None:
        error = policy.end_backward(_ending(watched, blame))
        if not watched.call.retains_graph:
            self._retire_old_tapes(watched.tapes)
        return error

    def _retire_old_tapes(self, just_spent: list[Tape]) -> None:
        """A running total of losses keeps every step's graph, and so its tapes. Empty all but the last few."""
        spent = self.check.ledger.spent
        spent.append(list(map(weakref.ref, just_spent)))
        if len(spent) <= _MAX_SPENT:
            return
        for ref in spent.popleft():
            tape = ref()
            if tape is not None and not tape.is_recording:
                sinks.pop(tape)
                tape.retire()


def _ending(watched: BackwardPass, blame: Blame | None) -> Ending:
    checks = {tape: sink.check for tape in watched.tapes if isinstance(sink := sinks.get(tape), Reporter)}
    modules = {tape: _top_modules(tape) for tape in checks}
    ending = Ending(list(checks.values()), [m for top in modules.values() for m in top], watched.call.accumulates)
    if blame is not None:
        ending.blamed = checks[blame.tape], blame
        # Its `.grad` may not show it: under FSDP the bad elements may all land in other ranks' shards.
        ending.reaches_a_parameter = blame.leaf is not None and blame.leaf.is_parameter
    if ending.is_reduced and not ending.reaches_a_parameter:
        _look_for_received(ending, checks, modules)
    if ending.blamed is not None or watched.is_silent:
        ending.is_finite, ending.is_scaled = False, is_scaled(watched.nodes)
    return ending


def _look_for_received(ending: Ending, checks: dict[Tape, Check], modules: dict[Tape, list[nn.Module]]) -> None:
    """What the reduction brings passes none of our hooks, and shows only in `.grad`."""
    for tape, check in checks.items():
        bad = screen.first_bad_gradient([p for module in modules[tape] for p in module.parameters()])
        if bad is not None:
            ending.reaches_a_parameter = True
            ending.blamed = ending.blamed or (check, blame_received(tape, *bad))
            return


def _top_modules(tape: Tape) -> list[nn.Module]:
    trees = [tape.main] if tape.main else tape.trees
    return [module for tree in trees if (module := tree.root()) is not None]
