"""Explaining a failure in a loss that nothing recorded, from what is left: autograd's graph and the caller's frame."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture import specs
from fxdebug.capture.batches import samples_in
from fxdebug.capture.tape import OUTSIDE, Op, Taint, Value
from fxdebug.job.job import latest_step
from fxdebug.job.sample_names import find_sample
from fxdebug.reporting.converted_data import array_like
from fxdebug.schema.circumstances import BadVariable
from fxdebug.schema.wording import flag_name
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
        blame.circumstances["output_flag"] = flag_name(flags[0]) if flags else ""
    if blame.kind == "nonfinite" and (name := blame.facts.get("autograd_node")):
        blame.circumstances["gradient_in_loss"] = name, bool(blame.facts.get("on_arrival"))
    if blame.kind == "nonfinite" or tape.readable:
        node.inputs = add_bad_variables(blame, surroundings)
        _add_bad_array(blame, surroundings)


def add_stand_in(blame: Blame) -> None:
    """Let the line that called `backward` stand for the loss of a training step whose tape ends with the model."""
    if blame.tape.output is not None and not any(node.spec is specs.BACKWARD for node in blame.sequel):
        blame.sequel.insert(0, Op(specs.BACKWARD, blame.tape.root, list(latest_step().backward_line)))


def suspect_labels(blame: Blame, nodes: Iterable[Any]) -> None:
    """After a device-side assert, look among the loss's autograd nodes for one that asserts on its labels."""
    for node in nodes:
        if node.name().startswith("NllLoss") and node.next_functions[0][0] is not None:
            shape = compat.gradient_shape(*node.next_functions[0])
            blame.is_in_unrecorded_loss = True
            blame.circumstances["classes_in_loss"] = shape[min(1, len(shape) - 1)]
            return


def add_bad_variables(blame: Blame, surroundings: Surroundings) -> list[Value]:
    """Note the caller's non-finite tensors, and return them. Those that were computed from others come last."""
    named = {id(tensor): (name, tensor) for name, tensor in surroundings.tensors()}
    found = [(name, tensor) for name, tensor in named.values() if not isinstance(tensor, nn.Parameter)]
    bad = screen.read_nonfinite([tensor for _, tensor in found])
    values = []
    for index in sorted(bad, key=lambda at: compat.gradient_slot(found[at][1]) or (-1, 0))[:_MAX_SUSPECTS]:
        name, tensor = found[index]
        value = Value(tensor, OUTSIDE)
        value.variable = name
        value.taint = Taint(bad[index], screen.is_infinite_throughout(tensor, bad[index]))
        values.append(value)
        blame.circumstances.setdefault("bad_variables", []).append(_describe(name, tensor, flag_name(bad[index].flag)))
    return values


def _add_bad_array(blame: Blame, surroundings: Surroundings) -> None:
    """Put first a NumPy array that is bad just where the gradient is."""
    name, number = array_like(blame.bad_values, surroundings)
    if name and blame.bad_values is not None:
        place, flag = list(blame.bad_values.coordinates[0]), flag_name(screen.Bounds(number, number).flag)
        array = BadVariable(name=name, flag=flag, place=place, autograd_node="", sample=None)
        blame.circumstances.setdefault("bad_variables", []).insert(0, array)


def _describe(name: str, tensor: Tensor, flag: str) -> BadVariable:
    bad = reading.bad_values(tensor)
    place = bad.coordinates[0] if bad and bad.coordinates else ()
    variable = BadVariable(name=name, flag=flag, place=list(place), autograd_node="", sample=None)
    if tensor.grad_fn is not None:
        variable["autograd_node"] = tensor.grad_fn.name()
    else:
        value = reading.value_at(tensor, place) if place else math.nan
        variable["sample"] = find_sample(samples_in(tensor), tensor.shape, place, value)
    return variable
