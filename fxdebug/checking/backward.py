"""A backward pass through checked calls: running it watched, and handing on what each mode saw."""

import math
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.device import blame_kernel, failed_kernel
from fxdebug.blame.exception import causes, is_failure
from fxdebug.blame.gradient import INNER, blame_backward_exception, blame_gradients
from fxdebug.calls import ranks
from fxdebug.calls.errors import is_reported
from fxdebug.calls.recording import judge_loss, sinks
from fxdebug.capture import context
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.backward.scale import scale_of
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.guard.backward import Guards
from fxdebug.job.model import Check
from fxdebug.job.step import latest_step
from fxdebug.job.trained_models import Passed, note_backward, trained_in_this_step
from fxdebug.lint import first_steps
from fxdebug.reporting import policy, publish, refused_backward, unrecorded_loss
from fxdebug.reporting.reporter import checks_of
from fxdebug.safety import device_errors, faults
from fxdebug.tensors import screen


def run(call: EngineCall) -> Any:
    try:
        result = _run(call)
    except RuntimeError as error:
        refused_backward.report(call, error)
        raise
    if call.accumulates:
        refused_backward.calls.since_backward.keep_latest(0)
    return result


def _run(call: EngineCall) -> Any:
    watched = guards = None
    try:
        watched = BackwardPass(call)
        guards = Guards.find(watched)
        watched.find_tapes(sinks, guards.ends if guards else ())
    except Exception as fault:
        faults.contain(fault, "watch this backward pass")
    if watched is None or not (watched.tapes or guards):
        return call.run()
    step = _recorded_step(call)
    try:
        passed = _note_training(watched, guards)
        if not call.accumulates and watched.outer is None and thread.preserved is None:
            latest_step().has_overflowed_in_grad = False
        if call.creates_graph:
            _keep_traced(watched, guards)
        if step is not None:
            _judge_recorded_loss(step, watched)
        if guards is not None and guards.has_a_step:
            guards.judge_loss(_unscaled_losses(watched))
        is_known = any(check.failed or check.presumed for check, _, _ in passed) and not ranks.has_peers()
        watched.follows = not (is_known or latest_step().has_overflowed_in_grad)
        result, error = _run_and_judge(watched, guards)
        if passed and step is None and not any(check.failed for check, _, _ in passed):
            _judge_unrecorded_loss()
        _let_go(watched, guards)
    except BaseException:  # as in `ensuring`
        _let_go(watched, guards)
        raise
    if step is not None:
        sinks[step.tape].end_step(call)
    if error is not None:
        raise error
    return result


def _note_training(watched: BackwardPass, guards: Guards | None) -> list[Passed]:
    """If this is a `backward` of the job itself, the checks that it runs through."""
    if not watched.call.accumulates or watched.outer is not None or thread.preserved is not None:
        return []
    passed: list[Passed] = []
    try:
        passed += [(check, tape.models(), tape) for tape, check in checks_of(watched.tapes).items()]
        passed += guards.passed() if guards is not None else ()
        if passed:
            note_backward(watched, passed)
        if ranks.has_peers() and policy.raises([check for check, _, _ in passed]):
            ranks.say_that_it_raises([model for _, models, _ in passed for model in models])
    except Exception as fault:
        faults.contain(fault, "note the loss")
    if any(check.ledger.options.lint for check, _, _ in passed):
        with faults.contained("lint the loss"):
            first_steps.note_backward(watched, passed)
    return passed


def _judge_recorded_loss(step: ActiveRecorder, watched: BackwardPass) -> None:
    if losses := _unscaled_losses(watched):
        judge_loss(step, losses)
    sinks[step.tape].has_run_backward = True


def _unscaled_losses(watched: BackwardPass) -> list[Tensor]:
    """A GradScaler's loss was judged before it was scaled. A float16 one may overflow through a scale by hand."""
    if scale_of(watched.nodes) is not None:
        return []
    with compat.no_torch_function():
        losses = watched.call.losses
        narrow = [loss for loss in losses if watched.multipliers and loss.dtype is torch.float16]
    flags = [bounds.flag for bounds in screen.read_nonfinite(narrow).values()]
    return [] if flags and "nan" not in flags and watched.scale is not None else losses


def _keep_traced(watched: BackwardPass, guards: Guards | None) -> None:
    """A replay repeats one backward pass, and not a second one through the first."""
    for check in _checks(watched, guards):
        for pace in (check.ledger.pace, *check.inlined):
            pace.obstacle = "its gradients are differentiated again"


def _checks(watched: BackwardPass, guards: Guards | None) -> list[Check]:
    return [*checks_of(watched.tapes).values(), *(check for check, _, _ in (guards.passed() if guards else ()))]


def _judge_unrecorded_loss() -> None:
    """A job survives a non-finite loss whose gradients are finite, or skipped by a scaler, so that never raises."""
    loss = latest_step().latest_loss()
    if math.isfinite(loss):
        return
    with faults.contained("judge the loss"):
        trained, message = trained_in_this_step()[0], f"the loss is {'NaN' if math.isnan(loss) else loss}"
        blame = Blame(trained.tape(), "nonfinite", "forward", None, message, is_in_the_loss=True)
        publish.report_nonfinite(trained.check, blame, may_raise=False)


