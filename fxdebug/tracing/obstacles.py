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
from fxdebug.files import shareable_path
from fxdebug.tracing.memory import storage_of
from fxdebug.tracing.new_objects import NewObjects, reachable
from fxdebug.tracing.opaque_arguments import is_own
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
    """Finds what keeps a run from becoming a graph. Call its methods with torch functions disabled.

    Only the first obstacle is kept, since the others may follow from it.
    """

    def __init__(self, values: TraceValues, new_objects: NewObjects) -> None:
        self.passed: set[int] = set()  # the ids of the objects in the arguments
        self._values = values
        self._new_objects = new_objects
        self._first = ""
        self._streams: dict[int, _Stream] = {}
        self._copied: list[Any] = []

    def add(self, cause: str, place: Place) -> None:
        if not self._first:
            where = spell_place(self._values.tape, place)
            self._first = f"{cause}, {where}" if where else cause

    def own_ids(self) -> set[int]:
        """The ids of the objects that each call of the model makes anew, or is passed."""
        return self._new_objects.so_far() | self.passed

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
        """Refuse deep copies of tensors that share memory, since the graph would copy each on its own."""
        storage = storage_of(tensor)
        if storage is None:
            return
        if any(other() is storage for other in self._copied):
            self.add("it deep-copies tensors that share their memory", self._values.tape.ops[-1])
        self._copied.append(weakref.ref(storage))

    def check_results(self, templates: Any) -> None:
        """Refuse a tensor of the run that is left in a result's templates, where it would be frozen."""
        if self._tensors_of_the_run_in(templates):
            holders = "an object with slots, a deque, a set, a function or a generator"
            self.add(f"it returns or stores a tensor inside {holders}", [])

    def check_outsiders(self, sealed: Iterable[Tensor], models: Iterable[nn.Module]) -> None:
        """Check that each tensor from outside can become a constant or an attribute.

        `sealed` are in the arguments, but were not found as inputs.
        """
        values = self._values
        new = self._new_objects.so_far()
        sealed_ids = set(map(id, sealed))
        weights = {id(weight) for model in models if id(model) not in new for weight in model.parameters()}
        for value, tensor in values.outside_tensors.items():
            op = values.first_users[value]
            if id(tensor) in new and id(tensor) in weights:
                self.add("you must call it once before tracing it, since it makes a parameter that it then uses", op)
            elif id(tensor) in sealed_ids and value.owner is None:
                self.add("it uses a tensor that an argument holds in slots, a deque, a set or too deep inside", op)
            elif compat.is_transformed(tensor):
                self.add("it uses a torch.func transform other than vmap", op)
            elif value not in values.rewrapped and not self._is_constant(value, tensor, new):
                self.add(f"it uses a tensor from another thread, a torch.func transform or other {UNSEEN_CODE}", op)
        for stream in self._streams.values():
            if _is_new(stream.generator, self._new_objects):
                self.add("it draws from a Generator that it makes itself", stream.op)

    def check_rewound(self) -> None:
        """Check, once the run is undone, that each Generator stands where the first draw found it."""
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
        may_seed_it = bool(names & {"manual_seed", "set_state"}) and id(generator) not in self.passed
        if may_seed_it or not torch.equal(stream.last, state):
            self.add(_SEEDS, op)

    def _tensors_of_the_run_in(self, item: Any) -> bool:
        own = functools.cache(self.own_ids)
        inside = reachable(item, lambda part: is_own(part, own))
        return any(isinstance(part, Tensor) and self._values.memory.is_of_the_run(part) for part in inside)

    def _is_constant(self, value: Value, tensor: Tensor, new: set[int]) -> bool:
        if value.gradient_slot is not None:
            return value.gradient_slot[0] < self._values.tape.first_node and id(tensor) not in new
        if value in self._values.uninitialised:  # which an extension's kernel may have filled
            return value in self._values.first_users[value].targets
        if id(tensor) not in new or value in self._values.first_contents or not tensor.numel() or tensor.is_meta:
            return True
        return not self._values.memory.is_of_the_run(tensor) and _wraps_an_older_tensor(tensor, new)


def here() -> RawStack:
    return [(frame.f_code, frame.f_lasti) for frame in stacks.frames_above(sys._getframe())]


def lines_of(tape: Tape, place: Place) -> list[tuple[CodeType, int]]:
    """The user's frames, the outermost first."""
    if isinstance(place, Op):
        place = [*place.stack, *(entry for scope in place.scope.outwards() for entry in scope.stack)]
    users = [(code, offset) for code, offset in place if stacks.is_users(code.co_filename)]
    return (users or tape.caller)[::-1]


def spell_place(tape: Tape, place: Place) -> str:
    """`at net.py:31`, or nothing."""
    for code, offset in reversed(lines_of(tape, place)):
        is_pythons_own = os.path.dirname(code.co_filename) == os.path.dirname(os.__file__)
        if not is_pythons_own:
            return f"at {shareable_path(code.co_filename)}:{source.position(code, offset)[0]}"
    return ""


def _wraps_an_older_tensor(tensor: Tensor, new: set[int]) -> bool:
    """Whether it shares the memory of a tensor from before the run, as `Variable(self.start)` does."""
    storage = storage_of(tensor)
    older = (item for item in gc.get_objects() if issubclass(type(item), Tensor) and id(item) not in new)
    return storage is not None and any(storage_of(other) is storage for other in older)


def _is_new(generator: torch.Generator, new_objects: NewObjects) -> bool:
    """Whether the run made the Generator. The collector doesn't list one, so this goes by what holds it."""
    holders = gc.get_referrers(generator)
    return new_objects.so_far().issuperset(map(id, holders))
