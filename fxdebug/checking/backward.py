"""A backward pass through checked calls: running it watched, and handing on what each mode saw."""

import functools
import math
import operator
import sys
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.device import blame_kernel, failed_kernel
from fxdebug.blame.exception import causes, is_failure
from fxdebug.blame.gradient import INNER, blame_backward_exception, blame_gradients, gradients_of
from fxdebug.blame.old_graphs import FREED
from fxdebug.blame.output import read_results
from fxdebug.calls import ranks
from fxdebug.calls.errors import is_reported
from fxdebug.calls.recording import handlers, judge_loss
from fxdebug.capture import context, stacks
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.backward.scale import scale_of
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.checking.step_recorders import StepRecorder
from fxdebug.guard.backward import Guards
from fxdebug.job import history
from fxdebug.job.check import Check
from fxdebug.job.job import Job, latest_step, open_step
from fxdebug.job.observer import Backward
from fxdebug.job.step import Step
from fxdebug.job.trained_models import PassedCall
from fxdebug.reporting import policy, publish, refused_backward, unrecorded_loss
from fxdebug.reporting.reporter import checks_of
from fxdebug.safety import device_errors, faults
from fxdebug.safety.gc_pause import call_without_collector
from fxdebug.tensors import screen

Outcome = tuple[Any, BaseException | None]  # the engine's result, and what to raise

_has_failed, _presumed_repeat = map(operator.attrgetter, ("check.failed", "check.presumed_repeat"))


def run(call: EngineCall) -> Any:
    """Run a `backward` or `grad`, and report what goes wrong in it."""
    try:
        result = _run(call)
    except RuntimeError as error:
        refused_backward.report(call, error)
        raise
    if call.accumulates:
        Job.current.loop.calls_since_backward.clear()
    return result


def _run(call: EngineCall) -> Any:
    watched = guards = None
    try:
        watched = BackwardPass(call)
        guards = call_without_collector(Guards.find, watched)  # it makes a few objects for each node of the loss
        watched.find_tapes(handlers)
    except Exception as fault:
        faults.contain(fault, "watch this backward pass")
    if watched is None:
        return call.run()
    lagging = _lagging_recorder(watched, guards)
    recorder = None if lagging else _recorder_of_the_step(call)
    if not (watched.tapes or guards):
        if recorder is None or not recorder.tape.trees or not call.accumulates:
            return call.run()
        watched.tapes = [recorder.tape]  # no graph leads from the loss to the models, but it is their step
    try:
        result, error = _run_observed(watched, guards, recorder, lagging)
        _let_go(watched, guards)
    except BaseException:  # as in `ensuring`
        _let_go(watched, guards)
        raise
    if lagging is not None and lagging.backlog is not None:
        lagging.backlog.is_over = True
    elif (recorder := recorder or lagging) is not None:
        handlers[recorder.tape].end_step(call)
    if error is not None:
        raise error
    return result


def _lagging_recorder(watched: BackwardPass, guards: Guards | None) -> ActiveRecorder | None:
    """The program's recorder, if its tape can go on lagging behind this pass. Otherwise that catches up."""
    recorder, call = thread.recorder, watched.call
    if recorder is None or recorder.backlog is None:
        return None
    is_the_last = call.accumulates and not (call.retains_graph or call.creates_graph)
    if is_the_last and guards is not None and not watched.tapes and recorder.backlog.awaits_backward:
        return recorder
    with faults.contained("watch this backward pass"):
        recorder.catch_up()
        watched.find_tapes(handlers)
    return None


def _catch_up(recorder: ActiveRecorder, watched: BackwardPass) -> None:
    """Record the step after all, now that its backward pass has met something. The hooks were on all along."""
    with faults.contained("watch this backward pass"):
        recorder.catch_up()
        watched.find_tapes(handlers)
        recorder.tape.losses = read_results(recorder, watched.call.losses)
        handlers[recorder.tape].has_run_backward = True


