"""Replacing global functions for one thread, while the other threads go on using the real ones."""

import builtins
import functools
import logging
import threading
import warnings
from collections.abc import Callable
from typing import Any

from fxdebug.capture.patching import Patch
from fxdebug.safety.interrupts import Steps, Switch, ensuring, switch

# By a function's owner and name: what to call in its place. That is handed the real function, then the arguments.
Substitutes = dict[tuple[Any, str], Callable[..., Any]]


class _Local(threading.local):
    def __init__(self) -> None:
        self.substitutes: Substitutes = {}


_local = _Local()


@switch
def redirected(substitutes: Substitutes) -> Steps[None]:
    """Within the block, this thread's calls of these functions go to their substitutes."""
    block, outer = object(), _local.substitutes
    patches = [_patch(owner, name) for owner, name in substitutes]

    def undo() -> None:
        _local.substitutes = outer
        for patch in patches:
            patch.release(block)

    with ensuring(undo):
        _local.substitutes = outer | substitutes
        for patch in patches:
            patch.hold(block)
        yield


def redirect_of(item: Any) -> Any:
    """What now stands in this function's place, for code that imported it by name earlier. Else the item itself."""
    if callable(item):
        for owner, name in _local.substitutes:
            if _patch(owner, name).original is item:
                return getattr(owner, name)
    return item


def muted() -> Switch[None]:
    """Drop what this thread prints, logs and warns of within the block."""
    return redirected(
        {(builtins, "print"): _drop, (logging.Logger, "handle"): _drop, (warnings, "showwarning"): _show_only_ours}
    )


@functools.cache
def _patch(owner: Any, name: str) -> Patch:
    def make(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            substitute = _local.substitutes.get((owner, name))
            return real(*args, **kwargs) if substitute is None else substitute(real, *args, **kwargs)

        return call

    return Patch(owner, name, make)


def _drop(*args: Any, **kwargs: Any) -> None:
    pass


def _show_only_ours(show: Callable[..., None], message: Any, category: type, filename: str, *rest: Any) -> None:
    if filename == "fxdebug":
        show(message, category, filename, *rest)
