"""A tensor that the validation of one of torch's distributions has refused."""

import re
from dataclasses import dataclass

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings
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
        meanings = (meaning for pattern, meaning in _MEANINGS.items() if re.search(pattern, self.constraint))
        return next(meanings, f"within {self.constraint}")


def broken_constraint(refusal: Refusal, checked: Vertex, number: object, where_it_fails: str) -> Findings:
    """`number` is the element of `checked` at which the validation fails."""
    is_negative = isinstance(number, float) and number < 0
    given = _before_normalising(checked) if refusal.name == "probs" else checked
    makers = lineage.value_makers(given)
    what = "the value given to" if refusal.name == "value" else f"the {refusal.name} of"
    hint = f"{what} {refusal.distribution} must be {refusal.allowed}, but {words.source(makers[0])}"
    if given is not checked and is_negative:
        yield Finding(f"{hint} gives negative numbers", makers, advice=_advice(refusal, makers[0]))
    elif given is not checked:
        advice = "convert them with .float() first, or pass the scores as logits="
        yield Finding(f"{hint} gives some whose sum can't be brought to 1", makers, advice=advice)
    else:
        yield Finding(f"{hint} gives something else", makers, advice=_advice(refusal, makers[0]))
        yield Finding(where_it_fails)


def _before_normalising(probs: Vertex) -> Vertex:
    """A Categorical divides its probs by their sum, and checks the result."""
    if probs.function == "div" and len(probs.operands) == 2:
        given, total = probs.operands
        if total.function == "sum" and total.operands == [given]:
            return given
    return probs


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