def _run_observed(
    watched: BackwardPass, guards: Guards | None, recorder: ActiveRecorder | None, lagging: ActiveRecorder | None
) -> Outcome:
    """Judge the loss, run the pass and judge the gradients. If the pass trains, tell the job's observers."""
    call, passed = watched.call, list[PassedCall]()
    if watched.outer is None and thread.preserved is None:  # it is the job's own: not nested, nor in a dry run
        if call.accumulates:
            passed = _note_training(watched, guards, lagging)
        else:
            latest_step().has_overflowed_in_grad = False
    if call.creates_graph:
        _keep_traced(watched, guards)
    try:
        if recorder is not None and not _reads_the_loss_late(watched, guards):
            _judge_recorded_loss(recorder, watched)
        if guards is not None and guards.step is not None:
            guards.judge_loss(_unscaled_losses(watched))
        step = latest_step()
        watched.follows = not (step.has_overflowed_in_grad or _is_known(passed))
        outcome = _run_and_judge(watched, guards, lagging)
        if passed and recorder is None and not any(map(_has_failed, passed)):
            _judge_unrecorded_loss(step)
        return outcome
    finally:
        if passed:
            gradients = functools.partial(gradients_of, watched)
            Job.current.observers.backward_ended(Backward(passed, call, watched.roots, gradients))


def _is_known(passed: list[PassedCall]) -> bool:
    """Whether the pass can find nothing but what has had its report."""
    return (any(map(_has_failed, passed)) or any(map(_presumed_repeat, passed))) and not ranks.has_peers()


def _note_training(watched: BackwardPass, guards: Guards | None, lagging: ActiveRecorder | None) -> list[PassedCall]:
    """Add the pass's losses and calls to the training step. Returns those calls."""
    passed = []
    try:
        if watched.tapes:
            passed += [PassedCall(check, tape.models(), tape) for tape, check in checks_of(watched.tapes).items()]
        elif isinstance(lagging, StepRecorder) and guards is not None:
            passed.append(PassedCall(lagging.reporter.check, guards.modules, None))
        if guards is not None:
            passed += guards.passed
        if passed:
            _add_to_the_step(watched, passed)
        if ranks.has_peers() and policy.raises([call.check for call in passed]):
            ranks.say_that_it_raises([module for call in passed for module in call.modules])
    except Exception as fault:
        faults.contain(fault, "note the loss")
    return passed


def _add_to_the_step(watched: BackwardPass, passed: list[PassedCall]) -> None:
    step = open_step()
    step.backward_line = stacks.nearest_user_frame(sys._getframe(6))  # past our own frames
    with compat.no_torch_function():
        scale = scale_of(watched.roots)
        for loss in watched.call.losses:
            step.add_loss(loss, scale, watched.multipliers)
    step.trained.add(passed, Job.current.latest_tapes)
    for call in reversed(passed):
        if call.tape is not None and call.tape.is_measured:
            step.peaks |= history.peaks_of(call.tape)


def _judge_recorded_loss(recorder: ActiveRecorder, watched: BackwardPass) -> None:
    if losses := _unscaled_losses(watched):
        judge_loss(recorder, losses)
    handlers[recorder.tape].has_run_backward = True


def _reads_the_loss_late(watched: BackwardPass, guards: Guards | None) -> bool:
    """Whether the step's one read of the device is that of its gradients."""
    recorder = thread.recorder
    if recorder is None or recorder.backlog is not None or guards is None or not watched.call.accumulates:
        return False
    return handlers[recorder.tape].has_an_unread_call


def _judge_loss_late(watched: BackwardPass, guards: Guards, result: Any) -> None:
    """Read the gradients, and with them every screen of the step. The loss is still judged before them."""
    recorder = thread.recorder
    assert recorder is not None
    with faults.contained("judge the loss"), compat.no_torch_function():
        recorder.values.tracker.queue.send_along()
        watched.send_along()
        guards.first_bad(result)
        recorder.values.tracker.settle()
        recorder.tape.losses = list(map(recorder.value_of, watched.call.losses))
    handlers[recorder.tape].has_run_backward = True
    if any(loss.taint for loss in recorder.tape.losses) or not math.isfinite(latest_step().latest_loss()):
        _judge_recorded_loss(recorder, watched)


