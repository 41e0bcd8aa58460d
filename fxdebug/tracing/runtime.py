"""What a traced graph calls besides torch: its guards, its contexts, and stand-ins for what fx can't spell."""

import contextlib
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.node import has_side_effect

from fxdebug.tensors.containers import ATOMS, MAX_DEPTH, replace, spell, walk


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


class Constant(Step):
    """An argument that has no literal, such as a NumPy array or a generator."""

    def __init__(self, item: Any) -> None:
        super().__init__()
        self.item = (item,)

    def forward(self) -> Any:
        return self.item[0]


@dataclass(frozen=True)
class Slot:
    index: int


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


def rewritten(tensor: Tensor, *writes: Any) -> Tensor:
    """The tensor itself. As a node it makes later readers depend on writes through other views."""
    return tensor


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.open: list[contextlib.ExitStack] = []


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
def leave_context(*_: Any) -> None:
    """Also the graph's last hook, so that an exception doesn't leave grad mode or autocast switched."""
    if _contexts.open:
        _contexts.open.pop().close()


def _identity(item: Any) -> Any:
    if isinstance(item, Tensor):
        return "a tensor"
    if isinstance(item, np.ndarray):
        return np.copy(item)
    is_plain = type(item) in ATOMS or isinstance(item, np.generic | torch.dtype | torch.device)
    is_empty = isinstance(item, tuple | list | dict | set)
    return item if is_plain or is_empty or callable(item) or hasattr(item, "_value_") else type(item).__name__


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return bool(np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind in "fc"))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(item, b[key]) for key, item in a.items())
    return bool(a == b) or (isinstance(a, float) and isinstance(b, float) and math.isnan(a) and math.isnan(b))


def _brief(item: Any) -> str:
    text = " ".join(repr(item[""] if isinstance(item, dict) and item.keys() == {""} else item).split())
    return text if len(text) <= 120 else text[:117] + "..."
