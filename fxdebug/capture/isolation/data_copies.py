"""The kinds of plain data that a call can change, each with a copy from which it can be put back."""

import abc
import builtins
import functools
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

from fxdebug import compat
from fxdebug.capture.isolation.names import Names
from fxdebug.capture.snapshot import flat_contents, refill, shorten, write_back
from fxdebug.safety.interrupts import suppress
from fxdebug.tensors.containers import ATOMS

_ABSENT = object()
# The most that is copied for every guarded call
_SHORT_LIST, _SHORT_TABLE = 64, 4096  # items
_SMALL = 16_384  # elements


class Holder(abc.ABC):
    """Something that a call can change, with its state from before."""

    def __init__(self, item: Any) -> None:
        self.item = item

    @abc.abstractmethod
    def has_changed(self) -> bool: ...

    @abc.abstractmethod
    def restore(self) -> None: ...

    def isolate(self, change: Callable[[Any], Any]) -> None:  # noqa: B027 - a generator holds no objects
        """Make it ready for a replay: put `change(x)` in the place of each object `x` that it holds."""

    def in_full(self) -> "Holder":
        """Another holder of the same, with all of the state that it has now."""
        return type(self)(self.item)

    def copier(self) -> "Callable[[], Holder] | None":
        """What makes such a holder quickly enough for every call. None if nothing that quick undoes its change."""
        return functools.partial(type(self), self.item)


class Variables(Holder):
    """A closure's cell, or the attributes of an object, a class or a Python module.

    Only those that the code assigns to are put back. If any other changes, another thread has done that.
    """

    is_of_a_library = False  # whose code, which is not read, may assign to any of them

    def __init__(self, item: Any, names: Names, is_wanted: Callable[[Any], bool] | None = None) -> None:
        super().__init__(item)
        self.names = names
        self._before = _variables_of(item)
        self._replaced: set[str] = set()
        self.held = {name: held for name, held in self._before.items() if is_wanted is None or is_wanted(held)}
        self._is_filtered = is_wanted is not None

    def values(self) -> list[Any]:
        return [held for name, held in self.held.items() if name in self.names.used]

    def has_changed(self) -> bool:
        return bool(self._changed())

    def restore(self) -> None:
        for name in self._changed():
            _assign(self.item, name, self._before.get(name, _ABSENT))

    def isolate(self, change: Callable[[Any], Any]) -> None:
        for name, held in self.held.items():
            if name in self.names.used and (new := change(held)) is not held:
                self._replaced.add(name)
                _assign(self.item, name, new)

    def assignable(self) -> Collection[str]:
        """The names of those that the code may assign to."""
        return self.names.assigned | self._before.keys() if self._takes_any() else self.names.assigned

    def _takes_any(self) -> bool:
        return self.is_of_a_library or (self.names.may_assign_any and not self._is_filtered)

    def _changed(self) -> list[str]:
        now, before = _variables_of(self.item), self._before
        names = list(now | before)
        if not self._takes_any():
            names = [name for name in names if name in self.names.assigned or name in self._replaced]
        return [name for name in names if not _is_the_same(now.get(name, _ABSENT), before.get(name, _ABSENT))]


class Globals(Variables):
    """A function's globals. A new one can hide a built-in such as `open`."""

    def __init__(self, item: dict[str, Any]) -> None:
        super().__init__(item, Names())
        self.held = vars(builtins) | self.held


class SomeVariables(Holder):
    """Only the variables with these names, so that it keeps no other alive."""

    def __init__(self, item: Any, names: Collection[str]) -> None:
        super().__init__(item)
        now = _variables_of(item)
        self._before = {name: now.get(name, _ABSENT) for name in names}

    def has_changed(self) -> bool:
        return bool(self._changed())

    def restore(self) -> None:
        for name in self._changed():
            _assign(self.item, name, self._before[name])

    def in_full(self) -> Holder:
        return SomeVariables(self.item, self._before)

    def copier(self) -> Callable[[], Holder]:
        return functools.partial(SomeVariables, self.item, list(self._before))

    def _changed(self) -> list[str]:
        now = _variables_of(self.item)
        return [name for name, held in self._before.items() if not _is_the_same(now.get(name, _ABSENT), held)]


class Container(Holder):
    """A list, a dict, a set, a deque or a bytearray."""

    def __init__(self, item: Any) -> None:
        super().__init__(item)
        self._before = _contents_of(item)

    def values(self) -> list[Any]:
        return list(self._before.values()) if isinstance(self._before, dict) else self._before

    def has_changed(self) -> bool:
        now, before = flat_contents(_contents_of(self.item)), flat_contents(self._before)
        return len(now) != len(before) or not all(map(_is_the_same, now, before))

    def restore(self) -> None:
        if self.has_changed():
            refill(self.item, self._before)

    def isolate(self, change: Callable[[Any], Any]) -> None:
        new = list(map(change, self.values()))
        if not all(map(_is_the_same, new, self.values())):
            refill(self.item, dict(zip(self._before, new, strict=True)) if isinstance(self._before, dict) else new)

    def copier(self) -> Callable[[], Holder] | None:
        is_rewritten = len(self.item) == len(self._before) or isinstance(self.item, set)
        if is_rewritten:
            return super().copier() if len(self.item) <= _SHORT_TABLE else None
        return functools.partial(_container_or_log, self.item)


