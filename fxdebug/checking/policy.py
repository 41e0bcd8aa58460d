"""Whether a non-finite failure is reported, and whether it is raised now, later or not at all."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.capture.tape import OUTSIDE, Tape, Value
from fxdebug.checking import publish as outcome
from fxdebug.checking import ranks
from fxdebug.checking.errors import NonFiniteError
from fxdebug.checking.ledger import Check, Ledger
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import screen
from fxdebug.tensors.containers import find_tensors


class _Warned(threading.local):
    """The results of the last call that was only warned of. The next module may be handed them."""

    ledger: Ledger | None = None
    results: Sequence[weakref.ref[Tensor]] = ()


_warned = _Warned()


def forward_failure(blame: Blame, result: Any) -> BaseException | None:
    """Report a value that escaped from a forward pass, and return what to raise at once."""
    check: Check = blame.tape.check
    ledger = check.ledger
    if check.failed or _is_handed_on(blame, ledger):
        check.failed = True
        return None
    error = outcome.report_nonfinite(blame)
    tensors = [found.tensor for found in find_tensors(result)]
    if ranks.has_peers() and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        postpone(ledger, error)
        return None
    if error is None and check.failed:
        _warned.ledger, _warned.results = ledger, [weakref.ref(tensor) for tensor in tensors]
    return error


def _is_handed_on(blame: Blame, ledger: Ledger) -> bool:
    """Under `set_debug` the loss module gets the model's NaN as its input. That is still one failure."""
    came_in = isinstance(blame.red, Value) and blame.red.path is not None
    is_other = _warned.ledger is not None and _warned.ledger is not ledger and _warned.ledger.reports is ledger.reports
    return came_in and is_other and any(ref() is not None for ref in _warned.results)


def postpone(ledger: Ledger, error: BaseException | None) -> None:
    """A rank that raised before the gradients were reduced would leave the others waiting."""
    ledger.is_unsynced_failure = True
    ledger.postponed = ledger.postponed or error


def unless_peers(ledger: Ledger, error: BaseException | None) -> BaseException | None:
    """The error, if this process is alone; else it waits for the next reduction."""
    if not ranks.has_peers():
        return error
    postpone(ledger, error)
    return None


def report_received(tape: Tape, parameter: Tensor, bounds: screen.Bounds) -> BaseException | None:
    """Report a gradient that was finite on this rank until it was reduced."""
    value = next((value for value in tape.outsiders if value.tensor() is parameter), None)
    if value is None:
        with compat.no_torch_function():
            value = Value(parameter, OUTSIDE)
        value.is_parameter = True
    message = f"the gradient of {{leaf}} holds {flag_name(bounds.flag)} after the reduction across ranks"
    blame = Blame(tape, "nonfinite", "backward", value, message, leaf=value, received=True)
    blame.gradients = {value: bounds.flag}
    blame.hints.append("this rank's own pass was finite; `fxdebug show FOLDER` names the rank where it was born")
    return outcome.report_nonfinite(blame)


def are_gradients_reduced(checks: Sequence[Check], modules: Sequence[nn.Module]) -> bool:
    parts = (part for module in modules for part in module.modules())
    return all(check.syncs_gradients for check in checks) and all(map(compat.reduces_gradients, parts))


def release(checks: Sequence[Check], *, others_know: bool) -> BaseException | None:
    """After a reduction: the postponed error, if the other ranks have cause to raise in this step too."""
    errors = []
    for check in checks:
        errors.append(check.ledger.postponed)
        check.ledger.is_unsynced_failure, check.ledger.postponed = False, None
    return next((error for error in errors if isinstance(error, NonFiniteError)), None) if others_know else None
