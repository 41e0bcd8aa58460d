"""The candidate's report, once both sides have run."""

import dataclasses
from collections.abc import Iterator

from fxdebug.analysis.graph import Graph
from fxdebug.blame.blame import Blame, Culprit
from fxdebug.blame.build import Builder
from fxdebug.capture.tape import OUTSIDE
from fxdebug.comparing.error_origin import Verdict
from fxdebug.comparing.evidence import Evidence, NamedGraph
from fxdebug.comparing.gradients import frozen_on_one_side
from fxdebug.comparing.outputs import worst_of
from fxdebug.comparing.paired_runs import PairedRuns
from fxdebug.comparing.sides import Output, SideRun
from fxdebug.render.wording import error_line, headline
from fxdebug.report import Report
from fxdebug.reporting.describe import with_hints
from fxdebug.schema.data import Comparison, Phase, Run
from fxdebug.schema.facts import Mismatch, Number
from fxdebug.schema.wording import count, listed, rough, sizes
from fxdebug.tensors.containers import spell

_MAX_OTHER_SUSPECTS = 5
_MAX_LISTED = 3


def report_of(runs: PairedRuns) -> Report:
    verdict, tape = runs.gradients or runs.values, runs.mine.tape
    if verdict is not None:
        blame = _mismatch(runs, verdict)
    else:
        blame = runs.mine.blame or _no_comparison(runs)
    builder = Builder(tape, blame, blame.gradients if blame else {}, {})
    run = builder.build(runs.candidate.name)
    comparison = Comparison(runs.reference.name, notes=tuple(_left_out(runs, builder)))
    if verdict is not None and runs.values is not None:
        worst = max(verdict, runs.values, key=_severity)
        comparison = dataclasses.replace(
            comparison,
            error=worst.error,
            tolerance=worst.limits.tolerance,
            errors=_by_name(runs.values, builder.names),
            gradient_errors=_by_name(runs.gradients, builder.names),
        )
    if verdict is not None and run.failure is not None:
        theirs, their_names = _run_of_the_reference(runs)
        candidate, reference = NamedGraph(Graph(run), builder.names), NamedGraph(Graph(theirs), their_names)
        evidence = Evidence(runs, verdict, candidate, reference)
        run = _with_facts(run, run.failure.node, evidence.facts())
        comparison = dataclasses.replace(comparison, line=evidence.their_line())
    return with_hints(dataclasses.replace(run, comparison=comparison), tape, builder.paths)


def _severity(verdict: Verdict) -> tuple[bool, float]:
    return verdict.jump is not None, verdict.error / (verdict.limits.tolerance or 1)


def _with_facts(run: Run, red: str | None, facts: Mismatch) -> Run:
    nodes = (
        dataclasses.replace(node, facts=node.facts | {"mismatch": facts}) if node.name == red else node
        for node in run.nodes
    )
    return dataclasses.replace(run, nodes=tuple(nodes))


def _run_of_the_reference(runs: PairedRuns) -> tuple[Run, dict[Culprit, str]]:
    builder = Builder(runs.theirs.tape, runs.theirs.blame, {}, {})
    return builder.build(runs.reference.name), builder.names


def _no_comparison(runs: PairedRuns) -> Blame:
    run, _ = _run_of_the_reference(runs)
    if run.failure is not None:
        why = f"the reference itself fails. {headline(run)}: {error_line(run.failure)}"
    elif runs.mine.tape.broken or runs.theirs.tape.broken:
        why = "a side could not be recorded"
    else:
        theirs, mine = _returned(runs.theirs), _returned(runs.mine)
        why = f"the outputs can't be matched: the reference returns {theirs}, and the candidate {mine}"
    return Blame(runs.mine.tape, "mismatch", "forward", None, why, "No comparison")


def _mismatch(runs: PairedRuns, verdict: Verdict) -> Blame | None:
    if verdict.jump is None:
        return None
    worst = worst_of(runs.pairs)
    phase: Phase = "backward" if verdict is runs.gradients else "forward"
    message = f"is off by {rough(verdict.error)} of its size, and the tolerance is {rough(verdict.limits.tolerance)}"
    if not worst.has_one_shape:
        message = f"is {sizes(worst.mine.data.shape)}, and the reference's is {sizes(worst.theirs.data.shape)}"
    if phase == "forward":
        message = f"the candidate's output{spell(worst.mine.path)} {message}"
    blame = Blame(runs.mine.tape, "mismatch", phase, verdict.red, message, "Mismatch")
    if phase == "backward":
        blame.leaf = max((leaf for leaf in verdict.errors if leaf.op == OUTSIDE), key=verdict.errors.__getitem__)
    blame.candidates = list(verdict.other_suspects[:_MAX_OTHER_SUSPECTS])
    if verdict.other_suspects:
        others = count(len(verdict.other_suspects), "other op")
        blame.notes.append(f"The reference has nothing to hold against this op alone, so {others} may be the cause.")
    if verdict.jump.is_gradual:
        blame.notes.append("The error builds up gradually, and the red node is only where it grows most.")
    elif verdict.error <= verdict.limits.tolerance and worst.has_one_shape:
        blame.notes.append("That is within the tolerance, but what is red differs by more than rounding.")
    return blame


def _left_out(runs: PairedRuns, builder: Builder) -> Iterator[str]:
    """A note for each thing that was not compared."""
    paired = {output for pair in runs.pairs for output in (pair.mine, pair.theirs)}
    for word, side, ran in (("reference", runs.reference, runs.theirs), ("candidate", runs.candidate, runs.mine)):
        if side.is_compiled:
            yield f"The {word} is compiled. Its inside and its gradients could only be compared in an eager run."
        whole = (op.spec.name for op in ran.tape.ops if op.spec.role == "opaque" and op.spec.opcode == "call_module")
        if names := list(dict.fromkeys(whole)):
            yield f"The inside of the {word}'s {_some(names)} can't be seen, and was not compared."
        if paired and (alone := [_name(output) for output in ran.outputs if output not in paired]):
            yield f"Only the {word} returns {_some(alone)}, which was not compared."
    if runs.mine.blame and runs.theirs.blame:
        yield "The reference fails too."
    if paired and (runs.mine.has_numbers or runs.theirs.has_numbers):
        yield "Python's own numbers among the results were not compared."
    if runs.gradients is not None and (frozen := frozen_on_one_side(runs.matcher)):
        paths = [builder.paths.of_state(weight)[0] for weight in frozen]
        yield f"Only one side trains {_some(paths)}, so no gradient was compared there."
    if runs.gradients is not None and not runs.gradients.errors:
        yield "No gradient was compared, as none reaches a tensor that both sides have."


def _by_name(verdict: Verdict | None, names: dict[Culprit, str]) -> dict[str, Number]:
    errors = verdict.errors if verdict else {}
    return {names[value]: float(f"{error:.3g}") for value, error in errors.items() if value in names}


def _name(output: Output) -> str:
    return f"the output{spell(output.path)}"


def _returned(ran: SideRun) -> str:
    shapes = [f"{sizes(each.data.shape)} at {spell(each.path)}".removesuffix(" at ") for each in ran.outputs]
    return _some(shapes) or "no tensor that can be read"


def _some(items: list[str]) -> str:
    if len(items) > _MAX_LISTED:
        items = [*items[:_MAX_LISTED], "more"]
    return listed(items)
