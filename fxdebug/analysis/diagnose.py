"""Add operands, hints, related nodes and lints to a run."""

import dataclasses
from collections import defaultdict

from fxdebug.analysis.finding import Finding, Table
from fxdebug.analysis.graph import Graph, Vertex
from fxdebug.analysis.hints import broadcasting, products, views
from fxdebug.schema.data import Failure, Operand, Run

_MAX_RELATED = 5

_SHAPES: Table = [*products.RULES, *broadcasting.RULES, *views.RULES]


def diagnose(run: Run) -> Run:
    """The run with whatever its recorded facts prove."""
    graph, failure = Graph(run), run.failure
    if failure and (red := graph.by_name.get(failure.node or "")):
        failure = _explained(red, failure)
    return dataclasses.replace(run, failure=failure)


def _explained(red: Vertex, failure: Failure) -> Failure:
    findings = [
        finding
        for functions, rule in _rules(red, failure)
        if functions is None or red.function in functions
        for finding in rule(red, failure)
    ]
    hints = [*failure.hints, *(finding.hint for finding in findings if finding.hint)]
    related = [*failure.related, *(vertex.node.name for finding in findings for vertex in finding.related)]
    return dataclasses.replace(
        failure,
        operands=_operands(red, findings),
        hints=tuple(dict.fromkeys(hints)),
        related=tuple(name for name in dict.fromkeys(related) if name != failure.node)[:_MAX_RELATED],
    )


def _rules(red: Vertex, failure: Failure) -> Table:
    return _SHAPES if (failure.kind, failure.phase) == ("exception", "forward") else []


def _operands(red: Vertex, findings: list[Finding]) -> tuple[Operand, ...]:
    dims: dict[Vertex, set[int]] = defaultdict(set)
    for axis in (axis for finding in findings for axis in finding.axes):
        dims[axis.tensor].add(axis.dim)
    roles: dict[Vertex, str] = {}
    for role, tensor in [*red.roles(), *(("input", operand) for operand in red.operands)]:
        # A marker's keywords are the user's variables, which the tensor's own name shows already.
        roles.setdefault(tensor, "input" if role == tensor.node.label and red.node.kind == "marker" else role)
    return tuple(Operand(role, v.node.name, tuple(sorted(dims[v]))) for v, role in roles.items())
