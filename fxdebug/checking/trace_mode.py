"""Trace mode: record the real call, and report what its tape shows."""

from collections.abc import Callable
from typing import Any

from fxdebug.blame.harmless_metrics import metric_slots
from fxdebug.blame.output import blame_output
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.recording import close_recording, handlers, open_recording
from fxdebug.capture import context
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Tape
from fxdebug.checking.step_recorders import FunctionRecorder, inspect_if_due
from fxdebug.guard.replay_check import ReplayCheck
from fxdebug.job.check import Check
from fxdebug.job.job import Job
from fxdebug.job.observer import ReturnedCall
from fxdebug.reporting import refused_backward
from fxdebug.reporting.reporter import Reporter, report_exception
from fxdebug.safety import faults
from fxdebug.safety.interrupts import ensuring
from fxdebug.tensors.containers import outputs_of


def run(check: Check, invocation: Invocation) -> Any:
    """Make a traced call. This is its whole life, from the new tape to what is raised."""
    try:
        recorder = _open(check, invocation)
    except Exception as fault:
        faults.contain(fault, "start recording")
        return invocation.run()
    try:
        replay_check = ReplayCheck(recorder, check, invocation) if check.plan.checks_replay else None
        with context.recording(recorder, check.options.out_dir):
            result = recorder.run(invocation.call, invocation.module, invocation.args, invocation.kwargs)
        to_raise = _judge_output(recorder, check, invocation, result)
        if replay_check is not None:
            replay_check.finish(result)
        Job.current.observers.call_ended(ReturnedCall(check, invocation.root, recorder.tape))
        close_recording(recorder)
    except BaseException as error:
        with ensuring(lambda: close_recording(recorder)):
            report_exception(recorder, error)
        raise
    if to_raise is not None:
        raise to_raise
    return result


def _open(check: Check, invocation: Invocation) -> Recorder:
    recorder: Recorder
    if invocation.module is None:  # a function may hold a whole training loop
        recorder = FunctionRecorder(check, invocation)
    else:
        recorder = Recorder()
        open_recording(recorder, invocation, check.options, Reporter(check))
    inspect_if_due(recorder)
    return recorder


def _judge_output(recorder: Recorder, check: Check, invocation: Invocation, result: Any) -> BaseException | None:
    """Report a non-finite output that is a failure. Returns what to raise."""

    def keep_the_tape() -> Callable[[], Tape]:
        return lambda: recorder.tape

    try:
        blame = blame_output(recorder, result, check.model)
        if blame is None and recorder.tape.output is not None:
            metrics = metric_slots(outputs_of(result), check.model)  # a guard can tell these without a trace
            others = [value for slot, value in enumerate(recorder.tape.output.inputs) if slot not in metrics]
            check.model.schedule.note_output(others, are_meant=True)
            refused_backward.note_return(check, invocation, recorder.tape.output.inputs, keep_the_tape)
        return None if blame is None else handlers[recorder.tape].take_nonfinite(blame, result)
    except Exception as fault:
        faults.contain(fault, "judge this call's output")
        return None
