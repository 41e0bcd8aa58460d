"""Finding and replacing the tensors inside arguments and results of any shape."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

MAX_DEPTH = 8
MAX_OBJECT_DEPTH = 3  # a cache holds layers that hold tensors; a Trainer passed along holds everything
ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), type(Ellipsis)})
_NEVER_ENTERED = (
    nn.Module,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    enum.Enum,
    BaseException,
)


class Attribute(str):
    """A step of a path that reads an attribute, where other steps index."""


Path = tuple[Any, ...]


class Found(NamedTuple):
    path: Path
    tensor: Tensor
    in_object: bool  # behind an attribute of something that is no plain container or dataclass


def children(item: Any) -> Iterable[tuple[Any, Any]]:
    """The steps that lead out of a container or object, with what each leads to."""
    if isinstance(item, tuple | list):
        return enumerate(item)
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, (*_NEVER_ENTERED, Tensor)):
        return ()
    if dataclasses.is_dataclass(item):
        return [(Attribute(f.name), getattr(item, f.name, None)) for f in dataclasses.fields(item)]
    return [(Attribute(name), value) for name, value in getattr(item, "__dict__", {}).items()]


def is_container(item: Any) -> bool:
    return isinstance(item, tuple | list | Mapping) or dataclasses.is_dataclass(item)


def find_tensors(item: Any, path: Path = ()) -> list[Found]:
    """Every tensor inside `item`, in order."""
    if isinstance(item, Tensor):
        return [Found(path, item, False)]
    found: list[Found] = []
    _search(item, path, 0, set(), found)
    return found


def outputs_of(result: Any) -> list[Tensor]:
    """The tensors that a call returned. Those inside an object, such as a cache, count if there are no others."""
    found = find_tensors(result)
    return [item.tensor for item in found if not item.in_object] or [item.tensor for item in found]


def find_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Found]:
    """Every tensor of a call. A path starts with the argument's position or keyword."""
    found = []
    for key, item in (*enumerate(args), *kwargs.items()):
        if type(item) not in ATOMS:
            found += find_tensors(item, (key,))
    return found


def _search(item: Any, path: Path, objects: int, seen: set[int], found: list[Found]) -> None:
    objects += not is_container(item)
    if id(item) in seen or len(path) > MAX_DEPTH or objects > MAX_OBJECT_DEPTH:
        return
    seen.add(id(item))
    for step, child in children(item):
        if type(child) in ATOMS:
            continue
        if isinstance(child, Tensor):
            found.append(Found((*path, step), child, objects > 0))
        else:
            _search(child, (*path, step), objects, seen, found)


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
    clone = copy.copy(item)
    for step, old, new in pairs:
        if new is old:
            continue
        if isinstance(step, Attribute):
            object.__setattr__(clone, str(step), new)
        else:
            clone[step] = new
    return clone


def spell(path: Path) -> str:
    """A path as Python would write it, such as `['image'][0].mask`."""
    return "".join(f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in path)


def leaves(value: object, path: str = "", around: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """Every element of nested containers, with its path, such as `[0]['logits']`."""
    if isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    else:
        parts = []
    if not parts or id(value) in around:
        yield path, value
        return
    for step, item in parts:
        yield from leaves(item, path + step, (*around, id(value)))


def holders_in(item: Any, path: Path) -> Iterator[tuple[int, Path]]:
    """The path to each container in an argument, by the id under which `Contents` knows it."""
    if type(item) not in ATOMS and not isinstance(item, Tensor) and len(path) <= MAX_DEPTH:
        yield id(item if isinstance(item, list | dict) else getattr(item, "__dict__", item)), path
        for step, child in children(item):
            yield from holders_in(child, (*path, step))
