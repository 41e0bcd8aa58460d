"""How far one tensor is from another that may have another dtype and another layout. All are on the host."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fxdebug.tensors import reading

Layout = Callable[[Tensor], Tensor]  # gives a tensor of the reference's the candidate's shape

FLOAT32 = torch.finfo(torch.float32).eps  # its precision
NEAR = 0.25  # an error up to which one tensor may pass for a spoiled copy of another

_MASKED = -1e8  # and anything below, which is one mask however it is spelled
_PLAIN_NORMS = (1e-15, 3e4)  # between these a tensor holds no mask, and its squares fit in float32
_MAX_LAYOUTS = 6
_PIECE = 1 << 20  # elements that are compared at a time


def precision_of(dtype: torch.dtype) -> float:
    """The relative size of one rounding."""
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0


def tolerance_for(precision: float) -> float:
    """The error that many roundings may add up to. A third of the digits may go."""
    return precision ** (2 / 3)


def coarser_precision(mine: Tensor, theirs: Tensor) -> float:
    return max(precision_of(mine.dtype), precision_of(theirs.dtype))


def error(mine: Tensor, theirs: Tensor, least: float = 0) -> float:
    """The norm of the difference over the larger of the two norms, or for whole numbers the share that differ.

    A tensor whose root mean square is below `least` is measured against that.
    """
    if not mine.numel():
        return 0
    if not (mine.is_floating_point() or theirs.is_floating_point()):
        return int((mine != theirs).count_nonzero()) / mine.numel()
    norms = map(_norms, _in_pieces(mine), _in_pieces(theirs))
    gap, my_size, their_size = (math.hypot(*of_the_pieces) for of_the_pieces in zip(*norms, strict=True))
    if not math.isfinite(gap):
        return 1
    return gap / max(my_size, their_size, least * math.sqrt(mine.numel())) if gap else 0.0


def without_masks(mine: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Both in float64, with 0 where both are masked or hold the same non-finite value."""
    alike = (mine.isnan() & theirs.isnan()) | (mine.isinf() & (mine == theirs)) | (_masked(mine) & _masked(theirs))
    return mine.double().masked_fill(alike, 0), theirs.double().masked_fill(alike, 0)


class Strays(NamedTuple):
    """A few elements that are far off. The norm hardly shows one wrong column of a thousand."""

    number: int
    first: tuple[int, ...]
    shared: tuple[bool, ...]  # for each dimension, whether they all have the first one's index
    mine: float  # at the first
    theirs: float


def find_strays(mine: Tensor, theirs: Tensor, share: float) -> Strays | None:
    """The elements that are off by more than this share of their own size, their row's or the tensor's."""
    a, b = without_masks(mine, theirs)
    rows = torch.linalg.vector_norm(b, dim=-1, keepdim=True) / math.sqrt(b.shape[-1]) if b.ndim else b.abs()
    is_off = (a - b).abs() > share * torch.maximum(b.abs(), rows.clamp(min=root_mean_square(b)))
    if not (number := int(is_off.count_nonzero())):
        return None
    first = reading.places(is_off)[0]
    shared = tuple(int(is_off.select(dim, at).count_nonzero()) == number for dim, at in enumerate(first))
    return Strays(number, first, shared, float(mine[first]), float(theirs[first]))


def is_a_cast_of(mine: Tensor, theirs: Tensor) -> bool:
    coarser = max(mine.dtype, theirs.dtype, key=precision_of)
    return torch.equal(mine.to(coarser), theirs.to(coarser))


def is_a_rounding_of(mine: Tensor, theirs: Tensor) -> bool:
    """Whether it is the other but for a rounding or two, as a whole and in each element."""
    precision = coarser_precision(mine, theirs)
    a, b = without_masks(mine, theirs)
    is_near = (a - b).abs() <= 2 * precision * (b.abs() + root_mean_square(b) / 100)
    return bool(is_near.all()) and error(a, b) <= precision


def in_place_of(mine: Tensor, theirs: Tensor) -> Tensor:
    """Their values in my dtype. I keep my own masks, and my elements where theirs wouldn't be finite."""
    others = theirs.to(mine.dtype)
    if _norm(others) < _PLAIN_NORMS[1]:
        return others
    return torch.where(others.isfinite() & ~(_masked(mine) & _masked(theirs)), others, mine)


