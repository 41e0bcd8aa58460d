"""Keeping a replay away from files, queues and all else outside, and undoing what it does to plain data."""

import builtins
import functools
import operator
import os
from collections.abc import Callable
from typing import Any

from fxdebug.capture.context import is_replay
from fxdebug.capture.isolation.reach import Reach, is_outside
from fxdebug.capture.isolation.redirects import muted, redirected
from fxdebug.interrupts import Steps, ensuring, switch


@switch
def isolated(reach: Reach) -> Steps[None]:
    """Run the block muted, with a stand-in for each outside object in reach. Afterwards all is as it was."""

    def restore() -> None:
        for holder in reversed(reach.holders):
            holder.restore()

    def import_module(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An `import` statement passes its function's globals second."""
        module = real(*args, **kwargs)
        return _with_stand_ins(module) if len(args) > 1 and reach.has_read(args[1]) else module

    with ensuring(restore), muted(), redirected({(builtins, "__import__"): import_module}):
        for holder in reach.holders:
            holder.replace(_with_stand_ins)
        yield


def _with_stand_ins(item: Any) -> Any:
    """The same object, unless it is outside, or can't be changed and holds something that is."""
    if is_outside(item):
        return _StandIn(item)
    if type(item) is tuple:
        parts = tuple(map(_with_stand_ins, item))
        return item if all(map(operator.is_, parts, item)) else parts
    if type(item) is functools.partial:
        parts = (item.func, *item.args)
        new = _with_stand_ins(parts)
        return item if new is parts else functools.partial(*new, **_keywords_of(item))
    return item


def _keywords_of(partial: functools.partial[Any]) -> dict[str, Any]:
    return {name: _with_stand_ins(item) for name, item in partial.keywords.items()}


def _passing_on(operation: Callable[..., Any], in_a_replay: Callable[[Any], Any]) -> Callable[..., Any]:
    def method(self: "_StandIn", /, *args: Any, **kwargs: Any) -> Any:
        if is_replay():
            return in_a_replay(self)
        return operation(object.__getattribute__(self, "real"), *args, **kwargs)

    return method


def _itself(stand_in: Any) -> Any:
    return stand_in


def _nothing(stand_in: Any) -> None:
    return None


class _StandIn:
    """In a replay it takes any call and does nothing. To every other thread it is the real object."""

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "real", real)

    __getattribute__ = _passing_on(getattr, _itself)
    __call__ = _passing_on(operator.call, _itself)
    __getitem__ = _passing_on(operator.getitem, _itself)
    __truediv__ = _passing_on(operator.truediv, _itself)  # as of a Path
    __next__ = _passing_on(next, _itself)
    __enter__ = _passing_on(lambda real: real.__enter__(), _itself)
    __exit__ = _passing_on(lambda real, *details: real.__exit__(*details), _nothing)
    __setattr__ = _passing_on(setattr, _nothing)
    __setitem__ = _passing_on(operator.setitem, _nothing)
    __bool__ = _passing_on(bool, lambda stand_in: True)
    __len__ = _passing_on(len, lambda stand_in: 0)
    __iter__ = _passing_on(iter, lambda stand_in: iter(()))
    __str__ = _passing_on(str, lambda stand_in: "")
    __fspath__ = _passing_on(os.fspath, lambda stand_in: os.devnull)
    __add__ = _passing_on(operator.add, _itself)  # as in `shared.value += 1`
