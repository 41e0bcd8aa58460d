"""What is remembered about a checked object between its calls. None of it is copied or pickled."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxdebug.blame.blame import Blame
from fxdebug.capture.tape import Tape
from fxdebug.checking import options as settings
from fxdebug.checking.auto.pace import FIRST_CALLS, Pace
from fxdebug.checking.guard.memory import GuardMemory
from fxdebug.checking.options import Options
from fxdebug.training.course import Course
from fxdebug.training.incidents import Incident, Incidents
from fxdebug.training.inputs import Usual
from fxdebug.weak import WeakTable

_MEASURED_EVERY = 17  # checks. A prime, so that it doesn't fall into step with a job's own periods.
_LONG_STREAK = 64  # repeats in a row, after which the job is broken whatever else may happen in it


class Ledger:
    finite_step: int | None = None  # the call behind the latest backward, if its gradients were all finite
    gradients_are_bad = False  # the latest backward left a non-finite gradient, which `.grad` may still hold
    # With several ranks: a failure of this rank whose gradients are not yet reduced, and what to raise then.
    is_unsynced_failure = False
    postponed: BaseException | None = None
    course: Course | None = None  # of the optimiser that last updated it
    repeating: Incident | None = None  # what its latest check was a repeat of
    _streak = 0  # of checks in a row that were repeats
    _opened = 0
    _turns = 0  # as the incidents had them at the latest check
    _close_until = FIRST_CALLS  # the last of those that read an accelerator at once

    def __init__(self, options: Options, name: str, incidents: Incidents | None = None) -> None:
        """With no name, each report takes that of its main model."""
        self.options = options
        self.name = options.name or name
        self.incidents = incidents or Incidents()
        self.calls: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))  # by the part's path
        self.usual = Usual()
        self.guard = GuardMemory()
        self.pace = Pace(self.incidents)
        self._told = self.incidents.told
        self.spent: deque[list[weakref.ref[Tape]]] = deque()  # the tapes of each of the last few backward passes

    def open_check(self, step: int) -> "Check":
        """Once a failure that keeps repeating can hide no other, it is traced only after 2, 4, 8… repeats."""
        incident, self.repeating = self.repeating, None
        self._streak = self._streak + 1 if incident else 0
        self._opened += 1
        if self._told != self.incidents.told:
            self._told, self._close_until = self.incidents.told, self._opened + FIRST_CALLS - 1
        check = Check(self, step, reads_at_once=self._opened <= self._close_until)
        if incident is not None and self._streak & (self._streak - 1):
            check.rests_on_weights = incident.has_spoiled_weights()
            check.presumed = incident if check.rests_on_weights or self._streak > _LONG_STREAK else None
        is_due = self._opened % _MEASURED_EVERY == 0 or self._turns != self.incidents.turns
        check.is_measured = check.reads_at_once or (self.course is not None and is_due)
        self._turns = self.incidents.turns
        return check


@dataclass(eq=False)
class Check:
    """One call under a ledger, or one step of a block."""

    ledger: Ledger
    step: int
    is_compiled: bool = False
    is_guarded: bool = False
    may_be_traced: bool = False  # the default mode chooses how this model's calls are checked
    is_studied: bool = False  # and learns from this one
    reads_at_once: bool = False  # even from an accelerator
    is_measured: bool = False  # its nodes' magnitudes go into the history, or into its report
    is_a_node: bool = False  # of a program's step, which decides whether its output is a failure
    failed: bool = False  # it has its report, so what follows from the same fault gets none
    syncs_gradients: bool = True  # False within DistributedDataParallel.no_sync
    presumed: Incident | None = None  # what any non-finite result of it is taken for
    rests_on_weights: bool = False  # that presumption does, which were spoiled when the check began
    name_inputs: Callable[[], None] | None = None  # an open `watch` block learns them only when it has to report
    call: Any = None  # the `GuardedCall` of a node, until the program has taken it over
    inlined: set[Pace] = field(default_factory=set)  # of the models whose calls a program's step has traced
    # By the id of the model: in a program, the number of its latest call; for `save_tensors`, what that began with.
    steps: dict[int, int] = field(default_factory=dict)
    beginnings: dict[int, dict[str, Tensor]] = field(default_factory=dict)

    def count_under(self, incident: Incident, blame: Blame | None = None, training_step: int | None = None) -> None:
        """It failed, and that is no news. The step is the one under way, unless it is given."""
        ledger = self.ledger
        self.failed, ledger.finite_step = True, None
        course = incident.course = incident.course and (ledger.course or incident.course)
        incident.repeat(self.step if course is None else training_step or course.under_way)
        ledger.incidents.counted += 1
        ledger.incidents.note(incident, blame)
        if ledger.options.on_nonfinite == "warn" and training_step is None and not (blame and blame.is_incurable):
            ledger.repeating = incident


_ledgers: WeakTable[dict[str, Any], Ledger] = WeakTable()


def ledger_of_stored(stored: dict[str, Any]) -> Ledger:
    """The ledger of the module that holds these settings. A copy of the module has its own."""
    return _ledgers.get(stored) or _ledgers.setdefault(stored, Ledger(settings.restore(stored), stored["model"]))
