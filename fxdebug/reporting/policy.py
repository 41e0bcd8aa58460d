"""Whether a non-finite value is reported, and whether it is raised now, later or not at all. For every mode."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxdebug.blame.blame import Blame
from fxdebug.blame.output import is_from_a_backward
from fxdebug.calls import ranks
from fxdebug.calls.errors import NonFiniteError
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.backward.scale import Scale
from fxdebug.capture.tape import Value
from fxdebug.job.check import Check
from fxdebug.job.job import Job, latest_step
from fxdebug.job.model import CheckedModel
from fxdebug.reporting import publish
from fxdebug.tensors.containers import find_tensors

_number_of = operator.attrgetter("number")


class Blamed(NamedTuple):
    check: Check
    blame: Blame


class BackwardResult:
    """What a mode found when a backward pass through its calls returned. At first, that all is well."""

    is_finite = True
    scale: Scale | None = None  # of the loss, if a gradient isn't finite
    may_be_scaled = False  # on this rank or another, whose multiplier may differ
    blamed: Blamed | None = None
    explain: Callable[[], Blamed | None] | None = None  # replays an overflow, should that turn out to be a failure

    def __init__(self, checks: Sequence[Check], modules: Sequence[nn.Module], accumulates: bool) -> None:
        self.checks, self.modules = checks, modules
        self.accumulates = accumulates  # it was `backward`, which fills `.grad`, and not `grad`
        self.has_peers = ranks.has_peers()
        syncs = self.has_peers and accumulates and all(check.syncs_gradients for check in checks)
        self.is_reduced = syncs and ranks.reduce_gradients(modules)

    def note_nonfinite(self, watched: BackwardPass) -> None:
        self.is_finite, self.scale = False, watched.scale
        self.may_be_scaled = self.scale is not None or watched.has_float16

    @property
    def is_news(self) -> bool:
        """Whether a bad gradient deserves a report. That of a failed forward pass has one."""
        return not any(check.failed for check in self.checks)

    @property
    def has_unsynced_failure(self) -> bool:
        """Whether `.grad` may hold an earlier failure of this rank's own."""
        return any(check.model.has_unsynced_failure for check in self.checks)


def end_forward(check: Check, blame: Blame, results: Any) -> BaseException | None:
    """Report a value that escaped from a forward pass into these results, and return what to raise at once."""
    if latest_step().has_overflowed_in_grad and is_from_a_backward(blame):  # as a gradient penalty is
        return None
    if check.failed or _is_handed_on(blame, check):
        check.mark_failed()
        return None
    tensors = [found.tensor for found in find_tensors(results)]
    if _may_be_meant(blame, tensors):
        blame.notes.append('If the model means to return this, check it with on_nonfinite="warn" or "ignore".')
    if ranks.has_peers() and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        error = publish.report_nonfinite(check, blame, may_raise=ranks.is_replicated(blame.tape.models()))
        _postpone(check.model, error)
        return None
    error = publish.report_nonfinite(check, blame, may_raise=not ranks.has_peers())
    if error is None and check.failed:
        Job.current.loop.warned_model = check.model
        Job.current.loop.warned_results = list(map(weakref.ref, tensors))
    return error


def end_backward(result: BackwardResult) -> BaseException | None:
    """Report what is new, note the step, and return what to raise at once."""
    error = None
    if result.scale is not None:
        _end_under_a_scale(result, result.scale)
    elif result.blamed is None:
        if not result.is_finite:
            _count_presumed(result)
    else:
        check, blame = result.blamed
        is_own_echo = blame.received and (result.has_unsynced_failure or check.model.gradients_are_bad)
        if result.is_news and not is_own_echo:
            may_raise = not result.has_peers or (ranks.is_replicated(result.modules) and not result.may_be_scaled)
            error = publish.report_nonfinite(check, blame, may_raise=may_raise)
        if result.has_peers:
            _postpone(check.model, error)
    if result.accumulates:
        _remember_gradients(result)
    if result.has_peers:
        return _raised_by_every_rank(result) if result.is_reduced else None
    return error


