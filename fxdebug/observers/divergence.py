"""Noticing, step by step, a loss that has shot up and stays far above where it began."""

import math
from collections import deque
from statistics import median

_FAR = 100  # times
_STAYS = 20  # steps
_TURN, _MEMORY = 10, 50  # times, and steps
_BLOCK = 5  # steps, whose median is proof against a noisy one


class Watcher:
    """Three things must hold, and each rules out a healthy look-alike.

    The loss is far above its first value, which a GAN's swings are not. It got there quickly, which a value loss
    that grows with its returns does not. And it is not on its way back down, as it is after a spike.
    """

    first: float | None = None
    _floor = 0.1  # a loss that is smaller than this has no scale to speak of
    _has_shot_up = False
    _has_told = False
    _usual_norm = 0.0

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=2 * _STAYS)

    def is_turning(self, grad_norm: float) -> bool:
        """Take in a step's gradient norm. True if it is far above its recent level, and so worth a closer look."""
        usual = self._usual_norm or grad_norm
        if math.isfinite(grad_norm):
            self._usual_norm = usual + (grad_norm - usual) / _MEMORY
        return grad_norm > _TURN * usual

    def has_just_diverged(self, loss: float) -> bool:
        """Take in a step's loss. True once for each divergence."""
        if not math.isfinite(loss):
            return False
        if self.first is None:
            self.first = loss
        if loss < 0:  # so its zero is arbitrary, and a start near it means nothing
            self._floor = 1.0
        began = max(abs(self.first), self._floor)
        self._recent.append(abs(loss))
        if loss <= began and self._is_back(began):
            self._has_shot_up = self._has_told = False
        if loss < began or self._has_told:
            return False
        recent = list(self._recent)
        self._has_shot_up = self._has_shot_up or self._is_shooting_up(recent)
        self._has_told = self._has_shot_up and _stays_above(recent[-_STAYS:], _FAR * began)
        return self._has_told

    def _is_back(self, began: float) -> bool:
        return (self._has_shot_up or self._has_told) and max(list(self._recent)[-_BLOCK:]) <= _FAR * began / 10

    def _is_shooting_up(self, recent: list[float]) -> bool:
        """A loss that starts near 0 may leave it steeply, so early on only a high jump within three steps counts."""
        if len(recent) > 1.5 * _STAYS:
            return recent[-1] > _FAR * max(*recent[:-_STAYS], self._floor)
        return recent[-1] > _FAR * max(*recent[:-3], recent[0], 1)


def _stays_above(losses: list[float], limit: float) -> bool:
    if len(losses) < _STAYS or losses[0] < limit:
        return False
    levels = [median(losses[at : at + _BLOCK]) for at in range(0, _STAYS, _BLOCK)]
    return min(levels) >= limit and levels[-1] >= 0.6 * max(levels)
