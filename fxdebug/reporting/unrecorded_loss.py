"""Explaining a failure in a loss that nothing recorded, from what is left: autograd's graph and the caller's frame."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture import specs
from fxdebug.capture.batches import samples_in
from fxdebug.capture.tape import OUTSIDE, Op, Taint, Value
from fxdebug.job.sample_names import name_sample
from fxdebug.job.step import latest_step
from fxdebug.schema.wording import flag_name, sizes
from fxdebug.tensors import reading, screen

_MAX_SUSPECTS = 4


def explain(blame: Blame, surroundings: Surroundings) -> None:
    """Move the blame from the model's output to a node for the loss, at the line that called `backward`."""
    tape = blame.tape
    node = Op(specs.BACKWARD, tape.root, surroundings.stack())
    blame.red, blame.sequel = node, [*blame.sequel, node]
    blame.path = [stop for stop in blame.path if stop is not tape.output]
    if tape.output is not None and blame.kind == "nonfinite":
        flags = [value.taint.bounds.flag for value in tape.output.inputs if isinstance(value.taint, Taint)]
        state = f"held {flag_name(flags[0])}, as a mask may" if flags else "was finite"
        blame.hints.append(f"the model's output {state}, so this began after it, in the code that computes the loss")
    if blame.kind == "nonfinite" and (name := blame.facts.get("autograd_node")):
        how = "was already non-finite on reaching" if blame.facts.get("on_arrival") else "first went non-finite in"
        blame.hints.append(f"the gradient {how} {name}")
    if blame.kind == "nonfinite" or tape.readable:
        node.inputs = list(suspects(blame, surroundings))


def stand_in(blame: Blame) -> None:
    """Let the line that called `backward` stand for the loss of a training step whose tape ends with the model."""
    if blame.tape.output is not None and not any(node.spec is specs.BACKWARD for node in blame.sequel):
        blame.sequel.insert(0, Op(specs.BACKWARD, blame.tape.root, list(latest_step().backward_line)))


def suspect_labels(blame: Blame, nodes: Iterable[Any]) -> None:
    """After an assert. These are the autograd nodes of the loss, whose labels were only ever on the device."""
    for node in nodes:
        if node.name().startswith("NllLoss") and node.next_functions[0][0] is not None:
            shape = compat.gradient_shape(*node.next_functions[0])
            classes, blame.is_in_the_loss = shape[min(1, len(shape) - 1)], True
            blame.hints.append(
                f"the model's forward pass had gone well, and the loss has a cross_entropy or nll_loss, which asserts"
                f" that each label is from 0 to {classes - 1}"
            )
            return


def suspects(blame: Blame, surroundings: Surroundings) -> Iterator[Value]:
    """The caller's non-finite tensors, each with a hint. Those that were computed from others come last."""
    named = {id(tensor): (name, tensor) for name, tensor in surroundings.tensors()}
    found = [(name, tensor) for name, tensor in named.values() if not isinstance(tensor, nn.Parameter)]
    bad = screen.read_nonfinite([tensor for _, tensor in found])
    for index in sorted(bad, key=lambda at: compat.gradient_slot(found[at][1]) or (-1, 0))[:_MAX_SUSPECTS]:
        (name, tensor), bounds = found[index], bad[index]
        value = Value(tensor, OUTSIDE)
        value.variable, value.taint = name, Taint(bounds, screen.is_infinite_throughout(tensor, bounds))
        blame.hints.append(_describe(name, tensor, flag_name(bounds.flag)))
        yield value


def _describe(name: str, tensor: Tensor, flag: str) -> str:
    bad = reading.bad_values(tensor)
    place = bad.coordinates[0] if bad and bad.coordinates else ()
    text = f"the variable {name} holds {flag} at {sizes(place)}" if place else f"the variable {name} is {flag}"
    if tensor.grad_fn is not None:
        return f"{text}, from {tensor.grad_fn.name()}"
    value = reading.value_at(tensor, place) if place else math.nan
    sample = name_sample(samples_in(tensor), tensor.shape, place, value)
    return text + f"; {sample}" * bool(sample)
