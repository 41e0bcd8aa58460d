"""Reading whether a tensor holds NaN or inf, as cheaply as it can be done and unseen by torch."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.compat import dispatch_mode_count, find_nonfinite, in_func_transform
from fxdebug.schema.data import Flag
from fxdebug.tensors.reading import elements

# Devices whose values are read at once. On any other a read stalls the host, so the bounds stay on the
# device and are fetched together.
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
    except RuntimeError:  # nested and batched tensors pass for ordinary ones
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
    except RuntimeError:  # an expanded, sparse or complex one
        return all(map(is_surely_finite, small))


def is_fresh_result_surely_finite(result: Tensor) -> bool:
    """Likewise for a tensor whose memory an op of this run allocated."""
    if type(result) is not Tensor or result.numel() > _SMALL:
        return is_surely_finite(result)
    try:
        return _pass_fused_screen([result.data if result.requires_grad else result])
    except RuntimeError:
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


def start(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """Compute a tensor's bounds on its device, without waiting for them."""
    with compat.unobserved():
        data = elements(tensor)
        if data is None:
            return None
        low, high = torch.aminmax(data)
        return low, high


def fetch(started: Sequence[tuple[Tensor, Tensor]]) -> list[Bounds]:
    """Bring many bounds to the host, with one read per device."""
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


def read(tensor: Tensor) -> Bounds | None:
    """A tensor's bounds now, or None if it has no floating values that can be read."""
    started = start(tensor)
    if started is None:
        return None
    with compat.unobserved():
        return Bounds(started[0].item(), started[1].item())


def read_nonfinite(tensors: Sequence[Tensor]) -> dict[int, Bounds]:
    """The bounds of those tensors that hold NaN or inf, by position, with one read per device."""
    doubtful = {}
    with compat.no_torch_function():
        for index, tensor in enumerate(tensors):
            screen = is_fresh_result_surely_finite if compat.is_op_result(tensor) else is_surely_finite
            if not (tensor.device in IMMEDIATE_DEVICES and screen(tensor)) and (started := start(tensor)):
                doubtful[index] = started
    if not doubtful:
        return {}
    return {i: bounds for i, bounds in zip(doubtful, fetch(list(doubtful.values())), strict=True) if bounds.flag}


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
