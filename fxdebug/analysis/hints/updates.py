"""Why an optimiser's step, or the clipping before it, went non-finite."""

import math

from fxdebug.analysis.finding import Finding, Findings, Rank, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.hints.overflows import LIMITS
from fxdebug.analysis.hints.zeros import LEAST_HALF
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import Number
from fxdebug.schema.wording import number

_IN_FLOAT32 = "keep the weights in float32 and use autocast, or use bfloat16"
_SMALLER_GRADIENTS = "scale the loss down, as by a mean in place of a sum, and standardise the inputs and targets"
MEND_THE_SCHEDULE = "look at the schedule that sets it, which may have run past its last step: stop its progress at 1"


def _value(fact: Number) -> float | None:
    return None if fact is None else float(fact)


def _is_bad(fact: Number) -> bool:
    return isinstance(fact, str)


def _bad_settings(red: Vertex) -> dict[str, Number]:
    return {name: value for name, value in red.node.facts.get("settings", {}).items() if _is_bad(value)}


def _has_sound_inputs(red: Vertex) -> bool:
    return not _bad_settings(red) and not _is_bad(red.node.facts.get("gradient_at"))


def bad_setting(red: Vertex, failure: Failure) -> Findings:
    for name, value in _bad_settings(red).items():
        if name == "lr":
            yield Finding(f"the learning rate was {value} in this step", advice=MEND_THE_SCHEDULE, rank=Rank.ROOT)
        else:
            yield Finding(
                f"{name} was {value} in this step", advice=f"look at the code that sets {name}", rank=Rank.ROOT
            )


def bad_gradient(red: Vertex, failure: Failure) -> Findings:
    if _is_bad(gradient := red.node.facts.get("gradient_at")):
        hint = f"the gradient there was {gradient}, though the backward pass had shown nothing wrong"
        yield Finding(hint, advice="look at what changes .grad between backward() and step(), such as a division")


def lost_epsilon(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    epsilon, dtype = _value(facts.get("settings", {}).get("eps")), facts.get("weight_dtype")
    zeros = [name for name, value in facts.get("state_at", {}).items() if value == 0]
    if epsilon is None or not zeros or "bad_state" in facts or not _has_sound_inputs(red):
        return
    divided = f"so {facts.get('optimiser')} divided by 0 where {zeros[-1]} is 0"
    if epsilon == 0:
        yield Finding(f"eps is 0, {divided}", advice="pass a small positive eps, such as 1e-8")
    elif dtype == "float16" and epsilon < LEAST_HALF:
        yield Finding(f"eps={epsilon:g} rounds to 0 in float16, {divided}", advice=_IN_FLOAT32)


def zero_gradient(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    if failure.bad_values is None or "bad_state" in facts or not _has_sound_inputs(red):
        return
    if facts.get("gradient_at") == 0 and facts.get("made") == "nan":
        where = "that weight is 0 throughout" if facts.get("gradient_norm") == 0 else "that element is exactly 0"
        hint = f"the gradient of {where}, and an update that divides by its size computes 0/0"
        yield Finding(hint, advice="add a small number to that divisor, one that the weights' dtype can hold")


def overflowing_state(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    dtype, gradient = facts.get("weight_dtype", ""), _value(facts.get("gradient_at"))
    infinite = [name for name, value in facts.get("state_at", {}).items() if value in ("inf", "-inf")]
    if not infinite or gradient is None or dtype not in LIMITS or not _has_sound_inputs(red):
        return
    hint = f"{facts.get('optimiser')}'s {infinite[0]} overflowed {dtype}, which ends at {number(LIMITS[dtype])}"
    hint += f"; the gradient there was {number(gradient)}"
    yield Finding(hint, advice=_IN_FLOAT32 if dtype == "float16" else _SMALLER_GRADIENTS)
    if "bad_state" in facts and infinite[0] in ("exp_avg_sq", "square_avg", "sum"):
        yield Finding("the weights are still finite, but an update that is divided by inf is 0, so these stop learning")


def overflowing_weight(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    rate, gradient = _value(facts.get("settings", {}).get("lr")), _value(facts.get("gradient_at"))
    dtype = facts.get("weight_dtype", "")
    if rate is None or gradient is None or facts.get("optimiser") != "SGD" or not _has_sound_inputs(red):
        return
    if abs(rate * gradient) > LIMITS.get(dtype, math.inf) / 2:
        product = f"the learning rate {number(rate)} times the gradient {number(gradient)}"
        hint = f"{product} took the weight past the end of {dtype}, {number(LIMITS[dtype])}"
        yield Finding(hint, advice="lower the learning rate" if rate > 1 else _SMALLER_GRADIENTS)


def overflowing_norm(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    dtype = facts.get("weight_dtype", "")
    if "clipped_norm" not in facts or dtype not in LIMITS:
        return
    limit = LIMITS[dtype] if dtype == "float16" else math.sqrt(LIMITS[dtype])  # float16 sums its squares in float32
    hint = f"the gradients were finite, but their norm passed {number(limit)}, the most that it can be in {dtype}"
    advice = f"{_SMALLER_GRADIENTS}; or {_IN_FLOAT32}" if dtype == "float16" else _SMALLER_GRADIENTS
    yield Finding(f"{hint}; clipping divides by it", advice=advice)


RULES: Table = [
    (None, bad_setting),
    (None, bad_gradient),
    (None, lost_epsilon),
    (None, zero_gradient),
    (None, overflowing_state),
    (None, overflowing_weight),
    (None, overflowing_norm),
]
