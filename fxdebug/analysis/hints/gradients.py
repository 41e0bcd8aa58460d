"""Why a gradient went non-finite: an infinite slope, a NaN hidden in forward, an overflow."""

import math
from collections.abc import Callable

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, interleaved, makers_of, present
from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.hints import zeros
from fxdebug.analysis.hints.arithmetic import FINITE_MASK, clamp_into_domain, sides
from fxdebug.analysis.hints.overflows import LIMITS, SUMS, stable_form
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_SELECTORS = ops.SLICES | ops.words("""
    where masked_fill setitem index_put nan_to_num nansum nanmean clamp clamp_min clamp_max maximum minimum
    max min amax amin relu topk triu tril
""")
# For each function: the saved tensor to look at, and the values of it at which the slope is infinite.
_POLES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "sqrt": ("result", lambda x: x == 0),
    **dict.fromkeys(("log", "log2", "log10"), ("input", lambda x: x == 0)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), ("input", lambda x: abs(x) == 1)),
    "acosh": ("input", lambda x: x == 1),
    "log1p": ("input", lambda x: x == -1),
    "logit": ("input", lambda x: x in (0, 1)),
}
_FINITE_AT_THE_POLE = ops.words("sqrt acos asin acosh pow")  # their value is, though their slope isn't
_LOG_SUMS = ops.words("logsumexp logaddexp logaddexp2 logcumsumexp")
_MAX_SEARCHED = 64


def _saved(red: Vertex) -> dict[str, float]:
    return {name: float(x) for name, x in red.node.facts.get("saved_values", ()) if x is not None}


def hidden_in_forward(red: Vertex, failure: Failure) -> Findings:
    """A NaN or inf that a later op dropped in forward, while the slope at that place is still not finite."""
    flagged = [tensor for tensor in red.operands if tensor.info.flag]
    results = [red] if red.is_tensor else red.users
    bad = next((tensor for tensor in (*flagged, *results) if tensor.info.flag), None)
    saved, incoming = _saved(red), red.node.facts.get("incoming_value")
    # A flag may be about other elements than the one whose gradient went bad.
    is_elsewhere = bool(saved) and incoming != 0 and all(map(math.isfinite, saved.values()))
    if bad is None or is_elsewhere or red.node.facts.get("on_arrival"):
        return
    if _is_a_sum_of_nothing(red) or (red.function in _FINITE_AT_THE_POLE and _pole(red)):
        return  # these have rules of their own
    hider, origin = _hider(red), lineage.first_flagged(bad)
    if origin.maker is red:
        hint = f"{words.operation(red)} already made {words.flag(bad)} in forward"
    else:
        hint = f"{words.name(bad)} already held {words.flag(bad)} in forward"
        if origin is not bad or not bad.is_outsider:
            hint += f", from {words.source(origin)}"
    causes = [maker for operand in origin.maker.operands[::-1] for maker in lineage.value_makers(operand, 1)]
    causes = [maker for maker in causes if not maker.is_stored]
    advice = _against_a_hidden_value(origin)
    yield Finding(hint, present(hider, origin.maker, *causes[:2]), advice=advice)
    if hider and hider.function in _SELECTORS and incoming in (0, None):
        yield Finding(f"{words.source(hider)} drops it, but backward still computes 0 × {words.flag(bad)} there")
    elif hider and hider.function not in _SELECTORS:
        yield Finding(f"{words.source(hider)} made the value finite again, but not its slope")


def _against_a_hidden_value(origin: Vertex) -> str:
    """The advice that keeps the value from being made or used, since dropping it afterwards doesn't help."""
    op = origin.maker
    if op.is_outsider or not op.operands:
        return f"mask {words.name(origin)} before it is used: select its good elements first, or use its nan_to_num()"
    if op.function in ("softmax", "log_softmax", "masked_fill"):
        return FINITE_MASK
    if stable := stable_form(op):
        return stable
    operand = (sides(op)[1].tensor if op.function == "div" else None) or op.operands[0]
    safe = "0.5" if op.function in ("acos", "asin", "atanh", "logit", "erfinv") else "1.0"
    code = f"torch.where(keep, {words.name(operand) if words.is_named(operand) else 'x'}, {safe})"
    which = "divisor" if op.function == "div" else "operand"
    return f"mask the {which} before {words.operation(op)}, and not just its result: {code}"