def raises(checks: Sequence[Check]) -> bool:
    """Whether any of these checks is to raise `NonFiniteError`."""
    return any(check.options.on_nonfinite == "raise" for check in checks)


def _end_under_a_scale(result: BackwardResult, scale: Scale) -> None:
    """Report a bad gradient only if no loss scale would cure it. Nothing is raised, since the step will be skipped."""
    step, blamed = latest_step(), result.blamed
    if not result.is_news or step.has_overflowed_in_grad:
        return
    if blamed is not None and not blamed.blame.received and (blamed.blame.is_incurable or scale.value <= 1):
        publish.report_nonfinite(*blamed, may_raise=False)
        return
    for check in result.checks:
        for schedule in check.schedules():
            schedule.note_overflow()
    if not result.accumulates:
        step.has_overflowed_in_grad = True
    elif not scale.is_a_scalers and step.report_overflow is None:
        step.report_overflow = functools.partial(_report_overflow, result)


def _report_overflow(result: BackwardResult) -> None:
    """Report an overflow whose step is not skipped after all, so that its multiplier was no loss scale."""
    blamed = result.blamed if result.explain is None else result.explain()
    if blamed is not None:
        publish.report_nonfinite(*blamed, may_raise=False)


def _raised_by_every_rank(result: BackwardResult) -> BaseException | None:
    """What to raise once the gradients are reduced. A rank that raised alone would leave the others waiting."""
    postponed = _take_postponed(result.checks)
    if result.is_finite or result.may_be_scaled or not raises(result.checks):
        return None
    if not ranks.will_all_raise(result.modules):
        return None
    return postponed or NonFiniteError("a gradient is not finite after the reduction across ranks")


def _count_presumed(result: BackwardResult) -> None:
    """Count the bad gradients of the checks that were expected to repeat an incident."""
    if result.is_news:
        for check in result.checks:
            if check.presumed_repeat is not None:
                check.count_repeat(check.presumed_repeat)


def _may_be_meant(blame: Blame, results: Sequence[Tensor]) -> bool:
    """Whether this is an output outside training, which may rightly be inf, as a perfect image's PSNR is."""
    is_a_weight = isinstance(blame.red, Value) and blame.red.is_parameter
    is_training = any(tensor.requires_grad for tensor in results) and all(m.training for m in blame.tape.models())
    return not (is_a_weight or is_training or blame.tape.is_block or blame.tape.losses or blame.tape.is_of_gradients)


def _is_handed_on(blame: Blame, check: Check) -> bool:
    """Whether the value is another model's, as when a loss module gets the model's NaN under `set_debug`."""
    loop = Job.current.loop
    earlier = loop.warned_model
    if earlier is None or earlier is check.model or earlier.incidents is not check.incidents:
        return False
    came_in = isinstance(blame.red, Value) and blame.red.path is not None
    return came_in and any(ref() is not None for ref in loop.warned_results)


def _remember_gradients(result: BackwardResult) -> None:
    for check in sorted(result.checks, key=_number_of):
        model = check.model
        model.schedule.calls_in_pass = 0
        model.gradients_are_bad = not result.is_finite
        model.has_unsynced_failure |= result.has_peers and check.failed  # perhaps in a guarded call of its step
        model.finite_call = check.number if result.is_finite and not check.failed else None


def _postpone(model: CheckedModel, error: BaseException | None) -> None:
    """Keep this rank's failure until the gradients have been reduced."""
    model.has_unsynced_failure = True
    model.postponed_error = model.postponed_error or error


def _take_postponed(checks: Sequence[Check]) -> BaseException | None:
    first = None
    for check in checks:
        first = first or check.model.postponed_error
        check.model.has_unsynced_failure = False
        check.model.postponed_error = None
    return first
