"""The candidate's report, once both sides have run."""

import dataclasses
from collections.abc import Iterator, Mapping

from torch import fx, nn

from fxdebug.analysis.graph import Graph
from fxdebug.blame.blame import Blame, Culprit
from fxdebug.blame.build import Builder
from fxdebug.capture.graphs.generated import announcing
from fxdebug.capture.stacks import GENERATED_FILES
from fxdebug.capture.tape import Value
from fxdebug.comparing.error_origin import Verdict
from fxdebug.comparing.evidence import Evidence, NamedGraph
from fxdebug.comparing.gradients import frozen_on_one_side, rewritten_weights
from fxdebug.comparing.judgement import Judgement
from fxdebug.comparing.mismatch import blame_mismatch, name_of
from fxdebug.comparing.paired_runs import PairedRuns, Runs
from fxdebug.comparing.results import Result
from fxdebug.comparing.sides import SideRun
from fxdebug.comparing.values import errors_to_show
from fxdebug.render.wording import error_line, headline
from fxdebug.report import Report
from fxdebug.reporting.describe import with_hints
from fxdebug.schema.data import Comparison, Run
from fxdebug.schema.facts import Mismatch, Number
from fxdebug.schema.wording import listed, rough, sizes
from fxdebug.tensors.containers import spell

_MAX_LISTED = 3


def report_of(judgement: Judgement) -> Report:
    real, tape = judgement.real, judgement.real.mine.tape
    difference = judgement.difference()
    blame = None if difference is None else blame_mismatch(judgement, *difference)
    if real.values is None:
        blame = real.mine.blame or _no_comparison(real)
    builder = Builder(tape, blame, blame.gradients if blame else {}, {})
    run = builder.build(real.candidate.name)
    comparison = Comparison(real.reference.name, notes=tuple(_left_out(judgement, builder, agrees=difference is None)))
    if real.values is not None:
        errors = errors_to_show(real.values, tape, real.matcher, blame.red if blame else None)
        worst = max(real.gradients or real.values, real.values, key=_severity)
        comparison = dataclasses.replace(
            comparison,
            error=worst.error,
            tolerance=worst.limits.tolerance,
            errors=_by_name(errors, builder.names),
            gradient_errors=_by_name(real.gradients.errors if real.gradients else {}, builder.names),
            own_errors=_by_name(
                {value: own for value, own in judgement.own_errors.items() if value in errors}, builder.names
            ),
        )
    if difference is not None and run.failure is not None:
        runs, verdict = difference
        names = {item: builder.names[same] for item, same in judgement.as_it_ran(runs).items() if same in builder.names}
        theirs, their_names = _run_of_the_reference(runs, real.reference.name)
        evidence = Evidence(runs, verdict, NamedGraph(Graph(run), names), NamedGraph(Graph(theirs), their_names))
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


def _run_of_the_reference(runs: Runs, name: str) -> tuple[Run, dict[Culprit, str]]:
    builder = Builder(runs.theirs.tape, runs.theirs.blame, {}, {})
    return builder.build(name), builder.names


def _no_comparison(runs: PairedRuns) -> Blame:
    run, _ = _run_of_the_reference(runs, runs.reference.name)
    if run.failure is not None:
        why = f"the reference itself fails. {headline(run)}: {error_line(run.failure)}"
    elif runs.mine.tape.broken or runs.theirs.tape.broken:
        why = "a side could not be recorded"
    else:
        theirs, mine = _returned(runs.theirs), _returned(runs.mine)
        why = f"the outputs can't be matched: the reference returns {theirs}, and the candidate {mine}"
    return Blame(runs.mine.tape, "mismatch", "forward", None, why, "No comparison")


def _left_out(judgement: Judgement, builder: Builder, *, agrees: bool) -> Iterator[str]:
    """A note for each thing that was not compared."""
    runs = judgement.real
    for word, ran in (("reference", runs.theirs), ("candidate", runs.mine)):
        if any(map(_runs_other_code_than_its_graphs, ran.reach.models)):
            yield f"The {word} runs other code than its graph stands for. After an edit of the graph, call recompile()."
        whole = (op.spec.name for op in ran.tape.ops if op.spec.role == "opaque" and op.spec.opcode == "call_module")
        if names := list(dict.fromkeys(whole)):
            yield f"The inside of the {word}'s {_some(names)} can't be seen, and was not compared."
        alone = [_holder_of(each, ran) for each in ran.results.values() if each.is_made and each not in runs.paired]
        if alone and runs.agree_in_values:
            yield f"Only the {word} returns or writes {_some(list(dict.fromkeys(alone)))}, which was not compared."
    if runs.mine.blame and runs.theirs.blame:
        yield "The reference fails too."
    if judgement.wide is not None and judgement.wide.obstacle and agrees:
        yield f"{judgement.wide.obstacle}, so a difference as small as one op's rounding may have passed."
    if judgement.is_rounding and agrees:
        yield "In float64 the two agree, and the reference's own rounding is about as large as that error."
    if (harmless := judgement.harmless()) is not None and harmless in builder.names:
        name, own = f"The node {builder.names[harmless]}", rough(judgement.own_errors[harmless])
        yield f"{name} has an own error of {own}, but with these weights and inputs none of it reaches an output."
    if runs.gradients is None:
        return
    if frozen := [builder.paths.of_state(weight)[0] for weight in frozen_on_one_side(runs.matcher)]:
        yield f"Only one side trains {_some(frozen)}, so no gradient was compared there."
    if rewritten := [builder.paths.of_state(weight)[0] for weight in rewritten_weights(runs.matcher, runs.gradients)]:
        yield f"The layers of {_some(rewritten)} are rewritten, so no gradient was compared there."
    if not runs.gradients.errors:
        yield "No gradient was compared, as none reaches a tensor that both sides have."


def _runs_other_code_than_its_graphs(model: nn.Module) -> bool:
    if not isinstance(model, fx.GraphModule):
        return False
    forward = type(model).forward
    return forward.__code__.co_filename.startswith(GENERATED_FILES) and announcing(forward, model.graph) is forward


def _holder_of(result: Result, ran: SideRun) -> str:
    """Its name, or that of the cache that holds it."""
    kind, path = result.place
    return f"what the output{spell(path[:1])} holds" if kind == "held" else name_of(result, ran)


def _by_name(errors: Mapping[Value, float], names: dict[Culprit, str]) -> dict[str, Number]:
    return {names[value]: float(f"{error:.3g}") for value, error in errors.items() if value in names}


def _returned(ran: SideRun) -> str:
    outputs = (each for each in ran.results.values() if each.place.kind == "output")
    shapes = [f"{sizes(each.data.shape)} at {spell(each.place.path)}".removesuffix(" at ") for each in outputs]
    return _some(shapes) or "no tensor that can be read"


def _some(items: list[str]) -> str:
    if len(items) > _MAX_LISTED:
        items = [*items[:_MAX_LISTED], "more"]
    return listed(items)
