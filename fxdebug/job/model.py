"""What is remembered about a checked object between its calls. None of it is copied or pickled."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxdebug.blame.blame import Blame
from fxdebug.calls import options as settings
from fxdebug.calls.options import Options
from fxdebug.capture.tape import Tape
from fxdebug.job.guard_memory import GuardMemory
from fxdebug.job.incidents import Incident, Incidents
from fxdebug.job.input_ranges import Usual
from fxdebug.job.optimiser import Course
from fxdebug.job.schedule import FIRST_CALLS, Pace
from fxdebug.safety.weak import WeakTable

_MEASURED_EVERY = 17  # checks. A prime, so that it doesn't fall into step with a job's own periods.


class Ledger:
    finite_step: int | None = None  # the call behind the latest backward, if its gradients were all finite
    gradients_are_bad = False  # the latest backward left a non-finite gradient, which `.grad` may still hold
    # With several ranks: a failure of this rank whose gradients are not yet reduced, and what to raise then.
    is_unsynced_failure = False
    postponed: BaseException | None = None
    course: Course | None = None  # of the optimiser that last updated it
    repeating: Incident | None = None  # what its latest check was a repeat of
    was_abandoned = False  # that check was, so the next that is presumed to repeat it will be too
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
        """Begin a check. While spoiled weights make each one fail, only the 2nd, 4th, 8th… is traced to its origin."""
        incident, self.repeating = self.repeating, None
        self._streak = self._streak + 1 if incident else 0
        self._opened += 1
        if self._told != self.incidents.told:
            self._told, self._close_until = self.incidents.told, self._opened + FIRST_CALLS - 1
        check = Check(self, step, reads_at_once=self._opened <= self._close_until)
        is_power_of_two = self._streak.bit_count() == 1
        if incident is not None and not is_power_of_two and incident.has_spoiled_weights():
            check.presumed, check.is_abandoned = incident, self.was_abandoned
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
    presumed: Incident | None = None  # what any non-finite result of it is taken for, since the weights are spoiled
    is_abandoned: bool = False  # the job leaves it without an update, so the next may have the same training step
    explained: set[int] = field(default_factory=set)  # the ids of the origins on its tape that have had a report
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
        self.add_repeat(incident, training_step)
        ledger.incidents.counted += 1
        ledger.incidents.note(incident, blame)
        if ledger.options.on_nonfinite == "warn" and training_step is None and not (blame and blame.is_incurable):
            ledger.repeating, ledger.was_abandoned = incident, self.is_abandoned

    def add_repeat(self, incident: Incident, training_step: int | None = None) -> None:
        """Count it among the incident's steps."""
        course = incident.course = incident.course and (self.ledger.course or incident.course)
        step = self.step if course is None else training_step or course.under_way
        if step != incident.last or self.is_abandoned:
            incident.count += 1
        incident.last = step


_ledgers: WeakTable[dict[str, Any], Ledger] = WeakTable()


def ledger_of_stored(stored: dict[str, Any]) -> Ledger:
    """The ledger of the module that holds these settings. A copy of the module has its own."""
    return _ledgers.get(stored) or _ledgers.setdefault(stored, Ledger(settings.restore(stored), stored["model"]))
