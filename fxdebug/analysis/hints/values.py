"""The values behind an exception: the element that failed a check, and a NaN or inf that the error descends from."""

import dataclasses
from typing import Any

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank, Table, apply, interleaved
from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.hints import arithmetic, degenerate, distributions, overflows
from fxdebug.schema import wording
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import Link

_CONSEQUENCES: dict[Link, str] = {
    "operand": "",
    "check": "",
    "size": ", so {via} matched nothing there, which left {empty} empty",
    "index": ", and {via} made a meaningless whole number of that",
    "branch": ", and a branch was taken on it by way of {via}",
    "python": ", and {via} took that out of torch, to the code that failed",
}
# The rules for the op that made the value. A mask can be behind an exception without having filled its tensor.
_ORIGIN_RULES: Table = [
    row
    for row in (*arithmetic.RULES, *overflows.RULES, *degenerate.RULES)
    if row[1] is not degenerate.masked_throughout
]
# The facts about that op, which stand with the red node
_ORIGIN_FACTS = (
    "masks",
    "mask_shares",
    "largest",
    "underflow",
    "infinite_divisor",
    "nothing_counted",
    "made_from",
    "source_is_known",
)


def failed_check(red: Vertex, failure: Failure) -> Findings:
    offenders = [(red.graph.referred(item), at, n) for item, at, n in red.node.facts.get("offenders", ())]
    held = [_holds(tensor, place, number) for tensor, place, number in offenders if tensor]
    if not held:
        return
    hint = f"the check fails where {wording.listed(held)}"
    count, total = red.node.facts.get("offender_count") or (1, 1)
    if total > 1:
        hint += f", the first of {count:,} such among {total:,}" if count > 1 else f", alone among {total:,}"
    if "nonfinite_link" in red.node.facts:
        yield Finding(hint, rank=Rank.DETAIL)  # `nonfinite_behind` names the suspects
        return
    tensors = [tensor for tensor, _, _ in offenders if tensor]
    if refusal := distributions.Refusal.in_message(failure.message):
        yield from distributions.broken_constraint(refusal, tensors[0], offenders[0][2], hint)
        return
    advice = f"look at that element where it is made, in {words.source(lineage.value_maker(tensors[0]))}"
    advice += "; if it may rightly be so, leave it out of the check and of what follows"
    yield Finding(hint, interleaved(map(lineage.value_makers, tensors)), advice=advice)


def _holds(tensor: Vertex, place: list[int], number: Any) -> str:
    text = wording.number(number) if type(number) is float else str(number)
    if text == "nan":
        text = "NaN"
    return words.name(tensor) + (f" holds {text} at {wording.sizes(place)}" if place else f" is {text}")


def nonfinite_behind(red: Vertex, failure: Failure) -> Findings:
    """Where the value came from, and then why, as if that had been the failure."""
    link = red.node.facts.get("nonfinite_link")
    if link is None:
        return
    (bad,), (via,) = red.facts("nonfinite_value"), red.facts("nonfinite_via")
    (origin,) = red.facts("nonfinite_operand_born_in")
    empty = next((words.shaped(tensor) for tensor in red.operands if not tensor.numel), "")
    consequence = _CONSEQUENCES[link].format(via=words.source(via), empty=empty)
    hint = f"{words.name(bad)} holds {words.flag(bad)}{consequence}"
    if origin is not bad or not bad.is_outsider:
        hint += f"; it goes back to {words.source(origin)}" if consequence else f", born in {words.source(origin)}"
    maker = origin.maker
    refusal = distributions.Refusal.in_message(failure.message)
    if refusal and (own := list(distributions.row_of_zeros(refusal, maker))):
        yield from own  # the division is torch's, so the rules for one don't apply
        return
    behind = [found for operand in maker.operands for found in lineage.value_makers(operand, 1) if not found.is_stored]
    related = [maker, *behind[:2]]
    if consequence:
        related.append(via)
    yield Finding(hint, related)
    origin_facts: Any = {key: fact for key, fact in red.node.facts.items() if key in _ORIGIN_FACTS}
    maker.node = dataclasses.replace(maker.node, facts=maker.node.facts | origin_facts)
    findings = [dataclasses.replace(finding, axes=()) for finding in apply(_ORIGIN_RULES, maker, failure)]
    cause = min((finding for finding in findings if finding.hint), key=lambda finding: finding.rank, default=None)
    for finding in findings:
        yield dataclasses.replace(finding, rank=Rank.ROOT) if finding is cause else finding


def unrelated_subclasses(red: Vertex, failure: Failure) -> Findings:
    typed = {kind: v for v in reversed(red.operands) if (kind := v.node.facts.get("tensor_type"))}
    if "no implementation found" not in failure.message or len(typed) < 2:
        return
    kinds = [f"{words.name(tensor)} is a {kind}" for kind, tensor in reversed(typed.items())]
    firsts = [next(v for v in red.graph.vertices if v.node.facts.get("tensor_type") == kind) for kind in typed]
    hint = f"{wording.listed(kinds)}, and torch can't mix subclasses of Tensor that don't know each other"
    yield Finding(hint, firsts, advice="convert one with .as_subclass(torch.Tensor)")
    for (kind, tensor), first in zip(typed.items(), firsts, strict=True):
        if first is not tensor:
            yield Finding(f"each op hands its operand's type on, and {kind} came in with {words.source(first)}")


RULES: Table = [(None, failed_check), (None, nonfinite_behind), (None, unrelated_subclasses)]
