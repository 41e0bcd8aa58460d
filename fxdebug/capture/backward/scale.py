"""The loss scale of a backward pass, be it a GradScaler's or applied by hand. Under one, an overflow is routine."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.backward import formulas
from fxdebug.interrupts import let_through, suppress
from fxdebug.tensors import screen
from fxdebug.tensors.fetching import Later

SCALE = "fxdebug.scale"  # the metadata key under which a scaled loss's node holds the GradScaler's scale

_BESIDE_A_SCALE = ("Add", "Sub", "Div", "Neg", "ToCopy", "Mean", "Sum", "View", "Squeeze")
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_MAX_NODES = 16  # between the root and the loss


class Scale(NamedTuple):
    value: float
    is_a_scalers: bool  # so the step is sure to be skipped if a gradient overflows


def scale_of(nodes: Iterable[Any]) -> Later | None:
    """What a GradScaler multiplied the loss by, if one did."""
    return next((node.metadata[SCALE] for node in nodes if SCALE in node.metadata), None)


def multipliers_of(roots: Sequence[Any]) -> list[Tensor]:
    """The constants that the finished loss was multiplied by. Ask before the pass, which frees them."""
    found, nodes = [], list(roots)
    for node in nodes:
        formula = formulas.formula_of(node)
        if formula not in ("Mul", *_BESIDE_A_SCALE) or math.prod(compat.gradient_shape(node, 0)) != 1:
            continue
        children = [child for child, _ in node.next_functions]
        if formula == "Mul" and None in children:
            with suppress(RuntimeError):  # an earlier pass has freed it
                found += _constant_of(node, "self" if children[0] is None else "other")
        nodes += [child for child in children if child is not None and len(nodes) < _MAX_NODES]
    return found


def scale_by_hand(multipliers: Sequence[Tensor], nodes: Iterable[Any]) -> Scale | None:
    """Only float16 needs a scale. In any other pass, a large multiplier is a weight of the loss."""
    bounds = [screen.read(tensor.cpu().double()) for tensor in multipliers if tensor.numel() == 1]
    value = math.prod(max(found.largest, 1) for found in bounds if found is not None)
    if value > 1 and any(torch.float16 in compat.gradient_dtypes(node) for node in nodes):
        return Scale(value, is_a_scalers=False)
    return None


def has_a_bad_slope(node: Any, incoming: Sequence[Tensor | None]) -> bool | None:
    """Whether a node's formula gives NaN even from zeros, which no scale cures. None if that can't be tried."""
    if not compat.is_built_in(node) or compat.has_unpack_hooks(node):
        return None  # it would run the user's code
    with compat.unobserved():
        if not _PLAIN.issuperset(type(gradient) for gradient in incoming if gradient is not None):
            return None
        zeros = [None if gradient is None else torch.zeros_like(gradient) for gradient in incoming]
        try:
            with compat.with_dispatch_mode(_OnlyArithmetic()):
                results = node(*zeros)
        except RuntimeError as error:
            let_through(error)
            return None
    return bool(screen.read_nonfinite(results if isinstance(results, tuple) else [results]))


class _OnlyArithmetic(compat.EagerDispatchMode):
    """Refuses what may do more than compute: a collective, a custom op, or any op on a DTensor or its like."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" or not _PLAIN.issuperset(types):
            raise RuntimeError(f"{func} may not be run a second time")
        return func(*args, **(kwargs or {}))


def _constant_of(product: Any, side: str) -> list[Tensor]:
    if compat.CAN_READ_SAVED_TENSORS and compat.has_unpack_hooks(product):
        return []
    constant = compat.saved_tensor(product, side)
    constant = constant if isinstance(constant, Tensor) else torch.tensor(constant, device="cpu")
    data = compat.plain_data(constant)
    return [] if data is None or data.is_complex() else [data]
