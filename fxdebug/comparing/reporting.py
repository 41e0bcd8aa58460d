"""The candidate's report after a round."""

import dataclasses
from collections.abc import Iterator

from fxdebug.analysis.graph import Graph
from fxdebug.blame.blame import Blame, Culprit
from fxdebug.blame.build import Builder
from fxdebug.capture.tape import OUTSIDE
from fxdebug.comparing.gradients import frozen_on_one_side
from fxdebug.comparing.hints import Parting
from fxdebug.comparing.jumps import Verdict
from fxdebug.comparing.outputs import worst_of
from fxdebug.comparing.rounds import Round
from fxdebug.comparing.sides import Output, Ran
from fxdebug.render.wording import error_line, headline
from fxdebug.report import Report
from fxdebug.reporting.describe import finish
from fxdebug.schema.data import Comparison, Phase, Run
from fxdebug.schema.facts import Number
from fxdebug.schema.wording import count, listed, rough, sizes
from fxdebug.tensors.containers import spell

_MAX_RIVALS = 5
_MAX_LISTED = 3


def report_of(done: Round) -> Report:
    verdict, tape = done.gradients or done.values, done.mine.tape
    blame = done.mine.blame or (_no_comparison(done) if verdict is None else _mismatch(done, verdict))
    builder = Builder(tape, blame, blame.gradients if blame else {}, {})
    run = builder.build(done.candidate.name)
    comparison = Comparison(done.reference.name, notes=tuple(_left_out(done, builder)))
    if verdict is not None and done.values is not None:
        closest = max(
            verdict, done.values, key=lambda each: (bool(each.jump), each.error / (each.limits.tolerance or 1))
        )
        comparison = dataclasses.replace(
            comparison,
            error=closest.error,
            tolerance=closest.limits.tolerance,
            errors=_by_name(done.values, builder.names),
            gradient_errors=_by_name(done.gradients, builder.names),
        )
    if verdict is not None and run.failure is not None:
        theirs, their_names = _run_of_the_reference(done)
        parting = Parting(done, verdict, (Graph(run), builder.names), (Graph(theirs), their_names))
        run = dataclasses.replace(run, failure=dataclasses.replace(run.failure, hints=tuple(parting.hints())))
        comparison = dataclasses.replace(comparison, line=parting.their_line())
    return finish(dataclasses.replace(run, comparison=comparison), tape, builder.paths)


def _run_of_the_reference(done: Round) -> tuple[Run, dict[Culprit, str]]:
    builder = Builder(done.theirs.tape, done.theirs.blame, {}, {})
    return builder.build(done.reference.name), builder.names


def _no_comparison(done: Round) -> Blame:
    run, _ = _run_of_the_reference(done)
    if run.failure is not None:
        why = f"the reference itself fails. {headline(run)}: {error_line(run.failure)}"
    elif done.mine.tape.broken or done.theirs.tape.broken:
        why = "a side could not be recorded"
    else:
        theirs, mine = _returned(done.theirs), _returned(done.mine)
        why = f"the outputs can't be matched: the reference returns {theirs}, and the candidate {mine}"
    return Blame(done.mine.tape, "mismatch", "forward", None, why, "No comparison")


def _mismatch(done: Round, verdict: Verdict) -> Blame | None:
    if verdict.jump is None:
        return None
    worst = worst_of(done.pairs)
    phase: Phase = "backward" if verdict is done.gradients else "forward"
    message = f"is off by {rough(verdict.error)} of its size, and the tolerance is {rough(verdict.limits.tolerance)}"
    if not worst.has_one_shape:
        message = f"is {sizes(worst.mine.data.shape)}, and the reference's is {sizes(worst.theirs.data.shape)}"
    if phase == "forward":
        message = f"the candidate's output{spell(worst.mine.path)} {message}"
    blame = Blame(done.mine.tape, "mismatch", phase, verdict.red, message, "Mismatch")
    if phase == "backward":
        blame.leaf = max((leaf for leaf in verdict.errors if leaf.op == OUTSIDE), key=verdict.errors.__getitem__)
    blame.candidates = list(verdict.rivals[:_MAX_RIVALS])
    if verdict.rivals:
        others = count(len(verdict.rivals), "other op")
        blame.notes.append(f"The reference has nothing to hold against this op alone, so {others} may be the cause.")
    if verdict.jump.is_gradual:
        blame.notes.append("The error builds up gradually, and the red node is only where it grows most.")
    elif verdict.error <= verdict.limits.tolerance and worst.has_one_shape:
        blame.notes.append("That is within the tolerance, but what is red differs by more than rounding.")
    return blame


def _left_out(done: Round, builder: Builder) -> Iterator[str]:
    paired = {output for pair in done.pairs for output in (pair.mine, pair.theirs)}
    for word, side, ran in (("reference", done.reference, done.theirs), ("candidate", done.candidate, done.mine)):
        if side.is_compiled:
            yield f"The {word} is compiled. Its inside and its gradients could only be compared in an eager run."
        whole = (op.spec.name for op in ran.tape.ops if op.spec.role == "opaque" and op.spec.opcode == "call_module")
        if names := list(dict.fromkeys(whole)):
            yield f"The inside of the {word}'s {_some(names)} can't be seen, and was not compared."
        if paired and (alone := [_name(output) for output in ran.outputs if output not in paired]):
            yield f"Only the {word} returns {_some(alone)}, which was not compared."
    if done.mine.blame and done.theirs.blame:
        yield "The reference fails too."
    if paired and (done.mine.has_numbers or done.theirs.has_numbers):
        yield "Python's own numbers among the results were not compared."
    if done.gradients is not None and (frozen := frozen_on_one_side(done.matcher)):
        paths = [builder.paths.of_state(weight)[0] for weight in frozen]
        yield f"Only one side trains {_some(paths)}, so no gradient was compared there."
    if done.gradients is not None and not done.gradients.errors:
        yield "No gradient was compared, as none reaches a tensor that both sides have."


def _by_name(verdict: Verdict | None, names: dict[Culprit, str]) -> dict[str, Number]:
    errors = verdict.errors if verdict else {}
    return {names[value]: float(f"{error:.3g}") for value, error in errors.items() if value in names}


def _name(output: Output) -> str:
    return f"the output{spell(output.path)}"


def _returned(ran: Ran) -> str:
    shapes = [" at ".join(filter(None, (sizes(each.data.shape), spell(each.path)))) for each in ran.outputs]
    return _some(shapes) or "no tensor that can be read"


def _some(items: list[str]) -> str:
    return listed(items[:_MAX_LISTED] + ["more"] * (len(items) > _MAX_LISTED))
