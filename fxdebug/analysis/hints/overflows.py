"""An overflow of finite numbers, and the input or weight that they owe their size to."""

import math

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.hints.arithmetic import Side, has_finite_operands, made_nan, sides
from fxdebug.analysis.hints.zeros import applied
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

LIMITS = {"float16": 65504.0, "bfloat16": 3.39e38, "float32": 3.4028e38, "float64": 1.797e308}
SUMS = (
    ops.MATMULS
    | ops.CONVOLUTIONS
    | ops.words("linear bilinear einsum sum mean cumsum prod cumprod norm vector_norm var mse_loss l1_loss")
)
_GROWING = ops.words("exp exp2 expm1 sinh cosh square pow rpow add sub rsub mul div rdiv reciprocal")
IN_WIDER_FLOATS = "use bfloat16 in the place of float16, or compute this part in float32: both reach 3.4e+38"
_HUGE = 1e3  # an input or a weight so large is the cause, and not the op that it overflows in


def overflow(red: Vertex, failure: Failure) -> Findings:
    limit = LIMITS.get(red.dtype)
    if limit is None or not _has_overflowed(red):
        return
    hint = f"{words.subject(red)} overflowed {red.dtype}, which ends at {wording.number(limit)}"
    largest, size = _largest_operand(red)
    if red.function in ("exp", "expm1"):
        hint += f" = exp({math.log(limit):.1f})"
    if divisor := _small_divisor(red):
        hint += f"; it divides by {wording.number(divisor)}"
    if largest and size is not None:
        verb = "reaches" if red.function in SUMS else "holds"
        hint += f"; {_name(largest)} {verb} {wording.number(size)}"
    source, stable = list(_source_of_the_size(red)), stable_form(red)
    makers = lineage.value_makers(largest, 1 if source else 3) if largest else []
    has_a_root = any(finding.advice for finding in source) and not divisor
    advice = stable or ("" if has_a_root else _against_overflow(red, largest, size))
    yield Finding(hint, makers, advice=advice, rank=Rank.ROOT if stable or divisor else Rank.USUAL)
    yield from source


def overflowed_divisor(red: Vertex, failure: Failure) -> Findings:
    """A harmful 0 that is a finite number over one that has overflowed."""
    for divisor in red.facts("infinite_divisor"):
        op = lineage.first_flagged(divisor).maker
        if op.function not in SUMS | {"exp"} or op.dtype not in LIMITS or not has_finite_operands(op):
            continue
        hint = f"{words.source(op)} overflowed {op.dtype}, and dividing by its inf made a 0"
        if "exp" in (op.function, lineage.value_maker(op.operands[0]).function):
            advice = "use log_softmax, logsumexp or cross_entropy on the exponents, in the place of exp and sum"
        else:
            advice = IN_WIDER_FLOATS if op.dtype == "float16" else "scale its operands down first"
        yield Finding(hint, [op], advice=advice, rank=Rank.ROOT)


def _small_divisor(red: Vertex) -> float | None:
    divisor = sides(red)[1]
    is_small = red.function == "div" and divisor.tensor is None and divisor.value and abs(divisor.value) < 1
    return divisor.value if is_small else None


def stable_form(op: Vertex) -> str:
    """The advice for an `exp` that is part of a function which torch can compute without an overflow."""
    if op.function != "exp":
        return ""
    for user in op.users:
        then = {after.function for after in user.users}
        if user.function == "sum" and "div" in then:
            return "use softmax, or subtract the maximum before exp: the quotient stays the same"
        if user.function == "sum" and "log" in then:
            return "use logsumexp in the place of exp, sum and log"
        is_one_added = user.function == "add" and 1 in user.arguments
        if user.function == "log1p" or (is_one_added and "log" in then):
            return "use softplus in the place of log(1 + exp(x))"
        if is_one_added and then & {"div", "rdiv", "reciprocal"}:
            return "use sigmoid in the place of a division by 1 + exp(x)"
    return ""


def _against_overflow(red: Vertex, largest: Vertex | None, size: float | None) -> str:
    if _small_divisor(red):
        return "divide by a larger number; for a temperature of next to 0, take argmax"
    if red.dtype == "float16":
        return IN_WIDER_FLOATS
    if largest is None:
        return ""
    if size is not None and abs(size) < 1:
        return f"keep {_name(largest)} away from 0, as by adding an epsilon"
    if red.function in ("exp", "exp2", "expm1"):
        return f"bound the exponent, as with {applied(largest, 'clamp(max=20)')}, or use softplus for a positive number"
    return _against_the_size(lineage.value_maker(largest))


def _against_the_size(source: Vertex) -> str:
    name = words.name(source)
    if source.node.kind == "parameter":
        return (
            f"lower the learning rate if training took {name} there; or else look at how it was initialised or loaded"
        )
    if source.is_stored:
        return f"look at how {name} was filled or loaded: memory from empty() or to_empty() may hold anything"
    if source.is_outsider:
        return f"standardise {name}, and look in it for a fill value that stands for missing data"
    return f"normalise or scale down the result of {words.source(source)}"


def overflow_inside(red: Vertex, failure: Failure) -> Findings:
    """An overflow inside an op that multiplies its operands with themselves or with each other."""
    chain = _chain_of_largest(red)
    if not (chain and has_finite_operands(red)):
        return
    tensor, size = chain[0]
    if size**2 * tensor.numel > max(LIMITS.get(red.dtype, math.inf), LIMITS["float32"]):
        hint = f"{_name(tensor)} reaches {wording.number(size)}, which is too large"
        hint += f" for the products inside {words.subject(red)}"
        source = list(_source_of_the_size(red))
        advice = "" if any(finding.advice for finding in source) else _against_the_size(lineage.value_maker(tensor))
        yield Finding(hint, lineage.value_makers(tensor, 2), advice=advice)
        yield from source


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
    users = [tensor.maker for tensor, _ in reversed(chain[:-1]) if not lineage.is_view(tensor)]
    hint, related = (
        f"the size of {_name(operand)} goes back to {words.origin(source, size)}",
        [source.maker, *users[:1]],
    )
    if source.is_outsider and size >= _HUGE:
        is_said = source.node.kind == "input" and red.node.facts.get("source_is_known")  # with its sample
        yield Finding(hint, related, advice=_against_the_size(source), rank=Rank.DETAIL if is_said else Rank.ROOT)
    else:
        yield Finding(hint, related)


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
    (None, overflowed_divisor),
    (SUMS | _GROWING | ops.CASTS, overflow),
    (ops.NORMS | ops.words("std normalize cdist") | {ops.ATTENTION, ops.MULTI_HEAD}, overflow_inside),
]
