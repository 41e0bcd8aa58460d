"""What guard mode remembers of one checked model."""

from fxdebug.weak import WeakTable


class GuardMemory:
    only_parameters_are_leaves = False  # as a walk of a call's graph has shown
    writes_infinities = False  # a replay has shown that the +inf in a call's output was no fault

    def __init__(self) -> None:
        # It owns each call for as long as the call's ticket lives. The ledger in turn owns this, so that the
        # garbage collector can free a model that is dropped while a call still waits.
        self.awaiting_backward: WeakTable[object, object] = WeakTable()
