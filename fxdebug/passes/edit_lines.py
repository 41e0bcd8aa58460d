"""Noting which line of a pass makes, changes, moves or erases each node."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

from torch import fx

from fxdebug.capture import stacks
from fxdebug.capture.patching import Patch, held
from fxdebug.capture.tape import RawStack

Deed = Literal["made", "set", "rewired", "erased"]

_FIELDS = frozenset({"op", "target", "args", "kwargs", "name"})
_listening: list["EditLines"] = []  # passes on several threads all hear of each node, and each asks only for its own


class EditLines:
    def __init__(self) -> None:
        self._stacks: dict[fx.Node, dict[Deed, RawStack]] = defaultdict(dict)

    def run(self, function: Callable[..., Any], module: Any) -> Any:
        """Call the pass."""
        with contextlib.ExitStack() as undo:
            _listening.append(self)
            undo.callback(_listening.remove, self)
            for patch in _PATCHES:
                undo.enter_context(held(patch))
            return function(module)

    def of(self, node: fx.Node, *deeds: Deed) -> RawStack:
        """The stack at which the first of these that was done to the node was last done."""
        known = self._stacks.get(node, {})
        return next((known[deed] for deed in deeds if deed in known), [])


def _note(deed: Deed, nodes: list[fx.Node]) -> None:
    stack = stacks.walk(sys._getframe(2), EditLines.run.__code__)
    for lines in _listening:
        for node in nodes:
            lines._stacks[node][deed] = stack


def _noting(deed: Deed, touched: Callable[[list[Any], Any], list[fx.Node]]) -> Callable[[Any], Any]:
    """Wraps a method. `touched` takes its arguments and its result."""

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            _note(deed, touched([*args, *kwargs.values()], result))
            return result

        return method

    return wrap


def _noting_fields(original: Any) -> Any:
    def __setattr__(node: fx.Node, name: str, value: Any) -> None:
        original(node, name, value)
        if name in _FIELDS:
            _note("set", [node])

    return __setattr__


_PATCHES = (
    Patch(fx.Graph, "create_node", _noting("made", lambda args, node: [node])),
    Patch(fx.Graph, "erase_node", _noting("erased", lambda args, _: args[1:])),
    Patch(fx.Node, "__setattr__", _noting_fields),
    Patch(fx.Node, "insert_arg", _noting("set", lambda args, _: args[:1])),
    Patch(fx.Node, "prepend", _noting("set", lambda args, _: args[1:])),
    Patch(fx.Node, "append", _noting("set", lambda args, _: args[1:])),
    Patch(fx.Node, "replace_input_with", _noting("rewired", lambda args, _: args[:1])),
    Patch(fx.Node, "replace_all_uses_with", _noting("rewired", lambda args, users: users)),
)
