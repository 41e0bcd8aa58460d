"""What a traced graph calls besides torch: its guards, its contexts, and stand-ins for what fx can't spell."""

import contextlib
import copy
import io
import math
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.node import has_side_effect

from fxdebug import compat
from fxdebug.safety.interrupts import suppress
from fxdebug.tensors.containers import ATOMS, MAX_DEPTH, is_leaf, replace, spell, walk

_NUMBERS = (int, float, complex, np.number, np.bool_, np.ndarray)
_FOLLOWED = (Tensor, np.ndarray, torch.Generator)  # in an argument, so they may differ or are compared already


class Step(nn.Module):
    """A node that needs state of its own. It is no module of the model, so calling it opens no scope."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


class Expect(Step):
    """Stops a re-run in which the model would have gone another way."""

    _is_impure = True  # fx's own mark, which keeps dead code elimination away

    def __init__(self, traced: Any, what: str) -> None:
        super().__init__()
        self.traced = (traced,)  # wrapped, or a tensor would be registered as state
        self.what = what

    def forward(self, found: Any) -> None:
        if not _same(found, self.traced[0]):
            raise RuntimeError(
                f"this graph holds only the path that the model took when it was traced: {self.what} was"
                f" {_brief(self.traced[0])} then and is {_brief(found)} now; trace the model again on these inputs"
            )


class Opaque(Step):
    """A callable that generated code has no name for, such as a custom Function's `apply`."""

    _is_impure = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def applier(function: Any) -> Any:
    """The function to call for an opaque op: a custom Function's own `apply` in the place of the C++ one."""
    return getattr(getattr(function, "__self__", None), "apply", function)


class Constant(Step):
    """An argument that has no literal, such as a NumPy array or a generator."""

    def __init__(self, item: Any) -> None:
        super().__init__()
        self.item = (item,)

    def forward(self) -> Any:
        item = self.item[0]
        return item.copy() if isinstance(item, np.ndarray) else item  # a tensor may share it, and be written


@dataclass(frozen=True)
class Slot:
    index: int


