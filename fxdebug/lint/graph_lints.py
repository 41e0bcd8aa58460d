"""The graph's own lints, for a model's first recorded call with gradients and its first without."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxdebug.capture import stacks
from fxdebug.capture.tape import Tape, Value
from fxdebug.job.check import Check
from fxdebug.job.observer import ReturnedCall, Update
from fxdebug.job.optimiser import updates_any
from fxdebug.job.torch_optimisers import all_optimisers, parameters_of
from fxdebug.lint.findings import Finding, spelled, stack_of, tell
from fxdebug.lint.first_steps import PATIENCE, FirstSteps, Lint
from fxdebug.safety.weak import WeakTable


class GraphLints(Lint):
    def __init__(self, first_steps: FirstSteps) -> None:
        super().__init__(first_steps)
        # The weights that a first call gave no gradient. In a training job, another call may yet give them one.
        self._waiting: WeakTable[Tensor, Finding] = WeakTable()

    def call_ended(self, call: ReturnedCall) -> None:
        check, tape, excerpt = call.check, call.tape, call.excerpt
        if excerpt is not None:  # the code around the call computes much for nothing, such as metrics
            if self._is_first(call.model, check):
                self._lint(check, call.model, excerpt.as_tape(), excerpt.arguments, excerpt.whole.is_of_a_program)
        elif tape is not None and not check.failed:
            owner = tape.main.root() if tape.main else check.model
            calls_models = tape.main is None and bool(tape.trees)  # a function, whose models have had their turn
            if not calls_models and self._is_first(owner, check):
                self._lint(check, owner, copy.copy(tape), {}, False)

    def update_ended(self, update: Update) -> None:
        is_patience_over = self.first_steps.steps[update.optimiser] >= PATIENCE
        for weight in parameters_of(update.optimiser):
            if weight.grad is not None or weight in self.first_steps.last_reached:
                self._waiting.pop(weight)
            elif is_patience_over and weight.requires_grad and (finding := self._waiting.pop(weight)) is not None:
                self.first_steps.tell([finding])

    def _is_first(self, owner: object, check: Check) -> bool:
        calls = self.first_steps.memories.of_model(owner, check).calls
        is_first = torch.is_grad_enabled() not in calls
        calls.add(torch.is_grad_enabled())
        return is_first

    def _lint(self, check: Check, owner: object, tape: Tape, arguments: dict[Value, Any], in_a_program: bool) -> None:
        if tape.broken or tape.is_partial:
            return
        found = list(_findings(tape, arguments))
        is_about_weights = any(weight is not None for _, weight, _ in found)
        is_training = is_about_weights and (in_a_program or _has_an_optimiser(tape))
        memory = self.first_steps.memories.of_model(owner, check)
        for finding, weight, is_frozen in found:
            if weight is None or not is_training:
                tell([finding], [memory, self.first_steps.memories.of_check(check)])
            elif not is_frozen and self.first_steps.join([memory]):
                self._waiting[weight] = finding


def _has_an_optimiser(tape: Tape) -> bool:
    weights = set(map(id, tape.weights()))
    return any(updates_any(optimiser, weights) for optimiser in all_optimisers())


def _findings(tape: Tape, arguments: dict[Value, Any]) -> Iterator[tuple[Finding, Tensor | None, bool]]:
    """The findings in the user's own code, each with its weight, if any, and whether `no_grad` freezes that."""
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
            key = (lint.related or node.target.partition(".")[0]) if is_a_weight else lint.message
            weight = weights.get(node.target) if is_a_weight else None
            yield Finding(lint.kind, spelled(cause.stack), lint.message, key), weight, "no_grad" in lint.message
