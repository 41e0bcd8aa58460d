"""Why a candidate differs from its reference, from what `compare` measured at the red node."""

import math
from typing import Any

from fxdebug.analysis import words
from fxdebug.analysis.finding import Finding, Findings, Rank, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import ops
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import Mismatch, part
from fxdebug.schema.wording import number, rough, sizes

_CANCELS = 8  # times, by which an op's operands are larger than what is left of them
_LOAD_IT = "it looks as if it had never been loaded: load_state_dict with strict=True lists the keys that don't match"
_RANDOM = ops.DROPOUTS | ops.words("rand randn rand_like randn_like randint bernoulli multinomial normal uniform")


def wrong_weight(red: Vertex, failure: Failure) -> Findings:
    facts = _facts(red)
    if "their_weight" not in facts:
        return
    name, theirs = words.name(red), f"the reference's {facts['their_weight']}"
    if facts.get("is_transposed"):
        hint = f"{name} is transposed: its transpose would do for {theirs}"
        if facts["is_used_transposed"]:
            hint += "; linear takes the transpose of what a matrix product takes"
        yield Finding(hint, advice="transpose it where the weights are copied")
    elif "factor" in facts:
        yield Finding(f"{name} is {number(facts['factor'])} times {theirs}")
    elif "equal_weight" in facts:
        hint = f"{name} holds the reference's {facts['equal_weight']}, and stands in the place of {theirs}"
        yield Finding(hint, advice=f"load it from {facts['their_weight']}, or use the two weights the other way round")
    elif "differing" in facts:
        count, total = facts["differing"]
        place, here, there = facts["first_difference"]
        first = f"at {sizes(place)}, {number(float(here))} against {number(float(there))}"
        yield Finding(f"{name} differs from {theirs} in {count:,} of {total:,} elements: {first}")
    elif facts.get("is_reordered"):
        hint = f"{name} holds the numbers of {theirs} in another order"
        yield Finding(hint, advice="look at how it is reshaped, permuted or joined where the weights are copied")
    elif "filled_with" in facts:
        fill = number(float(facts["filled_with"]))
        yield Finding(f"{name} is all {fill}, unlike {theirs}", advice=_LOAD_IT)
    elif facts.get("is_unrelated"):
        yield Finding(f"{name} has nothing in common with {theirs}", advice=_LOAD_IT)
    yield Finding(advice=f"copy {theirs} into it, unchanged")


def other_eps(red: Vertex, failure: Failure) -> Findings:
    facts = _facts(red)
    if "variance" in facts:
        added, eps = _spelled(facts["own_eps"]), _spelled(facts["their_eps"])
        hint = f"this adds {added} to {facts['variance']}, where the reference has eps {eps}"
        yield Finding(hint, advice="use the reference's eps")


def other_arguments(red: Vertex, failure: Failure) -> Findings:
    for name, here, there in _facts(red).get("other_settings", []):
        name = "the operand" if name == "other" else name
        own = f"leaves {name} at its default" if here is None else f"has {name} {_spelled(here)}"
        advice = f"leave {name} at its default" if there is None else f"make {name} {_spelled(there)}"
        if name == "training":
            advice = f"call {'train' if there else 'eval'}() on the candidate, once all its layers are in place"
        yield Finding(f"{words.subject(red)} {own}, where the reference has {_spelled(there)}", advice=advice)


def other_op(red: Vertex, failure: Failure) -> Findings:
    facts, operation = _facts(red), words.operation(red)
    if facts.get("is_extra_op"):
        hint = f"the reference has no {operation} here that changes {facts['their_result']} like this"
        yield Finding(hint, advice=f"leave this {operation} out")
    if facts.get("their_op") == operation:  # as `1 - x` against `x - 1`
        yield Finding(f"the reference's {operation} takes its operands the other way round", advice="swap them")
    elif "their_op" in facts:
        hint = f"the reference has {facts['their_op']} where this has {operation}"
        yield Finding(hint, advice="compute this as the reference does")
    if facts.get("has_lone_bias"):
        has, lacks = ("this", "the reference's") if red.tensor("bias") else ("the reference's", "this")
        advice = "build it without a bias" if red.tensor("bias") else "give it the reference's bias"
        yield Finding(f"{has} {operation} has a bias, and {lacks} has none", advice=advice)
    for got, wanted in facts.get("other_operands", []):
        yield Finding(f"in the reference this op takes {wanted}, and not {got}", advice=f"give it {wanted}")


def constant_factor(red: Vertex, failure: Failure) -> Findings:
    facts = _facts(red)
    if "factor" in facts and "their_result" in facts:
        factor = number(facts["factor"])
        yield Finding(f"this is {factor} times {facts['their_result']} in the reference")
        yield Finding(advice=f"look for a scale that one side lacks: dividing this by {factor} gives the reference's")


