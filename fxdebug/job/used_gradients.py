"""Telling whether the gradients that a step has used are still there in the next."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.safety.weak import Ref, WeakTable
from fxdebug.tensors import statistics


@dataclass
class _Used:
    """A gradient that a step has used, for as long as nothing has cleared it."""

    gradient: Ref
    version: int | None  # None once a backward pass has begun with it still there

    def is_in(self, weight: Tensor) -> bool:
        if weight.grad is None or id(weight.grad) != id(self.gradient()):
            return False
        return self.version in (None, compat.version(weight.grad))


class UsedGradients:
    """Follows the gradients that each optimiser's latest step has used."""

    def __init__(self) -> None:
        self._used: WeakTable[Optimizer, WeakTable[Tensor, _Used]] = WeakTable()

    def before_pass(self) -> None:
        for _, used in self._used.items():
            kept = set(map(id, _still_there(used)))
            for weight, entry in used.items():
                if id(weight) in kept:
                    entry.version = None
                else:
                    used.pop(weight)

    def after_step(self, optimiser: Optimizer) -> list[Tensor]:
        """The weights whose gradients the step before has used too, with a backward pass between the two."""
        before = self._used.get(optimiser) or WeakTable()
        stale = [weight for weight in _still_there(before) if before[weight].version is None]
        used = self._used[optimiser] = WeakTable[Tensor, _Used]()
        for weight in parameters_of(optimiser):
            if weight.grad is not None:
                used[weight] = _Used(Ref(weight.grad), compat.version(weight.grad))
        return stale


def _still_there(used: WeakTable[Tensor, _Used]) -> list[Tensor]:
    """The weights that still have these gradients. A write through `.data` moves no version, so they are read too."""
    weights = [weight for weight, entry in used.items() if entry.is_in(weight)]
    return [weight for weight, norm in zip(weights, gradient_norms(weights), strict=True) if norm]


def gradient_norms(weights: Sequence[Tensor]) -> list[float | None]:
    """The norm of each one's `.grad`, or None if it has none."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norms = iter(statistics.norms(gradients))
    return [None if weight.grad is None else next(norms) for weight in weights]
