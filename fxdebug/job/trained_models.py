"""The checks that a training step's backward passes went through. Its update is judged under them."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from fxdebug.capture.modules import tree_of
from fxdebug.capture.tape import Scope, Tape
from fxdebug.job.check import Check
from fxdebug.job.model import CheckedModel
from fxdebug.safety.weak import WeakTable

_MAX_MODELS = 16  # a job that never updates may make a new module for each call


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
    others: list[Check] = field(default_factory=list)  # the model's other calls in that pass, and earlier failed ones

    @property
    def has_failed(self) -> bool:
        return any(check.failed for check in (self.check, *self.others))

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

    def latest_first(self) -> list[TrainedModel]:
        """The models. The one nearest to the latest loss comes first."""
        return list(reversed(self._by_model.values()))

    def add(self, calls: Sequence[PassedCall], latest_tapes: WeakTable[nn.Module | TrainedModel, Tape]) -> None:
        """Take in the calls of one backward pass, and keep their tapes in `latest_tapes`."""
        for earlier in self._by_model.values():
            earlier.others = [check for check in earlier.others if check.failed][:1]
        guarded = [m for call in calls if call.check.plan.is_guarded for m in call.modules if m in latest_tapes]
        for call in reversed(calls):
            trained, tape = self._replace(call), call.tape
            if tape is not None:
                trained.recorded = weakref.ref(tape)
                main = None if tape.main is None else tape.main.root()
                latest_tapes[trained if main is None else main] = tape
            if guarded and (tape is None or tape.is_of_a_program):
                largest = max(guarded, key=lambda module: len(tree_of(module).sites))
                trained.stand_in = weakref.ref(latest_tapes[largest])

    def _replace(self, call: PassedCall) -> TrainedModel:
        """Make this its model's latest call."""
        before = self._by_model.pop(call.check.model, None)
        trained = self._by_model[call.check.model] = TrainedModel(call.check, list(map(weakref.ref, call.modules)))
        if before is not None:
            trained.others = before.others
            trained.others.append(before.check)
            trained.modules += [ref for ref in before.modules if ref() is not None and ref not in trained.modules]
        if len(self._by_model) > _MAX_MODELS:
            del self._by_model[next(iter(self._by_model))]
        return trained
