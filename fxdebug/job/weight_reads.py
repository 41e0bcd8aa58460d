"""Deciding after which steps the weights are read. Most steps can neither spoil them nor move them far."""

import functools
import math
from array import array
from collections.abc import Sequence
from types import CodeType, FrameType

import torch
from torch import optim

from fxdebug.job.gradient_data import may_use_gradient_data
from fxdebug.job.update_norms import UpdateNorms

_FIRST_STEPS = 32
_LONGEST_GAP = 16  # steps
_GRADIENTS_EVERY = 4  # reads
_MOVED = 0.02  # of a weight's norm, or of 1 if that is more
_STEEPER = 4  # times the gradients' norm at the latest read
_FASTER = 1.2  # times the learning rate at the latest read
# From moderate gradients these make a moderate step, as long as their `eps` counts and their settings stay.
_STEADY = frozenset({optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop})
_SETTINGS = ("eps", "centered", "betas", "alpha", "momentum", "dampening", "weight_decay", "maximize")
_LEAST_EPS = 1e-30
_is_close = functools.partial(math.isclose, rel_tol=0.02, abs_tol=1e-12)  # clipping in bfloat16 rounds so much


class WeightReads:
    """One optimiser's. A step needs no read if it is much like the last that had one, and the weights are calm."""

    norms: Sequence[float] = ()  # of the latest read
    has_skipped = False  # the latest step
    _reads = 0
    _gap = 1
    _left = 0  # steps that may go unread
    _most_gradient = _most_rate = 0.0
    _setup: object = None
    _has_hidden_writes = False  # the job changes its gradients through `.data`, so their known norms prove nothing

    def __init__(self) -> None:
        self._callers: set[CodeType] = set()

    def note_caller(self, frame: FrameType) -> None:
        """Take in the frame that calls `step`. If it handles gradients itself, any step may have such a write."""
        if frame.f_code in self._callers:
            return
        self._callers.add(frame.f_code)
        if may_use_gradient_data(frame.f_code, frame.f_globals):
            self._has_hidden_writes, self._left = True, 0

    def is_due(self, update: UpdateNorms) -> bool:
        self._left -= 1
        is_moderate = 0 < update.grad_norm <= self._most_gradient and (update.rate or 0) <= self._most_rate
        is_moderate = is_moderate and min(update.rates, default=0) >= 0
        self.has_skipped = self._left >= 0 and is_moderate and _setup_of(update) == self._setup
        return not self.has_skipped

    def read(self, update: UpdateNorms) -> None:
        """Read the weights, and plan the next read."""
        self._reads += 1
        self.has_skipped = False
        known = update.grad_norms
        # A routine read is too frequent to afford the gradients as well, and such a write is a habit.
        update.read(gradients_too=self._reads <= _FIRST_STEPS or self._reads % _GRADIENTS_EVERY == 0)
        if update.grad_norms is not known and not all(map(_is_close, update.grad_norms, known)):
            self._has_hidden_writes = True
        rate = update.rate or 0
        setup, before, self.norms = _setup_of(update), self.norms, array("d", update.weight_norms)
        is_calm = setup == self._setup and not any(map(_has_moved, before, self.norms))
        may_skip = is_calm and self._reads >= _FIRST_STEPS and not self._has_hidden_writes and _is_steady(update)
        self._gap = min(2 * self._gap, _LONGEST_GAP) if may_skip else 1
        self._left, self._setup = self._gap - 1, setup
        self._most_gradient, self._most_rate = _STEEPER * update.grad_norm, _FASTER * rate


def _setup_of(update: UpdateNorms) -> list[object]:
    """What changes when a state is loaded, a setting is changed, or other weights get a gradient."""
    setup: list[object] = [id(update.optimiser.state), update.ids]
    for group in update.optimiser.param_groups:
        setup += map(group.get, _SETTINGS)
    return setup


def _has_moved(before: float, now: float) -> bool:
    return not abs(now - before) <= _MOVED * max(before, 1)


def _is_steady(update: UpdateNorms) -> bool:
    groups = update.optimiser.param_groups
    if type(update.optimiser) not in _STEADY or any(group.get("centered") for group in groups):
        return False
    has_room = all(weight.dtype is not torch.float16 for weight in update.weights)
    return has_room and all(group.get("eps", math.inf) >= _LEAST_EPS for group in groups)