def _hider(red: Vertex) -> Vertex | None:
    """The op downstream that takes the non-finite value in and gives none out, if only one can be it.

    A slice beside others may just have taken a part that was finite.
    """
    if not any(tensor.flag for tensor in red.node.outputs):
        return None
    carriers, ends = {red}, []
    for vertex in red.graph.vertices[red.index + 1 :]:
        if carriers.isdisjoint(vertex.inputs):
            continue
        if any(tensor.flag for tensor in vertex.node.outputs):
            carriers.add(vertex)
        elif vertex.node.kind != "piece" and any(tensor.requires_grad for tensor in vertex.node.outputs):
            ends.append(vertex)
    found = [end for end in ends if end.function not in ops.SLICES] or ends
    return found[0] if len(set(map(lineage.line_of, found))) == 1 else None


def sum_of_nothing(red: Vertex, failure: Failure) -> Findings:
    if _is_a_sum_of_nothing(red):
        origin = lineage.first_flagged(red)
        hint = f"all that {red.function} adds up for one element is -inf, from {words.source(origin)}"
        hint += ", and the gradient there is exp(-inf − -inf) = NaN"
        yield Finding(hint, [origin.maker], advice=FINITE_MASK)


def _is_a_sum_of_nothing(red: Vertex) -> bool:
    is_made = red.node.facts.get("gradient_made", "nan") == "nan" and not red.node.facts.get("on_arrival")
    return red.function in _LOG_SUMS and red.info.flag == "-inf" and is_made


def _pole(red: Vertex) -> tuple[Vertex, float] | None:
    """The operand that stood where the op's slope is infinite, and its value."""
    saved, tensor = _saved(red), red.tensor("input")
    if tensor is None:
        return None
    if red.function in _POLES:
        name, is_pole = _POLES[red.function]
        return (tensor, saved[name]) if name in saved and is_pole(saved[name]) else None
    exponent = saved.get("exponent", red.argument("other", red.argument("exponent")))
    is_root = red.function == "pow" and type(exponent) in (int, float) and 0 < exponent < 1
    is_origin = red.function in ("atan2", "hypot") and saved.get("other") == 0
    return (tensor, 0) if (is_root or is_origin) and saved.get("input") == 0 else None


def infinite_slope(red: Vertex, failure: Failure) -> Findings:
    if (pole := _pole(red)) is None:
        return
    tensor, value = pole
    makers = lineage.value_makers(tensor)
    slope = "undefined" if red.function in ("atan2", "hypot") else "infinite"
    hint = f"the slope of {red.function} is {slope} at {wording.number(value)}, which {words.name(tensor)} holds"
    selector = _selector_after(red) if red.node.facts.get("incoming_value") == 0 else None
    advice = _off_the_pole(red, tensor, is_at_zero=value == 0)
    yield from zeros.with_its_root(red, Finding(hint, interleaved([makers, present(selector)]), advice=advice), makers)
    if selector and not red.info.flag:
        yield Finding(f"dropping the result in {words.source(selector)} doesn't help: 0 × inf is NaN")


def _off_the_pole(red: Vertex, operand: Vertex, *, is_at_zero: bool) -> str:
    if red.function in zeros.LOGS:
        return zeros.guard_for_a_log(operand)
    if not is_at_zero or red.function == "logit":
        return clamp_into_domain(red, operand)
    return f"add an epsilon, such as {zeros.epsilon_for(operand)}, to {words.name(operand)} before {red.function}"


def unread_slope(red: Vertex, failure: Failure) -> Findings:
    """An infinite slope where autograd's saved values are unknown, as under checkpointing.

    The op was finite and has but one steep place, so that is where it stood.
    """
    tensor, exponent = red.tensor("input"), red.argument("other", red.argument("exponent"))
    if tensor is None or red.info.flag or tensor.info.flag or "complex" in tensor.dtype:
        return
    if _saved(red) or red.node.facts.get("on_arrival"):
        return
    is_root = red.function == "sqrt" or (type(exponent) is float and 0 < exponent < 1)
    if is_root or red.function != "pow":
        at = "0" if is_root else "±1"
        hint = f"the slope of {red.function} is infinite at {at}, and {words.name(tensor)} is at or next to it"
        related = interleaved([lineage.value_makers(tensor), present(_selector_after(red))])
        yield Finding(hint, related, advice=_off_the_pole(red, tensor, is_at_zero=is_root))


def _selector_after(red: Vertex) -> Vertex | None:
    waiting = [red]
    for vertex in waiting:
        if vertex is not red and vertex.function in _SELECTORS and vertex.node.kind != "piece":
            return vertex
        waiting += [user for user in vertex.users if user.is_floating][: _MAX_SEARCHED - len(waiting)]
    return None


