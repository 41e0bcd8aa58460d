"""Hints from a failure's circumstances, which belong to no node."""

import re
from collections.abc import Callable
from typing import Any

from fxdebug.analysis.finding import Finding, Findings, Rank
from fxdebug.analysis.hints.autograd import UNFREEZE
from fxdebug.analysis.hints.degenerate import IN_THE_DATA
from fxdebug.analysis.hints.updates import MEND_THE_SCHEDULE
from fxdebug.schema.circumstances import (
    BadVariable,
    Circumstances,
    LatestCall,
    Misfit,
    OldGraph,
    OutlierFacts,
    RefusedGradients,
    Sample,
    Unreached,
)
from fxdebug.schema.wording import count, listed, number, rough, sizes

# What to try for an op in a loss that nothing recorded, by the name of its autograd node
_GUARDS = {
    "Sqrt": "add an epsilon to what the loss takes the root of",
    "Pow": "keep the base of the loss's power above 0, as with an epsilon",
    "Log": "clamp what the loss takes the logarithm of, or use log_softmax or logsigmoid",
    "Div": "keep the loss's divisor away from 0, as with clamp(min=1) for a count",
    "Exp": "bound the exponent in the loss, or use softmax or logsumexp",
    "Acos": "clamp the operand of acos to just inside -1 and 1",
    "Asin": "clamp the operand of asin to just inside -1 and 1",
    "NllLoss": "see that the batch has a target which isn't ignore_index, and whose score isn't masked",
}


def findings(circumstances: Circumstances) -> Findings:
    known: dict[str, Any] = dict(circumstances)
    for key, rule in _RULES.items():
        if key in known:
            yield from rule(known[key])


def follows_from(earlier: tuple[str, str]) -> Findings:
    began, headline = earlier
    advice = "mend that first failure, as its own report says, and resume from a checkpoint from before it"
    yield Finding(f"this follows from the failure in {began}: {headline}", advice=advice, rank=Rank.ROOT)


def old_graph(graph: OldGraph) -> Findings:
    name = graph["name"]
    if graph["is_carried"]:
        fate = "whose backward has freed it" if graph["is_freed"] else "whose weights an update has changed since"
        hint = f"{name or 'a tensor that is carried over'} still holds the graph of an earlier call, {fate}"
        advice = f"detach {name or 'the state or the running loss'} between steps, with detach() on each tensor in it"
        if not graph["is_freed"]:
            advice += ", and drop retain_graph=True"
    elif graph["is_updated"]:
        hint = f"{name or 'this result'} is from before the last update, and an earlier backward has freed its graph"
        advice = "compute it anew after each update; if a list keeps such results, clear it after each backward"
    else:
        hint = "an earlier backward freed what this op saved"
        if name:
            hint = f"{name} was computed before an earlier backward, which freed the graph behind it"
        advice = f"call backward once, on the sum of the losses; or compute {name or 'this'} anew for each"
        advice += ", or detach() it for a loss that isn't to train what made it"
    yield Finding(hint, advice=advice, rank=Rank.ROOT)


def failed_outside(node: str) -> Findings:
    yield Finding(f"{node} failed, outside the checked model")


def failed_in_history(node: str) -> Findings:
    yield Finding(f"{node} failed in the history of a tensor that was made before this call", rank=Rank.DETAIL)


def was_received(_: bool) -> Findings:
    yield Finding("this rank's own pass was finite", advice="`fxdebug show FOLDER` names the rank where it was born")


def latest_call(call: LatestCall) -> Findings:
    model, variables = call["model"], call["variables_with_graph"]
    if call["ended"] == "under_no_grad":
        hint = f"the latest call of {model} ran with gradients off, under no_grad or inference_mode"
        advice = "move that call out of the block, or undo an earlier set_grad_enabled(False)"
    elif call["ended"] == "frozen":
        hint, advice = f"every parameter of {model} is frozen", UNFREEZE
    elif call["ended"] == "without_graph":
        hint = f"the latest call of {model} returned no tensor with a graph, so it was cut inside that call"
        advice = "look in its forward for a detach, item, argmax, NumPy or no_grad on the way to the output"
    else:
        hint = (
            f"the output of {model} had a graph, so the loss doesn't use it, or uses it through a cut,"
            " such as detach, item, argmax or no_grad"
        )
        if variables:
            hint += f"; {listed(variables)} still {'has' if len(variables) == 1 else 'have'} one"
        advice = "compute the loss from that output itself, with torch ops throughout"
    yield Finding(hint, advice=advice)


def unreached(tensor: Unreached) -> Findings:
    name, maker = tensor["name"], tensor["offshoot_of"]
    hint, advice = f"no graph leads from the result to {name}", "pass the very tensor that the result was computed from"
    if not tensor["requires_grad"]:
        hint = f"{name} has requires_grad=False"
        advice = f"call requires_grad_() on {name} before the result is computed from it"
    elif maker:
        hint, advice = f"{hint}, which {maker} made on the side", "ask for the gradient of its operand"
    yield Finding(hint, advice=advice)


