"""Incidents: each cause gets one report, and its repeats and consequences are counted under it."""

import itertools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import nn

from fxdebug.blame.blame import Blame
from fxdebug.capture import stacks
from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.schema.wording import OF_VALUES
from fxdebug.training.course import Course

_MAX_INCIDENTS = 256


@dataclass(eq=False)
class Incident:
    """A failure that the job went on from."""

    headline: str
    course: Course | None  # None where nothing is trained, so that `first` and `last` count calls
    first: int
    last: int
    picture: str = ""
    count: int = 1
    is_nonfinite: bool = True  # a divergence isn't
    has_spoiled_weights = False
    modules: list[weakref.ref[nn.Module]] = field(default_factory=list)

    def repeat(self, call: int, training_step: int | None) -> None:
        now = call if self.course is None else training_step or self.course.under_way
        self.count += now != self.last
        self.last = now

    @property
    def began(self) -> str:
        return f"{'call' if self.course is None else 'training step'} {self.first:,}"

    @property
    def span(self) -> str:
        """`training step 20, and 13 more up to 280`."""
        return self.began + f", and {self.count - 1:,} more up to {self.last:,}" * (self.count > 1)


class Incidents:
    """Those of one checked object, or of all under one `set_debug`."""

    def __init__(self) -> None:
        self.reports = itertools.count(1)
        self.by_place: dict[Hashable, Incident] = {}
        self.latest: Incident | None = None  # of those that may have spoiled something

    def add(self, blame: Blame, incident: Incident) -> bool:
        """False if there are too many to remember."""
        incident.modules = [weakref.ref(module) for module in blame.tape.models()]
        self.note(incident)
        if len(self.by_place) >= _MAX_INCIDENTS:
            return False
        self.by_place[_place(blame)] = incident
        return True

    def note(self, incident: Incident) -> None:
        """It has just happened, for the first time or again."""
        if incident.is_nonfinite:
            self.latest = incident

    def end_all(self) -> None:
        """A step has gone well, so no later failure follows from an earlier one."""
        if self.latest is not None:
            self.latest.has_spoiled_weights, self.latest = False, None

    def repeated_by(self, blame: Blame) -> Incident | None:
        return self.by_place.get(_place(blame))

    def behind(self, blame: Blame) -> Incident | None:
        """The incident that left the model in the state which this failure comes from."""
        latest, modules = self.latest, blame.tape.models()
        if (
            latest is None
            or blame.kind == "divergence"
            or not any(ref() is module for ref in latest.modules for module in modules)
        ):
            return None
        if blame.kind == "exception":
            return latest if latest.has_spoiled_weights and OF_VALUES.search(blame.message) else None
        red = blame.red
        is_stored = isinstance(red, Value) and (red.is_parameter or red.owner is not None)
        return latest if latest.has_spoiled_weights or is_stored else None


def _place(blame: Blame) -> Hashable:
    """The same for a repeat: the model, and the line or the input."""
    red = blame.red
    if isinstance(red, Value) and red.op != OUTSIDE:
        red = blame.tape.ops[red.op]
    if isinstance(red, Op):
        site = red.scope.site
        line = next((place for place in red.stack if stacks.is_users(place[0].co_filename)), None)
        where: Hashable = (red.spec.name, site and id(site.tree), line or (site and site.path))
    elif red is not None:
        where = red.samples.path if red.samples else red.path or (red.is_parameter and id(red.tensor()))
    else:
        where = None
    return blame.kind, blame.phase, id(blame.tape.main), where, blame.facts.get("bad_state")
