"""Searching the user's variables for those in which tensors pile up. None of the user's code runs."""

import functools
import gc
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.capture.snapshot import BOOKKEEPING
from fxdebug.capture.stacks import variables_of
from fxdebug.memory import graphs
from fxdebug.schema.circumstances import Keeper
from fxdebug.tensors.containers import ATOMS

_MAX_VISITS = 50_000
_MANY = 8  # entries
_MAX_CHILDREN = 256  # of one container, that are searched in turn
_MAX_FIELDS = 32  # of one entry
_LATEST = 256  # entries, from which the rest is estimated
_SEQUENCES = (list, tuple, deque)
_WRAPPERS = (zip, enumerate, map, itertools.islice, itertools.chain)  # of other iterators
_CACHED = type(functools.cache(len))
_KEEPERS: dict[type, Keeper] = {itertools.cycle: "cycle", _CACHED: "cache"}
_NEVER_ENTERED = (type, types.ModuleType, types.FunctionType, Optimizer, Tensor, np.ndarray)


@dataclass
class Pile:
    name: str
    owner: Any  # the object whose attribute it is, if any
    count: int  # of its tensors
    size: int  # in bytes, with the graphs
    latest: Tensor | None
    oldest_node: int | None  # a sequence number, if it keeps graphs
    is_bounded: bool = False
    keeper: Keeper = "variable"


def piles_in(variables: Iterable[tuple[str, Any]], old: int, now: int, *, on_the_host: bool) -> list[Pile]:
    """The containers of many tensors, and the tensors with no graph or a long one, the largest first.

    Graphs count if they reach back before the sequence number `old`, and then up to `now`.
    """
    found = []
    for name, item, owner in itertools.islice(_reachable(variables), _MAX_VISITS):
        entries = [item] if _is(item, Tensor) else _entries(item)
        if (_is(item, Tensor) or len(entries) >= _MANY) and (pile := _pile(entries, old, now, on_the_host)):
            pile.name, pile.owner = name, owner
            pile.is_bounded = type(item) is deque and item.maxlen is not None
            pile.keeper = _KEEPERS.get(type(item), "variable")
            found.append(pile)
    return sorted(found, key=lambda pile: pile.size, reverse=True)


def _pile(entries: Sequence[Any], old: int, now: int, on_the_host: bool) -> Pile | None:
    latest = entries[-_LATEST:]
    if not list(_arrays_in(entries[-1])):
        return None
    arrays = [array for entry in latest for array in _arrays_in(entry)]
    tensors = [array for array in arrays if _is(array, Tensor)]
    roots = [node for node in map(graphs.node_of, tensors) if node is not None]
    first = [graphs.node_of(array) for array in _arrays_in(entries[0]) if _is(array, Tensor)]
    oldest = min((graphs.oldest_behind(node) for node in (*first, *roots[:1]) if node is not None), default=None)
    keeps_graphs = oldest is not None and oldest < old and any(compat.sequence_nr(node) >= old for node in roots)
    if roots and not keeps_graphs:
        return None

    stores = dict(_memory_of(array, on_the_host) for array in arrays)
    size = sum(stores.values())
    if 2 * len(stores) > len(latest):  # or else they are views of the same few
        size = size * len(entries) // len(latest)
    if keeps_graphs and oldest is not None:
        size += graphs.bytes_kept(roots, oldest, now, on_the_host=on_the_host)
    count = len(arrays) * len(entries) // len(latest)
    return Pile("", None, count, size, tensors[-1] if tensors else None, oldest if keeps_graphs else None)


def _memory_of(array: Any, on_the_host: bool) -> tuple[int, int]:
    if _is(array, Tensor):
        return graphs.memory_of(array) if array.is_cpu == on_the_host else (0, 0)
    whole = array.base if isinstance(array.base, np.ndarray) else array
    return (id(whole), whole.nbytes) if on_the_host else (0, 0)


def _arrays_in(entry: Any, depth: int = 2) -> Iterator[Any]:
    """The tensors and arrays of one entry, which may be a small record of them."""
    if _is(entry, Tensor | np.ndarray):
        if not _is(entry, nn.Parameter):
            yield entry
    elif depth and not _is(entry, nn.Module):
        fields = list(itertools.islice(_children(entry), _MAX_FIELDS + 1))
        for _, field in fields if len(fields) <= _MAX_FIELDS else ():
            yield from _arrays_in(field, depth - 1)


def _reachable(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any, Any]]:
    """Each object under its shortest name, with the object whose attribute it is."""
    waiting = deque((name, item, None) for name, item in variables)
    seen = set()
    while waiting:
        name, item, owner = waiting.popleft()
        if type(item) in ATOMS or id(item) in seen:
            continue
        seen.add(id(item))
        yield name, item, owner
        is_a_container = _is(item, (*_SEQUENCES, dict))
        if is_a_container and len(_entries(item)) >= _MANY and _is(_entries(item)[-1], Tensor):
            continue  # its tensors are counted together
        inside = itertools.islice(_children(item), _MAX_CHILDREN if len(waiting) < _MAX_VISITS else 0)
        waiting += ((name + step, child, owner if is_a_container else item) for step, child in inside)


def _entries(item: Any) -> Sequence[Any]:
    if _is(item, dict):
        return list(dict.values(item))
    if type(item) in (list, tuple):
        return item
    if type(item) is itertools.cycle:
        return next((held for held in gc.get_referents(item) if type(held) is list), ())
    if type(item) is _CACHED:
        caches = (held for held in gc.get_referents(item) if type(held) is dict and held is not vars(item))
        return list(next(caches, {}).values())
    return next((list(kind.__iter__(item)) for kind in _SEQUENCES if _is(item, kind)), ())


def _children(item: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds, each with the text that leads to it."""
    if type(item) in ATOMS or _is(item, _NEVER_ENTERED):
        return
    if _is(item, dict):
        for key, child in list(itertools.islice(dict.items(item), _MAX_CHILDREN)):
            yield f"[{key!r}]" if type(key) in ATOMS else "[…]", child
    elif _is(item, _SEQUENCES):
        yield from ((f"[{at}]", child) for at, child in enumerate(_entries(item)))
    elif type(item) in _WRAPPERS:
        held = [one for part in gc.get_referents(item) for one in (part if type(part) is tuple else [part])]
        yield from (("", one) for one in held if type(one) in (itertools.cycle, *_WRAPPERS))
    elif type(item) is types.GeneratorType:
        variables = {} if item.gi_frame is None else variables_of(item.gi_frame)
        yield from ((f".{name}", child) for name, child in variables.items())
    elif type(item).__dictoffset__:
        attributes = dict(object.__getattribute__(item, "__dict__"))
        if _is(item, nn.Module):
            attributes = {key: one for key, one in attributes.items() if key not in BOOKKEEPING}
            attributes |= compat.own_children(item) | compat.own_buffers(item)
        attributes |= {key: method for key, method in vars(type(item)).items() if type(method) is _CACHED}
        yield from ((f".{key}", child) for key, child in attributes.items())


def _is(item: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(item), kinds)
