"""What is known of each optimiser, and from that the number of the training step that is under way."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Collection

from torch import Tensor
from torch.optim import Optimizer

from fxdebug.job.history import Log
from fxdebug.job.input_ranges import Outlier
from fxdebug.job.spoiled_weights import WeightCheck
from fxdebug.job.torch_optimisers import all_optimisers, parameters_of
from fxdebug.safety.weak import WeakTable

_MAX_FOLLOWERS = 16
_SETTINGS = ("lr", "momentum", "weight_decay", "decoupled_weight_decay", "maximize")


class TrackedOptimiser:
    """One optimiser's steps. One that takes its turns after another, as a GAN's second does, shares its leader's."""

    is_ignored = False  # it trains nothing that is checked
    stepped_at = 0  # on a clock that all of a job's optimisers share; 0 before its first step
    has_bad_weights = False  # after its latest step
    outlier: Outlier | None = None  # the latest among the inputs
    _leader: "TrackedOptimiser | None" = None
    _is_following = False  # it has come after the leader twice; once may be the start of another job
    _followed_at = 0  # the leader's step

    def __init__(self, optimiser: Optimizer) -> None:
        self.ref = weakref.ref(optimiser)
        self.steps = _steps_before(optimiser)  # finished or skipped
        self.log = Log()
        self.weight_check = WeightCheck()
        self._turns_due: dict[int, int] = {}  # by a follower's id: the step of this one in which it is expected next
        self._followers: deque[TrackedOptimiser] = deque(maxlen=_MAX_FOLLOWERS)

    @property
    def leader(self) -> "TrackedOptimiser":
        """The optimiser that it takes its turns after, or else itself."""
        return self._leader or self

    @property
    def under_way(self) -> int:
        """The number of the training step that is under way."""
        leader = self.leader if self._is_following else self
        waits_for_a_follower = leader.steps in leader._turns_due.values()
        return leader.steps if waits_for_a_follower else leader.steps + 1

    @property
    def is_due(self) -> bool:
        """Whether the step that is under way still waits for this one."""
        return not self._is_following or self._followed_at < self.under_way

    def partners(self) -> list["TrackedOptimiser"]:
        """Itself, and those that take turns with it."""
        leader = self.leader
        return [self, leader, *(follower for follower in leader._followers if follower.leader is leader)]

    def note_resumption(self, optimiser: Optimizer) -> None:
        """Take up the optimiser's own count, if its state has been loaded before its first step."""
        if not self.stepped_at:
            self.steps = max(self.steps, _steps_before(optimiser))

    def count_step(self, previous: "TrackedOptimiser | None") -> int:
        """Count a step that came after one of `previous`, and return its number."""
        if previous is self and self._leader is None and not self._turns_due:  # it takes no turns with another
            self.steps += 1
            return self.steps
        leader = None if previous is None else previous.leader
        followed_at = self._followed_at if leader is self._leader else 0
        self.steps += 1
        self._turns_due = {key: step for key, step in self._turns_due.items() if step >= self.steps}
        if leader is None or leader is self or leader.steps < self.steps or leader.steps == followed_at:
            self._leader = None
            self._is_following = False
            return self.steps
        period = leader.steps - followed_at
        leader._turns_due[id(self)] = leader.steps + period
        self._leader = leader
        self._is_following = followed_at > 0
        self._followed_at = leader.steps
        if self._is_following and self not in leader._followers:
            leader._followers.append(self)
        return leader.steps if self._is_following else self.steps


class TrackedOptimisers:
    """A job's optimisers, for as long as each lives."""

    def __init__(self) -> None:
        self.clock = itertools.count(1)
        self._tracked: WeakTable[Optimizer, TrackedOptimiser] = WeakTable()

    def __len__(self) -> int:
        return len(self._tracked)

    def track(self, optimiser: Optimizer) -> TrackedOptimiser:
        """What is known of an optimiser, which may be nothing yet."""
        return self._tracked.get(optimiser) or self._tracked.setdefault(optimiser, TrackedOptimiser(optimiser))

    def have_bad_weights(self) -> bool:
        return any(tracked.has_bad_weights for _, tracked in self._tracked.items())

    def whose_turn(self, weights: Collection[int]) -> TrackedOptimiser | None:
        """The optimiser that is to step next, of those that update any of the weights with these ids."""
        if not weights:
            return None
        found = [t for optimiser, t in self._tracked.items() if t.stepped_at and updates_any(optimiser, weights)]
        latest = max(found, key=lambda tracked: tracked.stepped_at, default=None)
        if latest is not None and latest.steps > 1:
            partners = [tracked for tracked in found if tracked.leader is latest.leader]
            return min(partners, key=lambda tracked: (not tracked.is_due, tracked.stepped_at))
        for optimiser in all_optimisers():  # in the first step, one may be still to come
            if updates_any(optimiser, weights) and self._tracked.get(optimiser) not in found:
                waiting = self.track(optimiser)
                waiting.is_ignored = False
                waiting.note_resumption(optimiser)
                return waiting
        return latest


def updates_any(optimiser: Optimizer, weights: Collection[int]) -> bool:
    """Whether it holds any of the weights with these ids."""
    return any(id(parameter) in weights for parameter in parameters_of(optimiser))


def settings_of(optimiser: Optimizer) -> tuple[dict[str, float], ...]:
    """Each group's settings that can make a job diverge. One that is a tensor stays unread, on its device."""
    groups = ({name: group.get(name) for name in _SETTINGS} for group in optimiser.param_groups)
    return tuple(
        {name: float(value) for name, value in group.items() if isinstance(value, int | float) and math.isfinite(value)}
        for group in groups
    )


def _steps_before(optimiser: Optimizer) -> int:
    """The optimiser's own count of steps, from which a job goes on that was resumed or is checked from its middle."""
    counts = [state.get("step") for state in optimiser.state.values() if isinstance(state, dict)]
    return max((int(n) for n in counts if isinstance(n, int) or (isinstance(n, Tensor) and n.ndim == 0)), default=0)
