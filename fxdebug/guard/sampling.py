"""A guarded call that is recorded as well, for the history and the replay check. A failure is still the guard's."""

import functools
from typing import Any

from torch import nn

from fxdebug.blame.blame import Blame
from fxdebug.blame.output import blame_output
from fxdebug.calls.options import Options
from fxdebug.calls.recording import FailureHandler, close_recording, handlers, open_recording
from fxdebug.capture import context
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Tape
from fxdebug.guard.calls import GuardedCall
from fxdebug.guard.replay_check import ReplayCheck
from fxdebug.safety import faults
from fxdebug.safety.interrupts import ensuring


def run(call: GuardedCall) -> Any:
    invocation, recorder = call.start.invocation, Recorder()
    if invocation.module is None:  # a function's guard has to hear of the modules that it calls
        recorder.on_new_module = functools.partial(_add_module, call)
    tape = open_recording(recorder, invocation, Options(), _Measuring())

    def close() -> None:
        close_recording(recorder)
        handlers.pop(tape)

    with ensuring(close):
        replay_check = ReplayCheck(recorder, call.check, invocation)
        with context.recording(recorder, context.thread.out_dir):
            result = recorder.run(invocation.call, invocation.module, invocation.args, invocation.kwargs)
        replay_check.finish(result)
        with faults.contained("measure this call"):
            blame_output(recorder, result)
            call.tape = tape
            call.memory.only_parameters_are_leaves = False  # which its backward finds out anew
    return result


def _add_module(call: GuardedCall, module: nn.Module) -> None:
    with faults.contained("prepare a replay"), context.suspended():
        call.add_module(module)


class _Measuring(FailureHandler):
    """Has the tape measured, and leaves every failure to the guard."""

    def prepare(self, tape: Tape) -> None:
        tape.is_measured, tape.reads_at_once = True, False

    def wants(self, blame: Blame) -> bool:
        return False

    def take_nonfinite(self, blame: Blame, results: Any) -> None:
        pass

    def take_exception(self, blame: Blame, error: BaseException) -> None:
        pass

    def end_backward(self, watched: BackwardPass, blame: Blame | None) -> None:
        pass

    def end_step(self, call: EngineCall) -> None:
        pass
