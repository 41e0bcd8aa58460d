"""The graph's own lints, for a model's first recorded call with gradients and its first without."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture import specs, stacks
from fxdebug.capture.modules import tree_of
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.job.model import Check
from fxdebug.job.optimiser import all_optimisers, parameters_of
from fxdebug.lint import first_steps
from fxdebug.lint.findings import Finding, memory_of, memory_under, spelled, stack_of, tell
from fxdebug.safety import faults
from fxdebug.tensors.containers import find_arguments, outputs_of


def lint_tape(check: Check, tape: Tape) -> None:
    """For a checked call that has returned. If it is a function that calls models, those have had their turn."""
    with faults.contained("lint this call"), compat.no_torch_function():
        owner = tape.main.root() if tape.main else check.ledger
        if (tape.main or not tape.trees) and _is_first(owner, check):
            _lint(check, owner, copy.copy(tape), {}, False)


class Excerpt:
    """A model's call on a tape that holds more. The code around it computes much for nothing, such as metrics."""

    @classmethod
    def begin(
        cls, check: Check, recorder: Recorder, model: nn.Module | None, args: Any, kwargs: Any
    ) -> "Excerpt | None":
        with faults.contained("lint this call"), compat.no_torch_function():
            if (
                model is not None
                and recorder.tape.main is None
                and tree_of(model).has_weights
                and _is_first(model, check)
            ):
                return cls(check, recorder, model, args, kwargs)
        return None

    def __init__(self, check: Check, recorder: Recorder, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._check, self._recorder, self._model = check, recorder, model
        self._arguments = {recorder.value_of(found.tensor): found for found in find_arguments(args, kwargs)}
        self._first_op, self._first_scope = len(recorder.tape.ops), len(recorder.tape.scopes)

    def end(self, result: Any) -> None:
        with faults.contained("lint this call"), compat.no_torch_function():
            tape, tree = copy.copy(self._recorder.tape), tree_of(self._model)
            tape.output = Op(specs.OUTPUT, tape.root, [])
            tape.output.inputs = list(map(self._recorder.value_of, outputs_of(result)))
            tape.ops, tape.scopes = tape.ops[self._first_op :], tape.scopes[self._first_scope :]
            tape.main, tape.signature, tape.is_of_a_program = tree, tree.signature, False
            tape.caller = tape.scopes[-1].stack
            used = dict.fromkeys(value for op in (*tape.ops, tape.output) for value in op.inputs)
            tape.outsiders, tape.inputs = [value for value in used if value.op == OUTSIDE], []
            for value, (path, tensor, _) in self._arguments.items():
                if value not in used and not value.kept:
                    tape.inputs.append(twin := Value(tensor, OUTSIDE))
                    twin.path = path
            _lint(self._check, self._model, tape, self._arguments, self._recorder.tape.is_of_a_program)


def _is_first(owner: object, check: Check) -> bool:
    calls, has_grad = memory_under(owner, check).calls, torch.is_grad_enabled()
    is_first = has_grad not in calls
    calls.add(has_grad)
    return is_first


def _lint(check: Check, owner: object, tape: Tape, arguments: dict[Value, Any], is_of_a_program: bool) -> None:
    """A weight may get its gradient in another call, so in a training job that finding waits for the first steps."""
    if tape.broken or tape.is_partial:
        return
    found, weights = list(_findings(tape, arguments)), set(map(id, tape.weights()))
    waits = any(weight is not None for _, weight, _ in found) and (
        is_of_a_program
        or any(id(weight) in weights for optimiser in all_optimisers() for weight in parameters_of(optimiser))
    )
    for finding, weight, is_frozen in found:
        if weight is None or not waits:
            tell([finding], [memory_of(owner), memory_of(check.ledger.incidents)])
        elif not is_frozen and (window := first_steps.join([memory_of(owner)])) is not None:
            window.updates.starved[weight] = finding


def _findings(tape: Tape, arguments: dict[Value, Any]) -> Iterator[tuple[Finding, Tensor | None, bool]]:
    """Those in the user's own code, each with the weight that it is about, and whether `no_grad` freezes that."""
    from fxdebug.analysis.graph import Graph
    from fxdebug.analysis.lints import find_lints
    from fxdebug.blame.build import Builder
    from fxdebug.blame.variables import is_written_out
    from fxdebug.capture.source import shareable_path

    tape.readable = False  # so that none of the run's values is screened before its time
    builder = Builder(tape, None, {}, {})
    run, inputs = builder.build(""), {builder.names.get(value) for value in arguments}
    nodes = {
        n.name: dataclasses.replace(n, kind="input", op="placeholder") if n.name in inputs else n for n in run.nodes
    }
    places = [
        *tape.caller,
        *(place for op in tape.ops for place in stack_of(tape, op)),
        *filter(None, [tape.signature]),
    ]
    own = {shareable_path(file) for file in {code.co_filename for code, _ in places} if stacks.is_own_script(file)}
    weights = {builder.paths.of_parameter(id(weight)): weight for weight in tape.weights()}
    inner = {builder.names[op] for op in tape.ops if not is_written_out(op)}
    for lint in find_lints(Graph(dataclasses.replace(run, nodes=tuple(nodes.values())))):
        node, is_a_weight = nodes[lint.node], lint.kind == "no-gradient"
        cause = nodes[lint.related[0]] if is_a_weight and lint.related else node
        if cause.stack and cause.stack[-1].file in own and inner.isdisjoint((lint.node, *lint.related)):
            key = lint.related or node.target.partition(".")[0] if is_a_weight else lint.message
            weight = weights.get(node.target) if is_a_weight else None
            yield Finding(lint.kind, spelled(cause.stack), lint.message, key), weight, "no_grad" in lint.message