def is_expanded(data: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(data.shape, data.stride(), strict=True))


def root_mean_square(data: Tensor) -> float:
    return _norm(data.double()) / math.sqrt(max(data.numel(), 1))


def factor_between(mine: Tensor, theirs: Tensor, found: float) -> float | None:
    """The constant by which the one is a multiple of the other, if that accounts for the error that was found."""
    if not (found and mine.is_floating_point() and theirs.is_floating_point()) or mine.numel() < 2:
        return None
    a, b = without_masks(mine, theirs)
    if not b.any() or b.min() == b.max():
        return None
    factor = float((a * b).sum() / (b * b).sum())
    limit = min(max(found / 30, 2 * coarser_precision(mine, theirs)), found / 3)
    return factor if factor and error(a, b * factor) < limit else None


class Fingerprint(NamedTuple):
    """Numbers that depend on no layout, and move little with rounding."""

    low: float
    high: float
    mean: float
    size: float

    def distance(self, other: "Fingerprint") -> float:
        ends = (abs(self.low - other.low) + abs(self.high - other.high)) / 4
        gap = ends + abs(self.mean - other.mean) + abs(self.size - other.size)
        return gap / (max(self.size, other.size) or 1)


def fingerprint(data: Tensor) -> Fingerprint:
    if not data.numel():
        return Fingerprint(0, 0, 0, 0)
    values = data.float()
    low, high = map(float, torch.aminmax(values))
    if not -3e4 < low <= high < math.inf:
        values = values.masked_fill(_masked(data), 0).nan_to_num(0, 0, 0).double()
        low, high = map(float, torch.aminmax(values))
    return Fingerprint(low, high, float(values.mean()), _norm(values) / math.sqrt(data.numel()))


def as_shaped(shape: torch.Size) -> Layout:
    return lambda theirs: theirs.reshape(shape)


def layouts(mine: torch.Size, theirs: torch.Size) -> Iterator[Layout]:
    """The ways to give theirs my shape: by reshaping first, and then by each order of the dimensions that fits."""
    yield as_shaped(mine)
    wanted = [size for size in mine if size != 1]
    given = [size for size in theirs if size != 1]
    if sorted(wanted) == sorted(given) and len(given) <= 5:
        orders = itertools.islice(itertools.permutations(range(len(given))), 1, None)
        fitting = (order for order in orders if [given[dim] for dim in order] == wanted)
        for order in itertools.islice(fitting, _MAX_LAYOUTS):
            yield lambda data, order=order: data.reshape(given).permute(order).reshape(mine)  # type: ignore[misc]


def _masked(data: Tensor) -> Tensor:
    """Which elements are a mask. One stands far apart from the others, and among its own size it is a number."""
    if not data.is_floating_point():
        return torch.zeros_like(data, dtype=torch.bool)
    least = torch.finfo(data.dtype).min
    limit = max(_MASKED, least / 2)
    low = data <= limit
    is_apart = not low.all() and not (data.masked_fill(low, 0).abs() > -limit / 10).any()
    return low if is_apart else data <= 0.99 * least


def _in_pieces(data: Tensor) -> tuple[Tensor, ...]:
    """Split a large tensor, so that its difference never takes as much memory again."""
    if data.numel() <= _PIECE:
        return (data,)
    longest = max(range(data.ndim), key=data.shape.__getitem__)
    return data.chunk(math.ceil(data.numel() / _PIECE), longest)


def _norms(mine: Tensor, theirs: Tensor) -> tuple[float, float, float]:
    """The norm of their difference, and that of each."""
    wide = torch.float64 if torch.float64 in (mine.dtype, theirs.dtype) else torch.float32
    a, b = mine.to(wide), theirs.to(wide)
    sizes = _norm(a), _norm(b)
    if not all(_PLAIN_NORMS[0] < size < _PLAIN_NORMS[1] for size in sizes):
        a, b = without_masks(mine, theirs)
        sizes = _norm(a), _norm(b)
    return _norm(a - b), *sizes


def _norm(data: Tensor) -> float:
    return float(torch.linalg.vector_norm(data))
