"""A job's first steps: how long they last, and what all lints know of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture.backward.hooks import walk
from fxdebug.capture.modules import tree_of
from fxdebug.job.check import Check
from fxdebug.job.observer import Backward, Observer
from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.lint.findings import Finding, Memories, Memory, place_of, tell
from fxdebug.safety.weak import WeakTable
from fxdebug.schema.wording import sizes
from fxdebug.tensors import reading
from fxdebug.tensors.containers import children, is_container, spell

STEPS = 50  # of any one optimiser
PATIENCE = 3  # steps, in which a weight may yet be updated by hand, or get its first gradient
_PASSES = 1000  # for a job that accumulates, or has no optimiser


class FirstSteps:
    """Models that are trained at the same time share them, and the count begins anew when another joins."""

    has_begun = False
    passes = 0  # all of the job's backward passes
    losses = 0  # those through the linted models

    def __init__(self, memories: Memories) -> None:
        self.memories = memories
        self.steps: WeakTable[Optimizer, int] = WeakTable()
        self.models: WeakTable[nn.Module, None] = WeakTable()
        self.last_reached: WeakTable[Tensor, int] = WeakTable()  # each weight that got a gradient, with `updates` then
        self.updates = 0  # by any optimiser
        self._members: dict[int, Memory] = {}
        self._latest: list[Memory] = []  # of what the latest pass ran through

    @property
    def are_over(self) -> bool:
        return self.passes > _PASSES or any(steps >= STEPS for _, steps in self.steps.items())

    def join(self, memories: Sequence[Memory]) -> bool:
        """Take in these models. False if the first steps of them all are over."""
        new = [memory for memory in memories if not memory.is_done]
        for memory in new:
            if id(memory) not in self._members:
                self._members[id(memory)] = memory
                self.has_begun = True
                self.passes = self.losses = 0
                self.steps.keep_latest(0)
        return bool(new)

    def add_backward(self, check: Check, backward: Backward) -> bool:
        """Take in a pass through this check, which has `lint=True`. False if it is too late to be linted."""
        models = [module for call in backward.calls for module in call.modules if tree_of(module).has_weights]
        tapes = [call.tape for call in backward.calls if call.tape is not None and not call.tape.broken]
        owners: Sequence[object] = models or [weight for tape in tapes for weight in tape.weights()]
        of_owners = [self.memories.of_model(owner, check) for owner in owners]
        of_check = self.memories.of_check(check)
        if not self.join(of_owners or [of_check]):
            return False
        self._latest = [*of_owners, of_check]
        self.losses += 1
        for model in models:
            self.models[model] = None
        for node in walk(backward.roots):
            if type(node) is compat.AccumulateGrad:
                self.last_reached[node.variable] = self.updates
        return True

    def add_update(self, optimiser: Optimizer) -> bool:
        """Count a step. False if the optimiser trains something else, or master copies."""
        weights = weights_with_gradients(optimiser)
        if weights and not any(weight in self.last_reached for weight in weights):
            return False
        self.steps[optimiser] = (self.steps.get(optimiser) or 0) + 1
        self.updates += 1
        return True

    def end(self) -> None:
        for memory in self._members.values():
            memory.is_done = True

    def tell(self, findings: Iterable[Finding]) -> None:
        tell(findings, self._latest)

    def tell_here(self, kind: str, message: str) -> None:
        """Print a finding at the user's line that is running."""
        self.tell([Finding(kind, place_of(Surroundings().stack()), message)])

    def listed(self, weights: Sequence[Tensor]) -> str:
        """The first of these weights by its path, and how many others there are."""
        wanted = set(map(id, weights))
        named = (pair for model, _ in self.models.items() for pair in _named_weights(model))
        names = (name for name, weight in named if id(weight) in wanted)
        first = next(names, f"a parameter of size {sizes(weights[0].shape)}")
        more = len(weights) - 1
        if not more:
            return first
        return f"{first} and 1 more parameter" if more == 1 else f"{first} and {more} more parameters"


class Lint(Observer):
    """Hears only of the first steps, and only with `lint=True`. Add a new one to the table in linter.py."""

    def __init__(self, first_steps: FirstSteps) -> None:
        self.first_steps = first_steps


def weights_with_gradients(optimiser: Optimizer) -> list[Tensor]:
    return [weight for weight in parameters_of(optimiser) if weight.grad is not None]


def is_nonzero(gradient: Tensor | None) -> bool:
    data = None if gradient is None else reading.elements(gradient, widens=False)
    return data is not None and bool(data.any())


def _named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A model's weights with their paths, and then those in a plain list or dict, which `parameters()` misses."""
    model = compat.compiled_original(model) or model
    yield from model.named_parameters(type(model).__name__)
    for path, module in model.named_modules(prefix=type(model).__name__):
        for name, holder in vars(module).items():
            if is_container(holder):
                yield from _weights_in(holder, f"{path}.{name}")


def _weights_in(holder: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    for key, item in children(holder):
        inside = item.named_parameters() if isinstance(item, nn.Module) else [("", item)]
        for rest, weight in inside:
            whole = f"{path}{spell((key,))}.{rest}".rstrip(".")
            yield f"{whole} (in a plain {type(holder).__name__}, which parameters() misses)", weight
