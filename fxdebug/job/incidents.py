"""Incidents: each cause gets one report, and its repeats and consequences are counted under it."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.failed_weights import weights_behind
from fxdebug.capture.tape import Tape, Value
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.job.spoiled_weights import spoiler_of
from fxdebug.safety.weak import Ref
from fxdebug.schema.wording import OF_VALUES
from fxdebug.tensors import screen

_MAX_INCIDENTS, _MAX_OPEN = 256, 16
_SPOILED = 1e6  # a weight so large is as good as infinite


@dataclass(eq=False)
class Incident:
    """A failure that has had a report, with its repeats."""

    headline: str
    optimiser: TrackedOptimiser | None  # None where nothing is trained, so that `first` and `last` count calls
    first: int  # 0 if it belongs to no step or call
    last: int
    picture: str = ""
    rank: int | None = None
    count: int = 1
    is_survived: bool = False  # the job is known to have gone on from it
    is_nonfinite: bool = False  # the job went on with a NaN or inf, which may have spoiled something
    is_a_mistake: bool = False
    has_spread: bool = False  # the user has been told that it reached the weights
    successor: TrackedOptimiser | None = None  # a newer optimiser that has gone on with its weights
    weights: list[Ref] = field(default_factory=list)  # that were behind it, whenever it happened
    nearby: list[Ref] = field(default_factory=list)  # all that were used in those steps

    def note_weights(self, blame: Blame) -> None:
        self.weights = _joined(self.weights, weights_behind(blame))
        self.nearby = _joined(self.nearby, blame.tape.weights())

    def has_spoiled_any(self, weights: Sequence[Tensor], tape: Tape) -> bool:
        """Whether one of these is spoiled through it. Clipping or an average takes a NaN to other weights too."""
        if any(map(_is_spoiled, _among(self.weights, weights))):
            return True
        own_steps = {spoiler.step for ref in self.weights if (spoiler := spoiler_of(ref())) is not None}
        spoilers = [spoiler_of(weight) for weight in weights if _is_spoiled(weight)]
        if any(spoiler is not None and spoiler.step in own_steps for spoiler in spoilers):
            return True
        was_written_by_hand = None in spoilers
        return was_written_by_hand and any(map(_is_spoiled, _among(self.nearby, tape.weights())))

    def has_spoiled_weights(self) -> bool:
        """Whether one of its weights is spoiled. That one moves to the front, so that asking again is one read."""
        with compat.unobserved():
            at = next((at for at, ref in enumerate(self.weights) if _is_spoiled(ref())), None)
        if at:
            self.weights.insert(0, self.weights.pop(at))
        return at is not None

    @property
    def began(self) -> str:
        return f"{'call' if self.optimiser is None else 'training step'} {self.first:,}"

    @property
    def span(self) -> str:
        """`training step 20, and 13 more up to 280`. An evaluation after the last step is no further step."""
        count, last = self.count, self.last
        if self.optimiser is not None and self.first <= self.optimiser.steps == last - 1:
            if last - self.first + 1 == count:
                count -= 1
            last -= 1
        if count == 1:
            return self.began
        more = f"{self.began}, and {count - 1:,} more"
        return f"{more} up to {last:,}" if last > self.first else more


class Incidents:
    """The incidents of one checked object, or of all under one `set_debug`."""

    def __init__(self) -> None:
        self.saved = itertools.count(1)  # against `max_reports`
        self.reports = 0  # failures for which one was built
        self.repeats = 0  # failures that were only counted
        self.gradient_jumps = 0  # steps in which the gradients' norm was far above its recent level
        self.by_key: dict[Hashable, Incident] = {}
        self.open: list[Incident] = []  # those that may have spoiled something, the latest last

    def add(self, key: Hashable, blame: Blame, incident: Incident) -> None:
        """Remember a new incident, unless there are too many already."""
        self.note(incident, blame)
        if len(self.by_key) < _MAX_INCIDENTS:
            self.by_key[key] = incident

    def note(self, incident: Incident, blame: Blame | None = None) -> None:
        """Note that it has just happened, for the first time or again."""
        if incident.is_nonfinite:
            self.open = [*(other for other in self.open if other is not incident), incident][-_MAX_OPEN:]
        if blame is not None:
            incident.note_weights(blame)

    def close_all(self) -> None:
        """Note that a step has gone well, so that no later failure follows from an earlier one."""
        for incident in self.open:
            incident.has_spread = False
        self.open = []

    def behind(self, blame: Blame) -> Incident | None:
        """The incident that left the model in the state which this failure comes from."""
        if not self.open or blame.kind == "divergence":
            return None
        is_of_values = "nonfinite_link" in blame.facts or OF_VALUES.search(blame.message)
        if blame.kind == "exception" and not (blame.tape.readable and is_of_values):
            return None
        red, weights = blame.red, weights_behind(blame)
        is_a_buffer = isinstance(red, Value) and red.owner is not None and not red.is_parameter
        for incident in reversed(self.open):
            if is_a_buffer and _among(incident.nearby, blame.tape.weights()):
                return incident
            if blame.phase != "update" and incident.has_spoiled_any(weights, blame.tape):
                return incident
        return None


def _joined(refs: list[Ref], weights: Iterable[Tensor]) -> list[Ref]:
    known = {id(ref()): ref for ref in refs if ref() is not None}
    known |= {id(weight): Ref(weight) for weight in weights if id(weight) not in known}
    return list(known.values())


def _among(refs: list[Ref], weights: Iterable[Tensor]) -> list[Tensor]:
    known = {id(ref()) for ref in refs}
    return [weight for weight in weights if id(weight) in known]


def _is_spoiled(weight: Tensor | None) -> bool:
    """Whether it is NaN, infinite or as good as that. A -inf, or a huge frozen weight, may be stored on purpose."""
    bounds = None if weight is None else screen.read(weight)
    if weight is None or bounds is None:
        return False
    limit = _SPOILED if weight.requires_grad else math.inf
    return not (bounds.high < limit and (bounds.low > -limit or bounds.flag == "-inf"))