def other_correction(red: Vertex, failure: Failure) -> Findings:
    """A variance that divides by n - 1 on one side, and by n on the other."""
    factor = _facts(red).get("factor")
    if factor is None or not red.operands or not red.numel or (n := red.operands[0].numel // red.numel) < 2:
        return
    of_variances = factor**2 if red.function == "std" else factor
    for mine, theirs in ((n - 1, n), (n, n - 1)):
        if math.isclose(of_variances - 1, theirs / mine - 1, rel_tol=0.05):
            hint = f"{red.function} divides by {mine}, where the reference divides by {theirs}"
            yield Finding(hint, advice=f"give {red.function} correction={n - theirs}", rank=Rank.ROOT)


def few_elements(red: Vertex, failure: Failure) -> Findings:
    facts = _facts(red)
    if "strays" not in facts or any(other_arguments(red, failure)):
        return
    (differing, index), (place, here, there) = facts["strays"], facts["first_difference"]
    where = f"at {sizes(place)} this has {number(float(here))}, and the reference {number(float(there))}"
    if differing == 1:
        yield Finding(f"one element is far off: {where}")
    elif any(at is not None for at in index):
        subscript = ", ".join(":" if at is None else str(at) for at in index)
        yield Finding(f"{differing:,} elements are far off, all of them in [{subscript}]: {where}")


def random_draws(red: Vertex, failure: Failure) -> Findings:
    if "factor" in _facts(red):
        return
    hint = f"{words.subject(red)} draws random numbers, which are the same only for one dtype, device and order"
    yield Finding(hint, advice="call eval() on both" if red.function in ops.DROPOUTS else "pass both the same numbers")


def rounding(red: Vertex, failure: Failure) -> Findings:
    """Blames the coarser dtype where nothing else explains the difference."""
    facts = _facts(red)
    if "coarse_dtype" not in facts or red.function in _RANDOM:
        return
    if any(any(rule(red, failure)) for rule in (other_eps, other_arguments, constant_factor)):
        return
    coarse = facts["coarse_dtype"]
    size, left = map(float, facts["cancellation"])
    if size > _CANCELS * left:
        lost = f"numbers of about {rough(size)} leave only {rough(left)}, and {coarse} has too few digits for that"
        hint = f"cancellation: {lost}"
    elif "float" not in red.node.outputs[-1].dtype:
        hint = f"the rounding of {coarse} is enough to tip near ties in {words.subject(red)}"
    else:
        hint = f"the op and its arguments are the reference's, so this is what it makes of the rounding of {coarse}"
    yield Finding(hint, advice="compute this, and what leads to it, in a wider dtype")


def wrong_output(red: Vertex, failure: Failure) -> Findings:
    facts = _facts(red)
    if "their_output" in facts:
        hint = f"the reference has this as {facts['their_result']}, but it returns {facts['their_output']}"
        yield Finding(hint, advice="add what the reference does after this point")
    if "their_lone_op" in facts:
        yield Finding(f"in the reference that comes from {facts['their_lone_op']}")


def wrong_gradient(red: Vertex, failure: Failure) -> Findings:
    facts = _facts(red)
    operand = red.graph.referred(facts.get("gradient_of"))
    if operand is None:
        return
    name, source = words.name(operand), words.source(red)
    if not any(result.requires_grad for result in red.node.outputs):
        hint = f"{source} gives a result without a graph, so no gradient goes back through it to {name}"
        yield Finding(hint, advice=f"pass {name} on with its graph")
        return
    if facts.get("they_have_no_gradient"):
        advice = "look for a detach or a no_grad that is missing here"
        yield Finding(f"in the reference no gradient reaches {name}", advice=advice)
        return
    if facts.get("is_at_a_kink"):
        yield Finding(f"{words.subject(red)} chooses between its elements, and the rounding of {name} has tipped some")
    if "factor" in facts:
        yield Finding(f"the gradient of {name} is {number(facts['factor'])} times the reference's")
    if red.node.target.endswith(".apply") and not failure.candidates:
        hint = f"the error in the gradient of {name} begins in {red.function}.backward; its forward agrees"
        yield Finding(
            hint, advice=f"mend the formula in {red.function}.backward, and check it with torch.autograd.gradcheck"
        )


def _facts(red: Vertex) -> Mismatch:
    return red.node.facts.get("mismatch", {})


def _spelled(item: Any) -> str:
    if isinstance(item, list | tuple):
        return f"[{', '.join(map(_spelled, item))}]"
    if (bounds := part(item, "slice")) is not None:
        return ":".join("" if bound is None else _spelled(bound) for bound in bounds).removesuffix(":")
    if item is None:
        return "its default"
    return f"{item:.9g}" if type(item) is float else str(part(item, "text", repr(item)))


RULES: Table = [
    (None, wrong_weight),
    ({"add"}, other_eps),
    (None, other_arguments),
    (None, other_op),
    (None, constant_factor),
    ({"var", "std"}, other_correction),
    (None, few_elements),
    (_RANDOM, random_draws),
    (None, rounding),
    (None, wrong_output),
]
GRADIENT_RULES: Table = [(None, wrong_gradient)]
