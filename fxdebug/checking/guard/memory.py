"""What guard mode remembers of one checked model."""

import math

from fxdebug.weak import WeakTable

MAX_AWAITING = 64  # calls


class GuardMemory:
    only_parameters_are_leaves = False  # as a walk of a call's graph has shown
    writes_infinities = False  # a replay has shown that the +inf in a call's output was no fault
    lowest_scale = math.inf  # of a GradScaler, at which a gradient has overflowed
    falls = 0  # how often a new lowest has come after a step that went well
    in_vain = 0  # how many replays of an overflow have found it routine
    replayed_at = 0  # the call of the latest

    def __init__(self) -> None:
        # It owns each call for as long as the call's ticket lives. The ledger in turn owns this, so that the
        # garbage collector can free a model that is dropped while a call still waits.
        self.awaiting_backward: WeakTable[object, object] = WeakTable()
        self.spent: WeakTable[object, object] = WeakTable()  # likewise, those that have had it, until the next call
