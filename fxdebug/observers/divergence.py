"""Noticing, step by step, a loss that stays far above where it began, or falls without bound."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from statistics import median

from fxdebug.blame.blame import Blame
from fxdebug.job.observer import Observer, Update
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.observers.divergence_signs import are_updates_wild, level_of_a_new_task
from fxdebug.reporting import publish
from fxdebug.reporting.describe import Moment
from fxdebug.reporting.update_nodes import step_node
from fxdebug.safety.weak import WeakTable
from fxdebug.schema.wording import rough

_FAR = 100  # times
_STAYS = 20  # steps
_JUMP = 10  # times the gradients' recent norm
_MEMORY = 50  # steps, over which that is averaged
_BLOCK = 5  # steps, whose median is proof against a noisy one
_RAISED = 3  # times. That is enough where the updates are far too large.
_COMPOUNDED = 1e4  # times the first loss, for one that falls ever faster
_STEEP = 3  # times, which such a loss grows in every ten steps
_BOTTOMLESS = 1e8  # times the first loss, for one that just keeps falling
_STEADY = 1.2  # times, which such a loss grows in every ten steps


class Divergence(Observer):
    """Reports a divergence, which is never raised. When the gradients jump, it has more calls measured."""

    def __init__(self) -> None:
        self._trends: WeakTable[TrackedOptimiser, LossTrend] = WeakTable()

    def update_ended(self, update: Update) -> None:
        if update.trained is None:
            return
        check = update.trained.check
        trend = self._trends.get(update.tracked) or self._trends.setdefault(update.tracked, LossTrend())
        if not update.is_skipped and trend.has_gradient_jumped(update.series["grad_norm"]):
            check.incidents.gradient_jumps += 1
        if check.options.on_nonfinite == "ignore" or update.is_explained or update.spoiled or update.is_zeroed:
            return
        loss = update.series.get("loss", math.nan)
        if not trend.has_just_diverged(loss, lambda: are_updates_wild(update.tracked)):
            return
        if loss > 0 and (level := level_of_a_new_task(update.tracked, trend.began)) is not None:
            trend.start_again_at(level)
        else:
            tape = update.trained.tape()
            course = "shot up and has stayed there" if loss > 0 else "has run away"
            numbers = f"it began at {rough(trend.first or 0)}, and is now {rough(loss)}"
            blame = Blame(tape, "divergence", "update", None, f"the loss {course}: {numbers}")
            blame.error_type = "Divergence"
            if not update.is_skipped:
                blame.sequel = [step_node(tape, update.optimiser, ())]
            publish.report_failure(check, blame, None, Moment(update.tracked, update.number))


class LossTrend:
    """One optimiser's recent losses. For a divergence three things must hold, each against a healthy look-alike.

    The loss is far above its first value, which a GAN's swings are not. It got there quickly, which a value loss
    that grows with its returns does not. And it is not on its way back down, as it is after a spike.

    A loss that is bounded, as behind a norm or with clipping, rises less and more slowly. A new task does that too,
    so there the updates have to be wild as well.

    A negative loss may fall a long way, as a critic's or an actor's does, but it slows down as it goes. So it has to
    fall ever faster, or further than any of those, and the gradients have to grow with it.
    """

    first: float | None = None
    _floor = 0.1  # a loss that is smaller than this has no scale to speak of
    _has_shot_up = False
    _has_told = False
    _first_norm = 0.0
    _usual_norm = 0.0
    _raised_steps = 0

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=2 * _STAYS)

    @property
    def began(self) -> float:
        """The size that later losses are held against."""
        return max(abs(self.first or 0), self._floor)

    def has_gradient_jumped(self, grad_norm: float) -> bool:
        """Take in a step's gradient norm. True if it is far above its recent level, and so worth a closer look."""
        usual = self._usual_norm or grad_norm
        if math.isfinite(grad_norm):
            self._first_norm = self._first_norm or grad_norm
            self._usual_norm = usual + (grad_norm - usual) / _MEMORY
        return grad_norm > _JUMP * usual

    def has_just_diverged(self, loss: float, are_updates_wild: Callable[[], bool]) -> bool:
        """Take in a step's loss. True once for each divergence."""
        if not math.isfinite(loss):
            return False
        if self.first is None:
            self.first = loss
        if loss < 0:  # so its zero is arbitrary, and a start near it means nothing
            self._floor = max(self._floor, 1.0)
        began = self.began
        self._recent.append(abs(loss))
        if loss <= began and self._is_back(began):
            self._has_shot_up = self._has_told = False
        if loss < -_COMPOUNDED * began and not self._has_told:
            self._has_told = self._is_running_away(began)
            return self._has_told
        if loss < began or self._has_told:
            return False
        recent = list(self._recent)
        self._has_shot_up = self._has_shot_up or self._is_shooting_up(recent)
        if self._has_shot_up and len(recent) >= _STAYS and recent[-_STAYS] >= _FAR * began:
            self._has_told = _stays_above(recent[-_STAYS:], _FAR * began)
        self._raised_steps += 1
        if not self._has_told and self._raised_steps % _STAYS == 0 and len(recent) == 2 * _STAYS:
            self._has_told = _stays_above(recent, _RAISED * began) and are_updates_wild()
        return self._has_told

    def start_again_at(self, level: float) -> None:
        """Hold later losses against this one, as against a first."""
        self._floor = level
        self._has_shot_up = self._has_told = False

    def _is_back(self, began: float) -> bool:
        return (self._has_shot_up or self._has_told) and max(list(self._recent)[-_BLOCK:]) <= _FAR * began / 10

    def _is_running_away(self, began: float) -> bool:
        if len(self._recent) < 2 * _STAYS or self._usual_norm <= _FAR * self._first_norm:
            return False
        levels = _levels(list(self._recent))
        if min(levels) < began:
            return False
        growths = [after / before for before, after in itertools.pairwise(levels)]
        if levels[-1] > _BOTTOMLESS * began:
            return min(growths) > _STEADY
        return growths == sorted(growths) and growths[0] > _STEEP and growths[-1] > 2 * growths[0]

    def _is_shooting_up(self, recent: list[float]) -> bool:
        """Whether it rose fast. A loss may leave 0 steeply, so early on only a high jump within three steps counts."""
        if len(recent) > 1.5 * _STAYS:
            return recent[-1] > _FAR * max(*recent[:-_STAYS], self._floor)
        return recent[-1] > _FAR * max(*recent[:-3], recent[0], 1)


def _stays_above(losses: list[float], limit: float) -> bool:
    levels = _levels(losses)
    return min(levels) >= limit and levels[-1] >= 0.6 * max(levels)


def _levels(losses: list[float]) -> list[float]:
    """The median of each quarter."""
    size = len(losses) // 4
    return [median(losses[at : at + size]) for at in range(0, 4 * size, size)]
