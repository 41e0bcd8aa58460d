"""Reading the elements of any kind of tensor, and finding the non-finite ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.safety.interrupts import let_through
from fxdebug.schema.data import BadValues
from fxdebug.schema.facts import Range, as_fact

Place = tuple[int, ...]
Number = float | complex

FLOATING = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex) and "x2" not in str(dtype)
)
ORDINARY = frozenset({Tensor, torch.nn.Parameter})  # any subclass of these may do what it likes with an op
SUMMABLE = frozenset({torch.float32, torch.float64, torch.bfloat16})  # float16 sums overflow too easily
_MAX_PLACES = 5
_CHUNK = 1 << 18  # bounds what `nonzero` allocates
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def dense(item: Any) -> Tensor | None:
    """The tensor as ordinary strided data, if its coordinates there are those that the user sees."""
    data = compat.plain_data(item) if isinstance(item, Tensor) else None
    if data is None or item.is_nested or data.layout is not torch.strided or data.shape != item.shape:
        return None
    if data.dtype in FLOATING:
        return data.detach().float() if data.element_size() == 1 else data.detach()
    return data if data.dtype in _WHOLE_NUMBERS or data.dtype is torch.bool else None


def real(item: Any) -> Tensor | None:
    """`dense`, for a floating tensor that isn't complex or empty."""
    data = dense(item)
    return data if data is not None and data.is_floating_point() and data.numel() else None


def whole(item: Any) -> Tensor | None:
    """`dense`, for an integer tensor that isn't empty."""
    data = dense(item)
    return data if data is not None and data.dtype in _WHOLE_NUMBERS and data.numel() else None


def places(mask: Tensor, limit: int = 1) -> list[Place]:
    """The coordinates of the first few True elements."""
    flat, found = mask.reshape(-1), list[int]()
    for start in range(0, len(flat), _CHUNK):
        found += (flat[start : start + _CHUNK].nonzero()[: limit - len(found), 0] + start).tolist()
        if len(found) >= limit:
            break
    strides = [math.prod(mask.shape[dim + 1 :]) for dim in range(mask.ndim)]
    return [tuple(at // stride % size for stride, size in zip(strides, mask.shape, strict=True)) for at in found]


def value_at(item: Any, place: Place) -> Number | None:
    """The element of a tensor, or the Python number, that broadcasts to this place of a result."""
    if type(item) in (int, float, bool, complex):
        return item + 0  # which makes a number of a bool
    data = dense(item)
    if data is None or data.ndim > len(place):
        return None
    pairs = list(zip(place[len(place) - data.ndim :], data.shape, strict=True))
    if any(size != 1 and at >= size for at, size in pairs):
        return None
    return data[tuple(at % size for at, size in pairs)].item() + 0


def expands(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether the one shape broadcasts to the other."""
    return len(shape) <= len(full) and all(n in (1, m) for n, m in zip(shape[::-1], full[::-1], strict=False))


def bounds(item: Any) -> Range:
    """A real tensor's least and greatest element, as a fact."""
    data = real(item)
    return None if data is None else [as_fact(end.item()) for end in torch.aminmax(data)]


def bad_values(tensor: Tensor) -> BadValues | None:
    """Count and locate a tensor's non-finite elements, NaN before inf."""
    if (data := dense(tensor)) is not None:
        count, found = _locate(data)
        return BadValues(count, data.numel(), tuple(found))
    plain = compat.plain_data(tensor)
    if plain is not None and _has_coordinates(plain):
        entries = plain.detach().to_sparse().coalesce()
        count, found = _locate(entries.values())
        found = [(*entries.indices()[:, entry].tolist(), *rest) for entry, *rest in found]
        return BadValues(count, plain.numel(), tuple(found))
    # A shard, a batch under vmap or a nested tensor: its elements have no coordinates that the user knows.
    if (stored := elements(tensor)) is None:
        return None
    bad = ~stored.isfinite()
    if tensor.is_complex():
        bad = bad.any(-1)
    return BadValues(int(bad.count_nonzero()), bad.numel())


def _has_coordinates(sparse: Tensor) -> bool:
    is_matrix = sparse.layout in (torch.sparse_csr, torch.sparse_csc) and sparse.ndim == 2
    return (sparse.is_sparse or is_matrix) and sparse.element_size() > 1 and sparse.dtype is not torch.chalf


def _locate(data: Tensor) -> tuple[int, list[Place]]:
    if data.is_complex():
        parts = torch.view_as_real(data.resolve_conj())
        nan, infinite = parts.isnan().any(-1), parts.isinf().any(-1)
        infinite &= ~nan
    else:
        nan, infinite = data.isnan(), data.isinf()
    counts = int(nan.count_nonzero()), int(infinite.count_nonzero())
    found = places(nan, min(counts[0], _MAX_PLACES)) if counts[0] else []
    if counts[1] and len(found) < _MAX_PLACES:
        found += places(infinite, min(counts[1], _MAX_PLACES - len(found)))
    return sum(counts), found


def elements(tensor: Tensor, *, widens: bool = True) -> Tensor | None:
    """The tensor's stored values, dense and real, with float8 widened. Call it inside `compat.unobserved`."""
    data = compat.plain_data(tensor) if tensor.dtype in FLOATING else None
    if data is None:
        return None
    data = data.detach()
    if data.is_mkldnn:
        data = data.to_dense()
    elif data.is_nested:
        data = data.contiguous().values()
    elif data.layout is not torch.strided:
        data = compat.stored_values(data).clone()  # a view of a sparse tensor allows no further views
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    elif widens and data.element_size() == 1:
        data = data.float()
    return data if data.numel() else None


def local(tensor: Tensor) -> Tensor:
    """The detached tensor that this process holds, in whatever layout."""
    return compat.unwrapped(tensor).detach()


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """The sizes as torch has them, with -1 for those that it won't tell."""
    try:
        return tensor.shape
    except RuntimeError as error:  # a nested tensor in the strided layout, or a lazy module's parameter
        let_through(error)
        unknown = [-1 for _ in range(1, tensor.dim())]
        return (tensor.size(0), *unknown)


def known_sizes(shape: Sequence[Any]) -> tuple[int, ...]:
    """The sizes as a report has them, with -1 for one that is ragged or symbolic."""
    return tuple(size if type(size) is int else -1 for size in shape)


def padded_shape(tensor: Tensor) -> tuple[int, ...]:
    """The sizes; a ragged dimension has that of its longest row."""
    if not tensor.is_nested:
        return tuple(tensor.shape)
    rows = [row.shape for row in tensor.unbind()]
    return (len(rows), *map(max, zip(*rows, strict=True)))


def densify(tensor: Tensor) -> Tensor:
    """The same values in an ordinary strided tensor. Zeros pad the rows of a nested one."""
    if tensor.is_nested:
        padded = torch.zeros(padded_shape(tensor), dtype=tensor.dtype, device=tensor.device)
        for index, row in enumerate(tensor.unbind()):
            padded[index][tuple(map(slice, row.shape))] = row
        return padded
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()
