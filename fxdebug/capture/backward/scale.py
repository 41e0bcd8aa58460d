"""The loss scale of a backward pass, be it a GradScaler's or applied by hand. Under one, an overflow is routine."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.backward import formulas
from fxdebug.safety.interrupts import let_through, suppress
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors import screen
from fxdebug.tensors.fetching import Later
from fxdebug.tensors.reading import ORDINARY

SCALE = "fxdebug.scale"  # the metadata key under which a scaled loss's node holds the GradScaler's scale

_BESIDE_A_SCALE = ("Add", "Sub", "Neg", "ToCopy", "Mean", "Sum", "View", "Squeeze")
_MAX_NODES = 16  # between the root and the loss
_LEAST_USUAL_SCALE = 16

scaled_tensors: WeakTable[Tensor, Later] = WeakTable()  # without a graph, such as a gradient for `backward`


class Scale(NamedTuple):
    value: float
    is_a_scalers: bool  # so the step is sure to be skipped if a gradient overflows


class Multiplier(NamedTuple):
    """A constant by which the root of a pass was multiplied or divided."""

    constant: Tensor
    divides: bool
    is_of_a_scalar: bool  # the finished loss, and not its terms before their mean

    def read(self) -> float:
        """Its size, or 1 if it is no loss scale. Call it inside `compat.unobserved`."""
        value = abs(float(self.constant))
        if self.divides and value:
            value = 1 / value
        is_a_scale = 1 < value < math.inf and (self.is_of_a_scalar or is_a_usual_scale(value))
        return value if is_a_scale else 1


def is_a_usual_scale(value: float) -> bool:
    """Whether it is a large power of two. Any other number is as likely to be a weight of the loss."""
    return value >= _LEAST_USUAL_SCALE and math.log2(value).is_integer()


def scale_of(nodes: Iterable[Any], gradients: Iterable[Any] = ()) -> Later | None:
    """What a GradScaler multiplied the loss by, or the gradients that the pass starts with, if one did."""
    if gradients and (of_gradients := next(filter(None, map(scaled_tensors.get, gradients)), None)):
        return of_gradients
    for node in nodes:
        if SCALE in node.metadata:
            return node.metadata[SCALE]
    return None


def multipliers_of(roots: Sequence[Any]) -> list[Multiplier]:
    """The constants that came last on the way to the roots. Ask before the pass, which frees them."""
    found, nodes = [], list(roots)
    for node in nodes:
        formula = formulas.formula_of(node)
        if formula not in ("Mul", "Div", *_BESIDE_A_SCALE):
            continue
        children = [child for child, _ in node.next_functions]
        if formula == "Mul" and children[0] is None:
            found += _multiplier_in(node, "self", divides=False)
        elif formula in ("Mul", "Div") and not any(children[1:]):
            found += _multiplier_in(node, "other", divides=formula == "Div")
        nodes += [child for child in children if child is not None and len(nodes) < _MAX_NODES]
    return found


def has_float16(nodes: Iterable[Any]) -> bool:
    """Whether any gradient is in float16. Only that needs a scale: elsewhere a large multiplier is a loss's weight."""
    return any(torch.float16 in compat.gradient_dtypes(node) for node in nodes)


def has_a_bad_slope(node: Any, incoming: Sequence[Tensor | None]) -> bool | None:
    """Whether a node's formula gives NaN even from zeros, which no scale cures. None if that can't be tried."""
    if not compat.is_built_in(node) or compat.has_unpack_hooks(node):
        return None  # it would run the user's code
    with compat.unobserved():
        if not ORDINARY.issuperset(type(gradient) for gradient in incoming if gradient is not None):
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
        if func.namespace != "aten" or not ORDINARY.issuperset(types):
            raise RuntimeError(f"{func} may not be run a second time")
        return func(*args, **(kwargs or {}))


def _multiplier_in(node: Any, side: str, *, divides: bool) -> list[Multiplier]:
    if compat.CAN_READ_SAVED_TENSORS and compat.saved_tensor_has_hook(node, side):
        return []
    with suppress(RuntimeError):  # an earlier pass has freed it
        constant = compat.saved_tensor(node, side)
        data = compat.plain_data(constant if isinstance(constant, Tensor) else torch.tensor(constant, device="cpu"))
        if data is not None and data.numel() == 1 and not data.is_complex():
            return [Multiplier(data, divides, is_of_a_scalar=math.prod(compat.gradient_shape(node, 0)) == 1)]
    return []
