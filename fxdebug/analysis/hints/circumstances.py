"""Hints from a failure's circumstances, which belong to no node."""

from collections.abc import Callable, Iterator
from typing import Any

from fxdebug.analysis.finding import Finding, Findings
from fxdebug.schema.circumstances import BadVariable, Circumstances, LatestCall, Misfit, OutlierFacts, Sample, Unreached
from fxdebug.schema.wording import listed, rough, sizes

Hints = Iterator[str]


def findings(circumstances: Circumstances) -> Findings:
    known: dict[str, Any] = dict(circumstances)
    for key, rule in _RULES.items():
        if key in known:
            yield from map(Finding, rule(known[key]))


def follows_from(earlier: tuple[str, str]) -> Hints:
    began, headline = earlier
    yield f"this follows from the failure in {began}: {headline}"


def failed_outside(node: str) -> Hints:
    yield f"{node} failed, outside the checked model"


def failed_in_history(node: str) -> Hints:
    yield f"{node} failed in the history of a tensor that was made before this call"


def was_received(_: bool) -> Hints:
    yield "this rank's own pass was finite; `fxdebug show FOLDER` names the rank where it was born"


def latest_call(call: LatestCall) -> Hints:
    model, variables = call["model"], call["variables_with_graph"]
    if call["ended"] == "under_no_grad":
        yield f"the latest call of {model} ran with gradients off, under no_grad or inference_mode"
    elif call["ended"] == "frozen":
        yield f"every parameter of {model} is frozen; call requires_grad_() on those that are to be trained"
    elif call["ended"] == "without_graph":
        yield f"the latest call of {model} returned no tensor with a graph, so it was cut inside that call"
    else:
        hint = (
            f"the output of {model} had a graph, so the loss doesn't use it, or uses it through a cut,"
            " such as detach, item, argmax or no_grad"
        )
        if variables:
            hint += f"; {listed(variables)} still {'has' if len(variables) == 1 else 'have'} one"
        yield hint


def unreached(tensor: Unreached) -> Hints:
    name, maker = tensor["name"], tensor["offshoot_of"]
    if not tensor["requires_grad"]:
        yield f"{name} has requires_grad=False; set that before the result is computed from it"
    elif maker:
        advice = "ask for the gradient of its operand"
        yield f"no graph leads from the result to {name}, which {maker} made on the side; {advice}"
    else:
        yield f"no graph leads from the result to {name}"


def only_suspect(suspect: tuple[str, str]) -> Hints:
    op, part = suspect
    risks = {
        "kernels": "runs kernels that fxdebug can't see into",
        "values": "asserts on its operands' values",
        "indices": "asserts on its indices",
    }
    yield f"{op} {risks[part]}, and no other recorded op can have failed"


def classes_in_loss(classes: int) -> Hints:
    yield (
        "the model's forward pass had gone well, and the loss has a cross_entropy or nll_loss, which asserts"
        f" that each label is from 0 to {classes - 1}"
    )


def unusable_rates(rates: list[tuple[str, str]]) -> Hints:
    for kind, value in rates:
        if kind == "complex":
            yield (
                f"the learning rate is complex, {value}, as a negative number to a fractional power is;"
                " look at the schedule that sets it, which may have run past its last step"
            )
        elif kind == "string":
            yield f"the learning rate is the string {value!r}; convert it with float()"
        else:
            yield "the learning rate is None; look at the code that sets it"


def misfit(found: Misfit) -> Hints:
    lead = {"shape": "of shape ", "dtype": "", "device": "on "}[found["trait"]]
    yield (
        f"{found['weight'] or 'a weight'} is {lead}{found['own']}, but its {found['state']} is {lead}{found['held']}:"
        " the weight was changed after that state was made, or the state was loaded from another model"
    )


def output_flag(flag: str) -> Hints:
    state = f"held {flag}, as a mask may" if flag else "was finite"
    yield f"the model's output {state}, so this began after it, in the code that computes the loss"


