"""`stale-gradient`: a step that uses the gradients of the step before it again."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.job.observer import Update
from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.lint.first_steps import FirstSteps, Lint, is_nonzero
from fxdebug.safety.weak import Ref, WeakTable


@dataclass
class _Used:
    """A gradient that a step has used, for as long as nothing has cleared it."""

    gradient: Ref
    version: int | None  # None once a backward pass has begun with it still there

    def is_in(self, weight: Tensor) -> bool:
        """Whether the weight still has it. A write through `.data` moves no version, so the values are read too."""
        gradient = weight.grad
        if gradient is None or id(gradient) != id(self.gradient()):
            return False
        return self.version in (None, compat.version(gradient)) and is_nonzero(gradient)


class StaleGradients(Lint):
    def __init__(self, first_steps: FirstSteps) -> None:
        super().__init__(first_steps)
        self._used: WeakTable[Optimizer, WeakTable[Tensor, _Used]] = WeakTable()

    def backward_begins(self) -> None:
        for _, used in self._used.items():
            for weight, entry in used.items():
                if entry.is_in(weight):
                    entry.version = None
                else:
                    used.pop(weight)

    def update_ended(self, update: Update) -> None:
        optimiser = update.optimiser
        before = self._used.get(optimiser) or WeakTable()
        stale = [weight for weight, entry in before.items() if entry.version is None and entry.is_in(weight)]
        used = self._used[optimiser] = WeakTable[Tensor, _Used]()
        for weight in parameters_of(optimiser):
            if weight.grad is not None:
                used[weight] = _Used(Ref(weight.grad), compat.version(weight.grad))
        if stale:
            message = (
                f"this step of {type(optimiser).__name__} uses the gradients of its last step again, in"
                f" {self.first_steps.listed(stale)}; call its zero_grad() between the two"
            )
            self.first_steps.tell_here("stale-gradient", message)
