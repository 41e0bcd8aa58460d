"""Following every optimiser's steps: each is a row of the history, and may be a failure of its own."""

import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.blame.device import failed_kernel
from fxdebug.blame.exception import causes, is_failure
from fxdebug.blame.surroundings import Surroundings
from fxdebug.calls.errors import is_reported
from fxdebug.capture import context
from fxdebug.capture.context import ActiveRecorder, is_standing_back, thread
from fxdebug.job.history import Row
from fxdebug.job.optimiser import Course, courses, parameters_of
from fxdebug.job.step import Clipping, latest_step, open_step
from fxdebug.job.trained_models import Trained, trained_in_this_step
from fxdebug.job.update import Stock, Update
from fxdebug.lint import first_steps
from fxdebug.observers import bad_updates
from fxdebug.reporting import publish, update_errors
from fxdebug.reporting.describe import Moment
from fxdebug.reporting.reporter import checks_of
from fxdebug.safety import faults, tracebacks
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors.fetching import Later


class _Latest(threading.local):
    course: Course | None = None  # that took a step


_latest = _Latest()
_stocks: WeakTable[Optimizer, Stock | None] = WeakTable()  # None for one that trains nothing which is checked


def before_step(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Torch's hook. The update is one node of the step, so none of its ops are recorded."""
    if is_dynamo_compiling() or not _is_a_step_of_the_job():
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    with faults.contained("follow the optimiser"), compat.no_torch_function():
        if (stock := _stock_of(optimiser)) is not None:
            stock.before_step(optimiser)
        if callable(closure):
            open_step().closure_passes = 0
    if thread.recorder is not None:
        thread.recorder.pause()
    if not callable(closure):
        return None
    recorded = functools.partial(_call_closure, thread.recorder, closure)
    return ((args[0], recorded, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": recorded})


def after_step(optimiser: Optimizer, args: Any, kwargs: Any) -> None:
    """Torch's hook."""
    if is_dynamo_compiling() or not _is_a_step_of_the_job():
        return
    if thread.recorder is not None:
        thread.recorder.resume(has_updated=True)
    with faults.contained("judge the update"), compat.unobserved():
        _end_step(optimiser, is_skipped=False)
    if first_steps.current is not None:
        first_steps.after_step(optimiser)


def profiled_exit(original: Callable[..., Any]) -> Callable[..., Any]:
    """Notice an exception in a step. No hook is told of it, but torch runs every step in a `record_function`.

    A patch on `step` itself would miss each optimiser whose scheduler took hold of that method earlier.
    """

    @functools.wraps(original)
    def __exit__(self: Any, exc_type: Any, exc_value: Any, traceback: Any) -> Any:
        result = original(self, exc_type, exc_value, traceback)
        if exc_value is not None and not is_dynamo_compiling():
            with faults.contained("report the update's exception"):
                if self.name.startswith("Optimizer.step#") and _is_a_step_of_the_job():
                    _after_exception(sys._getframe(1).f_locals["self"], exc_value)
        return result

    compat.hide_from_dynamo(__exit__, callees_too=True)
    return __exit__


def scaler_step(original: Callable[..., Any]) -> Callable[..., Any]:
    """A step that `GradScaler` skips passes no hook, and is a training step all the same."""

    @functools.wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self.is_enabled():
            return original(self, optimizer, *args, **kwargs)
        result = original(self, optimizer, *args, **kwargs)
        with faults.contained("count a skipped step"), compat.unobserved():
            if isinstance(optimizer, Optimizer) and _was_skipped(self, optimizer) and thread.preserved is None:
                _stock_of(optimizer)
                _end_step(optimizer, is_skipped=True)
        return result

    compat.hide_from_dynamo(step, callees_too=False)
    return step


def total_norm(original: Callable[..., Any]) -> Callable[..., Any]:
    """The first half of `clip_grad_norm_`. The clipping is one node, so its ops are not recorded."""

    @functools.wraps(original)
    def measure(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        with context.suspended():
            return original(*args, **kwargs)

    compat.hide_from_dynamo(measure, callees_too=False)
    return measure


def clip_to_norm(original: Callable[..., Any]) -> Callable[..., Any]:
    """The second half. An infinite limit is a way to measure the norm, and no clipping."""

    @functools.wraps(original)
    def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(parameters, max_norm, total_norm, *args, **kwargs)
        with context.suspended():
            with faults.contained("note the clipping"), compat.no_torch_function():
                norm = compat.plain_data(total_norm) if isinstance(total_norm, Tensor) else None
                if norm is not None and math.isfinite(max_norm) and thread.preserved is None and not is_standing_back():
                    latest_step().clipping = Clipping(Later(norm), norm.dtype, float(max_norm), Surroundings().stack())
            return original(parameters, max_norm, total_norm, *args, **kwargs)

    compat.hide_from_dynamo(clip, callees_too=False)
    return clip


def _was_skipped(scaler: Any, optimiser: Optimizer) -> bool:
    """A fused optimiser is called in any case, and skips the step by itself."""
    return not compat.skips_by_itself(optimiser) and compat.found_overflow(scaler, optimiser)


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
        trained, course = _whose(optimiser) or _recorded(recorder), courses.get(optimiser)
        if trained is None:
            return
        blame = update_errors.blame_exception(trained, optimiser, error)
        moment = None if course is None else Moment(course, course.under_way)
        publish.report_failure(trained.check, blame, error, moment)
        if blame.tape.readable:
            _end_step(optimiser, is_skipped=True)


def _recorded(recorder: ActiveRecorder | None) -> Trained | None:
    """The check of the code that is being recorded, for a step that follows no backward pass."""
    checks = {} if recorder is None else checks_of([recorder.tape])
    return next((Trained(check, [], weakref.ref(tape)) for tape, check in checks.items()), None)


def _is_a_step_of_the_job() -> bool:
    """It isn't in a dry run or a backward pass, nor called by another optimiser's `step`, as by a wrapper's."""
    if thread.preserved is not None or compat.in_backward() or is_standing_back():
        return False
    wrapper = sys._getframe(2)  # frame 1 is the hook, which torch's wrapper of `step` calls
    code, frame = wrapper.f_code, wrapper.f_back
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is None


def _stock_of(optimiser: Optimizer) -> Stock | None:
    if optimiser not in _stocks:
        _stocks[optimiser], courses[optimiser] = Stock(), Course(optimiser)
    return _stocks[optimiser]


def _whose(optimiser: Optimizer) -> Trained | None:
    course, trained = courses.get(optimiser), trained_in_this_step()
    known = next((one for one in trained if course is not None and one.check.ledger.course is course), None)
    return known or next((one for one in trained if one.holds_any(parameters_of(optimiser))), None)


def _end_step(optimiser: Optimizer, *, is_skipped: bool) -> None:
    trained, stock, step = _whose(optimiser), _stocks.get(optimiser), latest_step()
    if stock is None:
        if trained is not None:  # so follow it from its next step on
            _stocks.pop(optimiser)
        return
    course = courses[optimiser]
    if trained is None and not course.time:
        _stocks[optimiser] = None
        courses.pop(optimiser)
        return
    number = course.count_step(_latest.course)
    _latest.course, step.is_over = course, True
    update = None if is_skipped else Update(optimiser, step.known_gradients())
    row = _row(number, update)
    course.log.add(row, step.peaks)
    if step.outlier is not None:
        course.outlier, step.outlier.step = step.outlier, number
    spoiled = None if update is None else stock.after_step(update, number)
    course.has_bad_weights = stock.holds_nan
    if trained is not None:
        trained.check.ledger.course = course
        bad_updates.judge(trained, Moment(course, number), row, update, spoiled)
    step.clipping = None


def _row(number: int, update: Update | None) -> Row:
    step = latest_step()
    series = step.series()
    if update is None:
        return Row(number, series)
    series["grad_norm"] = update.grad_norm
    if (rate := update.rate()) is not None:
        series["lr"] = rate
    if step.clipping is not None:
        series["grad_norm"] = max(*step.clipping.norm.get(), update.grad_norm)  # it may have clipped only some weights
        series["max_norm"] = step.clipping.max_norm
    return Row(number, series, list(map(id, update.weights)), update.weight_norms, update.grad_norms)


compat.hide_from_dynamo(before_step, callees_too=True)
compat.hide_from_dynamo(after_step, callees_too=True)
