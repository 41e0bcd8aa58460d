"""The tensors behind a loss that were made anew from a model's result, by a way that no tape records."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from fxdebug.blame.graph_cuts import is_from_python, is_literal
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.lint.steps import Pass
from fxdebug.schema import ops

_TO_NUMBERS = ops.TO_NUMPY | ops.words("item tolist float")


class Rebuilt(NamedTuple):
    source: Value
    op: Op  # that takes the source out to Python, or else that made it
    made: Value


def rebuilt_tensors(one: Pass) -> Iterator[Rebuilt]:
    """Each result that leaves the graph, with a tensor that is new after that and may hold its numbers.

    Where some layer does get a gradient, the two must be of one size, since much is taken out only to be logged.
    """
    tape = one.tape
    born = _new_tensors(one)
    if not born:
        return
    has_a_layer = any(op.scope is not tape.root or op.spec.name in ops.WITH_WEIGHTS for op in _with_weights(one))
    ways_out = _ways_out(tape)
    sizes: Counter[Hashable] = Counter()  # of all that each line takes out, which may be row by row
    for _, op, source in ways_out:
        sizes[tuple(op.stack)] += math.prod(source.shape)
    for at, op, source in ways_out:
        later = [value for value, birth in born.items() if birth > at]
        if has_a_layer:
            later = [value for value in later if _may_be_a_copy(op, source, value, sizes[tuple(op.stack)])]
        elif op.spec.role != "read":
            later = [value for value in later if value.op == OUTSIDE]
        if later:
            yield Rebuilt(source, op, min(later, key=lambda value: (not value.requires_grad, born[value])))


def _with_weights(one: Pass) -> Iterator[Op]:
    for op in one.ops():
        if op.spec.is_folded or any(value.is_parameter and value.requires_grad for value in op.inputs):
            yield op


def _new_tensors(one: Pass) -> dict[Value, int]:
    """The floating tensors behind the loss that come from Python or are new leaves, each with its place on the tape."""
    tape = one.tape
    first_uses = {value: at for at, op in reversed(list(enumerate(tape.ops))) for value in op.inputs}
    found = {}
    for value in one.behind_the_loss:
        is_from_numbers = is_from_python(tape, value) and not is_literal(tape.op_of(value))
        if value.is_floating and (is_from_numbers or value in one.new_leaves):
            found[value] = first_uses.get(value, len(tape.ops)) if value.op == OUTSIDE else value.op
    return found


def _ways_out(tape: Tape) -> list[tuple[int, Op, Value]]:
    """The results that no op uses, and after them those that are read as numbers, each with its place and op."""
    used = {value for op in tape.ops for value in op.inputs}
    unused, reads = [], []
    for at, op in enumerate(tape.ops):
        if op.spec.role == "read" and op.spec.name in _TO_NUMBERS and op.inputs:
            reads.append((at, op, op.inputs[0]))
        elif len(op.outputs) == 1 and op.outputs[0] not in used and op.outputs[0].is_floating:
            unused.append((at, op, op.outputs[0]))
    return unused + reads


def _may_be_a_copy(op: Op, source: Value, made: Value, read_by_its_line: int) -> bool:
    if op.spec.role != "read":  # as by `Variable(result)` or `nn.Parameter(result)`
        return made.op == OUTSIDE and made.requires_grad and made.shape == source.shape
    is_an_old_constant = made.op == OUTSIDE and not made.shape and not made.requires_grad
    return not is_an_old_constant and math.prod(made.shape) in (math.prod(source.shape), read_by_its_line)
