"""The state of each weight in an inspected step, as a mistake's report lists it."""

from collections.abc import Sequence

from torch import Tensor

from fxdebug.capture.tape import Value
from fxdebug.lint.cases import Scene
from fxdebug.lint.findings import Finding
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.lint.weights import Watched
from fxdebug.schema.data import Weight, WeightState
from fxdebug.schema.facts import as_fact


def scene_of(step: InspectedStep, shown: Pass, findings: Sequence[Finding]) -> Scene:
    """One pass of the step, with the weights of its models and of its optimiser."""
    values = {id(value.tensor()): value for value in (*shown.tape.outsiders, *shown.tape.inputs)}
    weights = {key: named.weight for key, named in step.names.by_id.items()}
    weights |= {id(weight): weight for weight in step.held}
    step.weights.measure(weight for weight in weights.values() if step.weights[weight].norm is None)
    starved = {watched for finding in findings for watched in finding.starved}
    rows: list[Weight] = []
    on_the_tape: dict[str, Value] = {}
    for key, weight in weights.items():
        name, watched, value = step.names.of(weight), step.weights[weight], values.get(key)
        state = _state(weight, watched, is_used=value in shown.behind_the_loss or watched in starved)
        grad_norm = watched.arrived if watched.arrived and not watched.grad_norm else watched.grad_norm  # if cleared
        rows.append(Weight(name, state, "", as_fact(watched.norm), as_fact(grad_norm), as_fact(watched.update_norm)))
        if value is not None and key in step.names.by_id:
            on_the_tape[name] = value
            if step.names.by_id[key].holding != "registered":
                value.state_path = name
    return Scene(shown.check, shown.tape, shown.losses, rows, on_the_tape)


def _state(weight: Tensor, watched: Watched, *, is_used: bool) -> WeightState:
    if not weight.requires_grad:
        return "frozen"
    if not (watched.grad_norm or watched.arrived):
        return "cut_off" if is_used else "unused"
    if not watched.is_held:
        return "learning" if watched.has_moved else "outside"
    is_stuck = not watched.has_moved or watched.moved < watched.pushed / 5
    return "stuck" if is_stuck and watched.update_norm is not None else "learning"
