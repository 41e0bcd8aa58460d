"""Reading whether a tensor holds NaN or inf, as cheaply as it can be done and unseen by torch.

On an accelerator a read stalls the host, so screens may wait there in a `Queue`, and be fetched together.
"""

import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.compat import dispatch_mode_count, find_nonfinite, in_func_transform
from fxdebug.safety.interrupts import let_through
from fxdebug.schema.data import Flag
from fxdebug.tensors import devices, statistics
from fxdebug.tensors.fetching import Later, fetch, fetch_from_one_device
from fxdebug.tensors.reading import ORDINARY, SUMMABLE, elements

Key = TypeVar("Key")
Started = tuple[Tensor, Tensor]  # a tensor's bounds, still on its device

_SMALL = 16_384  # elements
_TINY = 32  # elements, which Python reads in less time than it takes to start an op
_PIECE = 1 << 22  # elements of a float8 tensor that are widened at a time
_FEW = 48  # screens
_STRIDED = torch.strided


class Bounds(NamedTuple):
    """A tensor's least and greatest element. Both are NaN if any element is."""

    low: float
    high: float

    @property
    def flag(self) -> Flag | None:
        if math.isfinite(self.high - self.low):
            return None
        if math.isnan(self.low) or math.isnan(self.high):
            return "nan"
        if self.high == math.inf:
            return "inf"
        return "-inf" if self.low == -math.inf else None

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
    """Whether one pass clears a floating tensor on the CPU. False only means that `read` has to look closer."""
    if type(tensor) not in ORDINARY or tensor.dtype not in SUMMABLE or not tensor.is_cpu or dispatch_mode_count():
        return False
    try:
        if 0 < tensor.numel() <= _TINY:
            total = sum(_numbers_in(tensor))
        else:
            total = (tensor.detach() if tensor.requires_grad else tensor).sum().item()
    except RuntimeError as error:  # nested and batched tensors pass for ordinary ones
        let_through(error)
        return False
    return math.isfinite(total)


def are_gradients_surely_finite(gradients: Iterable[Tensor | None]) -> bool:
    """`is_surely_finite` for several gradients, of which the small ones are screened together."""
    small, last = [], None
    for gradient in gradients:
        if gradient is None or gradient is last:
            continue
        last = gradient
        is_small = type(gradient) is Tensor and _TINY < gradient.numel() <= _SMALL and gradient.is_cpu
        if is_small and gradient.layout is _STRIDED and gradient.is_contiguous() and not gradient.requires_grad:
            small.append(gradient)
        elif not is_surely_finite(gradient):
            return False
    if not small:
        return True
    try:
        return _pass_fused_screen(small)
    except RuntimeError as error:  # a complex one
        let_through(error)
        return all(map(is_surely_finite, small))


def is_fresh_result_surely_finite(result: Tensor) -> bool:
    """`is_surely_finite` for a tensor whose memory an op of this run allocated."""
    if type(result) is not Tensor or not _TINY < result.numel() <= _SMALL or not result.is_cpu:
        return is_surely_finite(result)
    try:
        return not dispatch_mode_count() and _pass_fused_screen([result.data if result.requires_grad else result])
    except RuntimeError as error:
        let_through(error)
        return is_surely_finite(result)


def _numbers_in(tensor: Tensor) -> list[float]:
    """The elements of a tensor that has some, and only a few."""
    numbers: Any = tensor.tolist()
    if type(numbers) is not list:
        return [numbers]
    while type(numbers[0]) is list:
        numbers = sum(numbers, [])  # noqa: RUF017 - they are few
    return numbers


def _pass_fused_screen(tensors: list[Tensor]) -> bool:
    """Screen small tensors in one call, where a sum takes three each. For them a call costs more than a pass.

    It is GradScaler's kernel, which stores every element back unchanged. So it isn't for the user's own
    tensors, whose memory may be shared or read-only.
    """
    if dispatch_mode_count() or in_func_transform():
        return False
    cell, one, verdict = _alarm.parts
    verdict[0] = 0.0
    find_nonfinite(tensors, cell, one)
    return not verdict[0]


class Queue(Generic[Key]):
    """Screens that were left on a device, in order, each under a key that tells the owner what it is of."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Key, Started]] = []
        self._sent: list[Later] = []  # of the first that are waiting

    def put(self, key: Key, tensor: Tensor) -> Started | None:
        """Start a screen, unless the tensor has no floating values that can be read."""
        started = _start(tensor)
        if started is not None:
            self.waiting.append((key, started))
        return started

    def put_again(self, key: Key, started: Started) -> None:
        """Let a screen that is waiting answer for another key too."""
        self.waiting.append((key, started))

    def send_along(self) -> None:
        """Let a few screens come with the next read of their device, so that `settle` needs none of its own."""
        if len(self.waiting) <= _FEW:
            with compat.no_torch_function():
                self._sent += [Later(*started) for _, started in self.waiting[len(self._sent) :]]

    def settle(self) -> list[tuple[Key, Bounds]]:
        """Empty the queue, with one read per device."""
        waiting, sent, self.waiting, self._sent = self.waiting, self._sent, [], []
        if not waiting:
            return []
        with compat.unobserved():
            others = fetch([end for _, started in waiting[len(sent) :] for end in started])
        numbers = itertools.chain(*(later.get() for later in sent), others)
        return [(key, Bounds(next(numbers), next(numbers))) for key, _ in waiting]


def read(tensor: Tensor) -> Bounds | None:
    """A tensor's bounds now, or None if it has no floating values that can be read."""
    devices.join_streams()
    if devices.may_be_arriving(tensor):
        devices.wait_for_copies()
    started = _start(tensor)
    return None if started is None else Bounds(*compat.call_unobserved(fetch_from_one_device, started))


