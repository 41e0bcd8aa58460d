"""Reading off real tensors the facts that the hints need, while those tensors are still alive.

Callers hide this work from torch's modes and contain its faults. Facts must be strict JSON.
"""

from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug.schema.data import BadValues

Facts = dict[str, Any]
LOST = object()  # in place of an operand that an in-place op has overwritten


def bad_values(tensor: Tensor) -> BadValues | None:
    """Count and locate a tensor's non-finite elements."""
    if tensor.layout is not torch.strided or tensor.is_nested or type(tensor) not in (Tensor, nn.Parameter):
        return None
    places = (~tensor.isfinite()).nonzero()
    return BadValues(len(places), tensor.numel(), tuple(map(tuple, places[:5].tolist())))


def at_birth(
    function: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> tuple[BadValues | None, Facts]:
    """For an op that made non-finite values. Those that it only inherited are zero in `result`."""
    return bad_values(result), {}


def at_error(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Facts:
    """For an op that raised."""
    return {}


def at_marker(entry: TracebackType | None, module: nn.Module | None, args: Any, kwargs: Any) -> Facts:
    """For plain Python that raised: the user's innermost frame, and the innermost module's call."""
    return {}


def at_gradient(
    node: Any, incoming: tuple[Tensor | None, ...], produced: Tensor, slot: int
) -> tuple[BadValues | None, Facts]:
    """For an autograd node whose result number `slot` went non-finite, from inside its hook."""
    return bad_values(produced), {}
