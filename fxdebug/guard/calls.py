"""The guarded calls that a backward pass may still reach."""

import weakref
from collections.abc import Callable

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.calls.invocation import Invocation
from fxdebug.capture.tape import Tape
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.job.check import Check
from fxdebug.job.guard_memory import MAX_AWAITING, GuardMemory
from fxdebug.safety.weak import WeakTable

TAGS = "fxdebug.guard"  # the metadata key of the tags on an output's autograd node
SPENT = "fxdebug.spent"  # is in that metadata once a backward pass has freed the graph below

_memories: WeakTable[GuardMemory, None] = WeakTable()  # of the models that have left a tag


class OutputTag:
    """Ties a call to its outputs' graph without the graph owning it.

    The call holds the model's attributes and caches, which may hold that graph, and the garbage collector
    can't see a cycle through autograd. So the model's `GuardMemory` owns the call, for as long as the tag lives.
    """

    def __init__(self, memory: GuardMemory) -> None:
        self._memory = weakref.ref(memory)

    def call(self) -> "GuardedCall | None":
        if (memory := self._memory()) is None:
            return None
        return memory.awaiting_backward.get(self) or _revive(memory.after_backward.get(self))


class GuardedCall:
    """A call that may still fail, in its forward or in a later backward."""

    is_finished = False  # an earlier backward pass has freed its graph
    tape: Tape | None = None  # if the call was a sample, and so recorded as well
    _tag: "weakref.ref[OutputTag] | None" = None

    def __init__(self, check: Check, invocation: Invocation) -> None:
        self.check = check
        self.memory = check.model.guard
        self.start = StartingPoint(check, invocation)

    def add_module(self, module: nn.Module) -> None:
        self.start.add_module(module)

    def await_backward(self, outputs: list[Tensor]) -> None:
        """Leave a tag on each output's node, with the output's index and its slot in that node."""
        tag = OutputTag(self.memory)
        for index, tensor in enumerate(outputs):
            if tensor.requires_grad and compat.gradient_slot(tensor):
                self._tag = weakref.ref(tag)
                compat.free_gently(tensor.grad_fn)
                compat.metadata(tensor).setdefault(TAGS, []).append((tag, index, tensor.output_nr))
                if (base := compat.base_of(tensor)) is not None:  # a write to a view takes its node out of the graph
                    compat.metadata(base).setdefault(TAGS, []).append((tag, ~index, base.output_nr))
        if self._tag is not None:
            self.memory.awaiting_backward[tag] = self
            self.memory.awaiting_backward.keep_latest(MAX_AWAITING)
            if self.memory not in _memories:
                _memories[self.memory] = None

    def end_backward(self) -> None:
        """Let go, as the graph is freed. The default mode keeps enough to explain a second pass through it."""
        tag = None if self._tag is None else self._tag()
        if tag is None:
            return
        self.memory.awaiting_backward.pop(tag)
        if self.check.plan.is_automatic and self.start.invocation.module is not None:
            self.memory.after_backward[tag] = _FinishedCall(self)

    def kept_until_the_next(self) -> "Callable[[], GuardedCall | None]":
        """Keep a module's call that gave no graph, and so has no tag, until the next. Returns what gives it back."""
        self.memory.after_backward[self.memory] = finished = _FinishedCall(self)
        ref = weakref.ref(finished)
        return lambda: _revive(ref())


class _FinishedCall:
    """A call that has had its backward. It holds no model, which the user may delete while the loss lives on."""

    def __init__(self, call: GuardedCall) -> None:
        invocation = call.start.invocation
        self.check = call.check
        self.nodes = call.start.first_node, call.start.end_node
        self.model = weakref.ref(invocation.module)
        self.rest = invocation.args, invocation.kwargs, invocation.caller, None, invocation.prefix
        self.function = invocation.call


def _revive(finished: _FinishedCall | None) -> GuardedCall | None:
    """The call, as if it began from the model's present state. A replay from there still makes the same graph."""
    if finished is None or (model := finished.model()) is None:
        return None
    call = GuardedCall(finished.check, Invocation(finished.function, model, *finished.rest))
    call.is_finished = call.start.has_returned = True
    call.start.first_node, call.start.end_node = finished.nodes
    return call


def awaiting() -> list[GuardedCall]:
    """The calls of all models that have not had their backward pass."""
    return [call for memory, _ in _memories.items() for _, call in memory.awaiting_backward.items()]


def are_any_tagged() -> bool:
    """Whether a backward pass may meet a guarded call."""
    return any(memory.awaiting_backward or memory.after_backward for memory, _ in _memories.items())
