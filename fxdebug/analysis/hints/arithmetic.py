"""Why arithmetic made NaN or inf: a domain left, a division by zero, infinities that met, an overflow."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, interleaved
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

LIMITS = {"float16": 65504.0, "bfloat16": 3.39e38, "float32": 3.4028e38, "float64": 1.797e308}
LEAST_HALF = 3e-8  # anything less rounds to 0 in float16
SUMS = (
    ops.MATMULS
    | ops.CONVOLUTIONS
    | ops.words("linear bilinear einsum sum mean cumsum prod cumprod norm vector_norm var mse_loss l1_loss")
)
_GROWING = ops.words("exp exp2 expm1 sinh cosh square pow rpow add sub rsub mul div rdiv reciprocal")
_DOMAINS: dict[str, tuple[str, Callable[[float], bool]]] = {
    **dict.fromkeys(("log", "log2", "log10", "rsqrt"), ("above 0", lambda x: x > 0)),
    **dict.fromkeys(("acos", "asin"), ("from -1 to 1", lambda x: abs(x) <= 1)),
    **dict.fromkeys(("atanh", "erfinv"), ("between -1 and 1", lambda x: abs(x) < 1)),
    "sqrt": ("of 0 or more", lambda x: x >= 0),
    "log1p": ("above -1", lambda x: x > -1),
    "acosh": ("of 1 or more", lambda x: x >= 1),
    "logit": ("between 0 and 1", lambda x: 0 < x < 1),
}
_ROUNDING = 1e-4


class Side(NamedTuple):
    """An operand, and its value at the first bad element. Either may be unknown."""

    tensor: Vertex | None
    value: float | None

    @property
    def name(self) -> str:
        return words.name(self.tensor) if self.tensor else "a constant"

    @property
    def is_infinite(self) -> bool:
        return self.value is not None and math.isinf(self.value)

    def makers(self, limit: int = 3) -> list[Vertex]:
        return lineage.value_makers(self.tensor, limit) if self.tensor else []


def sides(red: Vertex) -> tuple[Side, Side]:
    """The operands in the order of the formula: for `2 / x`, the 2 first."""
    values = [None if value is None else float(value) for value in red.node.facts.get("operand_values", ())]
    first, second = [*values, None, None][:2]
    pair = Side(red.tensor("input"), first), Side(red.tensor("other") or red.tensor("exponent"), second)
    return pair[::-1] if red.function in ops.REFLECTED else pair


def made_nan(red: Vertex) -> bool:
    """Whether the op's own bad value is NaN. Its flag may also tell of one that it only passed on."""
    return bool((red.node.facts.get("made") or red.info.flag) == "nan")


def has_finite_operands(red: Vertex) -> bool:
    return not any(operand.info.flag or "complex" in operand.dtype for operand in red.operands)


def outside_domain(red: Vertex, failure: Failure) -> Findings:
    operand, (domain, holds) = sides(red)[0], _DOMAINS[red.function]
    value = operand.value
    if value is None and red.info.flag == "-inf" and has_finite_operands(red) and domain == "above 0":
        value = 0  # log(0) passes for a mask, so nothing was read off it
    if value is not None and not math.isnan(value) and not holds(value):
        hint = f"{red.function} needs values {domain}, and {operand.name} holds {wording.number(value)}"
        is_near = not math.isinf(value) and (holds(value + _ROUNDING) or holds(value - _ROUNDING))
        lost = list(lost_epsilon(operand.makers())) if value == 0 else []
        if is_near and not lost:
            hint += "; clamp it, or add an epsilon"
        yield Finding(hint, operand.makers())
        yield from lost
    elif value is None and has_finite_operands(red):
        yield Finding(f"{red.function} needs values {domain}, and {operand.name} holds others", operand.makers())


def bad_power(red: Vertex, failure: Failure) -> Findings:
    base, exponent = sides(red)
    if base.value is None or exponent.value is None or not math.isfinite(exponent.value):
        return
    power = f"to the power {wording.number(exponent.value)}"
    if base.value < 0 and exponent.value % 1:
        hint = f"{base.name} holds {wording.number(base.value)}, and a negative number {power} is not real"
        yield Finding(hint, base.makers())
    elif base.value == 0 and exponent.value < 0:
        yield Finding(f"{base.name} holds 0, and 0 {power} divides by zero", base.makers())


def division_by_zero(red: Vertex, failure: Failure) -> Findings:
    top, bottom = (Side(None, 1), sides(red)[0]) if red.function == "reciprocal" else sides(red)
    is_proven = bottom.value is None and made_nan(red) and has_finite_operands(red)
    if bottom.value != 0 and not is_proven:
        return
    hint = "0/0: " if made_nan(red) and red.function in ("div", "rdiv") else "division by zero: "
    hint += f"{bottom.name} holds 0" if bottom.tensor else "the divisor is 0"
    makers = bottom.makers()
    if makers and not makers[0].is_outsider:
        hint += f", from {words.source(makers[0])}"
    yield Finding(hint, [*makers, *top.makers(1)])
    yield from lost_epsilon(makers)


def lost_epsilon(makers: list[Vertex]) -> Findings:
    """A guard against zero that half precision rounds to zero itself."""
    for op in makers[:2]:
        tiny = [x for x in op.arguments if type(x) is float and 0 < x < LEAST_HALF]
        if tiny and op.dtype == "float16" and op.function in ("add", "clamp", "clamp_min"):
            yield Finding(f"the epsilon {tiny[0]:g}{words.place(op)} rounds to 0 in float16", [op])


