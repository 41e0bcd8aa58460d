"""With `lint=True`, the graph's own lints, for a model's first recorded call with gradients and its first without."""

import copy
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from fxdebug import compat
from fxdebug.capture import stacks
from fxdebug.capture.tape import Tape, Value
from fxdebug.files import shareable_path
from fxdebug.job.observer import Observer, ReturnedCall
from fxdebug.job.optimiser import updates_any
from fxdebug.job.torch_optimisers import all_optimisers
from fxdebug.lint.findings import stack_of
from fxdebug.lint.inspector import MAX_MODELS
from fxdebug.lint.lint_lines import LintLines
from fxdebug.safety.weak import WeakTable
from fxdebug.schema.data import Frame, Lint


class GraphLints(Observer):
    _models = 0

    def __init__(self) -> None:
        self._lines = LintLines()
        self._linted: WeakTable[object, set[bool]] = WeakTable()  # the grad modes in which each model has been

    def call_ended(self, call: ReturnedCall) -> None:
        check, tape, excerpt = call.check, call.tape, call.excerpt
        if not check.options.lint:
            return
        if excerpt is not None:  # the code around the call computes much for nothing, such as metrics
            if self._is_first(call.model):
                self._lint(excerpt.as_tape(), excerpt.arguments, is_in_a_program=tape.is_of_a_program)
        elif call.first_op is None and not check.failed:
            calls_models = tape.main is None and bool(tape.trees)  # a function, whose models have had their turn
            if not calls_models and self._is_first(tape.main.root() if tape.main else check.model):
                self._lint(copy.copy(tape), {}, is_in_a_program=False)

    def _is_first(self, owner: object) -> bool:
        if owner not in self._linted:
            self._models += 1
            self._linted[owner] = set() if self._models <= MAX_MODELS else {False, True}
        is_first = torch.is_grad_enabled() not in self._linted[owner]
        self._linted[owner].add(torch.is_grad_enabled())
        return is_first

    def _lint(self, tape: Tape, arguments: dict[Value, Any], *, is_in_a_program: bool) -> None:
        """In a training job another call may yet give a weight its gradient, so lint/rules/cuts.py speaks of those."""
        if tape.broken or tape.is_partial:
            return
        with compat.no_torch_function():
            found = list(_lints(tape, arguments))
            is_about_weights = any(lint.kind == "no-gradient" for lint, _, _ in found)
            is_training = is_about_weights and (is_in_a_program or _has_an_optimiser(tape))
        for lint, stack, cause in found:
            if lint.kind != "no-gradient" or not is_training:
                self._lines.tell(lint.kind, stack, lint.message, cause)


def _has_an_optimiser(tape: Tape) -> bool:
    weights = set(map(id, tape.weights()))
    return any(updates_any(optimiser, weights) for optimiser in all_optimisers())


def _lints(tape: Tape, arguments: dict[Value, Any]) -> Iterator[tuple[Lint, tuple[Frame, ...], Hashable]]:
    """The lints in the user's own code, each with its lines and with what tells it from others there."""
    from fxdebug.analysis.graph import Graph
    from fxdebug.analysis.lints import find_lints
    from fxdebug.blame.build import Builder
    from fxdebug.blame.variables import is_written_out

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
    inner = {builder.names[op] for op in tape.ops if not is_written_out(op)}
    for lint in find_lints(Graph(dataclasses.replace(run, nodes=tuple(nodes.values())))):
        node, is_a_weight = nodes[lint.node], lint.kind == "no-gradient"
        cause = nodes[lint.related[0]] if is_a_weight and lint.related else node
        if cause.stack and cause.stack[-1].file in own and inner.isdisjoint((lint.node, *lint.related)):
            yield lint, cause.stack, (lint.related or node.target.partition(".")[0]) if is_a_weight else lint.message