def gradient_in_loss(found: tuple[str, bool]) -> Hints:
    node, was_bad_on_arrival = found
    how = "was already non-finite on reaching" if was_bad_on_arrival else "first went non-finite in"
    yield f"the gradient {how} {node}"


def input_is_unchecked(_: bool) -> Hints:
    yield "this input was computed by code that isn't checked, and was already bad when it came in"


def bad_variables(variables: list[BadVariable]) -> Hints:
    for variable in variables:
        name, flag, place = variable["name"], variable["flag"], variable["place"]
        hint = f"the variable {name} holds {flag} at {sizes(place)}" if place else f"the variable {name} is {flag}"
        if variable["autograd_node"]:
            hint += f", from {variable['autograd_node']}"
        if variable["sample"] is not None:
            hint += f"; {_sample(variable['sample'])}"
        yield hint


def finite_after_call(calls: tuple[int, int]) -> Hints:
    finite, failed = calls
    yield (
        f"the gradients of step {finite} were finite, so this parameter went bad between steps {finite} and"
        f" {failed}: look at the code that updates it, or at a checkpoint that was loaded in between"
    )


def finite_after_update(step: int) -> Hints:
    yield (
        f"the gradients and the optimiser's update of step {step} were finite, so this parameter went bad"
        f" between steps {step} and {step + 1}: look at code that changes it by hand, or at a"
        " checkpoint that was loaded in between"
    )


def is_incurable(_: bool) -> Hints:
    yield "no loss scale cures this, so GradScaler skips each such step, and keeps lowering its scale"


def bad_index_from(found: tuple[int, Sample]) -> Hints:
    index, sample = found
    yield f"the {index} came in with the data: {_sample(sample)}"


def bad_value_from(found: tuple[str, list[int], Sample]) -> Hints:
    flag, place, sample = found
    yield f"the {flag} at {sizes(place)} came in with the data: {_sample(sample)}"


def outlier(found: tuple[OutlierFacts, int | None]) -> Hints:
    facts, step = found
    hint = f"{facts['name']} held {rough(facts['value'])}"
    if facts["place"]:
        hint += f" at {sizes(facts['place'])}"
    if facts["usual"] is None:
        hint += f", though half of its values are within {rough(facts['median'])}"
    else:
        hint += f", though it had stayed within {rough(facts['usual'])}"
    if facts["sample"] is not None:
        hint += f"; {_sample(facts['sample'])}"
    yield hint if step is None else f"in step {step:,}, {hint}"


def lost_peer(_: bool) -> Hints:
    yield "this rank was waiting for another, which has ended or never came, so the cause lies with that one"


def _sample(sample: Sample) -> str:
    """`row 3 of the batch is sample 417 of the data set`, or no more than is certain."""
    if "among" in sample:
        indices = ", ".join(sample["among"])
        if sample["batch_size"] > len(sample["among"]):
            indices += ", …"
        return f"the batch was made from samples {indices} of the data set, which its collate_fn may have reordered"
    name = f"sample {sample['index']} of the data set"
    if "index_in_subset" in sample:
        name += f", which is item {sample['index_in_subset']} of its Subset"
    if sample["found_by"] == "row":
        return f"row {sample['row']} of the batch is {name}"
    return f"the batch is {name}" if sample["found_by"] == "size" else f"that value is in {name}"


# Each rule is named for its key in `Circumstances`. The hints come in this order.
_RULES: dict[str, Callable[[Any], Hints]] = {
    rule.__name__: rule
    for rule in (
        follows_from, failed_outside, failed_in_history, was_received, latest_call, unreached, only_suspect,
        classes_in_loss, unusable_rates, misfit, output_flag, gradient_in_loss, input_is_unchecked, bad_variables,
        finite_after_call, finite_after_update, is_incurable, bad_index_from, bad_value_from, outlier,
        lost_peer,
    )
}  # fmt: skip