def read_simple(tensor: Tensor) -> tuple[float, float]:
    """The bounds of a tensor that `is_simple`, and has no graph."""
    if tensor.numel() <= _TINY:
        numbers = _numbers_in(tensor)
        if math.isfinite(sum(numbers)):  # `min` may pass over a NaN
            return min(numbers), max(numbers)
    low, high = torch.aminmax(tensor)
    return low.item(), high.item()


def read_later(tensor: Tensor) -> Later | None:
    """A tensor's bounds, which come along with the next read of its device. Call this with torch functions disabled."""
    started = _start(tensor)
    return None if started is None else Later(*started)


def read_nonfinite(tensors: Sequence[Tensor | None]) -> dict[int, Bounds]:
    """The bounds of those tensors that hold NaN or inf, by position, with one read per device."""
    doubtful, arriving = {}, {}
    with compat.no_torch_function():
        for index, tensor in enumerate(tensors):
            if tensor is None:
                continue
            clears = is_fresh_result_surely_finite if compat.is_op_result(tensor) else is_surely_finite
            if devices.may_be_arriving(tensor):
                arriving[index] = tensor
            elif not clears(tensor):
                doubtful[index] = tensor
        if not doubtful and not arriving:
            return {}
        found = _read_flagged(doubtful)
        if arriving:
            devices.wait_for_copies()
            found |= _read_flagged(arriving)
        alarming = (index for index, bounds in found.items() if bounds.flag != "-inf")
        may_be_unfinished = any(index in arriving or not doubtful[index].is_cpu for index in alarming)
        # A call that wasn't traced may have left its results to a stream of its own. Autograd orders its streams.
        if may_be_unfinished and not compat.in_backward() and devices.wait_for_unseen_streams():
            found = _read_flagged(doubtful | arriving)
    return dict(sorted(found.items()))


def _read_flagged(tensors: dict[int, Tensor]) -> dict[int, Bounds]:
    devices.join_streams()
    queue: Queue[int] = Queue()
    for index, tensor in tensors.items():
        queue.put(index, tensor)
    return {index: bounds for index, bounds in queue.settle() if bounds.flag}


def read_gradients(leaves: Sequence[Tensor]) -> tuple[statistics.Measured, tuple[Tensor, Bounds] | None]:
    """The norms of their `.grad`s, and the first leaf whose one isn't finite, with that gradient's bounds."""
    return compat.call_unobserved(_read_gradients, leaves)


def _read_gradients(leaves: Sequence[Tensor]) -> tuple[statistics.Measured, tuple[Tensor, Bounds] | None]:
    owners, gradients = statistics.with_gradients(leaves)
    measured = statistics.Measured(gradients)
    if math.isfinite(sum(measured.norms)):
        return measured, None
    for leaf, gradient, norm in zip(owners, gradients, measured.norms, strict=True):
        if not math.isfinite(norm) and (bounds := read(gradient)) is not None:
            return measured, (leaf, bounds)
    return measured, None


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


def is_bad_throughout(tensor: Tensor) -> bool:
    """Whether no element is finite."""
    with compat.unobserved():
        data = elements(tensor)
        return data is not None and data.numel() >= tensor.numel() and not data.isfinite().any()


def _start(tensor: Tensor) -> Started | None:
    """Compute a tensor's bounds on its device, without waiting for them and without a copy of it."""
    if is_simple(tensor):
        return torch.aminmax(tensor.detach() if tensor.requires_grad else tensor)
    return compat.call_unobserved(_start_with_care, tensor)


def _start_with_care(tensor: Tensor) -> Started | None:
    if not tensor.is_cpu and devices.is_capturing():
        return None
    data = elements(tensor, widens=False)
    if data is None:
        return None
    if not data.is_cpu:
        devices.note_stream(data.device)
    if not data.is_contiguous():
        data = _compact(data)
    if data.element_size() == 1:
        pieces = data.view(-1).split(_PIECE) if data.is_contiguous() else data.split(len(data) // 16 + 1)
        data = torch.stack([end for piece in pieces for end in torch.aminmax(piece.float())])
    low, high = torch.aminmax(data) if data.is_contiguous() else (data.amin(), data.amax())  # the first would copy
    return low, high


def is_simple(tensor: Tensor) -> bool:
    """Whether reading it needs no care, as for most inputs. Taking that care costs more than a small op does."""
    if type(tensor) is not Tensor or dispatch_mode_count() or in_func_transform() or compat.are_modes_enabled():
        return False
    is_dense = tensor.is_cpu and tensor.layout is _STRIDED and not tensor.is_nested
    return is_dense and tensor.dtype in SUMMABLE and tensor.is_contiguous() and compat.has_storage(tensor)


def _compact(data: Tensor) -> Tensor:
    """A view of the same elements in the order of memory, in which an expanded dimension counts once."""
    dims = sorted((pair for pair in zip(data.stride(), data.shape, strict=True) if pair[0]), reverse=True)
    return data.as_strided([size for _, size in dims], [stride for stride, _ in dims])
