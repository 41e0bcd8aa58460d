"""Judging the output of each call in a program's step. `host` is the recorder whose tape holds the step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.blame.harmless_metrics import metric_slots
from fxdebug.blame.output import bad_results, judge, read_results
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Taint, Value
from fxdebug.guard.doubtful_results import doubtful_results
from fxdebug.job.check import Check
from fxdebug.program.bad_outputs import BadOutput, Verdict, bad_output
from fxdebug.program.folded_calls import FoldedCall, unfold
from fxdebug.program.step_reporter import StepReporter
from fxdebug.program.unread_call import UnreadCall, unread
from fxdebug.safety import faults
from fxdebug.tensors.containers import outputs_of


def judge_call(
    host: Recorder, reporter: StepReporter, check: Check, result: Any, is_inline: bool
) -> BaseException | None:
    """Screen the output of a call that has just returned. Returns what to raise."""
    tensors, folded = outputs_of(result), None
    if not is_inline and host.tape.ops:
        folded = reporter.folded[host.tape.ops[-1]] = FoldedCall(check, host.tape.ops[-1])
        if not check.is_folded:  # it has judged its own output
            if check.options.on_nonfinite != "warn" and any(tensor.requires_grad for tensor in tensors):
                reporter.separate_check = reporter.separate_check or check
            return None
    metrics, call = metric_slots(tensors, check.model), check.guarded_call
    if folded is not None and call is not None:
        reporter.unread = unread(host, folded, call, metrics)
        if reporter.unread is not None:
            folded.keep(call)
            return None
    results = read_results(host, tensors)
    if folded is not None and call is not None:
        call.start.wait()
        folded.keep(call)
    judged = [value for slot, value in enumerate(results) if slot not in metrics]
    if not any(value.taint for value in judged):
        return None
    output = _doubtful_output(host, reporter, results, tensors, folded if call is not None else None)
    check.model.schedule.note_output(judged, are_meant=output is None)
    if output is None:
        return None
    if reporter.check.options.on_nonfinite == "raise" or reporter.check.presumed_repeat:
        return _report(host, reporter, output, result)
    reporter.bad_outputs.append(output)
    return None


def judge_late(host: Recorder, reporter: StepReporter, waiting: UnreadCall) -> None:
    """Judge the output of a call that was left unread, once its screens have come."""
    reporter.unread = None
    if not any(value.taint for value in waiting.results):
        return
    with faults.contained("judge this call's output"), compat.no_torch_function():
        output = bad_output(host.tape, waiting.results, waiting.end)
        waiting.folded.check.model.schedule.note_output(waiting.results, are_meant=output is None)
        if output is not None and not reporter.has_run_backward:
            waiting.folded.keep(waiting.call)
            reporter.bad_outputs.append(output)


def judge_open(host: Recorder, reporter: StepReporter, *, is_last_word: bool) -> None:
    """Report the bad outputs that count by now, and keep those that the caller may yet mask."""
    outputs, reporter.bad_outputs = reporter.bad_outputs, []
    with compat.no_torch_function():
        host.values.tracker.settle()
        if reporter.has_run_backward:  # the loss has had the last word
            return
        for output in outputs:
            verdict = output.verdict(is_last_word=is_last_word)
            if verdict is Verdict.OPEN:
                reporter.bad_outputs.append(output)
            elif verdict is Verdict.COUNTS:
                _report(host, reporter, output, None)


def _doubtful_output(
    host: Recorder, reporter: StepReporter, results: list[Value], tensors: list[Tensor], folded: FoldedCall | None
) -> BadOutput | None:
    """The output, if it may be a failure. A folded call with +inf is replayed at once, to see if that is a mask."""
    if folded is not None:
        found = {slot: value.taint.bounds for slot, value in enumerate(results) if isinstance(value.taint, Taint)}
        model = folded.check.model
        folded.doubtful = [one for one in doubtful_results(tensors, found, model) if one not in model.guard.meant]
        if not folded.doubtful:
            return None
        if any(one.flag == "inf" for one in folded.doubtful) and _are_meant(host, reporter, results, folded):
            return None
    return bad_output(host.tape, results, len(host.tape.ops))


def _are_meant(host: Recorder, reporter: StepReporter, results: Sequence[Value], folded: FoldedCall | None) -> bool:
    """Whether the replay of the node that gave these results finds no failure in them."""
    if folded is None or reporter.check.presumed_repeat or reporter.check.failed:
        return False
    if not unfold(host, folded) or bad_results(host.tape, results):
        return False
    folded.check.model.schedule.trace_for_a_while("its output has held a harmless NaN or inf")
    if not folded.check.plan.is_automatic:
        folded.check.model.guard.meant.update(folded.doubtful)
    return True


def _report(host: Recorder, reporter: StepReporter, output: BadOutput, result: Any) -> BaseException | None:
    if _are_meant(host, reporter, output.results, reporter.folded_behind(output.bad[0])):
        return None
    blame = judge(host.tape, output.bad, "the model's output", None)
    return None if blame is None else reporter.take_nonfinite(blame, result)
