"""The checks that a training step's backward passes went through. Its update is judged under them."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from fxdebug.capture.modules import tree_of
from fxdebug.capture.tape import Scope, Tape
from fxdebug.job.check import Check
from fxdebug.job.model import CheckedModel
from fxdebug.safety.weak import WeakTable

_MAX_MODELS = 16  # a job that never updates may make a new module for each call
_has_failed = operator.attrgetter("failed")


class PassedCall(NamedTuple):
    """A call that a backward pass goes through."""

    check: Check
    modules: list[nn.Module]  # the outermost ones
    tape: Tape | None  # None if it was guarded, and no sample


def bare_tape(models: Sequence[nn.Module]) -> Tape:
    """A tape that can do no more than name the weights of the largest of these models."""
    tape = Tape(Scope(None, None, []), [])
    tape.main = max(map(tree_of, models), key=lambda tree: len(tree.sites), default=None)
    return tape


@dataclass
class TrainedModel:
    """A model's latest call that got a backward pass."""

    check: Check
    modules: list[weakref.ref[nn.Module]]
    recorded: Callable[[], Tape | None] = lambda: None  # a weak reference to the call's tape
    stand_in: Callable[[], Tape | None] = lambda: None  # an earlier call's, if the step's largest model was guarded

    def live_modules(self) -> list[nn.Module]:
        return [module for ref in self.modules if (module := ref()) is not None]

    def weight_names(self) -> dict[int, str]:
        """The path of each weight, by its id."""
        return {id(weight): name for module in self.live_modules() for name, weight in module.named_parameters()}

    def tape(self) -> Tape:
        """Its graph, or else a bare tape."""
        tape = self.stand_in() or self.recorded()
        if tape is not None and not tape.broken:
            return tape
        return bare_tape(self.live_modules())

    def holds_any(self, weights: Sequence[Tensor]) -> bool:
        """Whether its modules hold any of these weights, or its call used one."""
        wanted = set(map(id, weights))
        if any(id(parameter) in wanted for module in self.live_modules() for parameter in module.parameters()):
            return True
        tape = self.recorded()
        if tape is None or tape.broken:
            return False
        return any(id(value.tensor()) in wanted for value in (*tape.outsiders, *tape.inputs))


class TrainedModels:
    """The models that one training step has run backward through."""

    def __init__(self) -> None:
        self._by_model: dict[CheckedModel, TrainedModel] = {}
        self._checks: list[Check] = []  # of the latest pass, and an earlier one that has failed

    @property
    def has_failed(self) -> bool:
        return any(map(_has_failed, self._checks))

    def latest_first(self) -> list[TrainedModel]:
        """The models. The one nearest to the latest loss comes first."""
        return list(reversed(self._by_model.values()))

    def add(self, calls: Sequence[PassedCall], latest_tapes: WeakTable[nn.Module | TrainedModel, Tape]) -> None:
        """Take in the calls of one backward pass, and keep their tapes in `latest_tapes`."""
        self._checks = list(filter(_has_failed, self._checks))[:1]
        stand_in = _tape_of_the_largest(calls, latest_tapes)
        for check, modules, tape in reversed(calls):
            self._checks.append(check)
            trained = self._replace(check, modules)
            if tape is not None:
                trained.recorded = weakref.ref(tape)
                main = None if tape.main is None else tape.main.root()
                latest_tapes[trained if main is None else main] = tape
            if stand_in is not None and (tape is None or tape.is_of_a_program):
                trained.stand_in = stand_in

    def _replace(self, check: Check, modules: list[nn.Module]) -> TrainedModel:
        """Make this its model's latest call."""
        before = self._by_model.pop(check.model, None)
        trained = self._by_model[check.model] = TrainedModel(check, list(map(weakref.ref, modules)))
        if before is None:
            if len(self._by_model) > _MAX_MODELS:
                del self._by_model[next(iter(self._by_model))]
        elif before.modules != trained.modules:
            trained.modules += [ref for ref in before.modules if ref() is not None and ref not in trained.modules]
        return trained


def _tape_of_the_largest(
    calls: Sequence[PassedCall], latest_tapes: WeakTable[nn.Module | TrainedModel, Tape]
) -> Callable[[], Tape | None] | None:
    """What gives the latest tape of the largest guarded model, if one has any. Only a report asks."""
    guarded: dict[nn.Module, None] = {}
    for check, modules, _ in calls:
        if check.plan.is_guarded:
            guarded.update(dict.fromkeys(filter(latest_tapes.__contains__, modules)))
    if not guarded:
        return None
    largest = max(guarded, key=lambda module: len(tree_of(module).sites)) if len(guarded) > 1 else guarded.popitem()[0]
    return functools.partial(_latest_tape, latest_tapes, weakref.ref(largest))


def _latest_tape(tapes: WeakTable[nn.Module | TrainedModel, Tape], module: "weakref.ref[nn.Module]") -> Tape | None:
    alive = module()
    return None if alive is None else tapes.get(alive)
