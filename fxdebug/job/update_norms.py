"""Measuring an optimiser's step: the norms of its gradients and weights, and its learning rate."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.tensors import statistics


class UpdateNorms:
    """The norms after one step. Make and use it inside `compat.unobserved`."""

    weight_norms: Sequence[float] = ()  # until they are read, which most steps can do without

    def __init__(self, optimiser: Optimizer, known: statistics.Measured | None) -> None:
        """`known` spares the gradients a second read. If they do need one, the weights come along."""
        self.optimiser = optimiser
        self.held = parameters_of(optimiser)
        self.weights, self._gradients = statistics.with_gradients(self.held)
        self.ids = list(map(id, self.weights))
        self.rates = _rates_of(optimiser)
        self.rate = math.nan if any(map(math.isnan, self.rates)) else max(self.rates, default=None)
        norms = None if known is None else known.recall(self._gradients)
        if norms is None:
            self.read(gradients_too=True)
        else:
            self.grad_norms, self.grad_norm = norms, math.hypot(*norms)

    def read(self, *, gradients_too: bool) -> None:
        """Read the weights, unless they have been read."""
        if self.weight_norms:
            return
        if not gradients_too:
            self.weight_norms = statistics.norms(self.weights)
        # A write through `.data` moves no version, so it may be what has spoiled the weights.
        if gradients_too or not math.isfinite(sum(self.weight_norms)):
            norms = statistics.norms([*self.weights, *self._gradients])
            self.weight_norms, self.grad_norms = norms[: len(self.weights)], norms[len(self.weights) :]
            self.grad_norm = math.hypot(*self.grad_norms)


def as_number(setting: Any) -> float | None:
    """One of a parameter group's settings, if it is a real number."""
    if type(setting) is float:
        return setting
    is_number = isinstance(setting, int | float) or (isinstance(setting, Tensor) and setting.numel() == 1)
    return float(setting) if is_number and not isinstance(setting, bool) else None


def _rates_of(optimiser: Optimizer) -> list[float]:
    rates = []
    for group in optimiser.param_groups:
        if (rate := as_number(group.get("lr"))) is not None:
            rates.append(rate)
    return rates
