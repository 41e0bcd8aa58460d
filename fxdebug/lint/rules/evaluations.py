"""Telling whether a call in train mode without gradients was an evaluation, from what became of its results."""

from collections.abc import Sequence

from fxdebug.blame.graph_cuts import ancestors_on, descendants_on
from fxdebug.capture.tape import Op, Tape, Value
from fxdebug.lint.findings import Finding, at, found_at, is_in_a_model, layer_of, stack_of
from fxdebug.schema import ops

_COMPARISONS = ops.LOSSES | ops.words("eq ne sub")
_SPREADS = ops.words("std var std_mean var_mean")
_CONSTANTS = ops.words("zeros ones full zeros_like ones_like full_like")


def evaluation_in_train_mode(tape: Tape, call: Sequence[Op], model: str) -> Finding | None:
    """The finding, if train mode has changed this call's results and they were then held against labels."""
    first_of_each = {_effect(op): op for op in reversed(call) if is_of_train_mode(op)}
    comparison = _comparison(tape, call) if first_of_each and not tape.broken else None
    if comparison is None:
        return None
    layers = sorted(first_of_each.values(), key=call.index)
    effects = " and ".join(f"{layer_of(op)} {_effect(op)}" for op in layers)
    finding = found_at(tape, layers[0], "evaluated-in-train", model=model, effects=effects)
    finding.names["where"] = at(stack_of(tape, comparison))
    finding.related = [*layers, comparison]
    return finding


def is_of_train_mode(op: Op) -> bool:
    """Whether it is a dropout that drops, or a norm that writes its statistics."""
    if op.spec.name == "batch_norm":
        return bool(op.keyword("training")) and op.argument(1, "running_mean") is not None
    return op.spec.name in ops.DROPOUTS and bool(op.keyword("training") and op.keyword("p"))


def _effect(op: Op) -> str:
    return "writes these batches into its running statistics" if op.spec.name == "batch_norm" else "drops units"


def _comparison(tape: Tape, call: Sequence[Op]) -> Op | None:
    """The op that holds the call's results against labels, or that picks a class for each sample of a data set.

    There is none if that input or those results are trained on, or if the results are several draws for one input.
    """
    given = argument_of(call)
    if given is None or any(value.requires_grad and not value.is_parameter for value in descendants_on(tape, given)):
        return None
    if any(given in op.inputs and is_in_a_model(op) for op in set(tape.ops) - set(call)):
        return None
    results = {given}
    for op in call:
        if not results.isdisjoint(op.inputs):
            results.update(op.outputs)
    results.remove(given)
    users = []
    for op in tape.ops[tape.ops.index(call[-1]) + 1 :]:
        if not results.isdisjoint(op.inputs):
            users.append(op)
            results.update(op.outputs)
    if any(is_in_a_model(op) or op.spec.name in _SPREADS for op in users):
        return None
    if any(not value.shape for value in results):
        return next((op for op in users if _holds_against_labels(tape, op, results, given)), None)
    is_loaded = any(value.samples is not None for value in ancestors_on(tape, [given]))
    return next((op for op in users if is_loaded and op.spec.name in ("argmax", "max")), None)


def _holds_against_labels(tape: Tape, op: Op, results: set[Value], given: Value) -> bool:
    labels = [value for value in op.inputs if value not in results and value.shape]
    if op.spec.name not in _COMPARISONS or all(tape.function_of(value) in _CONSTANTS for value in labels):
        return False
    is_of_each_sample = all(value.shape[:1] == given.shape[:1] for value in op.inputs)
    return op.spec.name != "sub" or is_of_each_sample


def argument_of(call: Sequence[Op]) -> Value | None:
    """The first tensor that the call takes from outside, and that is none of the model's own."""
    made = {value for op in call for value in op.outputs}
    taken = (value for op in call for value in op.inputs if value not in made)
    return next((value for value in taken if value.shape and not value.is_parameter and value.owner is None), None)
