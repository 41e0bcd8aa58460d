"""Measuring an optimiser's step: the norms of its weights and gradients, and its learning rate."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.tensors import statistics


class UpdateNorms:
    """The norms after one step. Make and use it inside `compat.unobserved`."""

    def __init__(self, optimiser: Optimizer, known: statistics.Measured | None) -> None:
        """Read them all at once. `known` spares the gradients a second read."""
        self.optimiser = optimiser
        self.weights = [weight for weight in parameters_of(optimiser) if weight.grad is not None]
        self.weight_norms, self.grad_norms = _read(self.weights, known)
        self.grad_norm = math.hypot(*self.grad_norms)

    def rate(self) -> float | None:
        """The highest learning rate of the groups, or NaN if one has that."""
        rates = [as_number(group.get("lr")) for group in self.optimiser.param_groups]
        return max((rate for rate in rates if rate is not None), key=lambda r: (math.isnan(r), r), default=None)


def as_number(setting: Any) -> float | None:
    """One of a parameter group's settings, if it is a real number."""
    is_number = isinstance(setting, int | float) or (isinstance(setting, Tensor) and setting.numel() == 1)
    return float(setting) if is_number and not isinstance(setting, bool) else None


def _read(weights: list[Tensor], known: statistics.Measured | None) -> tuple[list[float], list[float]]:
    if not weights:
        return [], []
    gradients: list[Any] = [weight.grad for weight in weights]
    grad_norms = None if known is None else known.recall(gradients)
    if grad_norms is None:
        norms = statistics.norms(weights + gradients)
        return norms[: len(weights)], norms[len(weights) :]
    weight_norms = statistics.norms(weights)
    if not math.isfinite(sum(weight_norms)):  # the gradients may have been written through `.data` since
        grad_norms = statistics.norms(gradients)
    return weight_norms, grad_norms