def _unscaled_losses(watched: BackwardPass) -> list[Tensor]:
    """The losses to judge. A GradScaler's was judged before, and a scale by hand may overflow a float16 one."""
    if scale_of(watched.nodes) is not None:
        return []
    with compat.no_torch_function():
        losses = watched.call.losses
        narrow = [loss for loss in losses if watched.multipliers and loss.dtype is torch.float16]
    flags = [bounds.flag for bounds in screen.read_nonfinite(narrow).values()]
    return [] if flags and "nan" not in flags and watched.scale is not None else losses


def _keep_traced(watched: BackwardPass, guards: Guards | None) -> None:
    """Stop guarding the pass's models, since a replay can't repeat a second backward pass through the first."""
    for check in _checks(watched, guards):
        for schedule in check.schedules():
            schedule.keep_traced("its gradients are differentiated again")


def _checks(watched: BackwardPass, guards: Guards | None) -> list[Check]:
    checks = list(checks_of(watched.tapes).values())
    if guards is not None:
        checks += guards.checks
    return checks


def _judge_unrecorded_loss(step: Step) -> None:
    """Report a non-finite loss whose gradients were finite or will be skipped. A job survives it, so none raises."""
    loss = step.latest_loss()
    if math.isfinite(loss):
        return
    with faults.contained("judge the loss"):
        trained = step.trained.latest_first()[0]
        message = f"the loss is {'NaN' if math.isnan(loss) else loss}"
        blame = Blame(trained.tape(), "nonfinite", "forward", None, message, is_in_unrecorded_loss=True)
        publish.report_nonfinite(trained.check, blame, may_raise=False)


def _recorder_of_the_step(call: EngineCall) -> ActiveRecorder | None:
    """The running recorder, if this pass ends a step of its code. Inside a forward, `grad` is an op like any other."""
    recorder = thread.recorder
    if recorder is None:
        return None
    is_in_the_block_itself = recorder.tape.is_block and recorder.scope is recorder.tape.root
    return recorder if call.accumulates or is_in_the_block_itself else None


def _run_and_judge(watched: BackwardPass, guards: Guards | None, lagging: ActiveRecorder | None) -> Outcome:
    """Run the engine with our hooks on. The device's own error may come from the engine or from our read."""
    try:
        if watched.tapes or lagging:
            call_without_collector(watched.attach)
        elif guards is not None:
            guards.watch_the_loss()
    except Exception as fault:
        faults.contain(fault, "watch this backward pass")
    try:
        # A module that a checkpoint or a hook calls is no part of the recording.
        result = watched.call.run() if thread.recorder is None else context.call_natively(watched.call.run)
        if lagging is not None and not _has_gone_well(watched, guards, result):
            _catch_up(lagging, watched)
        elif guards is not None and _reads_the_loss_late(watched, guards):
            _judge_loss_late(watched, guards, result)
        return result, _judge_gradients(watched, guards, result)
    except Exception as error:
        if lagging is not None and lagging.backlog is not None:
            if FREED in error_text(error):
                with faults.contained("watch this backward pass"):
                    lagging.record_the_step_before()
            _catch_up(lagging, watched)
        if refused_backward.is_refusal(error):  # no node has failed
            if guards is not None:
                guards.uncount()
        elif is_failure(error) and not is_reported(error):
            with faults.contained("find the failing node"):
                _on_exception(watched, guards, error)
        raise


def _has_gone_well(watched: BackwardPass, guards: Guards | None, result: Any) -> bool:
    try:
        return guards is not None and not watched.has_met_nonfinite and guards.first_bad(result) is None
    except Exception as fault:
        faults.contain(fault, "judge the gradients")
        return False


def _on_exception(watched: BackwardPass, guards: Guards | None, error: Exception) -> None:
    if (lost := failed_kernel(causes(error))) is not None:
        if watched.outer is None:
            _on_failed_kernel(watched, guards, error, lost)
        return
    blame = _if_wanted(blame_backward_exception(watched, error)) if watched.tapes else None
    is_placed = blame is not None and blame.red is not None and not blame.is_in_unrecorded_loss
    if not is_placed and guards is not None and watched.outer is None:
        blamed = guards.explain_exception(error)
        may_be_in_the_loss = blame is not None and blame.is_in_unrecorded_loss
        if blamed is not None and (blamed.blame.red is not None or not may_be_in_the_loss):
            publish.report_failure(*blamed, error)
            return
    if blame is None:
        return
    blame.error_id = id(error)
    if watched.outer is not None:
        watched.outer.metadata[INNER] = blame
    elif thread.recorder is not None and not thread.recorder.is_between_calls:
        handlers[thread.recorder.tape].held = blame
    else:
        handlers[blame.tape].take_exception(blame, error)


