"""Trace mode: record the real call, and report what its tape shows."""

from typing import Any

from fxdebug.blame.metrics import metric_slots
from fxdebug.blame.output import close_output
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.recording import close_recording, open_recording, sinks
from fxdebug.capture import context
from fxdebug.capture.recorder import Recorder
from fxdebug.checking.step_recorders import FunctionRecorder
from fxdebug.guard.replay_check import Lesson
from fxdebug.job.model import Check
from fxdebug.lint.graphs import lint_tape
from fxdebug.reporting import refused_backward
from fxdebug.reporting.reporter import Reporter, report_exception
from fxdebug.safety import faults
from fxdebug.safety.interrupts import ensuring
from fxdebug.tensors.containers import outputs_of


def run(check: Check, invocation: Invocation) -> Any:
    try:
        recorder = _open(check, invocation)
    except Exception as fault:
        faults.contain(fault, "start recording")
        return invocation.run()
    try:
        lesson = Lesson(recorder, check, invocation) if check.is_studied else None
        with context.recording(recorder, check.ledger.options.out_dir):
            result = recorder.run(invocation.call, invocation.module, invocation.args, invocation.kwargs)
        to_raise = _judge_output(recorder, check, invocation, result)
        if lesson is not None:
            lesson.learn(result)
        if check.ledger.options.lint and not check.failed:
            lint_tape(check, recorder.tape)
        close_recording(recorder)
    except BaseException as error:
        with ensuring(lambda: close_recording(recorder)):
            report_exception(recorder, error)
        raise
    if to_raise is not None:
        raise to_raise
    return result


def _open(check: Check, invocation: Invocation) -> Recorder:
    """A function may hold a whole training loop."""
    if invocation.module is None:
        return FunctionRecorder(check, invocation)
    recorder = Recorder()
    open_recording(recorder, invocation, check.ledger.options, Reporter(check))
    return recorder


def _judge_output(recorder: Recorder, check: Check, invocation: Invocation, result: Any) -> BaseException | None:
    try:
        blame = close_output(recorder, result, check.ledger)
        if blame is None and recorder.tape.output is not None:
            metrics = metric_slots(outputs_of(result), check.ledger)  # a guard can tell these without a trace
            others = [value for slot, value in enumerate(recorder.tape.output.inputs) if slot not in metrics]
            check.ledger.pace.note_output(others, are_meant=True)
            refused_backward.note_return(check, invocation, recorder.tape.output.inputs, lambda: lambda: recorder.tape)
        return None if blame is None else sinks[recorder.tape].take_nonfinite(blame, result)
    except Exception as fault:
        faults.contain(fault, "judge this call's output")
        return None
