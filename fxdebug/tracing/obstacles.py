"""What a traced run did that a graph can't repeat, and the line at which it did."""

import functools
import gc
import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture import source, stacks
from fxdebug.capture.tape import Op, RawStack, Tape, Value
from fxdebug.tracing.births import Births, reachable
from fxdebug.tracing.handed import is_own
from fxdebug.tracing.memory import storage_of
from fxdebug.tracing.values import TraceValues

Place = Op | RawStack

UNSEEN_CODE = "code that trace can't see into"
THROUGH_A_STORAGE = "it gets at a tensor through its storage, as `copy.copy` and `pickle` do"
_SEEDS = "it seeds or rewinds a Generator of its own"


@dataclass
class _Stream:
    """A Generator that the run drew from."""

    generator: torch.Generator
    op: Op
    first: Tensor
    last: Tensor


class Obstacles:
    """Only the first is kept, since the others may follow from it. Call its methods with torch functions disabled."""

    def __init__(self, values: TraceValues, births: Births) -> None:
        self.passed: set[int] = set()  # the ids of the objects in the arguments
        self._values = values
        self._births = births
        self._first = ""
        self._streams: dict[int, _Stream] = {}
        self._copied: list[Any] = []

    def add(self, cause: str, place: Place) -> None:
        self._first = self._first or f"{cause}, {spell_place(self._values.tape, place)}".removesuffix(", ")

    def own_ids(self) -> set[int]:
        """Those of the objects that each call of the model makes anew, or is passed."""
        return self._births.so_far() | self.passed

    def before(self, op: Op) -> None:
        for value in op.inputs:
            if self._values.has_moved(value):
                self.add("a tensor was given other memory before its use, as by `swap_tensors`", op)
        while self._values.objects:
            item = self._values.objects.pop()
            if isinstance(item, torch.Generator):
                self._before_a_draw(item, op)
            elif isinstance(item, torch.UntypedStorage | torch.TypedStorage):
                self.add(THROUGH_A_STORAGE, op)
            elif op.spec.role != "opaque" and self._tensors_of_the_run_in(item):
                self.add(f"{op.spec.name} is passed a {type(item).__name__} that holds one of the run's tensors", op)

    def after(self, op: Op) -> None:
        for value in op.inputs:
            self._values.has_moved(value)  # if so, the graph's op will move it too
        for stream in self._streams.values():
            if stream.op is op:
                stream.last = stream.generator.get_state()

    def note_copy(self, tensor: Tensor) -> None:
        """In the graph each tensor is copied on its own."""
        storage = storage_of(tensor)
        if storage is not None and any(other() is storage for other in self._copied):
            self.add("it deep-copies tensors that share their memory", self._values.tape.ops[-1])
        self._copied += [] if storage is None else [weakref.ref(storage)]

    def check_results(self, templates: Any) -> None:
        """These have slots for the tensors that were found, so any that is left would be frozen."""
        if self._tensors_of_the_run_in(templates):
            holders = "an object with slots, a deque, a set, a function or a generator"
            self.add(f"it returns or stores a tensor inside {holders}", [])

    def check_outsiders(self, sealed: Iterable[Tensor], models: Iterable[nn.Module]) -> None:
        """Each becomes a constant or an attribute. `sealed` are in the arguments, but were not found as inputs."""
        values, new, sealed_ids = self._values, self._births.so_far(), set(map(id, sealed))
        weights = {id(weight) for model in models if id(model) not in new for weight in model.parameters()}
        for value, tensor in values.held.items():
            op = values.met_by[value]
            if id(tensor) in new and id(tensor) in weights:
                self.add("you must call it once before tracing it, since it makes a parameter that it then uses", op)
            elif id(tensor) in sealed_ids and value.owner is None:
                self.add("it uses a tensor that an argument holds in slots, a deque, a set or too deep inside", op)
            elif compat.is_transformed(tensor):
                self.add("it uses a torch.func transform other than vmap", op)
            elif value not in values.twins and not self._is_constant(value, tensor, new):
                self.add(f"it uses a tensor from another thread, a torch.func transform or other {UNSEEN_CODE}", op)
        for stream in self._streams.values():
            if _is_new(stream.generator, self._births):
                self.add("it draws from a Generator that it makes itself", stream.op)

    def check_rewound(self) -> None:
        """Once the run is undone, each Generator must stand where the first draw found it."""
        for stream in self._streams.values():
            if not torch.equal(stream.generator.get_state(), stream.first):
                self.add(_SEEDS, stream.op)

    def refuse(self) -> None:
        if self._first:
            raise NotImplementedError(
                f"trace can't make a graph of this model: {self._first}. checked and record still work on it"
            )

    def _before_a_draw(self, generator: torch.Generator, op: Op) -> None:
        state = generator.get_state()
        stream = self._streams.setdefault(id(generator), _Stream(generator, op, state, state))
        stream.op = op
        if generator is torch.default_generator:
            return
        # Where one stood before the run is known only for an argument's or a module's.
        names = {name for code, _ in op.stack if stacks.is_users(code.co_filename) for name in code.co_names}
        if not torch.equal(stream.last, state) or (
            names & {"manual_seed", "set_state"} and id(generator) not in self.passed
        ):
            self.add(_SEEDS, op)

    def _tensors_of_the_run_in(self, item: Any) -> bool:
        own = functools.cache(self.own_ids)
        inside = reachable(item, lambda part: is_own(part, own))
        return any(isinstance(part, Tensor) and self._values.memory.is_of_the_run(part) for part in inside)

    def _is_constant(self, value: Value, tensor: Tensor, new: set[int]) -> bool:
        if value.gradient_slot is not None:
            return value.gradient_slot[0] < self._values.tape.first_node and id(tensor) not in new
        if value in self._values.blanks:  # which an extension's kernel may have filled
            return value in self._values.met_by[value].targets
        if id(tensor) not in new or value in self._values.as_met or not tensor.numel() or tensor.is_meta:
            return True
        return not self._values.memory.is_of_the_run(tensor) and _wraps_an_older_tensor(tensor, new)


def here() -> RawStack:
    return [(frame.f_code, frame.f_lasti) for frame in stacks.frames_above(sys._getframe())]


def lines_of(tape: Tape, place: Place) -> list[tuple[CodeType, int]]:
    """The user's frames, the outermost first."""
    stack = place
    if isinstance(place, Op):
        stack = [*place.stack, *(entry for scope in place.scope.outwards() for entry in scope.stack)]
    assert not isinstance(stack, Op)
    return ([entry for entry in stack if stacks.is_users(entry[0].co_filename)] or tape.caller)[::-1]


def spell_place(tape: Tape, place: Place) -> str:
    lines = [line for line in lines_of(tape, place) if not _is_pythons(line[0].co_filename)][-1:]
    return "".join(f"at {source.shareable_path(code.co_filename)}:{source.position(code, at)[0]}" for code, at in lines)


def _is_pythons(filename: str) -> bool:
    return os.path.dirname(filename) == os.path.dirname(os.__file__)


def _wraps_an_older_tensor(tensor: Tensor, new: set[int]) -> bool:
    """As `Variable(self.start)` does."""
    storage = storage_of(tensor)
    older = (item for item in gc.get_objects() if issubclass(type(item), Tensor) and id(item) not in new)
    return storage is not None and any(storage_of(other) is storage for other in older)


def _is_new(generator: torch.Generator, births: Births) -> bool:
    """The collector doesn't list one, so this goes by what holds it."""
    holders = gc.get_referrers(generator)
    return births.so_far().issuperset(map(id, holders))
