"""The Python objects that a traced model hands to an op, such as the cache that a custom Function fills."""

import copy
import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Container
from typing import Any

import numpy as np
from torch import Tensor

from fxdebug.capture.snapshot import Contents
from fxdebug.tracing import runtime
from fxdebug.tracing.births import reachable

_PLAIN = (tuple, list, dict, set, deque, bytearray, np.ndarray)


class Handed:
    """The arguments of an opaque call, as they are before it."""

    def __init__(self, arguments: Any, own: Callable[[], Container[int]]) -> None:
        """`own` gives the ids of the objects that each call of the model makes anew, or is passed."""
        self._arguments = arguments
        self._is_own = functools.partial(is_own, own=functools.cache(own))
        self._parts = list(reachable(arguments, lambda item: self._is_own(item) and not _is_function(item)))
        self.tensors = [part for part in self._parts if isinstance(part, Tensor)]
        self._cells = _cells(filter(self._is_own, self._parts), self._is_own)
        self._captured, self._contents = _contents_of(self._cells), Contents()
        for item in filter(self._is_own, self._captured):
            self._contents.add(item)

    def has_state(self) -> bool:
        """Whether there is anything among them that the call may change."""
        inner = (part for part in self._parts if not any(part is top for top in self._arguments) and self._is_own(part))
        return any(not (isinstance(part, Tensor | tuple | slice) or _is_function(part)) for part in inner)

    def stand_in(self, function: Callable[..., Any]) -> runtime.OnFreshObjects:
        """What repeats the call from `tensors`. Raises what `copy.deepcopy` does."""
        slots = [runtime.Slot(index) for index in range(len(self.tensors))]
        shared = [part for part in self._parts if not (self._is_own(part) or isinstance(part, Tensor))]
        memo = {id(part): part for part in shared} | dict(zip(map(id, self.tensors), slots, strict=True))
        return runtime.OnFreshObjects(function, copy.deepcopy(self._arguments, memo), slots, shared)

    def has_changed_a_closure(self) -> bool:
        """No copy can be made of one."""
        now = _contents_of(self._cells)
        return list(map(id, now)) != list(map(id, self._captured)) or any(self._contents.changed())


def is_own(item: Any, own: Callable[[], Container[int]]) -> bool:
    """A plain container always counts, since the collector doesn't list each."""
    return type(item) in _PLAIN or (not isinstance(item, Tensor) and id(item) in own())


def _is_function(item: Any) -> bool:
    return isinstance(item, types.FunctionType)


def _cells(parts: Any, enters: Callable[[Any], bool]) -> list[types.CellType]:
    inside = reachable(list(filter(_is_function, parts)), enters)
    return [item for item in inside if isinstance(item, types.CellType) and enters(item)]


def _contents_of(cells: list[types.CellType]) -> list[Any]:
    return gc.get_referents(*cells)  # an empty one has none
