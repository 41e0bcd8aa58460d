"""A backward pass through checked calls: running it watched, and handing on what each mode saw."""

import functools
import operator
from typing import Any

from fxdebug.blame.blame import Blame
from fxdebug.blame.exception import is_failure
from fxdebug.blame.gradient import INNER, blame_gradients, gradients_of
from fxdebug.calls import ranks
from fxdebug.calls.errors import is_reported
from fxdebug.calls.recording import handlers
from fxdebug.capture import context
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.checking import backward_errors, lagging_pass, losses
from fxdebug.checking.step_recorders import StepRecorder
from fxdebug.guard.backward import Guards
from fxdebug.job.check import Check
from fxdebug.job.job import Job, latest_step
from fxdebug.job.observer import Backward
from fxdebug.job.trained_models import PassedCall
from fxdebug.reporting import policy, refused_backward
from fxdebug.reporting.reporter import checks_of
from fxdebug.safety import faults
from fxdebug.safety.gc_pause import call_without_collector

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
    lagging = lagging_pass.lagging_recorder(watched, guards)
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
        if recorder is not None and not losses.reads_the_loss_late(watched, guards):
            losses.judge_recorded_loss(recorder, watched)
        if guards is not None and guards.step is not None:
            guards.judge_loss(losses.unscaled_losses(watched))
        step = latest_step()
        watched.follows = not (step.has_overflowed_in_grad or _is_known(passed))
        outcome = _run_and_judge(watched, guards, lagging)
        if passed and recorder is None and not any(map(_has_failed, passed)):
            losses.judge_unrecorded_loss(step)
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
            losses.add_to_the_step(watched, passed)
        if ranks.has_peers() and policy.raises([call.check for call in passed]):
            ranks.say_that_it_raises([module for call in passed for module in call.modules])
    except Exception as fault:
        faults.contain(fault, "note the loss")
    return passed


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
        if lagging is not None and not lagging_pass.has_gone_well(watched, guards, result):
            lagging_pass.catch_up(lagging, watched)
        elif guards is not None and losses.reads_the_loss_late(watched, guards):
            losses.judge_loss_late(watched, guards, result)
        return result, _judge_gradients(watched, guards, result)
    except Exception as error:
        if lagging is not None and lagging.backlog is not None:
            lagging_pass.catch_up(lagging, watched)
        if refused_backward.is_refusal(error):  # no node has failed
            if guards is not None:
                guards.uncount()
        elif is_failure(error) and not is_reported(error):
            with faults.contained("find the failing node"):
                backward_errors.on_exception(watched, guards, error)
        raise


def _judge_gradients(watched: BackwardPass, guards: Guards | None, result: Any) -> BaseException | None:
    """Report a bad gradient, and return what to raise."""
    try:
        blame = backward_errors.if_wanted(blame_gradients(watched, result)) if watched.tapes else None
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


def _let_go(watched: BackwardPass, guards: Guards | None) -> None:
    if guards is not None:
        guards.release()
    watched.detach()
