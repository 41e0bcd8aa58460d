"""What guard mode remembers of one checked model."""

import math

from fxdebug.guard.doubtful_results import Look
from fxdebug.safety.weak import WeakTable

MAX_AWAITING = 64  # calls

_ROUTINE_FALLS, _LOW_SCALE = 3, 16


class Overflows:
    """Those under a loss scale. They are routine until the scale keeps falling."""

    _lowest_scale = math.inf
    _falls = 0  # how often a new lowest has come after a step that went well

    def keep_falling(self, scale: float, follows_a_good_step: bool) -> bool:
        """Take in one more."""
        if scale >= self._lowest_scale:
            return False
        self._lowest_scale = scale
        self._falls += follows_a_good_step
        return self._falls >= _ROUTINE_FALLS or scale <= _LOW_SCALE


class GuardMemory:
    only_parameters_are_leaves = False  # as a walk of a call's graph has shown

    def __init__(self) -> None:
        self.overflows = Overflows()
        self.meant: set[Look] = set()  # a replay has shown that results which look so were no fault
        # It owns each call for as long as the call's ticket lives. The ledger in turn owns this, so that the
        # garbage collector can free a model that is dropped while a call still waits.
        self.awaiting_backward: WeakTable[object, object] = WeakTable()
        self.spent: WeakTable[object, object] = WeakTable()  # likewise, those that have had it, until the next call
