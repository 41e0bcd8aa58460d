"""The weights that a failure has to do with. One step of a program may train several models that share nothing."""

from collections.abc import Sequence

from torch import Tensor

from fxdebug.blame.blame import Blame
from fxdebug.capture.backward.hooks import leaves_behind
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value, ancestors_of, weights_of


def weights_behind(blame: Blame) -> list[Tensor]:
    """For a NaN in a block or a program, the weights that led to it. Otherwise all of its tape, and of its update."""
    if blame.kind == "nonfinite" and blame.tape.is_block:
        if blame.gradients:
            return _led_to(blame.tape, list(blame.gradients))
        if blame.bad_results:
            return [weight for tape, values in blame.bad_results for weight in _led_to(tape, values)]
    updated = blame.red.inputs if blame.phase == "update" and isinstance(blame.red, Op) else []
    return [*blame.tape.weights(), *(weight for value in updated if (weight := value.tensor()) is not None)]


def _led_to(tape: Tape, ends: Sequence[Value]) -> list[Tensor]:
    values = list(ancestors_of(ends, tape.inputs_of))
    scopes = {tape.ops[value.op].scope for value in values if value.op != OUTSIDE}
    trees = {scope.site.tree for scope in scopes if scope.site is not None}
    outsiders = [value for value in values if value.op == OUTSIDE]
    found = weights_of([model for tree in trees if (model := tree.root()) is not None], outsiders)
    for value in outsiders:  # such as a result from before the latest backward pass
        if value.gradient_slot and (tensor := value.tensor()) is not None:
            found += leaves_behind(tensor)
    return found