def _on_failed_kernel(watched: BackwardPass, guards: Guards | None, error: Exception, lost: BaseException) -> None:
    """Report a kernel that failed after the forward passes, or in one that was left unread."""
    recorder = thread.recorder
    if recorder is not None and (handler := handlers[recorder.tape]).has_an_unread_call:
        blame = handler.blame_unread_call(error)
        if blame is None:
            blame = Blame(recorder.tape, "exception", "forward", None, error_text(error), type(error).__name__)
            blame_kernel(blame, lost, recorder.values.launches.open())
        handler.take_exception(blame, error)
        return
    if traced := checks_of(watched.tapes):
        tape, check = next(iter(traced.items()))
    elif guards is not None:
        check, tape = guards.bare()
    else:
        return
    blame = Blame(tape, "exception", "backward", None, error_text(error), type(error).__name__)
    blame_kernel(blame, lost, ())
    if not tape.losses and device_errors.is_assert(lost):
        unrecorded = [node for node in watched.nodes if node not in watched.owners.of]
        of_the_loss = [node for node in unrecorded if guards is None or not guards.is_inside(node)]
        unrecorded_loss.suspect_labels(blame, of_the_loss)
    publish.report_failure(check, blame, error)


def _judge_gradients(watched: BackwardPass, guards: Guards | None, result: Any) -> BaseException | None:
    """Report a bad gradient, and return what to raise."""
    try:
        blame = _if_wanted(blame_gradients(watched, result)) if watched.tapes else None
        if guards is None:
            return _end_traced(watched, blame)
        if not watched.tapes:
            return None if watched.outer is not None else _end_guarded(guards, result, None)
        return _end_both(watched, guards, result, blame)
    except Exception as fault:
        faults.contain(fault, "judge the gradients")
        return None


def _end_both(watched: BackwardPass, guards: Guards, result: Any, blame: Blame | None) -> BaseException | None:
    """End a pass through traced and guarded calls. Unless a tape has placed the failure, the guards go first."""
    judges = [functools.partial(_end_traced, watched, blame)]
    if watched.outer is None:
        judges.append(functools.partial(_end_guarded, guards, result, blame))
    if blame is None or blame.is_in_unrecorded_loss or blame.facts.get("on_arrival"):
        judges.reverse()
    first_error = None
    for judge in judges:
        _share_failure(_checks(watched, guards))
        error = judge()
        first_error = first_error or error
    return first_error


def _end_guarded(guards: Guards, returned: Any, traced: Blame | None) -> BaseException | None:
    result = guards.result(returned)
    if traced is not None and result.blamed is not None:
        blame = result.blamed.blame
        if blame.is_in_unrecorded_loss or blame.replayed:  # it wasn't born in the guarded calls
            result.blamed = None
    return policy.end_backward(result)


def _share_failure(checks: list[Check]) -> None:
    if any(check.failed for check in checks):
        for check in checks:
            check.mark_failed()


def _end_traced(watched: BackwardPass, blame: Blame | None) -> BaseException | None:
    if watched.outer is not None:  # only the outer pass knows whether it escapes
        if blame is not None:
            watched.outer.metadata[INNER] = blame
        return None
    is_an_op = thread.recorder is not None and _recorder_of_the_step(watched.call) is None
    if blame is not None and is_an_op:
        if blame.tape.is_recording:
            handlers[blame.tape].hold(blame)
        blame = None
    return handlers[watched.tapes[0]].end_backward(watched, blame)


def _if_wanted(blame: Blame | None) -> Blame | None:
    """The blame, unless nothing takes its tape's any more. A graph may reach into that of an old dry run."""
    return blame if blame is not None and blame.tape in handlers and handlers[blame.tape].wants(blame) else None


def _let_go(watched: BackwardPass, guards: Guards | None) -> None:
    if guards is not None:
        guards.release()
    watched.detach()
