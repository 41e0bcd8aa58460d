"""Whether a non-finite value is reported, and whether it is raised now, later or not at all. For every mode."""

import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug.blame.blame import Blame
from fxdebug.capture.tape import Value
from fxdebug.checking import ranks
from fxdebug.checking.ledger import Check, Ledger
from fxdebug.checking.reports import publish
from fxdebug.tensors.containers import find_tensors


class Ending:
    """What a mode found when a backward pass through its calls returned. At first, that all is well."""

    is_finite = True
    is_scaled = False  # a GradScaler multiplied the loss, so an overflow is routine
    reaches_a_parameter = False  # so a reduction takes it to the other ranks
    blamed: tuple[Check, Blame] | None = None

    def __init__(self, checks: Sequence[Check], modules: Sequence[nn.Module], accumulates: bool) -> None:
        self.checks = checks
        self.accumulates = accumulates  # it was `backward`, which fills `.grad`, and not `grad`
        self.has_peers = ranks.has_peers()
        syncs = self.has_peers and accumulates and all(check.syncs_gradients for check in checks)
        self.is_reduced = syncs and ranks.reduce_gradients(modules)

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
    if check.failed or _is_handed_on(blame, ledger):
        check.failed = True
        return None
    tensors = [found.tensor for found in find_tensors(results)]
    if _may_be_meant(blame, tensors):
        blame.notes.append('If the model means to return this, check it with on_nonfinite="warn" or "ignore".')
    error = publish.report_nonfinite(check, blame)
    if ranks.has_peers() and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        _postpone(ledger, error)
        return None
    if error is None and check.failed:
        _warned.ledger, _warned.results = ledger, [weakref.ref(tensor) for tensor in tensors]
    return error


def end_backward(ending: Ending) -> BaseException | None:
    """Report what is new, note the step, and return what to raise at once."""
    error = None
    if ending.blamed is None:
        _count_presumed(ending)
    elif ending.is_scaled:  # the scaler skips the step, so the job survives it
        if ending.is_news and ending.blamed[1].is_incurable:
            publish.report_nonfinite(*ending.blamed, may_raise=False)
    else:
        check, blame = ending.blamed
        is_own_echo = blame.received and ending.has_unsynced_failure
        if ending.is_news and not is_own_echo:
            error = publish.report_nonfinite(check, blame)
        if ending.has_peers:
            _postpone(check.ledger, error)
    if ending.accumulates:
        _note_step(ending)
    if not ending.has_peers:
        return error
    if not ending.is_reduced:
        return None
    postponed = _take_postponed(ending.checks)
    # Every rank raises after the same reduction, or none does: those with a failure, and those that it reached.
    others_know = ending.reaches_a_parameter and not ending.is_scaled
    return postponed if others_know else None


def _count_presumed(ending: Ending) -> None:
    """The bad gradients of a check that is expected to repeat an incident are not followed to their origin."""
    if ending.is_news and not (ending.is_finite or ending.is_scaled):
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
    """A rank that raised before the gradients were reduced would leave the others waiting."""
    ledger.is_unsynced_failure = True
    ledger.postponed = ledger.postponed or error


def _take_postponed(checks: Sequence[Check]) -> BaseException | None:
    first = None
    for check in checks:
        first = first or check.ledger.postponed
        check.ledger.is_unsynced_failure, check.ledger.postponed = False, None
    return first