def negative_base(red: Vertex, failure: Failure) -> Findings:
    base, saved = red.tensor("input"), _saved(red)
    if base and red.node.facts.get("gradient_slot") == 1 and saved.get("input", 0) < 0:
        hint = f"the exponent's gradient takes the log of the base, and {words.name(base)} holds"
        advice = f"keep {words.name(base)} above 0, as with abs() and an epsilon, or don't learn the exponent"
        yield Finding(f"{hint} {wording.number(saved['input'])}", lineage.value_makers(base), advice=advice)


def repeated_spectrum(red: Vertex, failure: Failure) -> Findings:
    pair = red.node.facts.get("closest_values")
    if pair and red.operands and math.isclose(*pair, rel_tol=1e-5, abs_tol=1e-18):
        kind = "eigenvalues" if "eig" in red.function else "singular values"
        hint = f"two {kind} of {words.name(red.operands[0])} are equal ({wording.number(pair[0])})"
        hint += ", and the vectors' gradient divides by their difference"
        values_only = {"eigh": "eigvalsh", "eig": "eigvals"}.get(red.function, "svdvals")
        advice = f"add a small diagonal whose entries all differ, or use {values_only} if the vectors aren't needed"
        yield Finding(hint, lineage.value_makers(red.operands[0], 5), advice=advice)


def gradient_overflow(red: Vertex, failure: Failure) -> Findings:
    facts, saved = red.node.facts, _saved(red)
    dtype = facts.get("gradient_dtype")
    is_finite = not any(t.flag for v in (red, *red.operands) for t in v.node.outputs)
    if facts.get("gradient_made") not in ("inf", "-inf") or dtype not in LIMITS or not is_finite or _pole(red):
        return
    if red.function == "pow" and not saved:
        return  # it may as well have been a root of zero
    hint = f"the gradient overflowed {dtype}, which ends at {wording.number(LIMITS[dtype])}"
    divides = red.function in ("div", "rdiv", "reciprocal", "rsqrt", "log")
    tensor = sides(red)[1].tensor if red.function == "div" else red.tensor("input")
    if red.function == "div" and tensor and "other" in saved:
        hint += f"; it divides by {words.name(tensor)}, which holds {wording.number(saved['other'])}"
    advice = "scale the loss down, as by a mean in the place of a sum, and look for a large factor on the way to it"
    if dtype == "float16":
        advice = "use bfloat16 in the place of float16, or compute this part in float32"
    if tensor and divides:
        advice = f"keep {words.name(tensor)} further from 0, as with a larger epsilon"
        if dtype == "float16":
            advice = f"compute this part in float32, or {advice}"
    yield Finding(hint, lineage.value_makers(tensor) if tensor and divides else [], advice=advice)


def custom_backward(red: Vertex, failure: Failure) -> Findings:
    slot = red.node.facts.get("gradient_slot")
    if red.node.target.endswith(".apply") and slot is not None:
        whose = f" for {words.name(red.inputs[slot])}" if slot < len(red.inputs) else ""
        hint = f"{red.function}.backward returned a non-finite gradient{whose}, from a finite one"
        yield Finding(hint, advice="guard the divisions, roots and logarithms in that backward with an epsilon")


def bad_on_arrival(red: Vertex, failure: Failure) -> Findings:
    if red.node.facts.get("on_arrival"):
        hint = f"no op's formula made this: the gradient of {words.name(red)} was bad on arrival"
        advice = "look at any hook on that tensor; if it has none, scale the loss down or use a wider dtype"
        yield Finding(f"{hint}; the sum over its uses overflowed, or a hook changed it", red.users[:3], advice=advice)


def suspects(red: Vertex, failure: Failure) -> Findings:
    """What made the operands of an op that no rule knows."""
    yield Finding(related=makers_of(red.operands[:3])[:3])


_MULTIPLYING = ops.words("mul div rdiv reciprocal rsqrt log exp pow square embedding expand")
RULES: Table = [
    (None, zeros.underflow),
    (None, hidden_in_forward),
    (_LOG_SUMS, sum_of_nothing),
    (None, infinite_slope),
    (ops.words("sqrt pow acos asin"), unread_slope),
    ({"pow"}, negative_base),
    (None, repeated_spectrum),
    (SUMS | ops.CASTS | _MULTIPLYING, gradient_overflow),
    (None, custom_backward),
    (None, bad_on_arrival),
]
