"""Finding and replacing the tensors inside arguments and results of any shape."""

import copy
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

MAX_DEPTH = 8
MAX_OBJECT_DEPTH = 3  # a cache holds layers that hold tensors; a Trainer passed along holds everything
ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), type(Ellipsis)})
_MUTABLE_KINDS: dict[type, Any] = {immutable_list: list, immutable_dict: dict}  # an fx Interpreter passes those
_NEVER_ENTERED = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, BaseException)


class Attribute(str):
    """A step of a path that reads an attribute, where other steps index."""


Path = tuple[Any, ...]


class Found(NamedTuple):
    path: Path
    tensor: Tensor
    in_object: bool  # behind an attribute of something that is no plain container or dataclass


class _Kind(enum.Enum):
    LEAF = enum.auto()
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    DATACLASS = enum.auto()
    OBJECT = enum.auto()


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> _Kind:
    """How a class holds other things. Cached, since it is asked of every argument and result."""
    if issubclass(cls, tuple | list):
        return _Kind.SEQUENCE
    if issubclass(cls, Mapping):
        return _Kind.MAPPING
    if issubclass(cls, (*_NEVER_ENTERED, Tensor)):
        return _Kind.LEAF
    if dataclasses.is_dataclass(cls):
        return _Kind.DATACLASS
    return _Kind.OBJECT if cls.__dictoffset__ else _Kind.LEAF


_LEAF, _SEQUENCE, _MAPPING, _DATACLASS = _Kind.LEAF, _Kind.SEQUENCE, _Kind.MAPPING, _Kind.DATACLASS  # much quicker


def children(item: Any) -> Iterable[tuple[Any, Any]]:
    """The steps that lead out of a container or object, with what each leads to."""
    kind = _kind_of(type(item))  # type: ignore[arg-type]
    if kind is _LEAF:
        return ()
    if kind is _SEQUENCE:
        return enumerate(item)
    if kind is _MAPPING:
        return list(item.items())
    if kind is _DATACLASS:
        return [(Attribute(f.name), getattr(item, f.name, None)) for f in dataclasses.fields(item)]
    return [(Attribute(name), value) for name, value in getattr(item, "__dict__", {}).items()]


def is_container(item: Any) -> bool:
    return _kind_of(type(item)) in (_SEQUENCE, _MAPPING, _DATACLASS)  # type: ignore[arg-type]


def is_leaf(item: Any) -> bool:
    return _kind_of(type(item)) is _LEAF  # type: ignore[arg-type]


def walk(
    item: Any, path: Path = (), *, enters_objects: bool, depth: int | None = None, _around: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any, bool]]:
    """The item and all that is inside it, each with its path and whether the walk ends there.

    It goes on from no path that is longer than `depth`. Without one, a container inside itself is the end.
    """
    is_open = id(item) not in _around if depth is None else len(path) <= depth
    inside = list(children(item)) if is_open and (enters_objects or is_container(item)) else []
    yield path, item, not inside
    for step, child in inside:
        yield from walk(child, (*path, step), enters_objects=enters_objects, depth=depth, _around=(*_around, id(item)))


def leaves(item: Any) -> Iterator[tuple[str, Any]]:
    """Every element of nested containers, with its path, such as `[0]['logits']`."""
    return ((spell(path), leaf) for path, leaf, is_end in walk(item, enters_objects=False) if is_end)


def leaves_and_held_tensors(item: Any) -> Iterator[tuple[str, Any]]:
    """Like `leaves`, but an object that holds tensors, such as a cache, gives those in its place."""
    for path, leaf in leaves(item):
        held = [] if is_container(leaf) else find_tensors(leaf)
        if not held:
            yield path, leaf
        for found in held:
            yield path + spell(found.path), found.tensor


def holders_in(item: Any, path: Path) -> Iterator[tuple[int, Path]]:
    """The path to each container or object in an item, by the id of the list or dict that holds its contents."""
    for place, inner, _ in walk(item, path, enters_objects=True, depth=MAX_DEPTH - 1):
        if type(inner) not in ATOMS and not isinstance(inner, Tensor):
            yield id(inner if isinstance(inner, list | dict) else getattr(inner, "__dict__", inner)), place


def find_tensors(item: Any, path: Path = (), *, enters_objects: bool = True) -> list[Found]:
    """Every tensor inside `item`, in order."""
    if isinstance(item, Tensor):
        return [Found(path, item, False)]
    found: list[Found] = []
    _search(item, path, 0, MAX_OBJECT_DEPTH if enters_objects else 0, set(), found)
    return found


def outputs_of(result: Any) -> list[Tensor]:
    """The tensors that a call returned. Those inside an object, such as a cache, count if there are no others."""
    if type(result) is Tensor:
        return [result]
    found = find_tensors(result, enters_objects=False) or find_tensors(result)
    return [item.tensor for item in found]


def find_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], *, enters_objects: bool = True) -> list[Found]:
    """Every tensor of a call. A path starts with the argument's position or keyword."""
    found = []
    for key, item in (*enumerate(args), *kwargs.items()):
        if type(item) not in ATOMS:
            found += find_tensors(item, (key,), enters_objects=enters_objects)
    return found


def _search(item: Any, path: Path, objects: int, most: int, seen: set[int], found: list[Found]) -> None:
    if not is_container(item):
        objects += 1
    if id(item) in seen or len(path) > MAX_DEPTH or objects > most:
        return
    seen.add(id(item))
    for step, child in children(item):
        if type(child) in ATOMS:
            continue
        if isinstance(child, Tensor):
            found.append(Found((*path, step), child, objects > 0))
        else:
            _search(child, (*path, step), objects, most, seen, found)


def replace(item: Any, leaf_type: type, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy of `item` with its leaves changed. Parts that hold no leaf are shared, not copied."""
    if isinstance(item, leaf_type):
        return change(item)
    if type(item) in ATOMS or depth > MAX_DEPTH:
        return item
    pairs = [(step, old, replace(old, leaf_type, change, depth + 1)) for step, old in children(item)]
    if all(new is old for _, old, new in pairs):
        return item
    if isinstance(item, tuple):
        items = [new for _, _, new in pairs]
        return tuple.__new__(type(item), items) if hasattr(item, "_fields") else type(item)(items)
    clone = _MUTABLE_KINDS.get(type(item), copy.copy)(item)
    for step, old, new in pairs:
        if new is old:
            continue
        if isinstance(step, Attribute):
            object.__setattr__(clone, str(step), new)
        else:
            clone[step] = new
    return clone


def as_sequence(item: Any) -> Sequence[Any]:
    """An argument that may be one thing, or a list or tuple of them."""
    return item if isinstance(item, list | tuple) else (item,)


def spell(path: Path) -> str:
    """A path as Python would write it, such as `['image'][0].mask`."""
    return "".join(f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in path)
