"""Keeping a replay away from files, queues and all else outside, and undoing what it does to plain data."""

import builtins
import functools
import operator
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.capture.context import is_replay
from fxdebug.capture.isolation.hooks import is_users, only_watches
from fxdebug.capture.isolation.reach import Reach, is_outside
from fxdebug.capture.isolation.redirects import Substitutes, muted, redirect_of, redirected
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.schema.ops import words
from fxdebug.tensors.containers import ATOMS, find_tensors

# Functions and methods of outside objects that only answer, so that a replay may really call them.
_QUESTIONS = words("empty exists full getenv getpid is_dir is_file is_set isdir isfile qsize")
_UNKNOWN = object()  # what a call would have returned


class _Skipped(BaseException):
    """Ends a hook that only watches, where it needs an answer from outside."""


@switch
def isolated(reach: Reach, on_question: Callable[[], None], may_write: Callable[[Tensor], None]) -> Steps[None]:
    """Run the block muted, with a stand-in for each outside object in reach. Afterwards all is as it was.

    No answer is made up. Where the block needs one that only a real call would give, `on_question` raises.
    `may_write` hears of each tensor before a hook of the backward pass writes to it.
    """
    hooks = _Hooks(on_question, may_write)
    with_stand_ins = functools.partial(_with_stand_ins, on_question=hooks.on_question)

    def restore() -> None:
        for holder in reversed(reach.holders):
            holder.restore()

    def import_module(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An `import` statement passes its function's globals second."""
        module = real(*args, **kwargs)
        return with_stand_ins(module) if len(args) > 1 and reach.has_read(args[1]) else module

    def register_hook(real: Callable[..., Any], tensor: Tensor, hook: Any) -> Any:
        return real(tensor, hooks.wrapped(hook, watches=hooks.is_watching) if is_users(hook) else hook)

    substitutes: Substitutes = {(builtins, "__import__"): import_module, (Tensor, "register_hook"): register_hook}
    with ensuring(restore), muted(), redirected(substitutes):
        users = [(table, key) for table in reach.hook_tables for key, hook in table.items() if is_users(hook)]
        watchers = [only_watches(table[key]) for table, key in users]
        for holder in reach.holders:
            holder.isolate(with_stand_ins)
        for (table, key), watches in zip(users, watchers, strict=True):
            table[key] = hooks.wrapped(table[key], watches=watches)
        yield


class _Hooks:
    """Runs the user's hooks in a replay."""

    is_watching = False  # the running one only watches

    def __init__(self, on_question: Callable[[], None], may_write: Callable[[Tensor], None]) -> None:
        self._on_question, self._may_write = on_question, may_write

    def on_question(self) -> None:
        if self.is_watching:
            raise _Skipped
        self._on_question()

    def wrapped(self, hook: Callable[..., Any], *, watches: bool) -> Callable[..., Any]:
        """The hook, made to hand torch no stand-in for a tensor."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if not is_replay():
                return hook(*args, **kwargs)
            outer, self.is_watching = self.is_watching, watches
            try:
                with compat.with_dispatch_mode(_Writes(self._may_write)) if compat.in_backward() else nullcontext():
                    result = hook(*args, **kwargs)
                if type(result) is _StandIn:
                    self.on_question()
                return result
            except _Skipped:
                return None
            finally:
                self.is_watching = outer

        return run


class _Writes(compat.EagerDispatchMode):
    """Tells of each tensor that is about to be written in place. No recorder sees the ops of a backward pass."""

    supports_higher_order_operators = True

    def __init__(self, may_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._may_write = may_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for schema in compat.schemas_of(func):
            given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
            written = [given.get(one.name) for one in schema.arguments if one.alias_info and one.alias_info.is_write]
            for found in find_tensors(written):
                self._may_write(found.tensor)
        return func(*args, **kwargs)


def _with_stand_ins(item: Any, on_question: Callable[[], None]) -> Any:
    """What a replay gets for an object: a stand-in if it is outside, or a tuple or partial rebuilt with stand-ins."""
    if is_outside(item):
        return _StandIn(item, on_question)
    if type(item) is tuple:
        parts = tuple(_with_stand_ins(part, on_question) for part in item)
        return item if all(map(operator.is_, parts, item)) else parts
    if type(item) is functools.partial:
        parts = (item.func, item.args, tuple(item.keywords.items()))
        new = _with_stand_ins(parts, on_question)
        if new is parts:
            return item
        function, args, keywords = new
        return functools.partial(function, *args, **dict(keywords))
    return redirect_of(item)


class _StandIn:
    """A dummy for an outside object, which takes a replay's calls and does nothing. Other threads get the real one."""

    __slots__ = ("parts",)

    def __init__(self, real: Any, on_question: Callable[[], None]) -> None:
        object.__setattr__(self, "parts", (real, on_question))

    def __getattribute__(self, name: str) -> Any:
        real, on_question = _parts(self)
        if real is _UNKNOWN:
            return self
        held = getattr(real, name)
        if not is_replay() or type(held) in ATOMS or name == "__class__":
            return held
        return dict(held) if held is os.environ else _StandIn(held, on_question)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        real, on_question = _parts(self)
        if not is_replay() or getattr(real, "__name__", "") in _QUESTIONS:
            return real(*args, **kwargs)
        return _StandIn(_UNKNOWN, on_question)


def _parts(stand_in: _StandIn) -> tuple[Any, Callable[[], None]]:
    return object.__getattribute__(stand_in, "parts")


def _add_method(name: str, in_a_replay: Callable[..., Any]) -> None:
    def method(self: _StandIn, /, *args: Any) -> Any:
        if is_replay():
            return in_a_replay(name, *_parts(self), *args)
        return _apply(name, _parts(self)[0], *args)

    setattr(_StandIn, f"__{name}__", method)


def _apply(name: str, real: Any, *args: Any) -> Any:
    if name == "bool":
        return bool(real)
    return getattr(type(real), f"__{name}__")(real, *args)


def _do_nothing(name: str, real: Any, on_question: Callable[[], None], *args: Any) -> None:
    pass


def _give_an_unknown(name: str, real: Any, on_question: Callable[[], None], *args: Any) -> _StandIn:
    return _StandIn(_UNKNOWN, on_question)


def _give_text(name: str, real: Any, on_question: Callable[[], None], *args: Any) -> str:
    """An empty text will do, since it is for a message or a file's name, which go nowhere."""
    return ""


def _answer(name: str, real: Any, on_question: Callable[[], None], *args: Any) -> Any:
    """Ask the real object, unless it is unknown or the question is to iterate, which could change it."""
    if real is _UNKNOWN or name == "iter":
        on_question()
    return _apply(name, real, *args)


_METHODS: dict[Callable[..., Any], str] = {
    _do_nothing: "delitem exit setattr setitem",
    _give_text: "format fspath repr str",
    _answer: "bool contains eq float ge gt hash index int iter le len lt ne",
    _give_an_unknown: "add enter floordiv getitem mod mul next radd rmul rsub rtruediv sub truediv",
}
for _in_a_replay, _names in _METHODS.items():
    for _name in _names.split():
        _add_method(_name, _in_a_replay)
