"""Add operands, hints, related nodes and lints to a run."""

import dataclasses
from collections import defaultdict

from fxdebug.analysis import memory, mistakes, trends
from fxdebug.analysis.conclusion import conclude
from fxdebug.analysis.finding import Finding, Rank, Rule, Table, apply
from fxdebug.analysis.graph import Graph, Vertex
from fxdebug.analysis.hints import (
    arithmetic,
    autograd,
    broadcasting,
    circumstances,
    compiling,
    degenerate,
    dtypes,
    gradients,
    indices,
    layers,
    losses,
    mismatches,
    odd_sizes,
    overflows,
    overwritten_tensors,
    products,
    python,
    rejected_operands,
    updates,
    values,
    views,
)
from fxdebug.analysis.lineage import line_of
from fxdebug.analysis.lints import find_lints
from fxdebug.schema.data import Failure, Node, Operand, Run

_MAX_RELATED = 5

_SHAPES: Table = [*products.RULES, *broadcasting.RULES, *views.RULES, *layers.RULES, *losses.RULES]
_RAISED: Table = [*values.RULES, *python.RULES, *dtypes.RULES, *rejected_operands.RULES, *autograd.FORWARD_RULES]
# For each kind and phase: the rules, and what names suspects where none of them finds any.
_RULES: dict[tuple[str, str], tuple[Table, Rule | None]] = {
    ("exception", "forward"): ([*_RAISED, *_SHAPES, *indices.RULES], python.suspects),
    ("exception", "backward"): ([*overwritten_tensors.RULES, *autograd.RULES, *dtypes.RULES], None),
    ("exception", "update"): ([], None),  # its hints need the live optimiser
    ("nonfinite", "forward"): ([*arithmetic.RULES, *overflows.RULES, *degenerate.RULES], degenerate.suspects),
    ("nonfinite", "backward"): (gradients.RULES, gradients.suspects),
    ("nonfinite", "update"): (updates.RULES, None),
    ("mismatch", "forward"): (mismatches.RULES, None),
    ("mismatch", "backward"): (mismatches.GRADIENT_RULES, None),
}


def diagnose(run: Run, *, has_every_op: bool = True) -> Run:
    """The run with whatever its recorded facts prove. Only a whole graph can show what went unused."""
    if run.mistake is not None:
        return mistakes.explain(run)
    graph, failure = Graph(run), run.failure
    if failure:
        run = _explained(run, failure, graph.by_name.get(failure.node or ""))
    is_cut_short = failure is not None and (failure.kind, failure.phase) == ("exception", "forward")
    lints = find_lints(graph) if has_every_op and not is_cut_short else ()
    run = dataclasses.replace(run, lints=lints, nodes=_with_probe_gradients(run.nodes))
    if run.circumstances and "memory" in run.circumstances:
        return memory.explain(run, run.circumstances["memory"])
    return run


def _with_probe_gradients(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """A probe has no autograd node: it hands on the very tensor that it got, and so shares its gradient."""
    done: dict[str, Node] = {}
    for node in nodes:
        source = done.get(node.inputs[0]) if node.kind == "probe" and node.inputs else None
        if source and len(source.gradients) == 1 and not node.gradients:
            done[node.name] = dataclasses.replace(node, gradients=source.gradients)
        else:
            done[node.name] = node
    return tuple(done.values())


def _explained(run: Run, failure: Failure, red: Vertex | None) -> Run:
    """What built up comes first, since the red node is then only where it ended. So does a root that lies around it."""
    around = list(circumstances.findings(run.circumstances or {}))
    roots = [one for one in around if one.rank is Rank.ROOT]
    findings = list(map(Finding, failure.hints))
    if red:
        own_message = red.node.facts.get("own_error", failure.message)
        at_red = _findings(red, dataclasses.replace(failure, message=own_message))
        operands = _operands(red, at_red, "weight" if failure.phase == "update" else "input")
        failure = dataclasses.replace(failure, operands=operands, related=_related(red, failure, at_red))
        findings += at_red
    findings += [one for one in around if one.rank is not Rank.ROOT]
    if failure.kind == "divergence" and run.history is not None:
        weight = trends.first_weight_to_grow(run.history)
        related = tuple(node.name for node in run.nodes if node.kind == "parameter" and node.target == weight)
        failure = dataclasses.replace(failure, related=related)
    return conclude(dataclasses.replace(run, failure=failure), trends.put_first(run, roots, findings))


def _findings(red: Vertex, failure: Failure) -> list[Finding]:
    if "compile_stage" in red.node.facts:  # the tape is that of the eager run, in which nothing went wrong
        return list(apply(compiling.RULES, red, failure))
    if red.node.facts.get("out_of_memory"):
        return list(rejected_operands.out_of_memory(red, failure))
    if refused := list(apply(autograd.REFUSAL_RULES, red, failure)):
        return refused
    is_from_outside = red.node.op == "output" or red.function == "backward" or failure.received
    if is_from_outside and failure.kind != "mismatch":
        return []
    table, fallback = _RULES[failure.kind, failure.phase]
    if failure.kind == "exception" and any(size < 0 for tensor in red.operands for size in tensor.shape):
        table = _RAISED  # ragged sizes prove nothing
    findings = list(apply(table, red, failure))
    if (failure.kind, failure.phase) == ("exception", "forward"):
        findings = odd_sizes.single_out(red, failure, findings)
    if fallback and not any(finding.related for finding in findings):
        findings += fallback(red, failure)
    return findings


def _related(red: Vertex, failure: Failure, findings: list[Finding]) -> tuple[str, ...]:
    """The suspects in their order. Where there are too many, a second one on the same line gives way."""
    known = [red.graph.by_name[name] for name in failure.related]
    found = [vertex for finding in findings for vertex in finding.related]
    suspects = [vertex for vertex in dict.fromkeys([*known, *found]) if vertex is not red]
    firsts = {line_of(vertex): vertex for vertex in reversed(suspects)}
    chosen = sorted(suspects, key=lambda vertex: vertex not in known and firsts[line_of(vertex)] is not vertex)
    return tuple(vertex.node.name for vertex in suspects if vertex in chosen[:_MAX_RELATED])


def _operands(red: Vertex, findings: list[Finding], usual_role: str) -> tuple[Operand, ...]:
    dims: dict[Vertex, set[int]] = defaultdict(set)
    for axis in (axis for finding in findings for axis in finding.axes):
        dims[axis.tensor].add(axis.dim)
    roles: dict[Vertex, str] = {}
    is_users_code = red.node.kind == "marker" and not red.node.facts.get("layer_settings")
    for role, tensor in [*red.roles(), *((usual_role, operand) for operand in red.operands)]:
        # A marker's keywords are the user's variables, which the tensor's own name shows already.
        roles.setdefault(tensor, "input" if role == tensor.node.label and is_users_code else role)
    return tuple(Operand(role, v.node.name, tuple(sorted(dims[v]))) for v, role in roles.items())
