"""Following a harmful 0 back to an underflow, a division by inf, a count of nothing, or the graph's outside."""

import math
from typing import NamedTuple

from torch import Tensor

from fxdebug.capture.evidence.elements import Element, elements_at, moved_from, place_within
from fxdebug.capture.evidence.first_nonfinite import ignored_index
from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.tape import Op, Value
from fxdebug.schema import ops
from fxdebug.schema.facts import Facts
from fxdebug.tensors import reading
from fxdebug.tensors.containers import as_sequence
from fxdebug.tensors.reading import Place

_MAX_STEPS = 64
_TINY = 1e-3  # above this no number is worth following
_PRODUCTS = ops.words("mul div pow square")
_DIVIDING = ops.words("div rdiv pow floor_divide remainder fmod")
_KEEP_A_ZERO = _PRODUCTS | ops.words("add sub sqrt abs neg clamp clamp_min")
_DECAYING = ops.words("exp exp2 sigmoid softplus softmax")  # never 0 for a finite operand, but for rounding
_SUMS = ops.words("sum mean amax count_nonzero")
_NORMS = ops.words("norm vector_norm")


class Zero(NamedTuple):
    """A 0, and the element that its op made it of. One from outside the graph is its own source."""

    value: Value
    source: Element


def explain_zero(tensors: Tensors, op: Op, place: Place) -> Facts:
    """Tell where the 0 comes from that the op met at this place. A divisor's goes before a dividend's."""
    if op.spec.name not in ops.UNARY_MATH | _DIVIDING:
        return {}
    numbers = (op.facts or {}).get("operand_values", ())
    known = [given for given, number in zip(op.args, numbers, strict=False) if number == 0]
    for operand in reversed(op.inputs):
        if operand in known:  # though its tensor may be gone
            elements = [Element(operand, place_within(operand, place), 0)]
        else:
            elements = elements_at(tensors, [operand], place)
        for element in elements:
            if element.number == 0 and (zero := _birth(tensors, element)) and (facts := _describe(tensors, zero)):
                return facts
    return {}


def _birth(tensors: Tensors, element: Element) -> Zero | None:
    """Go back from a 0 for as long as it was only passed on."""
    for _ in range(_MAX_STEPS):
        if tensors.maker(element.value) is None:
            return Zero(element.value, element)
        source = _source(tensors, element)
        if source is None:
            return None
        if source.number != 0 or _is_a_test(tensors, element.value):
            return Zero(element.value, source)
        element = source
    return None


def _is_a_test(tensors: Tensors, value: Value) -> bool:
    op = tensors.maker(value)
    return op is not None and op.spec.name in ops.COMPARISONS | ops.CLASS_LOSSES


def _describe(tensors: Tensors, zero: Zero) -> Facts:
    op, source = tensors.maker(zero.value), zero.source
    if not math.isfinite(source.number):
        return {"infinite_divisor": source.value} if op is not None and op.spec.name == "div" else {}
    if op is None or _is_a_test(tensors, zero.value):
        return {"nothing_counted": [zero.value, source.value, list(source.place), source.number]}
    if not zero.value.is_floating or not _has_underflowed(op, source):
        return {}
    way = [source]
    while len(way) < _MAX_STEPS and (earlier := _as_tiny_as(tensors, way[-1])):
        way.append(earlier)
    return {"underflow": [[zero.value, 0], *([element.value, element.number] for element in way)]}


def _has_underflowed(op: Op, source: Element) -> bool:
    """Whether the op's exact result is not 0, given that none of its tensors held 0."""
    if op.spec.name in _PRODUCTS:
        given = (*op.args, *(op.kwargs or {}).values())
        numbers = [item for item in given if isinstance(item, int | float)]
        return op.keyword("rounding_mode") is None and all(number != 0 and math.isfinite(number) for number in numbers)
    return op.spec.name in _DECAYING | _NORMS | ops.CASTS | {"prod"}


def _as_tiny_as(tensors: Tensors, element: Element) -> Element | None:
    """The element that a tiny one owes its size to."""
    size, op = abs(element.number), tensors.maker(element.value)
    source = _source(tensors, element) if size < _TINY else None
    if op is None or source is None or not math.isfinite(source.number):
        return None
    is_tiny = 0 < abs(source.number) <= min(2 * math.sqrt(size), _TINY)  # in a product, the smaller factor is as small
    return source if is_tiny or op.spec.name in _DECAYING else None


def _source(tensors: Tensors, element: Element) -> Element | None:
    """The operand's element that does the most to make this one small."""
    if spot := moved_from(tensors, element.value, element.place):
        return next(iter(elements_at(tensors, spot[:1], spot[1])), None)
    op = tensors.maker(element.value)
    if op is None or not op.inputs:
        return None
    name = op.spec.name
    if name in _SUMS | _NORMS | {"prod"}:
        return _among_the_reduced(tensors, op, element.place)
    if name in ops.CLASS_LOSSES:
        return _ignored_target(tensors, op)
    if name not in _KEEP_A_ZERO | _DECAYING | ops.COMPARISONS:
        return None
    operands = elements_at(tensors, op.inputs, element.place)
    if name == "div" and len(operands) == 2 and math.isinf(operands[1].number):
        return operands[1]
    if not operands or not all(math.isfinite(operand.number) for operand in operands):
        return None
    if name == "mul":
        return min(operands, key=lambda operand: abs(operand.number))
    return max(operands, key=lambda operand: abs(operand.number)) if name in ("add", "sub") else operands[0]


def _among_the_reduced(tensors: Tensors, op: Op, place: Place) -> Element | None:
    """Of the elements that went into one result: for a product the least, and else the greatest."""
    value, data = op.inputs[0], tensors.of(op.inputs[0])
    given = op.argument(2 if op.spec.name in _NORMS else 1, "dim")
    dims = range(len(value.shape)) if given is None else as_sequence(given)
    if data is None or data.is_complex() or not data.numel() or not all(type(dim) is int for dim in dims):
        return None
    reduced = {dim % max(data.ndim, 1) for dim in dims}
    if len(place) not in (data.ndim, data.ndim - len(reduced)):
        return None
    start = list(place)
    if len(place) < data.ndim:
        for dim in sorted(reduced):
            start.insert(dim, 0)
    window = data[tuple(slice(None) if dim in reduced else slice(at, at + 1) for dim, at in enumerate(start))]
    found = tuple(at + offset for at, offset in zip(start, _extreme(window, op.spec.name), strict=True))
    return Element(value, found, data[found].item())


def _extreme(window: Tensor, function: str) -> Place:
    sizes = window.cpu().double().abs()
    wanted = sizes.min() if function == "prod" else sizes.max()
    return next(iter(reading.places(sizes == wanted)), (0,) * window.ndim)


def _ignored_target(tensors: Tensors, op: Op) -> Element | None:
    target = op.argument(1, "target")
    data = tensors.of(target) if isinstance(target, Value) else None
    ignored = ignored_index(tuple(op.args), op.kwargs or {})
    if data is None or not data.numel() or not (data == ignored).all():
        return None
    return Element(target, (0,) * data.ndim, ignored)