def _recorded_step(call: EngineCall) -> ActiveRecorder | None:
    """The running recorder, if this pass ends a step of its code. Inside a forward, `grad` is an op like any other."""
    recorder = thread.recorder
    if recorder is None:
        return None
    is_in_the_block_itself = recorder.tape.is_block and recorder.scope is recorder.tape.root
    return recorder if call.accumulates or is_in_the_block_itself else None


def _run_and_judge(watched: BackwardPass, guards: Guards | None) -> tuple[Any, BaseException | None]:
    """The engine's result, and what to raise. The device's own error may come from the engine or from our read."""
    try:
        if watched.tapes:
            watched.attach()
        elif guards is not None:
            guards.watch_the_loss()
    except Exception as fault:
        faults.contain(fault, "watch this backward pass")
    try:
        if thread.recorder is None:
            result = watched.call.run()
        else:
            with context.native():  # a module that a checkpoint or a hook calls is no part of the recording
                result = watched.call.run()
        return result, _judge_gradients(watched, guards, result)
    except Exception as error:
        if refused_backward.is_refusal(error):  # no node has failed
            if guards is not None:
                guards.uncount()
        elif is_failure(error) and not is_reported(error):
            with faults.contained("find the failing node"):
                _on_exception(watched, guards, error)
        raise


def _on_exception(watched: BackwardPass, guards: Guards | None, error: Exception) -> None:
    if (lost := failed_kernel(causes(error))) is not None:
        if watched.outer is None:
            _on_failed_kernel(watched, guards, error, lost)
        return
    blame = _if_wanted(blame_backward_exception(watched, error)) if watched.tapes else None
    if (blame is None or blame.is_in_the_loss) and guards is not None and watched.outer is None:
        blamed = guards.explain_exception(error)
        if blamed is not None and (blame is None or blamed[1].red is not None):
            publish.report_failure(*blamed, error)
            return
    if blame is None:
        return
    blame.error_id = id(error)
    if watched.outer is not None:
        watched.outer.metadata[INNER] = blame
    elif thread.recorder is not None and not thread.recorder.is_between_calls:
        sinks[thread.recorder.tape].held = blame
    else:
        sinks[blame.tape].take_exception(blame, error)


def _on_failed_kernel(watched: BackwardPass, guards: Guards | None, error: Exception, lost: BaseException) -> None:
    """Each recorded or guarded forward pass has ended in a read, so the kernel came after those."""
    traced = [(check, tape) for tape, check in checks_of(watched.tapes).items()]
    if not traced and guards is None:
        return
    check, tape = traced[0] if traced or guards is None else guards.bare()
    blame = Blame(tape, "exception", "backward", None, error_text(error), type(error).__name__)
    blame_kernel(blame, lost, ())
    if not tape.losses and device_errors.is_assert(lost):
        inside = guards.is_inside if guards is not None else lambda node: False
        unrecorded_loss.suspect_labels(
            blame, [n for n in watched.nodes if n not in watched.owners.of and not inside(n)]
        )
    publish.report_failure(check, blame, error)


def _judge_gradients(watched: BackwardPass, guards: Guards | None, result: Any) -> BaseException | None:
    """A pass may run through traced and guarded calls both. One that can't place a failure lets the other go first."""
    errors: list[BaseException | None] = []
    try:
        blame = _if_wanted(blame_gradients(watched, result)) if watched.tapes else None
        judges = [lambda: _end_traced(watched, blame)] if watched.tapes else []
        if guards is not None and watched.outer is None:
            is_placed = blame is not None and not (blame.is_in_the_loss or blame.facts.get("on_arrival"))
            judges.insert(int(is_placed), lambda: _end_guarded(guards, result, blame))
        for judge in judges:
            if guards is not None and watched.tapes:
                _share_failure(_checks(watched, guards))
            errors.append(judge())
    except Exception as fault:
        faults.contain(fault, "judge the gradients")
    return next(filter(None, errors), None)


def _end_guarded(guards: Guards, result: Any, traced: Blame | None) -> BaseException | None:
    ending = guards.ending(result)
    if traced is not None and ending.blamed is not None:
        blame = ending.blamed[1]
        ending.blamed = None if blame.is_in_the_loss or blame.replayed else ending.blamed  # it wasn't born in them
    return policy.end_backward(ending)


def _share_failure(checks: list[Check]) -> None:
    if any(check.failed for check in checks):
        for check in checks:
            check.failed = True


def _end_traced(watched: BackwardPass, blame: Blame | None) -> BaseException | None:
    if watched.outer is not None:  # only the outer pass knows whether it escapes
        if blame is not None:
            watched.outer.metadata[INNER] = blame
        return None
    is_an_op = thread.recorder is not None and _recorded_step(watched.call) is None
    if blame is not None and is_an_op:
        if blame.tape.is_recording:
            sinks[blame.tape].hold(blame)
        blame = None
    return sinks[watched.tapes[0]].end_backward(watched, blame)


def _if_wanted(blame: Blame | None) -> Blame | None:
    """A graph may reach into that of a dry run which is long over."""
    return blame if blame is not None and blame.tape in sinks and sinks[blame.tape].wants(blame) else None


def _let_go(watched: BackwardPass, guards: Guards | None) -> None:
    if guards is not None:
        guards.release()
    watched.detach()
