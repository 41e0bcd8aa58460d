"""Where a harmful 0 comes from, and what keeps it from a division, a root or a logarithm."""

import dataclasses

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

LEAST_HALF = 3e-8  # anything less rounds to 0 in float16
LOGS = ops.words("log log2 log10")
_STABLE_LOGS = {
    "softmax": "take log_softmax of the scores, in the place of softmax and then log",
    "sigmoid": "work on the logits, with logsigmoid or binary_cross_entropy_with_logits",
    "prod": "sum the logarithms of the factors, in the place of the logarithm of their product",
}
_IN_LOGARITHMS = "work with logarithms, as logsumexp and softmax do, so that the tiny number is never formed"


def epsilon_for(tensor: Vertex | None) -> str:
    """A small number that the tensor's dtype can still hold."""
    return "1e-4" if tensor and tensor.dtype == "float16" else "1e-6"


def applied(tensor: Vertex, method: str) -> str:
    """`count.clamp(min=1)`, or `sum(…).clamp(min=1)` for a tensor without a name."""
    if words.is_named(tensor) or tensor.is_outsider:
        return f"{words.name(tensor)}.{method}"
    op = tensor.maker
    is_a_call = words.is_layer(op) or op.function not in (*ops.BINARY_MATH, *ops.SUBSCRIPTS)
    return f"{words.subject(op) if is_a_call else ''}(…).{method}"


def guard_for_a_divisor(divisor: Vertex) -> str:
    """The advice for a divisor that holds 0, by what computed it."""
    maker, epsilon = lineage.value_maker(divisor).maker, epsilon_for(divisor)
    if _is_a_count(divisor):
        return f"divide by {applied(divisor, 'clamp(min=1)')}, so that a mean of nothing is 0"
    if maker.function in ("norm", "vector_norm"):
        return f"divide by {applied(divisor, f'clamp(min={epsilon})')}, as F.normalize does: a vector is all zeros"
    if maker.function in ("std", "var"):
        return f"add {epsilon} to {words.name(divisor)}: the values that {maker.function} took are all equal"
    return f"add {epsilon} to {words.name(divisor)}, or leave out the elements where it is 0 before dividing"


def _is_a_count(tensor: Vertex) -> bool:
    op = lineage.value_maker(tensor).maker
    if not tensor.is_floating or op.function in ("count_nonzero", "bincount"):
        return True
    return op.function == "sum" and bool(op.operands) and not lineage.value_maker(op.operands[0]).is_floating


def guard_for_a_log(operand: Vertex) -> str:
    """The advice for the logarithm of a 0: a stable form if there is one, and else a floor."""
    return stable_log(operand) or f"pass {applied(operand, f'clamp(min={epsilon_for(operand)})')} to log"


def stable_log(operand: Vertex) -> str:
    """The advice to compute the operand's logarithm without the operand, if torch can."""
    op = lineage.value_maker(operand).maker
    while op.function in ("rsub", "sum", "mean", "gather", "getitem") and op.operands:
        op = lineage.value_maker(op.operands[0]).maker
    return _IN_LOGARITHMS if op.function == "exp" else _STABLE_LOGS.get(op.function, "")


def _lost_epsilon(makers: list[Vertex]) -> Findings:
    """A guard against zero that half precision rounds to zero itself."""
    for op in makers[:2]:
        tiny = [x for x in op.arguments if type(x) is float and 0 < x < LEAST_HALF]
        if tiny and op.dtype == "float16" and op.function in ("add", "clamp", "clamp_min"):
            hint = f"the epsilon {tiny[0]:g}{words.place(op)} rounds to 0 in float16"
            yield Finding(hint, [op], advice="raise it to 1e-4, or call float() before that line", rank=Rank.ROOT)


def with_its_root(red: Vertex, finding: Finding, makers: list[Vertex]) -> Findings:
    """A finding about a 0, and any epsilon that was lost. If the 0 has a cause of its own, that gives the advice."""
    lost = list(_lost_epsilon(makers))
    yield dataclasses.replace(finding, advice="") if lost or "underflow" in red.node.facts else finding
    yield from lost


def underflow(red: Vertex, failure: Failure) -> Findings:
    found = ((red.graph.referred(item), number) for item, number in red.node.facts.get("underflow", ()))
    way = [(tensor, number) for tensor, number in found if tensor]
    if len(way) < 2:
        return
    (zero, _), (operand, held), (source, size) = way[0], way[1], way[-1]
    hint = f"{words.source(zero)} underflowed {zero.dtype} to 0, where {words.name(operand)} holds"
    hint += f" {wording.number(held)}"
    if zero.function == "softmax":
        hint += ", far below the greatest of its row"
    if lineage.value_maker(source) is not lineage.value_maker(operand):
        hint += f"; that goes back to {words.origin(source, size)}"
    yield Finding(hint, [zero.maker, source.maker], advice=_against_underflow(red, way), rank=Rank.ROOT)


def _against_underflow(red: Vertex, way: list[tuple[Vertex, float]]) -> str:
    zero, source = way[0][0], way[-1][0]
    functions = [tensor.maker.function for tensor, _ in way[:-1]]
    is_logged = any(op.function in LOGS for op in (red, *red.facts("masks")))
    if is_logged and (stable := next((name for name in functions if name in _STABLE_LOGS), None)):
        return _STABLE_LOGS[stable]
    if not {"exp", "exp2", "softmax", "sigmoid", "prod"}.isdisjoint(functions):
        return _IN_LOGARITHMS
    if "softplus" in functions:
        return f"add {epsilon_for(zero)} to the result of softplus"
    if zero.dtype == "float16":
        return "compute this in float32 or bfloat16, which reach down to 1e-38"
    return f"scale {words.name(source)} to about 1 first, or compute this in float64"


def nothing_counted(red: Vertex, failure: Failure) -> Findings:
    """The comparison that came out False, the loss that ignored every target, or the input that held the 0."""
    if "nothing_counted" not in red.node.facts:
        return
    test, operand, _, number = red.node.facts["nothing_counted"]
    op, tensor = red.graph.referred(test), red.graph.referred(operand)
    if op and tensor:
        held = f"{words.name(lineage.value_maker(tensor))} holds {wording.number(number)}"
        if op is tensor:
            is_news = all(lineage.value_maker(given) is not op for given in red.operands)
            yield Finding(f"the 0 goes back to {words.origin(op, 0)} there" if is_news else "")
        elif op.function in ops.CLASS_LOSSES:
            yield Finding(f"{words.source(op)} ignores every target: {held} throughout", [op])
        else:
            yield Finding(f"the 0 goes back to {words.source(op)}, which is False there: {held}", [op])
