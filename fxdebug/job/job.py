"""The job: everything that fxdebug knows of the running program, or of the running test."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from fxdebug.calls import options as settings
from fxdebug.calls.invocation import name_of
from fxdebug.capture.tape import Op, Tape
from fxdebug.job.incidents import Incident, Incidents
from fxdebug.job.memory_log import MemoryLog
from fxdebug.job.model import CheckedModel
from fxdebug.job.observer import Observer, Observers
from fxdebug.job.optimiser import TrackedOptimiser, TrackedOptimisers
from fxdebug.job.step import Step
from fxdebug.job.trained_models import TrainedModel
from fxdebug.safety.weak import WeakTable

MAX_REPORTED = 1000


class DebugMode:
    """One `set_debug(True)`. Its models share their options and incidents, and so `max_reports`."""

    def __init__(self, options: settings.Options) -> None:
        self.options = options
        self.incidents = Incidents()
        self._models: WeakTable[Callable[..., Any], CheckedModel] = WeakTable()

    def model_of(self, callee: Callable[..., Any]) -> CheckedModel:
        known = self._models.get(callee)
        return known or self._models.setdefault(callee, CheckedModel(self.options, name_of(callee), self.incidents))


class TrainingLoop(threading.local):
    """What one thread has just done."""

    optimiser: TrackedOptimiser | None = None  # that took the latest step
    stepping = 0  # the id of the frame in which torch wraps the step that is under way
    # The latest call whose NaN was only warned of, and its results. The next module may be handed them.
    warned_model: CheckedModel | None = None
    warned_results: Sequence[weakref.ref[Tensor]] = ()

    def __init__(self) -> None:
        self.step = Step()
        # How each model's latest call ended, the latest last. It explains a `backward` that autograd refuses.
        self.calls_since_backward: WeakTable[CheckedModel, Any] = WeakTable()


class Job:
    """A process has one, and under `pytest --fxdebug` so has each test.

    All that is checked belongs to it, however it was checked: a GAN's two checked models share their training steps,
    and an optimiser keeps its history from one `watch` block to the next.
    """

    current: ClassVar["Job"]  # checking/job_lifecycle.py sets it

    debug_mode: DebugMode | None = None
    held_back: list[Any] | None = None  # if a list, reports go into it and are not published
    seeks_mistakes = False  # in all that it checks, as under `fxdebug run`, and not only with `lint=True`
    op_listener: Callable[[Tape, Op], None] | None = None  # for the call that begins, if it is inspected for them

    def __init__(self, observers: Sequence[Observer]) -> None:
        self.observers = Observers(observers)
        self.optimisers = TrackedOptimisers()
        self.loop = TrainingLoop()
        self.memory = MemoryLog()
        self.reported: list[Incident] = []  # one for each report that the user has seen
        # The latest errors that got no files, each known by its note, with what saves it. Clean-up code may catch a
        # few more while the fatal one is on its way out.
        self.unsaved_errors: deque[tuple[str, Callable[[BaseException], object]]] = deque(maxlen=8)
        # An update's report shows the step's graph, which autograd has let go by then. A module's tape holds its
        # weights, so it is kept only for as long as that module lives.
        self.latest_tapes: WeakTable[nn.Module | TrainedModel, Tape] = WeakTable()
        self._models: WeakTable[dict[str, Any], CheckedModel] = WeakTable()

    def model_of(self, stored: dict[str, Any]) -> CheckedModel:
        """What is known of the checked module that holds these stored options. A copy of it counts as another."""
        known = self._models.get(stored)
        return known or self._models.setdefault(stored, CheckedModel(settings.restore(stored), stored["model"]))

    def add_reported(self, incident: Incident, *, is_survived: bool = False) -> None:
        incident.is_survived |= is_survived
        if len(self.reported) < MAX_REPORTED and incident not in self.reported:
            self.reported.append(incident)

    def end(self) -> None:
        """Tell the observers that the job is over. A second call has no incidents left to tell of."""
        self.observers.job_ended(self.reported.copy())
        self.reported.clear()


def latest_step() -> Step:
    """This thread's latest training step, even if its update is done."""
    return Job.current.loop.step


def open_step() -> Step:
    """This thread's training step that is under way, which is a new one after an update."""
    loop = Job.current.loop
    if loop.step.is_over:
        loop.step = Step()
    return loop.step
