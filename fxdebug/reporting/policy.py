"""Whether a non-finite value is reported, and whether it is raised now, later or not at all. For every mode."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug.blame.blame import Blame
from fxdebug.blame.output import is_from_a_backward
from fxdebug.calls import ranks
from fxdebug.calls.errors import NonFiniteError
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.backward.scale import Scale
from fxdebug.capture.tape import Value
from fxdebug.job.model import Check, Ledger
from fxdebug.job.step import latest_step
from fxdebug.reporting import publish
from fxdebug.tensors.containers import find_tensors

Blamed = tuple[Check, Blame]


class Ending:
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
        return any(check.ledger.is_unsynced_failure for check in self.checks)


class _Warned(threading.local):
    """The results of the last call that was only warned of. The next module may be handed them."""

    ledger: Ledger | None = None
    results: Sequence[weakref.ref[Tensor]] = ()


_warned = _Warned()


def end_forward(check: Check, blame: Blame, results: Any) -> BaseException | None:
    """Report a value that escaped from a forward pass into these results, and return what to raise at once."""
    ledger = check.ledger
    if latest_step().has_overflowed_in_grad and is_from_a_backward(blame):  # as a gradient penalty is
        return None
    if check.failed or _is_handed_on(blame, ledger):
        check.failed = True
        return None
    tensors = [found.tensor for found in find_tensors(results)]
    if _may_be_meant(blame, tensors):
        blame.notes.append('If the model means to return this, check it with on_nonfinite="warn" or "ignore".')
    if ranks.has_peers() and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        _postpone(ledger, publish.report_nonfinite(check, blame, may_raise=ranks.is_replicated(blame.tape.models())))
        return None
    error = publish.report_nonfinite(check, blame, may_raise=not ranks.has_peers())
    if error is None and check.failed:
        _warned.ledger, _warned.results = ledger, [weakref.ref(tensor) for tensor in tensors]
    return error


def end_backward(ending: Ending) -> BaseException | None:
    """Report what is new, note the step, and return what to raise at once."""
    error = None
    if ending.scale is not None:
        _end_under_a_scale(ending, ending.scale)
    elif ending.blamed is None:
        _count_presumed(ending)
    else:
        check, blame = ending.blamed
        is_own_echo = blame.received and (ending.has_unsynced_failure or check.ledger.gradients_are_bad)
        if ending.is_news and not is_own_echo:
            may_raise = not ending.has_peers or (ranks.is_replicated(ending.modules) and not ending.may_be_scaled)
            error = publish.report_nonfinite(check, blame, may_raise=may_raise)
        if ending.has_peers:
            _postpone(check.ledger, error)
    if ending.accumulates:
        _note_step(ending)
    if ending.has_peers:
        return _raised_by_every_rank(ending) if ending.is_reduced else None
    return error


def raises(checks: Sequence[Check]) -> bool:
    return any(check.ledger.options.on_nonfinite == "raise" for check in checks)


def _end_under_a_scale(ending: Ending, scale: Scale) -> None:
    """The step is to be skipped, so nothing is raised, and only what no scale would cure is reported."""
    step, blamed = latest_step(), ending.blamed
    if not ending.is_news or step.has_overflowed_in_grad:
        return
    if blamed is not None and not blamed[1].received and (blamed[1].is_incurable or scale.value <= 1):
        publish.report_nonfinite(*blamed, may_raise=False)
        return
    for check in ending.checks:
        for pace in (check.ledger.pace, *check.inlined):
            pace.note_overflow()
    if not ending.accumulates:
        step.has_overflowed_in_grad = True
    elif not scale.is_a_scalers and step.report_overflow is None:
        step.report_overflow = functools.partial(_report_overflow, ending)


def _report_overflow(ending: Ending) -> None:
    """The step is not skipped after all, so the loss's multiplier was no loss scale."""
    blamed = ending.blamed if ending.explain is None else ending.explain()
    if blamed is not None:
        publish.report_nonfinite(*blamed, may_raise=False)


def _raised_by_every_rank(ending: Ending) -> BaseException | None:
    """The gradients have been reduced. A rank that raised alone would leave the others waiting."""
    postponed = _take_postponed(ending.checks)
    if ending.is_finite or ending.may_be_scaled or not raises(ending.checks):
        return None
    if not ranks.will_all_raise(ending.modules):
        return None
    return postponed or NonFiniteError("a gradient is not finite after the reduction across ranks")


def _count_presumed(ending: Ending) -> None:
    """The bad gradients of a check that is expected to repeat an incident are not followed to their origin."""
    if ending.is_news and not ending.is_finite:
        for check in ending.checks:
            if check.presumed is not None:
                check.count_under(check.presumed)


def _may_be_meant(blame: Blame, results: Sequence[Tensor]) -> bool:
    """Outside training an output may rightly hold what looks just like a fault, as a perfect image's PSNR does."""
    is_a_weight = isinstance(blame.red, Value) and blame.red.is_parameter
    is_training = any(tensor.requires_grad for tensor in results) and all(m.training for m in blame.tape.models())
    return not (is_a_weight or is_training or blame.tape.is_block or blame.tape.losses)


def _is_handed_on(blame: Blame, ledger: Ledger) -> bool:
    """Under `set_debug` the loss module gets the model's NaN as its input. That is still one failure."""
    came_in = isinstance(blame.red, Value) and blame.red.path is not None
    is_other = _warned.ledger not in (None, ledger) and getattr(_warned.ledger, "incidents", None) is ledger.incidents
    return came_in and is_other and any(ref() is not None for ref in _warned.results)


def _note_step(ending: Ending) -> None:
    for check in sorted(ending.checks, key=operator.attrgetter("step")):
        check.ledger.gradients_are_bad = not ending.is_finite
        check.ledger.finite_step = check.step if ending.is_finite and not check.failed else None


def _postpone(ledger: Ledger, error: BaseException | None) -> None:
    """Keep this rank's failure until the gradients have been reduced."""
    ledger.is_unsynced_failure = True
    ledger.postponed = ledger.postponed or error


def _take_postponed(checks: Sequence[Check]) -> BaseException | None:
    first = None
    for check in checks:
        first = first or check.ledger.postponed
        check.ledger.is_unsynced_failure, check.ledger.postponed = False, None
    return first