def infinities_met(red: Vertex, failure: Failure) -> Findings:
    left, right = sides(red)
    if not made_nan(red):
        return
    if red.function == "mul":
        for infinite, zero in ((left, right), (right, left)):
            if infinite.is_infinite and zero.value == 0:
                hint = f"0 × inf: {infinite.name} holds {infinite.value}{_written(red)} where {zero.name} is 0"
                behind = infinite.makers(2)
                if behind and behind[0].function.startswith("log") and behind[0].function != "log_softmax":
                    hint += "; xlogy gives 0 there"
                else:
                    hint += "; mask with where, not a product"
                yield Finding(hint, [*behind, *zero.makers(2)])
    elif left.is_infinite and right.is_infinite:
        form = "inf / inf" if "div" in red.function else "inf − inf"
        hint = f"{form}: {left.name} holds {left.value} where {right.name} holds {right.value}{_written(red)}"
        yield Finding(hint, interleaved([left.makers(2), right.makers(2)]))


def _written(red: Vertex) -> str:
    """` (from masked_fill at net.py:9)`, if the infinity was written on purpose."""
    masks = red.facts("masks")
    return f" (from {words.source(masks[0])})" if masks else ""


def overflow(red: Vertex, failure: Failure) -> Findings:
    limit = LIMITS.get(red.dtype)
    if limit is None or not _has_overflowed(red):
        return
    hint = f"{words.subject(red)} overflowed {red.dtype}, which ends at {wording.number(limit)}"
    largest, size = _largest_operand(red)
    if red.function in ("exp", "expm1"):
        hint += f" = exp({math.log(limit):.1f})"
    divisor = sides(red)[1]
    if red.function == "div" and divisor.tensor is None and divisor.value and abs(divisor.value) < 1:
        hint += f"; it divides by {wording.number(divisor.value)}"
    if largest and size is not None:
        verb = "reaches" if red.function in SUMS else "holds"
        hint += f"; {_name(largest)} {verb} {wording.number(size)}"
    source = list(_source_of_the_size(red))
    yield Finding(hint, lineage.value_makers(largest, 1 if source else 3) if largest else [])
    yield from source
    if red.dtype == "float16":
        yield Finding("bfloat16 and float32 reach 3.4e+38")


def overflow_inside(red: Vertex, failure: Failure) -> Findings:
    """An overflow inside an op that multiplies its operands with themselves or with each other."""
    chain = _chain_of_largest(red)
    if not (chain and has_finite_operands(red)):
        return
    tensor, size = chain[0]
    if size**2 * tensor.numel > max(LIMITS.get(red.dtype, math.inf), LIMITS["float32"]):
        hint = f"{_name(tensor)} reaches {wording.number(size)}, which is too large"
        yield Finding(f"{hint} for the products inside {words.subject(red)}", lineage.value_makers(tensor, 2))
        yield from _source_of_the_size(red)


def _name(tensor: Vertex) -> str:
    """The tensor's name, or for a nameless view or cast that of the tensor behind it."""
    shown = lineage.value_maker(tensor)
    return words.name(shown if words.is_named(shown) and not words.is_named(tensor) else tensor)


def _chain_of_largest(red: Vertex) -> list[tuple[Vertex, float]]:
    """The largest operand and the tensors that it owes its size to, each with its magnitude."""
    chain = ((red.graph.referred(item), size) for item, size in red.node.facts.get("largest", ()))
    return [(tensor, size) for tensor, size in chain if tensor]


def _source_of_the_size(red: Vertex) -> Findings:
    chain = _chain_of_largest(red)
    if not chain:
        return
    (operand, _), (source, size) = chain[0], chain[-1]
    if lineage.value_maker(operand) is lineage.value_maker(source):
        return
    hint = f"the size of {_name(operand)} goes back to {words.source(source)}"
    users = [tensor.maker for tensor, _ in reversed(chain[:-1]) if not lineage.is_view(tensor)]
    verb = "which holds" if source.is_outsider else "whose result reaches"
    yield Finding(f"{hint}, {verb} {wording.number(size)}", [source.maker, *users[:1]])


def _has_overflowed(red: Vertex) -> bool:
    if red.function in SUMS:
        return has_finite_operands(red) and all(operand.numel > 1 for operand in red.operands[:1])
    values = [side.value for side in sides(red)][: len(red.node.facts.get("operand_values", ()))]
    if made_nan(red):
        return False
    if not values or None in values:  # by the flags alone, a quotient or a power may have met a zero
        return has_finite_operands(red) and not any(word in red.function for word in ("div", "pow", "recip"))
    may_be_zero = red.function in ("add", "sub", "rsub")
    return all(value is not None and math.isfinite(value) and (value or may_be_zero) for value in values)


def _largest_operand(red: Vertex) -> tuple[Vertex | None, float | None]:
    if red.function in ("div", "rdiv"):
        top, bottom = sides(red)
        if top.value is not None and bottom.value and bottom.tensor and abs(top.value * bottom.value) < 1:
            return bottom
    known = [side for side in sides(red) if side.tensor and side.value is not None]
    for tensor, ends in zip(red.inputs, red.node.facts.get("operand_bounds", ()), strict=False):
        known += [Side(tensor, float(end)) for end in ends or ()]
    if not known:
        return next(iter(red.operands), None), None
    return max(known, key=lambda side: abs(side.value or 0))


RULES: Table = [
    (_DOMAINS, outside_domain),
    (ops.words("pow rpow"), bad_power),
    (ops.words("div rdiv reciprocal floor_divide remainder fmod"), division_by_zero),
    (ops.words("add sub rsub mul div rdiv"), infinities_met),
    (SUMS | _GROWING | ops.CASTS, overflow),
    (ops.NORMS | ops.words("std normalize cdist") | {ops.ATTENTION, ops.MULTI_HEAD}, overflow_inside),
]
