"""Reading whether a tensor holds NaN or inf, as cheaply as it can be done and unseen by torch.

On the CPU a screen is read at once. On any other device a read stalls the host, so screens wait there in a
`Queue`, and are fetched together.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.compat import dispatch_mode_count, find_nonfinite, in_func_transform
from fxdebug.interrupts import let_through
from fxdebug.schema.data import Flag
from fxdebug.tensors.reading import elements

Key = TypeVar("Key")
Started = tuple[Tensor, Tensor]  # a tensor's bounds, still on its device

IMMEDIATE_DEVICES = {torch.device("cpu")}

_SUMMABLE = frozenset({torch.float32, torch.float64, torch.bfloat16})  # float16 sums overflow too easily
_ORDINARY = frozenset({Tensor, torch.nn.Parameter})
_SMALL = 16_384  # elements
_STRIDED = torch.strided


class Bounds(NamedTuple):
    """A tensor's least and greatest element. Both are NaN if any element is."""

    low: float
    high: float

    @property
    def flag(self) -> Flag | None:
        if math.isnan(self.low) or math.isnan(self.high):
            return "nan"
        return "inf" if self.high == math.inf else "-inf" if self.low == -math.inf else None

    @property
    def largest(self) -> float:
        """The greatest magnitude."""
        return max(-self.low, self.high)


class _Alarm(threading.local):
    """The cell in which the fused screen leaves its verdict, and a view that reads it without a torch call."""

    def __init__(self) -> None:
        with compat.unobserved(), torch.inference_mode(False):
            cell, one = (torch.full((1,), fill, dtype=torch.float32, device="cpu") for fill in (0, 1))
            self.parts: tuple[Tensor, Tensor, Any] = cell, one, cell.numpy().data


_alarm = _Alarm()


def is_surely_finite(tensor: Tensor) -> bool:
    """One pass that can clear a floating tensor. False only means that `read` has to look closer."""
    if type(tensor) not in _ORDINARY or tensor.dtype not in _SUMMABLE or dispatch_mode_count():
        return False
    try:
        total = (tensor.detach() if tensor.requires_grad else tensor).sum().item()
    except RuntimeError as error:  # nested and batched tensors pass for ordinary ones
        let_through(error)
        return False
    return total - total == 0


def are_gradients_surely_finite(gradients: Iterable[Tensor | None]) -> bool:
    """Likewise for several gradients on the CPU."""
    small, last = [], None
    for gradient in gradients:
        if gradient is not None and gradient is not last:
            last = gradient
            if type(gradient) is Tensor and gradient.numel() <= _SMALL and not gradient.requires_grad:
                small.append(gradient)
            elif not is_surely_finite(gradient):
                return False
    if not small:
        return True
    try:
        return _pass_fused_screen(small)
    except RuntimeError as error:  # an expanded, sparse or complex one
        let_through(error)
        return all(map(is_surely_finite, small))


def is_fresh_result_surely_finite(result: Tensor) -> bool:
    """Likewise for a tensor whose memory an op of this run allocated."""
    if type(result) is not Tensor or result.numel() > _SMALL:
        return is_surely_finite(result)
    try:
        return not dispatch_mode_count() and _pass_fused_screen([result.data if result.requires_grad else result])
    except RuntimeError as error:
        let_through(error)
        return is_surely_finite(result)


def _pass_fused_screen(tensors: list[Tensor]) -> bool:
    """For small tensors a call costs more than a pass, and this is one call where a sum takes three each.

    It is GradScaler's kernel, which stores every element back unchanged. So it isn't for the user's own
    tensors, whose memory may be shared or read-only.
    """
    if dispatch_mode_count() or in_func_transform():
        return False
    cell, one, verdict = _alarm.parts
    verdict[0] = 0.0
    find_nonfinite(tensors, cell, one)
    return not verdict[0]


def reads_at_once(device: torch.device) -> bool:
    return device in IMMEDIATE_DEVICES


