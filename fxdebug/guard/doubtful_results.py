"""A guarded call's non-finite results, as seen from outside. Only a replay can tell whether they are meant."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from fxdebug import compat
from fxdebug.blame.harmless_metrics import metric_slots
from fxdebug.schema.data import Flag
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import screen


class DoubtfulResult(NamedTuple):
    """Two calls with equal ones are taken to hold them for the same reason."""

    slot: int  # which result
    flag: Flag | None
    is_whole: bool  # none of its elements is finite
    may_be_a_metric: bool  # in evaluation, where only a trace can tell it from a bad loss


def doubtful_results(
    tensors: Sequence[Tensor], found: dict[int, screen.Bounds], model: object = None
) -> list[DoubtfulResult]:
    """The results that may be failures. `found` has the bounds of those that aren't finite.

    A metric is never in doubt, and nor is some -inf among finite values. `model` is as for `metric_slots`.
    """
    metrics = metric_slots(tensors, model)
    if not found:
        return []
    doubtful = []
    with compat.no_torch_function():
        finite = [tensor for slot, tensor in enumerate(tensors) if slot not in found and slot not in metrics]
        may_have_a_loss = any(tensor.is_floating_point() and tensor.ndim == 0 for tensor in finite)
        for slot, bounds in found.items():
            if slot in metrics or (bounds.flag == "-inf" and math.isfinite(bounds.high)):
                continue
            tensor = tensors[slot]
            may_be_a_metric = may_have_a_loss and tensor.ndim <= 1 and not tensor.requires_grad
            doubtful.append(DoubtfulResult(slot, bounds.flag, screen.is_bad_throughout(tensor), may_be_a_metric))
    return doubtful


def complaint(doubtful: Iterable[DoubtfulResult], subject: str) -> str:
    """What to say if no replay shows them to be meant. Some +inf has the benefit of the doubt, as a metric has."""
    harmful = (
        result for result in doubtful if (result.flag == "nan" or result.is_whole) and not result.may_be_a_metric
    )
    return next((f"{subject} holds {flag_name(result.flag)}" for result in harmful), "")