class OnFreshObjects(Opaque):
    """An opaque call that may change its arguments. Each run gets fresh copies of them, and returns those too."""

    def __init__(self, function: Callable[..., Any], template: Any, slots: list[Slot], shared: list[Any]) -> None:
        super().__init__(function)
        self.arguments = (template, slots, shared)

    def forward(self, *tensors: Tensor) -> Any:
        template, slots, shared = self.arguments
        memo = {id(item): item for item in shared} | dict(zip(map(id, slots), tensors, strict=True))
        args, kwargs = copy.deepcopy(template, memo)
        return self.with_objects(self.function(*args, **kwargs), args, kwargs)

    def with_objects(self, result: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        shared = set(map(id, self.arguments[2]))
        return result, [item for item in (*args, *kwargs.values()) if id(item) not in shared]


class Rebuild(Step):
    """Makes a result of the model's own type, from a template with slots in the place of tensors."""

    def __init__(self, template: Any) -> None:
        super().__init__()
        self.template = (template,)

    def forward(self, *tensors: Tensor) -> Any:
        return replace(self.template[0], Slot, lambda slot: tensors[slot.index])


class Update(Rebuild):
    """Puts new entries into an argument, as the model does with a cache."""

    _is_impure = True

    def __init__(self, entries: dict[Any, Any], removed: list[Any]) -> None:
        super().__init__(entries)
        self.removed = removed

    def forward(self, target: Any, *tensors: Tensor) -> None:  # type: ignore[override]
        holder = target if isinstance(target, list | dict) else vars(target)
        for key in reversed(self.removed):
            del holder[key]
        for key, item in super().forward(*tensors).items():
            if isinstance(holder, list) and key == len(holder):
                holder.append(item)
            else:
                holder[key] = item


@has_side_effect
def store(state: Tensor, new: Tensor) -> None:
    """Carry a buffer or attribute that the model rebound over to the next call."""
    state.data = new.detach()


def outline(item: Any) -> dict[str, Any]:
    """All that Python could branch on in an argument, short of its tensors' values and sizes."""
    inside = walk(item, enters_objects=True, depth=MAX_DEPTH // 2)
    return {spell(path): _identity(leaf) for path, leaf, is_end in inside if is_end}


def sealed(item: Any) -> dict[str, bytes]:
    """The pickled form of each part of an argument that `outline` can't look into: slots, a range, a deque."""
    inside = walk(item, enters_objects=True, depth=MAX_DEPTH // 2)
    ends = ((path, leaf) for path, leaf, _ in inside if is_leaf(leaf) and _identity(leaf) is not leaf)
    return {spell(path): _pickled(leaf) for path, leaf in ends if not isinstance(leaf, _FOLLOWED)}


def numbers(result: Any) -> dict[str, Any]:
    """What an op has returned besides tensors, which the model's Python may have used."""
    return {path: item for path, item in outline(result).items() if isinstance(item, _NUMBERS)}


def deep_copy(tensor: Tensor) -> Tensor:
    return copy.deepcopy(tensor)


def rewritten(tensor: Tensor, *writes: Any) -> Tensor:
    """The tensor itself. As a node it makes later readers depend on writes through other views."""
    return tensor


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.open: list[contextlib.ExitStack] = []
        self.vmaps: list[tuple[int, int]] = []  # the level and the batch size of each


_contexts = _Contexts()


@has_side_effect
def enter_context(grad_enabled: bool | None, autocast: dict[str, torch.dtype | None]) -> None:
    stack = contextlib.ExitStack()
    _contexts.open.append(stack)
    if grad_enabled is not None:
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
    for device, dtype in autocast.items():
        stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))


@has_side_effect
def leave_context() -> None:
    if _contexts.open:
        _contexts.open.pop().close()


@has_side_effect
def enter_vmap(size: int, randomness: str) -> None:
    _contexts.vmaps.append((compat.enter_vmap(size, randomness), size))


def batched(tensor: Tensor, dim: int) -> Tensor:
    """The tensor as the function under `vmap` sees it."""
    return getattr(*compat.VMAP_BATCH)(tensor, dim, _contexts.vmaps[-1][0])


def unbatched(tensor: Tensor, dim: int) -> Tensor:
    return getattr(*compat.VMAP_UNBATCH)(tensor, *_contexts.vmaps[-1], dim)


@has_side_effect
def leave_vmap() -> None:
    _contexts.vmaps.pop()
    getattr(*compat.VMAP_LEAVE)()


def leave_all(graph: nn.Module, args: Any, result: Any) -> None:
    """Undo the grad mode, autocast or `vmap` that an exception has left switched. It is a graph's last hook."""
    if result is None:
        leave_context()
        while _contexts.vmaps:
            leave_vmap()


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: Any) -> str | None:
        return "a tensor" if isinstance(item, Tensor) else None


def _pickled(item: Any) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.fast = True  # so that the bytes don't depend on which equal parts are one object
    with suppress(Exception):
        pickler.dump(item)
        return stream.getvalue()
    return b""


def _identity(item: Any) -> Any:
    """What a guard compares of a leaf: the item itself if that can be compared, and otherwise its kind."""
    if isinstance(item, Tensor):
        return "a tensor"
    if isinstance(item, np.ndarray):
        return np.copy(item)
    is_plain = type(item) in ATOMS or isinstance(item, np.generic | torch.dtype | torch.device)
    is_empty = isinstance(item, tuple | list | dict | set)
    if is_plain or is_empty or callable(item) or hasattr(item, "_value_"):  # the last for an enum
        return item
    return type(item).__name__


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return bool(np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind in "fc"))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(item, b[key]) for key, item in a.items())
    return bool(a == b) or (isinstance(a, float) and isinstance(b, float) and math.isnan(a) and math.isnan(b))


def _brief(item: Any) -> str:
    if isinstance(item, dict) and item.keys() == {""}:  # the outline of a lone value
        item = item[""]
    text = " ".join(repr(item).split())
    return text if len(text) <= 120 else text[:117] + "..."