class Queue(Generic[Key]):
    """Screens that were left on a device, in order, each under a key that tells the owner what it is of."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Key, Started]] = []

    def defers(self, device: torch.device) -> bool:
        """Once one screen waits all later ones do, since a verdict builds on those before it."""
        return bool(self.waiting) or device not in IMMEDIATE_DEVICES

    def put(self, key: Key, tensor: Tensor) -> Started | None:
        """Start a screen, unless the tensor has no floating values that can be read."""
        started = _start(tensor)
        if started is not None:
            self.waiting.append((key, started))
        return started

    def put_again(self, key: Key, started: Started) -> None:
        """Let a screen that is waiting answer for another key too."""
        self.waiting.append((key, started))

    def settle(self) -> list[tuple[Key, Bounds]]:
        """Empty the queue, with one read per device."""
        waiting, self.waiting = self.waiting, []
        if not waiting:
            return []
        keys, started = zip(*waiting, strict=True)
        return list(zip(keys, _fetch(started), strict=True))


def read(tensor: Tensor) -> Bounds | None:
    """A tensor's bounds now, or None if it has no floating values that can be read."""
    started = _start(tensor)
    if started is None:
        return None
    with compat.unobserved():
        return Bounds(started[0].item(), started[1].item())


def read_nonfinite(tensors: Sequence[Tensor | None]) -> dict[int, Bounds]:
    """The bounds of those tensors that hold NaN or inf, by position, with one read per device."""
    doubtful = []
    with compat.no_torch_function():
        for index, tensor in enumerate(tensors):
            if tensor is None:
                continue
            clears = is_fresh_result_surely_finite if compat.is_op_result(tensor) else is_surely_finite
            if tensor.device not in IMMEDIATE_DEVICES or not clears(tensor):
                doubtful.append((index, tensor))
    if not doubtful:
        return {}
    queue: Queue[int] = Queue()
    for index, tensor in doubtful:
        queue.put(index, tensor)
    return {index: bounds for index, bounds in queue.settle() if bounds.flag}


def first_bad_gradient(leaves: Sequence[Tensor]) -> tuple[Tensor, Bounds] | None:
    """The first leaf whose `.grad` isn't finite, with that gradient's bounds."""
    with compat.no_torch_function():
        gradients = [leaf.grad for leaf in leaves]
        if leaves and leaves[0].device in IMMEDIATE_DEVICES and are_gradients_surely_finite(gradients):
            return None
    return next(((leaves[index], bounds) for index, bounds in read_nonfinite(gradients).items()), None)


def is_infinite_throughout(tensor: Tensor | None, bounds: Bounds) -> bool:
    """Whether no element is finite or NaN. The unstored elements of a sparse tensor are zeros."""
    if not (math.isinf(bounds.low) and math.isinf(bounds.high)):
        return False
    if tensor is None:
        return bounds.low == bounds.high
    with compat.unobserved():
        data = elements(tensor)
        if data is None or (tensor.layout is not _STRIDED and data.numel() < tensor.numel()):
            return False
        return bounds.low == bounds.high or bool(data.isinf().all())


def _start(tensor: Tensor) -> Started | None:
    """Compute a tensor's bounds on its device, without waiting for them."""
    with compat.unobserved():
        data = elements(tensor)
        if data is None:
            return None
        low, high = torch.aminmax(data)
        return low, high


def _fetch(started: Sequence[Started]) -> list[Bounds]:
    groups: dict[torch.device, dict[torch.dtype, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (low, _) in enumerate(started):
        groups[low.device][low.dtype].append(index)
    bounds: dict[int, Bounds] = {}
    with compat.unobserved():
        for by_dtype in groups.values():
            wide = torch.float64 if torch.float64 in by_dtype else torch.float32
            rows = [torch.stack([end for i in ids for end in started[i]]).to(wide) for ids in by_dtype.values()]
            numbers = iter(torch.cat(rows).tolist())
            bounds |= {i: Bounds(next(numbers), next(numbers)) for ids in by_dtype.values() for i in ids}
    return [bounds[index] for index in range(len(started))]
