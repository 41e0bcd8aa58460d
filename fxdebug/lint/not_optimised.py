"""`not-optimised`: weights that get gradients, though no optimiser holds them and nothing updates them."""

from torch import Tensor, nn
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.job.observer import Update
from fxdebug.job.torch_optimisers import all_optimisers, parameters_of
from fxdebug.lint.first_steps import PATIENCE, FirstSteps, Lint, is_nonzero
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors import reading


class NotOptimised(Lint):
    def __init__(self, first_steps: FirstSteps) -> None:
        super().__init__(first_steps)
        self._settled: WeakTable[Tensor, None] = WeakTable()  # in an optimiser, updated by hand, or reported
        # For each other weight: how it first looked, and the id of the optimiser of each step since
        self._idle: WeakTable[Tensor, tuple[object, list[int]]] = WeakTable()

    def update_ended(self, update: Update) -> None:
        for weight in parameters_of(update.optimiser):
            self._settled[weight] = None
        previous_update = self.first_steps.updates - 1
        reached = [weight for weight, at in self.first_steps.last_reached.items() if at == previous_update]
        overdue = [weight for weight in reached if self._is_overdue(weight, update.optimiser)]
        if not overdue:
            return
        for weight in overdue:
            self._settled[weight] = None
        held = {id(weight) for optimiser in all_optimisers() for weight in parameters_of(optimiser)}
        if lost := [weight for weight in overdue if id(weight) not in held]:
            message = f"gradients reach {self.first_steps.listed(lost)}, which no optimiser holds and nothing updates"
            self.first_steps.tell_here("not-optimised", message)

    def _is_overdue(self, weight: Tensor, optimiser: Optimizer) -> bool:
        """Count a step that passed this weight by. True once enough have, with no change to it."""
        if weight in self._settled or not isinstance(weight, nn.Parameter) or not is_nonzero(weight.grad):
            return False
        if (data := reading.elements(weight, widens=False)) is None:
            return False
        state = compat.version(weight), data.sum().item(), data.norm().item()
        first_state, steps = self._idle.setdefault(weight, (state, []))
        if state != first_state:
            self._settled[weight] = None
            return False
        steps.append(id(optimiser))
        return steps.count(id(optimiser)) >= PATIENCE
