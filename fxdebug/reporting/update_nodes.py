"""The nodes that stand for an optimiser's step and for the clipping before it, whose ops are never recorded."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture.specs import Spec
from fxdebug.capture.tape import OUTSIDE, Op, RawStack, Tape, Value

MAX_SHOWN = 3  # weights


def step_node(tape: Tape, optimiser: Optimizer, weights: Sequence[Tensor]) -> Op:
    """A node for the step that is running, with these weights as its operands."""
    spec = Spec("step", f"{type(optimiser).__name__}.step", "call_method", is_update=True)
    return node_on(tape, spec, weights, Surroundings().stack())


def clip_node(tape: Tape, weights: Sequence[Tensor], stack: RawStack) -> Op:
    return node_on(tape, Spec("clip_grad_norm", "clip_grad_norm_", is_update=True), weights, stack)


def node_on(tape: Tape, spec: Spec, weights: Sequence[Tensor], stack: RawStack) -> Op:
    """A node that is not on the tape, with the first few of these weights as its operands."""
    known = {id(value.tensor()): value for value in tape.outsiders}
    node = Op(spec, tape.root, stack)
    for weight in weights[:MAX_SHOWN]:
        if (value := known.get(id(weight))) is None:
            value = Value(weight, OUTSIDE)
            value.is_parameter = True
        value.forget_screen()
        node.inputs.append(value)
    return node
