"""What is remembered about a checked object between its calls. None of it is copied or pickled."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fxdebug.capture.tape import Tape
from fxdebug.checking import options as settings
from fxdebug.checking.guard.memory import GuardMemory
from fxdebug.checking.options import Options
from fxdebug.weak import WeakTable


class Ledger:
    finite_step: int | None = None  # the call behind the latest backward, if its gradients were all finite
    gradients_are_bad = False  # the latest backward left a non-finite gradient, which `.grad` may still hold
    # With several ranks: a failure of this rank whose gradients are not yet reduced, and what to raise then.
    is_unsynced_failure = False
    postponed: BaseException | None = None

    def __init__(self, options: Options, name: str, reports: Iterator[int] | None = None) -> None:
        self.options = options
        self.name = options.name or name
        self.reports = reports or itertools.count(1)
        self.calls: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))  # by the part's path
        self.guard = GuardMemory()
        self.spent: deque[list[weakref.ref[Tape]]] = deque()  # the tapes of each of the last few backward passes


@dataclass(eq=False)
class Check:
    """One call under a ledger."""

    ledger: Ledger
    step: int
    is_compiled: bool = False
    failed: bool = False  # it has its report, so what follows from the same fault gets none
    syncs_gradients: bool = True  # False within DistributedDataParallel.no_sync
    name_inputs: Callable[[], None] | None = None  # an open `watch` block learns them only when it has to report


_ledgers: WeakTable[dict[str, Any], Ledger] = WeakTable()


def ledger_of_stored(stored: dict[str, Any]) -> Ledger:
    """The ledger of the module that holds these settings. A copy of the module has its own."""
    return _ledgers.get(stored) or _ledgers.setdefault(stored, Ledger(settings.restore(stored), stored["model"]))
