"""Why arithmetic made NaN or inf: a domain left, a division by zero, or infinities that met."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, interleaved
from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.hints import zeros
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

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
_GAPS = {"float16": "1e-3", "bfloat16": "1e-2"}  # from 1, which these can't come nearer to
OPEN_ROW = "leave one position open in each row; for a row that is rightly empty, open it and zero its result"
FINITE_MASK = "write a large finite number in the place of -inf, such as -1e30, or -1e4 in float16"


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
    is_proven = has_finite_operands(red) if value is None else not (math.isnan(value) or holds(value))
    if not is_proven:
        return
    held = "others" if value is None else wording.number(value)
    is_near = value is not None and (holds(value + _ROUNDING) or holds(value - _ROUNDING))
    advice = ""
    if operand.tensor and value == 0 and red.function in zeros.LOGS:
        advice = zeros.guard_for_a_log(operand.tensor)
    elif operand.tensor:
        advice = clamp_into_domain(red, operand.tensor) if is_near else _keep_in_domain(operand.tensor, domain)
    hint = f"{red.function} needs values {domain}, and {operand.name} holds {held}"
    makers = operand.makers()
    yield from zeros.with_its_root(red, Finding(hint, makers, advice=advice), makers if value == 0 else [])


def clamp_into_domain(op: Vertex, operand: Vertex) -> str:
    """The advice for an operand that is at the edge of the op's domain, or past it by rounding."""
    gap = _GAPS.get(operand.dtype, "1e-6")
    limits = {
        "from -1 to 1": f"-1 + {gap}, 1 - {gap}",
        "between -1 and 1": f"-1 + {gap}, 1 - {gap}",
        "between 0 and 1": f"{gap}, 1 - {gap}",
        "above -1": f"min=-1 + {gap}",
        "of 1 or more": f"min=1 + {gap}",
    }
    domain = _DOMAINS[op.function][0] if op.function in _DOMAINS else ""
    clamp = f"clamp({limits.get(domain, f'min={zeros.epsilon_for(operand)}')})"
    return f"pass {zeros.applied(operand, clamp)} to {op.function}"


def _keep_in_domain(operand: Vertex, domain: str) -> str:
    """The advice for an operand that is far outside, where a clamp would only hide the mistake."""
    source, is_positive = lineage.value_maker(operand), domain in ("above 0", "of 0 or more")
    if source.node.kind == "parameter" and is_positive:
        return f"learn the logarithm of {words.name(source)} and use its exp(), which stays positive"
    if source.is_outsider:
        return f"look at how {words.name(source)} was made: it may have been scaled, or hold a fill value"
    if source.maker.function in ("log_softmax", "logsigmoid") and is_positive:
        return f"pass probabilities: {words.source(source)} has taken a logarithm already"
    if source.function == "sub" and is_positive and any(part.function == "mean" for part in source.operands):
        return "use var(), or subtract the mean before squaring: a difference of two large means loses its digits"
    means = {"between 0 and 1": "sigmoid", "above -1": "softplus"}.get(domain, "normalising it")
    if is_positive:
        means = "softplus or exp"
    return f"look at why {words.source(source)} gives such values; {means} would keep them {domain.removeprefix('of ')}"


def infinite_logarithm(red: Vertex, failure: Failure) -> Findings:
    """The logarithm of a 0, which passed for a mask until this op made a fault of it."""
    for mask in red.facts("masks"):
        if mask.function in zeros.LOGS and mask.operands and red.function != "mul":
            hint = f"{words.source(mask)} made -inf of a 0 in {words.name(mask.operands[0])}"
            makers = lineage.value_makers(mask.operands[0])
            yield from zeros.with_its_root(
                red, Finding(hint, makers, advice=zeros.guard_for_a_log(mask.operands[0])), makers
            )


