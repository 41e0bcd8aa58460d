"""What is remembered about a checked model between its calls. None of it is copied or pickled."""

import itertools
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator

from fxdebug.calls.options import Options
from fxdebug.capture.tape import Tape
from fxdebug.job.guard_memory import GuardMemory
from fxdebug.job.incidents import Incident, Incidents
from fxdebug.job.input_ranges import InputRanges
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.job.schedule import Schedule
from fxdebug.safety.weak import WeakTable


class CheckedModel:
    """A checked module or function. A `watch` block, and a program's code between its models, count as one too."""

    optimiser: TrackedOptimiser | None = None  # the one that last updated it
    finite_call: int | None = None  # the call behind the latest backward, if its gradients were all finite
    graph_size = math.inf  # the bytes that the graph of a call holds at most, with the weights, once that is known
    gradients_are_bad = False  # the latest backward left a non-finite gradient, which `.grad` may still hold
    # With several ranks: a failure of this rank whose gradients are not yet reduced, and what to raise then.
    has_unsynced_failure = False
    postponed_error: BaseException | None = None
    repeating: Incident | None = None  # what its latest check was a repeat of
    was_abandoned = False  # that check was, so the next that is presumed to repeat it will be too
    _repeats_in_a_row = 0

    def __init__(self, options: Options, name: str, incidents: Incidents | None = None) -> None:
        """Start with no calls. With no name, each report takes that of its main model."""
        self.options = options
        self.name = options.name or name
        self.incidents = incidents or Incidents()
        self.schedule = Schedule(options, self.incidents)
        self.input_ranges = InputRanges()
        self.guard = GuardMemory()
        self.optimisers: WeakTable[TrackedOptimiser, None] = WeakTable()  # all that have updated it
        self.old_tapes: deque[list[weakref.ref[Tape]]] = deque()  # of each of the last few backward passes
        self._calls: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def count_call(self, path: str = "") -> int:
        """The number of a new call of the model, or of its part at this path."""
        return next(self._calls[path])

    def note_update(self, optimiser: TrackedOptimiser) -> None:
        self.optimiser = optimiser
        self.optimisers[optimiser] = None
        self.schedule.is_trained = True

    def presume_repeat(self) -> Incident | None:
        """The incident that the next check will repeat if it fails, since the weights are still spoiled.

        Of a run of such checks, the 1st, 2nd, 4th, 8th… get None, and so are traced to their origin after all.
        """
        incident, self.repeating = self.repeating, None
        if incident is None:
            self._repeats_in_a_row = 0
            return None
        self._repeats_in_a_row += 1
        is_power_of_two = self._repeats_in_a_row.bit_count() == 1
        if is_power_of_two or not incident.has_spoiled_weights():
            return None
        return incident