def only_suspect(suspect: tuple[str, str]) -> Findings:
    op, part = suspect
    risk, advice = {
        "kernels": ("runs kernels that fxdebug can't see into", "the indices that go into it, such as token ids"),
        "values": ("asserts on its operands' values", "its operands' ranges: a probability must be from 0 to 1"),
        "indices": ("asserts on its indices", "the least and the greatest of them, against the size that they index"),
    }[part]
    yield Finding(f"{op} {risk}, and no other recorded op can have failed", advice=f"look at {advice}")


def classes_in_loss(classes: int) -> Findings:
    hint = (
        "the model's forward pass had gone well, and the loss has a cross_entropy or nll_loss, which asserts"
        f" that each label is from 0 to {classes - 1}"
    )
    yield Finding(hint, advice=f"count the labels from 0, or give the model more than {classes} outputs")


def unusable_rates(rates: list[tuple[str, str]]) -> Findings:
    for kind, value in rates:
        if kind == "complex":
            hint = f"the learning rate is complex, {value}, as a negative number to a fractional power is"
            advice = MEND_THE_SCHEDULE
        elif kind == "string":
            hint, advice = f"the learning rate is the string {value!r}", "convert it with float()"
        else:
            hint, advice = "the learning rate is None", "look at the code that sets it: a schedule may lack a return"
        yield Finding(hint, advice=advice, rank=Rank.ROOT)


def misfit(found: Misfit) -> Findings:
    lead = {"shape": "of shape ", "dtype": "", "device": "on "}[found["trait"]]
    hint = (
        f"{found['weight'] or 'a weight'} is {lead}{found['own']}, but its {found['state']} is {lead}{found['held']}:"
        " the weight was changed after that state was made, or the state was loaded from another model"
    )
    advice = "make the optimiser once the model has its final sizes, dtype and device, and load no older state into it"
    yield Finding(hint, advice=advice)


def refused_gradients(found: RefusedGradients) -> Findings:
    first, *others = found["weights"]
    names = f"{first} and {count(len(others), 'more weight')} have" if others else f"{first} has"
    if found["are_sparse"]:
        hint = f"{names} a sparse gradient, as an embedding with sparse=True gives, and {found['optimiser']}"
        hint += " can't take that step with one"
        advice = f"build that layer with sparse=False, or give {first} to an optimiser of its own, such as SparseAdam"
    else:
        hint = f"{names} a dense gradient, and {found['optimiser']} takes only sparse ones"
        advice = f"give {found['optimiser']} only the embeddings with sparse=True, and the other weights to Adam"
    yield Finding(hint, advice=advice)


def gradient_in_loss(found: tuple[str, bool]) -> Findings:
    node, was_bad_on_arrival = found
    if was_bad_on_arrival:
        yield Finding(f"the gradient was already non-finite on reaching {node}")
    else:
        yield Finding(f"the gradient first went non-finite in {node}", advice=_guard_for(node))


def _guard_for(autograd_node: str) -> str:
    return _GUARDS.get(re.sub(r"(2D)?Backward\d*$", "", autograd_node), "")


def bad_variables(variables: list[BadVariable]) -> Findings:
    """The first may be the origin, since each comes before those that were computed from it."""
    for at, variable in enumerate(variables):
        name, flag, place, sample = variable["name"], variable["flag"], variable["place"], variable["sample"]
        hint = f"the variable {name} holds {flag} at {sizes(place)}" if place else f"the variable {name} is {flag}"
        rank = Rank.DETAIL if at else Rank.USUAL
        if variable["autograd_node"]:
            yield Finding(
                f"{hint}, from {variable['autograd_node']}", advice=_guard_for(variable["autograd_node"]), rank=rank
            )
        elif sample is not None:
            yield Finding(f"{hint}; {_sample(sample)}", advice=_against_bad_data(sample), rank=Rank.ROOT)
        elif flag != "-inf" and place and not at:
            yield Finding(hint, advice=IN_THE_DATA.format(name=name), rank=Rank.ROOT)
        else:
            yield Finding(hint, rank=rank)


def output_flag(flag: str) -> Findings:
    state = f"held {flag}, as a mask may" if flag else "was finite"
    yield Finding(f"the model's output {state}, so this began after it, in the code that computes the loss")
    yield Finding(advice="look at the loss's targets and weights, and guard its divisions, roots and logarithms")


def input_is_unchecked(_: bool) -> Findings:
    hint = "this input was computed by code that isn't checked, and was already bad when it came in"
    yield Finding(hint, advice="guard the divisions, roots and logarithms in the code that computes it")


