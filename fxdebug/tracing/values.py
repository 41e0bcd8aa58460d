"""The values of a trace, with all that a graph has to keep of the tensors and objects that no op made."""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxdebug.capture.nonfinite import positions
from fxdebug.capture.tape import Op, Tape, Value
from fxdebug.capture.values import Values
from fxdebug.tensors.containers import Found, find_tensors
from fxdebug.tracing.memory import Memory, Origin, storage_of


@dataclass(frozen=True)
class Held:
    """An argument that is neither a tensor nor a literal."""

    item: Any


class TraceValues(Values):
    is_lazy_with_parameters = False

    def __init__(self, tape: Tape, *, saves_calls: bool) -> None:
        super().__init__(tape, saves_calls=saves_calls)
        self.memory = Memory()
        self.outside_tensors: dict[Value, Tensor] = {}
        self.first_users: dict[Value, Op] = {}
        self.first_contents: dict[Value, Tensor] = {}  # the contents of those that the run made from plain data
        self.uninitialised: set[Value] = set()  # those of them that were only allocated
        self.rewrapped: dict[Value, Value] = {}  # those that are another value in a new wrapper, as by Variable(x)
        self.objects: list[Any] = []  # what the latest op holds besides
        self._blocks: dict[Value, int] = {}  # the id of each one's storage
        self._by_memory: dict[tuple[Any, ...], tuple[Callable[[], Any], Value]] = {}

    def add_inputs(self, arguments: Sequence[Found]) -> None:
        super().add_inputs(arguments)
        for value in self.tape.inputs:
            self.note_memory(value, is_older=True)

    def literal(self, item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, np.ndarray) or (isinstance(item, list | tuple) and not find_tensors(item)):
            return Held(copy.deepcopy(item))
        self.objects.append(item)
        return Held(item)

    def note_memory(self, value: Value, *, is_older: bool = False) -> None:
        if (tensor := value.ref()) is None:
            return
        self.memory.add(tensor, Origin.RUN, is_older=is_older)
        self._blocks[value] = id(storage_of(tensor))
        if key := _memory_key(tensor):
            self._by_memory[key] = (weakref.ref(tensor.untyped_storage()), value)

    def has_moved(self, value: Value) -> bool:
        """Whether its tensor has other memory than when this was last asked."""
        if value not in self._blocks:
            return False
        before = self._blocks[value]
        self._blocks[value] = id(storage_of(value.ref()))
        return before != self._blocks[value]

    def _meet(self, tensor: Tensor, op: Op) -> Value:
        value = super()._meet(tensor, op)
        self.outside_tensors[value] = tensor
        self.first_users[value] = op
        block, original = self.memory.block_of(tensor), self._with_the_same_memory(tensor)
        if original is not None and _is_only_a_wrapper(value, original):
            self.rewrapped[value] = original
        elif block is not None and block.origin in (Origin.DATA, Origin.UNINITIALISED):
            self.first_contents[value] = tensor.detach().clone().requires_grad_(value.requires_grad)
            if block.origin is Origin.UNINITIALISED:
                self.uninitialised.add(value)
            block.origin = Origin.RUN
            self.note_memory(value)
        else:
            self.memory.add(tensor, Origin.OUTSIDE, is_older=True)
        return value

    def _with_the_same_memory(self, tensor: Tensor) -> Value | None:
        key = _memory_key(tensor)
        if key not in self._by_memory:
            return None
        storage, value = self._by_memory[key]
        return value if storage() is not None else None


def _is_only_a_wrapper(value: Value, original: Value) -> bool:
    """Whether `detach` makes it from the original, or `as_subclass` does."""
    tensor = value.ref()
    has_a_graph = value.gradient_slot is not None
    if type(tensor) in (Tensor, nn.Parameter):
        return not has_a_graph
    return not vars(tensor) and has_a_graph == (original.requires_grad and torch.is_grad_enabled())


def _memory_key(tensor: Tensor) -> tuple[Any, ...] | None:
    if not positions.is_traceable(tensor) or not tensor.numel():
        return None
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
