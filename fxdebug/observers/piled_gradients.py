"""Counting, for the history, the steps whose gradients have piled up for want of `zero_grad`."""

from dataclasses import dataclass, field

from fxdebug import compat
from fxdebug.job.observer import Observer, Update
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.job.used_gradients import UsedGradients
from fxdebug.safety.weak import WeakTable

_PATIENCE = 3  # steps in a row with fresh gradients


@dataclass
class _Pile:
    used: UsedGradients = field(default_factory=UsedGradients)
    steps: int = 0  # whose gradients the latest update has used
    fresh_steps: int = 0


class PiledGradients(Observer):
    """A loop lacks `zero_grad` from its start, so an optimiser is followed only until its gradients are fresh."""

    def __init__(self) -> None:
        self._followed: WeakTable[TrackedOptimiser, _Pile] = WeakTable()

    def backward_begins(self) -> None:
        if self._followed:
            with compat.unobserved():
                for _, pile in self._followed.items():
                    pile.used.before_pass()

    def update_ended(self, update: Update) -> None:
        tracked = update.tracked
        if update.norms is None or (tracked.log.rows and tracked not in self._followed):
            return
        pile = self._followed.setdefault(tracked, _Pile())
        stale = pile.used.after_step(update.optimiser)
        if 2 * len(stale) > len(update.norms.weights):
            pile.steps, pile.fresh_steps = pile.steps + 1, 0
            update.series["piled_up"] = pile.steps
        else:
            pile.steps, pile.fresh_steps = 1, pile.fresh_steps + 1
        if pile.fresh_steps >= _PATIENCE:
            self._followed.pop(tracked)