def bad_power(red: Vertex, failure: Failure) -> Findings:
    base, exponent = sides(red)
    if base.value is None or exponent.value is None or not math.isfinite(exponent.value):
        return
    power = f"to the power {wording.number(exponent.value)}"
    if base.value < 0 and exponent.value % 1:
        hint = f"{base.name} holds {wording.number(base.value)}, and a negative number {power} is not real"
        advice = f"keep {base.name} above 0, or take the power of its abs() and multiply by its sign()"
        yield Finding(hint, base.makers(), advice=advice)
    elif base.value == 0 and exponent.value < 0:
        advice = zeros.guard_for_a_divisor(base.tensor) if base.tensor else ""
        yield Finding(f"{base.name} holds 0, and 0 {power} divides by zero", base.makers(), advice=advice)


def division_by_zero(red: Vertex, failure: Failure) -> Findings:
    top, bottom = (Side(None, 1), sides(red)[0]) if red.function == "reciprocal" else sides(red)
    is_proven = bottom.value is None and made_nan(red) and has_finite_operands(red)
    if bottom.value != 0 and not is_proven:
        return
    hint = "0/0: " if made_nan(red) and red.function in ("div", "rdiv") else "division by zero: "
    makers = bottom.makers()
    if bottom.tensor is None:
        hint += "the divisor is 0"
    elif makers[0] is bottom.tensor and not (makers[0].is_outsider or words.is_named(makers[0])):
        hint += f"{bottom.name}{words.place(makers[0])} holds 0"
    elif makers[0].is_outsider or "underflow" in red.node.facts:
        hint += f"{bottom.name} holds 0"
    else:
        hint += f"{bottom.name} holds 0, from {words.source(makers[0])}"
    advice = "treat a divisor of 0 as a case of its own: skip an empty batch, or take argmax for a temperature of 0"
    if bottom.tensor:
        advice = zeros.guard_for_a_divisor(bottom.tensor)
    yield from zeros.with_its_root(red, Finding(hint, [*makers, *top.makers(1)], advice=advice), makers)


def infinities_met(red: Vertex, failure: Failure) -> Findings:
    left, right = sides(red)
    if not made_nan(red):
        return
    written = f" (from {masks})" if (masks := mask_sources(red)) else ""
    if red.function == "mul":
        for infinite, zero in ((left, right), (right, left)):
            if infinite.is_infinite and zero.value == 0:
                hint = f"0 × inf: {infinite.name} holds {infinite.value}{written} where {zero.name} is 0"
                behind = infinite.makers(2)
                yield Finding(hint, [*behind, *zero.makers(2)], advice=_against_a_product(infinite, behind))
    elif left.is_infinite and right.is_infinite:
        advice = FINITE_MASK if masks else ""
        if masks and any(maker.function in ("logsumexp", "max", "amax") for maker in right.makers(1)):
            advice = OPEN_ROW  # the row's greatest is -inf too
        form = "inf / inf" if "div" in red.function else "inf − inf"
        hint = f"{form}: {left.name} holds {left.value} where {right.name} holds {right.value}{written}"
        yield Finding(hint, interleaved([left.makers(2), right.makers(2)]), advice=advice)


def _against_a_product(infinite: Side, behind: list[Vertex]) -> str:
    if behind and behind[0].function in zeros.LOGS and behind[0].operands:
        operand = behind[0].operands[0]
        otherwise = f"{zeros.guard_for_a_log(operand)}; or use xlogy, which gives 0 there, if no gradient is needed"
        return zeros.stable_log(operand) or otherwise
    if infinite.tensor is None:
        return "write the infinity with masked_fill or where, and not with a product"
    return f"put 0 into {infinite.name} there with masked_fill or where, before the product"


def mask_sources(red: Vertex) -> str:
    """The ops that wrote the harmful infinities: `masked_fill at net.py:8 and add at net.py:9`.

    They are joined by `or` where it isn't known which of them did.
    """
    sources = list(dict.fromkeys(map(words.source, red.facts("masks"))))
    return wording.listed(sources) if sources and "mask_shares" in red.node.facts else " or ".join(sources)


RULES: Table = [
    (None, zeros.underflow),
    (_DOMAINS, outside_domain),
    (None, infinite_logarithm),
    (ops.words("pow rpow"), bad_power),
    (ops.words("div rdiv reciprocal floor_divide remainder fmod"), division_by_zero),
    (ops.words("add sub rsub mul div rdiv"), infinities_met),
    (None, zeros.nothing_counted),
]
