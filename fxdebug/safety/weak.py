"""A table whose entries go when their keys do, without any Python code being run for it.

The standard weak containers, `weakref.finalize` and `__del__` all run Python at that moment. It is a likely
one for a signal handler, since freeing a graph takes long, and Python discards what is raised there.
"""

import functools
import weakref
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Ref(weakref.ref):
    """A weak reference of ours, which need not keep `torch.utils.swap_tensors` from working."""

    __slots__ = ()


class WeakTable(Generic[Key, Item]):
    """Keys count by identity. An item that holds its own key keeps the entry for ever."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Key], Item]] = {}
        self._forget = self._entries.pop  # as a callback it is handed the dead reference, and takes that for a default

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __getitem__(self, key: Key) -> Item:
        return self._entries[id(key)][1]

    def __setitem__(self, key: Key, item: Item) -> None:
        self._entries[id(key)] = Ref(key, functools.partial(self._forget, id(key))), item

    def get(self, key: Key) -> Item | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def setdefault(self, key: Key, item: Item) -> Item:
        entry = Ref(key, functools.partial(self._forget, id(key))), item
        return self._entries.setdefault(id(key), entry)[1]

    def pop(self, key: Key) -> Item | None:
        entry = self._entries.pop(id(key), None)
        return None if entry is None else entry[1]

    def items(self) -> list[tuple[Key, Item]]:
        return [(key, item) for ref, item in list(self._entries.values()) if (key := ref()) is not None]

    def keep_latest(self, count: int) -> None:
        if len(self._entries) > count:
            for stale in list(self._entries)[: -count or None]:
                self._entries.pop(stale, None)

    def clear(self) -> None:
        self._entries.clear()