class Log(Holder):
    """A long container that only grows, of which the length is enough."""

    def __init__(self, item: Any) -> None:
        super().__init__(item)
        self._length = len(item)

    def has_changed(self) -> bool:
        return len(self.item) > self._length

    def restore(self) -> None:
        if self.has_changed():
            shorten(self.item, self._length)

    def in_full(self) -> Holder:
        return Container(self.item)


def _container_or_log(item: Any) -> Holder:
    is_a_window = isinstance(item, deque) and item.maxlen is not None
    longest = _SHORT_TABLE if isinstance(item, dict) else _SHORT_LIST
    return Container(item) if is_a_window or len(item) <= longest else Log(item)


class Elements(Holder):
    """A tensor. Of a large one, only writes are noticed."""

    def __init__(self, item: torch.Tensor) -> None:
        super().__init__(item)
        with compat.unobserved():
            self._version = compat.version(item)
            self.is_small = type(item) is torch.Tensor and item.numel() <= _SMALL and not compat.is_freed(item)
            self._before = item.detach().clone() if self.is_small else None

    def has_changed(self) -> bool:
        with compat.no_torch_function():
            return compat.version(self.item) != self._version

    def restore(self) -> None:
        if self._before is not None and self.has_changed():
            write_back(self.item, self._before, self._version)

    def copier(self) -> Callable[[], Holder] | None:
        return super().copier() if self.is_small else None


class Array(Holder):
    def __init__(self, item: np.ndarray) -> None:
        super().__init__(item)
        self._before = item.copy()

    def has_changed(self) -> bool:
        return self.item.tobytes() != self._before.tobytes()

    def restore(self) -> None:
        if self.has_changed():
            self.item[...] = self._before

    def copier(self) -> Callable[[], Holder] | None:
        return super().copier() if self.item.size <= _SMALL else None


class LargeArray(Holder):
    """An array that is too large to copy, and is read-only during a replay."""

    def has_changed(self) -> bool:
        return True  # for all that is known

    def restore(self) -> None:
        self.item.flags.writeable = True

    def isolate(self, change: Callable[[Any], Any]) -> None:
        self.item.flags.writeable = False

    def copier(self) -> None:
        return None


class Stream(Holder):
    """A random generator of Python's, NumPy's or torch's."""

    def __init__(self, item: Any) -> None:
        super().__init__(item)
        self._before = self._state()

    def has_changed(self) -> bool:
        return not _are_equal(self._state(), self._before)

    def restore(self) -> None:
        if not self.has_changed():
            return
        if isinstance(self.item, random.Random):
            self.item.setstate(self._before)
        elif isinstance(self.item, np.random.Generator):
            self.item.bit_generator.state = self._before
        else:
            self.item.set_state(self._before)

    def _state(self) -> Any:
        if isinstance(self.item, random.Random):
            return self.item.getstate()
        if isinstance(self.item, np.random.Generator):
            return self.item.bit_generator.state
        return self.item.get_state()


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    return pickle.dumps(first) == pickle.dumps(second)  # NumPy's states are arrays inside dicts


def _variables_of(item: Any) -> dict[str, Any]:
    """The variables that it holds, read without running any of the user's code."""
    kind = type(item)
    if kind is dict:
        return item.copy()
    if issubclass(kind, type):
        return dict(vars(item))
    if kind is types.FunctionType:
        return {"__defaults__": item.__defaults__, "__kwdefaults__": item.__kwdefaults__}
    if kind is types.CellType:
        return {} if item == types.CellType() else {"cell_contents": item.cell_contents}
    variables = dict(object.__getattribute__(item, "__dict__")) if kind.__dictoffset__ else {}
    for base in kind.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with suppress(AttributeError):  # it is empty
                    variables[name] = slot.__get__(item)
    return variables


def _assign(item: Any, name: str, new: Any) -> None:
    base: Any = type if issubclass(type(item), type) else object
    if type(item) is dict and new is _ABSENT:
        del item[name]
    elif type(item) is dict:
        item[name] = new
    elif new is _ABSENT:
        base.__delattr__(item, name)
    else:
        base.__setattr__(item, name, new)


def _contents_of(item: Any) -> Any:
    return dict(dict.items(item)) if isinstance(item, dict) else list(item)


def _is_the_same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and type(now) in ATOMS and now == before)
