"""A tensor that the validation of one of torch's distributions has refused."""

import re
from dataclasses import dataclass

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import ops

_OF_A_PARAMETER = re.compile(
    r"Expected parameter (?P<name>\w+) .*? of distribution (?P<distribution>\w+)"
    r".*? to satisfy the constraint (?P<constraint>.*?), but found",
    re.S,
)
_OF_A_VALUE = re.compile(
    r"Expected (?P<name>value) argument .*? within the support \((?P<constraint>.*?)\) of the distribution"
    r" (?P<distribution>\w+)",
    re.S,
)
_MEANINGS = {
    r"GreaterThan\(lower_bound=0(\.0)?\)": "above 0",
    r"GreaterThanEq\(lower_bound=0(\.0)?\)": "0 or more",
    r"\bInterval\(lower_bound=0(\.0)?, upper_bound=1(\.0)?\)": "from 0 to 1",
    r"Simplex\(": "probabilities",
    r"Boolean\(": "0 or 1",
    r"PositiveDefinite\(": "positive definite",
}
_WHOLE_NUMBERS = re.compile(r"IntegerInterval\(lower_bound=(\d+), upper_bound=(\d+)\)")
_NEVER_NEGATIVE = ops.words("softplus exp relu abs square sqrt std var sigmoid")


@dataclass(frozen=True)
class Refusal:
    name: str  # of the parameter, or "value" for what `log_prob` was given
    distribution: str
    constraint: str

    @classmethod
    def in_message(cls, message: str) -> "Refusal | None":
        found = _OF_A_PARAMETER.match(message) or _OF_A_VALUE.match(message)
        return None if found is None else cls(**found.groupdict())

    @property
    def allowed(self) -> str:
        if found := _WHOLE_NUMBERS.search(self.constraint):
            return f"a whole number from {found[1]} to {found[2]}"
        meanings = (meaning for pattern, meaning in _MEANINGS.items() if re.search(pattern, self.constraint))
        return next(meanings, f"within {self.constraint}")


def broken_constraint(refusal: Refusal, checked: Vertex, number: object, where_it_fails: str) -> Findings:
    """`number` is the element of `checked` at which the validation fails."""
    given = _as_given(refusal, checked)
    makers = lineage.value_makers(given)
    what = "the value given to" if refusal.name == "value" else f"the {refusal.name} of"
    hint = f"{what} {refusal.distribution} must be {refusal.allowed}, but {words.source(makers[0])}"
    if given is checked or refusal.name != "probs":
        yield Finding(f"{hint} gives something else", makers, advice=_advice(refusal, makers[0]))
    elif isinstance(number, float) and number < 0:
        yield Finding(f"{hint} gives negative numbers", makers, advice=_advice(refusal, makers[0]))
    else:
        advice = "convert them with .float() first, or pass the scores as logits="
        yield Finding(f"{hint} gives some whose sum can't be brought to 1", makers, advice=advice)
    if given is checked:
        yield Finding(where_it_fails)


def row_of_zeros(refusal: Refusal, origin: Vertex) -> Findings:
    """A NaN that was born where the distribution divided its probs by their sum."""
    given = _as_given(refusal, origin)
    if refusal.name == "probs" and given is not origin:
        makers = lineage.value_makers(given)
        hint = f"the probs of {refusal.distribution} are divided by their sum, and {words.source(makers[0])}"
        advice = "leave one choice open in each row, or pass the raw scores as logits="
        yield Finding(f"{hint} gives a row whose sum is 0 or infinite", makers, advice=advice, rank=Rank.ROOT)


def _as_given(refusal: Refusal, checked: Vertex) -> Vertex:
    """The user's own tensor. Torch checks probs after dividing them by their sum, and a matrix by factoring it."""
    op = checked.maker
    if refusal.name == "probs" and op.function == "div" and len(op.operands) == 2:
        given, total = op.operands
        if total.function == "sum" and total.operands == [given]:
            return given
    if refusal.allowed == "positive definite" and op.function == "cholesky" and op.operands:
        return op.operands[0]
    return checked


def _advice(refusal: Refusal, maker: Vertex) -> str:
    name, allowed = refusal.name, refusal.allowed
    if name == "probs":
        return f"pass raw scores or log-probabilities as {refusal.distribution}(logits=...): probs= takes probabilities"
    if name == "value":
        if allowed == "0 or 1":
            return "round the values to 0 and 1, or for soft targets use binary_cross_entropy_with_logits"
        return "map the values into that range before log_prob, or choose a distribution that allows them"
    if allowed == "positive definite":
        return "add a small multiple of the identity, or pass a scale_tril whose diagonal is positive"
    if allowed == "above 0" and maker.function in _NEVER_NEGATIVE:
        return f"{maker.function} can give exactly 0, so add a floor to the {name}, such as 1e-5"
    if allowed in ("above 0", "0 or more"):
        return f"make the {name} positive with softplus or exp, and add a floor, such as 1e-5"
    return f"keep the {name} in that range, with a clamp or a function that gives nothing else"
