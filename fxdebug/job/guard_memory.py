"""What guard mode remembers of one checked model."""

import math
from collections.abc import Hashable
from typing import Any

from fxdebug.safety.weak import WeakTable

MAX_AWAITING = 1024  # calls

_ROUTINE_FALLS, _LOW_SCALE = 3, 16


class Overflows:
    """The overflows under a loss scale. They are routine until the scale keeps falling."""

    _lowest_scale = math.inf
    _falls = 0  # how often a new lowest has come after a step that went well

    def keep_falling(self, scale: float, follows_a_good_step: bool) -> bool:
        """Take in one more, and return whether the scale has fallen too often or too low."""
        if scale >= self._lowest_scale:
            return False
        self._lowest_scale = scale
        if follows_a_good_step:
            self._falls += 1
        return self._falls >= _ROUTINE_FALLS or scale <= _LOW_SCALE


class GuardMemory:
    only_parameters_are_leaves = False  # as a walk of a call's graph has shown

    def __init__(self) -> None:
        self.overflows = Overflows()
        self.meant: set[Hashable] = set()  # a replay has shown that results which look so were no fault
        # It owns each call for as long as the call's tag lives. The `CheckedModel` owns this, so that the
        # garbage collector can free a model that is dropped while a call still waits.
        self.awaiting_backward: WeakTable[object, Any] = WeakTable()
        self.after_backward: WeakTable[object, Any] = WeakTable()  # those that have had it, until the next call
