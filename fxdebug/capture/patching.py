"""Replacing one of torch's attributes for as long as anything needs it."""

import threading
from collections.abc import Callable
from typing import Any

from fxdebug.safety.interrupts import Steps, ensuring, holding, switch

_ABSENT = object()
_lock = threading.RLock()


class Change:
    """A change that stands while anything holds it.

    Holding or releasing it twice is the same as once, so an interrupt can't miscount.
    """

    def __init__(self, put_in: Callable[[], None], take_out: Callable[[], None]) -> None:
        """Both functions must bear being run twice."""
        self.holders: set[object] = set()
        self._put_in, self._take_out = put_in, take_out

    def hold(self, holder: object) -> None:
        with holding(_lock):
            self.holders.add(holder)
            self._put_in()

    def release(self, holder: object) -> None:
        with holding(_lock):
            self.holders.discard(holder)
            if not self.holders:
                self._take_out()


class Patch(Change):
    """One replaced attribute."""

    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """`make` takes the original and returns the replacement."""
        super().__init__(self._replace, self._restore)
        self.original: Any = getattr(owner, name)
        self._owner, self._name, self._make = owner, name, make
        self._own: Any = _ABSENT  # the owner's own entry, which it lacks if it inherits the original
        self._replacement: Any = None
        self._is_in = False

    def _replace(self) -> None:
        if not self._is_in:
            self._own = vars(self._owner).get(self._name, _ABSENT)
            self.original = getattr(self._owner, self._name)
            self._replacement = self._make(self.original)
            self._is_in = True
            setattr(self._owner, self._name, self._replacement)

    def _restore(self) -> None:
        # If another library has since patched over ours, it still calls ours, which must then stay.
        if vars(self._owner).get(self._name, _ABSENT) is self._replacement:
            self._is_in = False
            if self._own is _ABSENT:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own)


class Hook(Change):
    """One of torch's global hooks."""

    def __init__(self, register: Callable[[Any], Any], hook: Callable[..., Any]) -> None:
        super().__init__(self._add, self._remove)
        self._register, self._hook = register, hook
        self._handle: Any = None

    def _add(self) -> None:
        if self._handle is None:
            self._handle = self._register(self._hook)

    def _remove(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None


@switch
def held(change: Change) -> Steps[None]:
    """Keep the change in for a block."""
    block = object()
    with ensuring(lambda: change.release(block)):
        change.hold(block)
        yield
