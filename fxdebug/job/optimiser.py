"""One optimiser's course through a job, and from that the number of the training step that is under way."""

import gc
import itertools
import weakref
from collections import deque
from collections.abc import Collection, Iterator

from torch import Tensor
from torch.optim import Optimizer

from fxdebug.job.history import Log
from fxdebug.job.input_ranges import Outlier
from fxdebug.observers.divergence import Watcher
from fxdebug.safety.weak import WeakTable

_clock = itertools.count(1)
_recent: deque["Course"] = deque(maxlen=16)  # by their turns


class Course:
    """An optimiser that takes its turns after another's, as a GAN's second does, shares that one's steps."""

    time = 0  # of its latest step, on a clock that all share
    has_bad_weights = False  # after its latest step
    outlier: Outlier | None = None  # the latest
    _leader: "Course | None" = None
    _is_following = False  # it has come after the leader twice; once may be the start of another job
    _followed_at = 0  # the leader's step

    def __init__(self, optimiser: Optimizer) -> None:
        self.optimiser = weakref.ref(optimiser)
        self.steps = _steps_before(optimiser)  # finished or skipped
        self.log = Log()
        self.watcher = Watcher()
        self._turns_due: dict[int, int] = {}  # by a follower's id: the step of this one in which it is expected next

    @property
    def under_way(self) -> int:
        lead = self._leader if self._is_following and self._leader else self
        return lead.steps + (lead.steps not in lead._turns_due.values())

    @property
    def is_due(self) -> bool:
        """Whether the step that is under way still waits for this one."""
        return not self._is_following or self._leader is None or self._followed_at < self.under_way

    def count_step(self, previous: "Course | None") -> int:
        """Count a step that came after one of `previous`, and return its number."""
        leader = previous and (previous._leader or previous)
        last_at = self._followed_at if leader is self._leader else 0
        self.steps, self.time = self.steps + 1, next(_clock)
        _recent.append(self)
        self._turns_due = {key: step for key, step in self._turns_due.items() if step >= self.steps}
        if leader is None or leader is self or leader.steps < self.steps or leader.steps == last_at:
            self._leader, self._is_following = None, False
            return self.steps
        leader._turns_due[id(self)] = 2 * leader.steps - last_at
        self._leader, self._is_following, self._followed_at = leader, bool(last_at), leader.steps
        return leader.steps if last_at else self.steps


courses: WeakTable[Optimizer, Course] = WeakTable()


def last_courses() -> list[Course]:
    """The course that took the latest step, and those that took turns with it."""
    return [course for course in _recent if (course._leader or course) is (_recent[-1]._leader or _recent[-1])]


def parameters_of(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def course_training(parameters: Collection[int]) -> Course | None:
    """The course whose turn it is, of those that update any of the parameters with these ids."""
    found = [course for optimiser, course in courses.items() if _updates(optimiser, parameters)]
    latest = max(found, key=lambda course: course.time, default=None)
    if latest is not None and latest.steps > 1:
        partners = [course for course in found if (course._leader or course) is (latest._leader or latest)]
        return min(partners, key=lambda course: (not course.is_due, course.time))
    new = (optimiser for optimiser in all_optimisers() if optimiser not in courses and _updates(optimiser, parameters))
    waiting = next(new, None) if parameters else None
    return latest if waiting is None else Course(waiting)


def _updates(optimiser: Optimizer, parameters: Collection[int]) -> bool:
    return any(id(parameter) in parameters for parameter in parameters_of(optimiser))


def all_optimisers() -> Iterator[Optimizer]:
    """Also those that have taken no step, and so have passed no hook. This reads the whole heap."""
    kinds = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    used = [kind for kind in kinds if getattr(kind.step, "hooked", False)]  # torch marks it at the first instance
    found = gc.get_referrers(*used) if used else []
    return (item for item in found if type(item) in used and "param_groups" in vars(item))


def _steps_before(optimiser: Optimizer) -> int:
    """A job that was resumed, or that is checked from its middle, goes on from the optimiser's own count."""
    counts = [state.get("step") for state in optimiser.state.values() if isinstance(state, dict)]
    return max((int(n) for n in counts if isinstance(n, int) or (isinstance(n, Tensor) and n.ndim == 0)), default=0)