def spoiled_in_update(update: tuple[str, int]) -> Findings:
    optimiser, step = update
    hint = f"{optimiser}.step made this weight non-finite in training step {step:,}"
    advice = "mend what went wrong in that step, call no step() after a bad backward, and resume from before it"
    yield Finding(hint, advice=advice, rank=Rank.ROOT)


def finite_after_call(calls: tuple[int, int]) -> Findings:
    finite, failed = calls
    hint = f"the gradients of step {finite} were finite, so this parameter went bad between steps {finite} and {failed}"
    yield Finding(hint, advice="look at the code that updates it, or at a checkpoint that was loaded in between")


def finite_after_update(step: int) -> Findings:
    hint = (
        f"the gradients and the optimiser's update of step {step} were finite, so this parameter went bad"
        f" between steps {step} and {step + 1}"
    )
    yield Finding(hint, advice="look at code that changes it by hand, or at a checkpoint that was loaded in between")


def after_an_ordinary_update(step: int) -> Findings:
    hint = (
        f"the backward pass of step {step} gave ordinary gradients, so something other than the optimiser has spoiled"
        f" this parameter, or its gradient, between steps {step} and {step + 1}"
    )
    advice = "look at code that changes it by hand or writes to its .grad, or at a checkpoint that was loaded"
    yield Finding(hint, advice=advice)


def is_incurable(_: bool) -> Findings:
    yield Finding("no loss scale cures this, so GradScaler skips each such step, and keeps lowering its scale")


def bad_index_from(found: tuple[int, Sample]) -> Findings:
    index, sample = found
    yield Finding(f"the {index} came in with the data: {_sample(sample)}")


def blank_from(found: tuple[float, Sample]) -> Findings:
    value, sample = found
    yield Finding(f"the data holds {number(value)} there: {_sample(sample)}")


def bad_value_from(found: tuple[str, list[int], Sample]) -> Findings:
    flag, place, sample = found
    hint = f"the {flag} at {sizes(place)} came in with the data: {_sample(sample)}"
    yield Finding(hint, advice=_against_bad_data(sample), rank=Rank.ROOT)


def _against_bad_data(sample: Sample) -> str:
    which = f"sample {sample['index']}" if "index" in sample else "that sample"
    return f"mend or drop {which} and any like it: look at its raw values, and at how the data set transforms them"


def outlier(found: tuple[OutlierFacts, int | None]) -> Findings:
    facts, step = found
    hint = f"{facts['name']} held {rough(facts['value'])}"
    if facts["place"]:
        hint += f" at {sizes(facts['place'])}"
    if facts["usual"] is None:
        hint += f", though half of its values are within {rough(facts['median'])}"
    else:
        hint += f", though it had stayed within {rough(facts['usual'])}"
        if batches := facts.get("rising_for"):
            hint += f" until {batches} {'batch' if batches == 1 else 'batches'} earlier"
    if facts["sample"] is not None:
        hint += f"; {_sample(facts['sample'])}"
    advice = (
        f"look for a fill value or a wrong unit in {facts['name']}, and mask or drop such values as they are loaded"
    )
    yield Finding(hint if step is None else f"in step {step:,}, {hint}", advice=advice, rank=Rank.ROOT)


def lost_peer(_: bool) -> Findings:
    hint = "this rank was waiting for another, which has ended or never came, so the cause lies with that one"
    yield Finding(hint, advice="`fxdebug show FOLDER` names that rank, and what became of it", rank=Rank.ROOT)


def _sample(sample: Sample) -> str:
    """`row 3 of the batch is sample 417 of the data set`, or no more than is certain."""
    if "among" in sample:
        indices = ", ".join(sample["among"])
        if sample["batch_size"] > len(sample["among"]):
            indices += ", …"
        if "found_by" in sample:
            return f"that value is in samples {indices} of the data set"
        return f"the batch was made from samples {indices} of the data set, which its collate_fn may have reordered"
    name = f"sample {sample['index']} of the data set"
    if "index_in_subset" in sample:
        name += f", which is item {sample['index_in_subset']} of its Subset"
    if sample["found_by"] == "row":
        return f"row {sample['row']} of the batch is {name}"
    return f"the batch is {name}" if sample["found_by"] == "size" else f"that value is in {name}"


# Each rule is named for its key in `Circumstances`. Within a rank, the hints come in this order.
_RULES: dict[str, Callable[[Any], Findings]] = {
    rule.__name__: rule
    for rule in (
        follows_from, old_graph, failed_outside, failed_in_history, was_received, latest_call, unreached, only_suspect,
        classes_in_loss, unusable_rates, misfit, refused_gradients, gradient_in_loss, bad_variables,
        input_is_unchecked, output_flag, spoiled_in_update, finite_after_call, finite_after_update,
        after_an_ordinary_update, is_incurable, bad_index_from, blank_from, bad_value_from, outlier, lost_peer,
    )
}  # fmt: skip
