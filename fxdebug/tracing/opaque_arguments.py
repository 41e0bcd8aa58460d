"""The Python objects that a traced model passes to an opaque call, such as the cache that a custom Function fills."""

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
from fxdebug.tracing.new_objects import reachable

_PLAIN = (tuple, list, dict, set, deque, bytearray, np.ndarray)


class OpaqueArguments:
    """The arguments of an opaque call, as they are before it."""

    def __init__(self, arguments: Any, own: Callable[[], Container[int]]) -> None:
        """Note what is in the arguments. `own` gives the ids of the objects that each call makes anew, or is passed."""
        self._arguments = arguments
        self._is_own = functools.partial(is_own, own=functools.cache(own))
        self._parts = list(reachable(arguments, lambda item: self._is_own(item) and not _is_function(item)))
        self.tensors = [part for part in self._parts if isinstance(part, Tensor)]
        self._cells = _cells(filter(self._is_own, self._parts), self._is_own)
        self._captured = gc.get_referents(*self._cells)  # an empty cell has none
        self._contents = Contents()
        for item in filter(self._is_own, self._captured):
            self._contents.add(item)

    def has_state(self) -> bool:
        """Whether there is anything among them that the call may change."""
        for part in self._parts:
            is_the_args_or_kwargs = any(part is top for top in self._arguments)
            is_fixed = isinstance(part, Tensor | tuple | slice) or _is_function(part)
            if not is_the_args_or_kwargs and not is_fixed and self._is_own(part):
                return True
        return False

    def stand_in(self, function: Callable[..., Any]) -> runtime.OnFreshObjects:
        """What repeats the call from `tensors`. Raises what `copy.deepcopy` does."""
        slots = [runtime.Slot(index) for index in range(len(self.tensors))]
        shared = [part for part in self._parts if not (self._is_own(part) or isinstance(part, Tensor))]
        memo = {id(part): part for part in shared} | dict(zip(map(id, self.tensors), slots, strict=True))
        return runtime.OnFreshObjects(function, copy.deepcopy(self._arguments, memo), slots, shared)

    def has_changed_a_closure(self) -> bool:
        """Whether the call changed a variable of a function among them, which no copy could repeat."""
        now = gc.get_referents(*self._cells)
        return list(map(id, now)) != list(map(id, self._captured)) or any(self._contents.changed())


def is_own(item: Any, own: Callable[[], Container[int]]) -> bool:
    """Whether the object belongs to one call. A plain container always does, since the collector doesn't list each."""
    return type(item) in _PLAIN or (not isinstance(item, Tensor) and id(item) in own())


def _is_function(item: Any) -> bool:
    return isinstance(item, types.FunctionType)


def _cells(parts: Any, enters: Callable[[Any], bool]) -> list[types.CellType]:
    inside = reachable(list(filter(_is_function, parts)), enters)
    return [item for item in inside if isinstance(item, types.CellType) and enters(item)]
