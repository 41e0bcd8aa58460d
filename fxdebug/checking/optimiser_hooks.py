"""The hooks around every optimiser's step. They measure the update, and tell the job's observers of it."""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.blame.device import failed_kernel
from fxdebug.blame.exception import causes, is_failure
from fxdebug.calls.errors import is_reported
from fxdebug.capture import stacks
from fxdebug.capture.backward.updates import note_step
from fxdebug.capture.context import ActiveRecorder, is_standing_back, thread
from fxdebug.checking.grad_scalers import report_unskipped_overflow
from fxdebug.job.job import Job, latest_step, open_step
from fxdebug.job.observer import Update
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.job.step import Step
from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.job.trained_models import TrainedModel
from fxdebug.job.update_norms import UpdateNorms
from fxdebug.reporting import publish, update_errors
from fxdebug.reporting.describe import Moment
from fxdebug.reporting.reporter import checks_of
from fxdebug.safety import faults, tracebacks


def before_step(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Torch's hook before a step. The update is one node, so none of its ops are recorded but its closure's."""
    if is_dynamo_compiling():
        return None
    job, wrapper = Job.current, sys._getframe(1)
    if job.loop.step.report_overflow is not None:
        report_unskipped_overflow(optimiser)
    if not _is_a_step_of_the_job(wrapper):
        return None
    job.loop.stepping = id(wrapper)
    try:
        tracked = job.optimisers.track(optimiser)
        if not tracked.is_ignored:
            with compat.no_torch_function():
                tracked.note_resumption(optimiser)
                tracked.weight_check.before_step(optimiser)
    except Exception as fault:
        faults.contain(fault, "follow the optimiser")
    if thread.recorder is not None:
        thread.recorder.pause()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return None
    open_step().closure_passes = 0
    recorded = functools.partial(_call_closure, thread.recorder, closure)
    if len(args) > 1:
        return (args[0], recorded, *args[2:]), kwargs
    return args, kwargs | {"closure": recorded}


def after_step(optimiser: Optimizer, args: Any, kwargs: Any) -> None:
    """Torch's hook after a step."""
    if is_dynamo_compiling():
        return
    wrapper = sys._getframe(1)
    caller = stacks.first_of_the_user(wrapper)
    if _ends_a_step_of_the_job(wrapper):
        if thread.recorder is not None:
            thread.recorder.resume(has_updated=True)
        try:
            if caller is not None:
                Job.current.optimisers.track(optimiser).weight_check.reads.note_caller(caller)
            compat.call_unobserved(_end_step, optimiser, _has_skipped_by_itself(optimiser))
        except Exception as fault:
            faults.contain(fault, "judge the update")
    note_step(optimiser, stacks.nearest_user_frame(caller))


def profiled_exit(original: Callable[..., Any]) -> Callable[..., Any]:
    """Notice an exception in a step. No hook is told of it, but torch runs every step in a `record_function`.

    A patch on `step` itself would miss each optimiser whose scheduler took hold of that method earlier.
    """

    @functools.wraps(original)
    def __exit__(self: Any, exc_type: Any, exc_value: Any, traceback: Any) -> Any:
        result = original(self, exc_type, exc_value, traceback)
        if exc_value is not None and not is_dynamo_compiling():
            with faults.contained("report the update's exception"):
                if self.name.startswith("Optimizer.step#") and _ends_a_step_of_the_job(sys._getframe(1)):
                    _after_exception(sys._getframe(1).f_locals["self"], exc_value)
        return result

    compat.hide_from_dynamo(__exit__, callees_too=True)
    return __exit__


def scaler_step(original: Callable[..., Any]) -> Callable[..., Any]:
    """Count a step that `GradScaler` skips, which passes no hook."""

    @functools.wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self.is_enabled():
            return original(self, optimizer, *args, **kwargs)
        result = original(self, optimizer, *args, **kwargs)
        with faults.contained("count a skipped step"), compat.unobserved():
            if isinstance(optimizer, Optimizer) and _was_skipped(self, optimizer) and thread.preserved is None:
                _end_step(optimizer, is_skipped=True)
        return result

    compat.hide_from_dynamo(step, callees_too=False)
    return step


def _was_skipped(scaler: Any, optimiser: Optimizer) -> bool:
    """Whether the scaler left the step out. A fused optimiser is called in any case, and skips it by itself."""
    return not compat.skips_by_itself(optimiser) and compat.found_overflow(scaler, optimiser)


def _has_skipped_by_itself(optimiser: Optimizer) -> bool:
    """Whether a fused optimiser has left out the step that is ending. The scaler lends it a flag for that time."""
    return compat.skips_by_itself(optimiser) and bool(getattr(optimiser, "found_inf", False))


def _call_closure(recorder: ActiveRecorder | None, closure: Callable[[], Any]) -> Any:
    if recorder is None:
        return closure()
    recorder.resume()
    loss = closure()
    recorder.pause()
    return loss


def _after_exception(optimiser: Optimizer, error: BaseException) -> None:
    """Report an exception that is leaving `step`. If the job goes on, that step counts as skipped."""
    recorder = thread.recorder
    if recorder is not None:
        recorder.resume()
    codes = [entry.tb_frame.f_code for entry in tracebacks.entries(error.__traceback__)]
    if _call_closure.__code__ in codes:  # it is the model's or the loss's
        if recorder is None:
            tracebacks.drop_own_frames(error)
        return
    if not is_failure(error) or is_reported(error):
        return
    if recorder is not None and failed_kernel(causes(error)) is not None:
        return  # the kernel may be an earlier op's, which the recorder knows
    with compat.unobserved():
        tracked = Job.current.optimisers.track(optimiser)
        trained = _trained_by(optimiser, tracked) or _recorded(recorder)
        if trained is None:
            return
        blame = update_errors.blame_exception(trained, optimiser, error)
        moment = None if tracked.is_ignored else Moment(tracked, tracked.under_way)
        publish.report_failure(trained.check, blame, error, moment)
        if blame.tape.readable:
            _end_step(optimiser, is_skipped=True)


def _recorded(recorder: ActiveRecorder | None) -> TrainedModel | None:
    """The check of the code that is being recorded, for a step that follows no backward pass."""
    checks = {} if recorder is None else checks_of([recorder.tape])
    return next((TrainedModel(check, [], weakref.ref(tape)) for tape, check in checks.items()), None)


def _is_a_step_of_the_job(wrapper: FrameType) -> bool:
    """False for a step in a dry run or a backward pass, or inside another optimiser's. `wrapper` is torch's frame."""
    if thread.preserved is not None or compat.in_backward() or is_standing_back():
        return False
    if not Job.current.loop.stepping:
        return True
    return not any(frame.f_code is wrapper.f_code for frame in stacks.frames_above(wrapper.f_back))


def _ends_a_step_of_the_job(wrapper: FrameType) -> bool:
    loop = Job.current.loop
    if loop.stepping != id(wrapper):
        return False
    loop.stepping = 0
    return True


def _trained_by(optimiser: Optimizer, tracked: TrackedOptimiser) -> TrainedModel | None:
    """The model that this step has run backward through, and that the optimiser updates."""
    models = latest_step().trained.latest_first()
    for one in models:
        if tracked in one.check.model.optimisers:
            return one
    return next((one for one in models if one.holds_any(parameters_of(optimiser))), None)


def _end_step(optimiser: Optimizer, is_skipped: bool) -> None:
    job = Job.current
    tracked = job.optimisers.track(optimiser)
    trained = _trained_by(optimiser, tracked)
    if trained is None and not tracked.stepped_at:
        tracked.is_ignored = True
    if not tracked.is_ignored:
        update = _measure(optimiser, tracked, trained, is_skipped)
        job.observers.update_ended(update)
        update.step.clipping = None
        return
    job.observers.update_ended(Update(optimiser, tracked, is_skipped, latest_step()))
    tracked.steps += 1
    if trained is not None:  # so measure it from its next step on
        tracked.is_ignored = False


def _measure(optimiser: Optimizer, tracked: TrackedOptimiser, trained: TrainedModel | None, is_skipped: bool) -> Update:
    """Count the step, and read all that the observers want to know of it."""
    job = Job.current
    loop, step = job.loop, job.loop.step
    number = tracked.count_step(loop.optimiser)
    tracked.stepped_at = next(job.optimisers.clock)
    loop.optimiser = tracked
    step.is_over = True
    if trained is not None and trained.check.model.optimiser is not tracked:
        trained.check.model.note_update(tracked)
    norms = spoiled = None
    if not is_skipped:
        norms = UpdateNorms(optimiser, step.gradients)
        spoiled = tracked.weight_check.after_step(norms, number)
    tracked.has_bad_weights = tracked.weight_check.holds_nan
    series = _series(step, norms) | job.memory.end_update()
    return Update(
        optimiser, tracked, is_skipped, step, number, series, norms, spoiled, trained, step.trained.has_failed
    )


def _series(step: Step, norms: UpdateNorms | None) -> dict[str, float]:
    series = step.series()
    if norms is None:
        return series
    series["grad_norm"] = norms.grad_norm
    if norms.rate is not None:
        series["lr"] = norms.rate
    if step.clipping is not None:
        series["grad_norm"] = max(step.clipping.norm(), norms.grad_norm)  # it may have clipped only some weights
        series["max_norm"] = step.clipping.max_norm
    return series


compat.hide_from_dynamo(before_step, callees_too=True)
compat.hide_from_dynamo(after_step, callees_too=True)
