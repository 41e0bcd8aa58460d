"""Building a report from a tape, with the place that it has in the training job.

The modules that build one are imported on the first failure, so a healthy run never loads them.
"""

import dataclasses
import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil

from fxdebug import compat
from fxdebug.blame.blame import Blame, Gradients
from fxdebug.blame.exception import causes, is_out_of_memory
from fxdebug.blame.surroundings import Surroundings
from fxdebug.calls import ranks
from fxdebug.calls.invocation import name_of
from fxdebug.capture import stacks
from fxdebug.capture.tape import OUTSIDE, Op, RawStack, Tape, Value
from fxdebug.job import history
from fxdebug.job.check import Check
from fxdebug.job.job import Job, latest_step
from fxdebug.job.optimiser import TrackedOptimiser, settings_of
from fxdebug.job.spoiled_weights import spoiler_of
from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.memory import shortage
from fxdebug.report import Report, as_report, remember
from fxdebug.reporting import bad_samples, converted_data, unrecorded_loss
from fxdebug.safety import device_errors, faults
from fxdebug.schema.data import History, Run
from fxdebug.schema.wording import iso_time

if TYPE_CHECKING:
    from fxdebug.capture.module_paths import Paths

# The circumstances that tell where a value from outside the graph went bad
_SOURCES = {
    "input_is_unchecked",
    "follows_from",
    "spoiled_in_update",
    "finite_after_call",
    "finite_after_update",
    "after_an_ordinary_update",
    "bad_value_from",
    "outlier",
}


@dataclass(frozen=True)
class Moment:
    """A training step of one optimiser."""

    optimiser: TrackedOptimiser
    step: int


def moment_of(check: Check, tape: Tape) -> Moment | None:
    """The step that is under way, if anything is trained."""
    optimiser = Job.current.optimisers.whose_turn(set(map(id, tape.weights()))) or check.model.optimiser
    return None if optimiser is None else Moment(optimiser, optimiser.under_way)


def report_outside_a_job(tape: Tape, name: str, blame: Blame | None, gradients: Gradients) -> Report:
    """The report of a run that is no part of a job."""
    from fxdebug.blame.build import Builder

    builder = Builder(tape, blame, gradients, {})
    return with_hints(builder.build(name), tape, builder.paths)


def describe(check: Check, blame: Blame, error: BaseException | None, moment: Moment | None) -> tuple[Report, int]:
    """A failure's report, and the id of the model that it is about."""
    from fxdebug.blame.build import Builder
    from fxdebug.blame.step_parts import parts_of

    surroundings = Surroundings(error)
    if not blame.tape.readable:
        latest_step().abandon_unread()
    if check.name_inputs is not None:
        check.name_inputs()
    if blame.mistake is None:  # a mistake's step is over, and what lies around now is another's
        with faults.contained("look around the failure"):
            _add_circumstances(check, blame, surroundings, moment)
    names = surroundings.model_names()
    builder = Builder(blame.tape, blame, blame.gradients, names)
    if error is not None:
        with faults.contained("look at the memory"):
            _add_what_the_error_calls_for(blame, error, builder.paths, surroundings)
    model = builder.paths.main and builder.paths.main.root()
    own_line = builder.sources.frames(_script_line(blame, surroundings))
    subject = model if builder.paths.is_main_the_subject else None  # of several, an innocent one isn't named
    script = os.path.splitext(os.path.basename(own_line[0].file))[0] if own_line else "program"
    run = builder.build(check.model.name or _name_of_the_subject(builder.paths) or script)
    number, plan = check.calls.get(id(model), (check.number, check.plan))
    run = dataclasses.replace(
        run,
        step=number,
        plan=str(plan),
        variable="" if check.options.name else names.get(id(subject), ""),
        script_line=own_line[0] if own_line else None,
    )
    if moment is not None or blame.tape.losses:
        run = dataclasses.replace(run, parts=parts_of(blame.tape, builder.names, run.nodes))
    if blame.mistake is not None:
        step = None if moment is None else moment.step
        run = dataclasses.replace(run, step=None, plan="", training_step=step, history=blame.history)
    elif moment is not None:
        with faults.contained("read the history"):
            run = dataclasses.replace(run, training_step=moment.step, history=_history(builder, moment, blame))
    report = with_hints(run, blame.tape, builder.paths)
    if error is not None and blame.kind == "nonfinite" and report.failure is not None:
        from fxdebug.render.wording import headline

        error.args = (f"{headline(report)}: {report.failure.message}",)
    return report, id(model)


def _name_of_the_subject(paths: "Paths") -> str:
    """The class of the model that a report is about, which may be gone by the time that a mistake is proved."""
    if paths.main is None or not paths.is_main_the_subject:
        return ""
    model = paths.main.root()
    return paths.main.top.type if model is None else name_of(model)


def with_hints(run: Run, tape: Tape, paths: "Paths") -> Report:
    """Add the hints, the rank and the time, and make it the latest report."""
    from fxdebug.analysis.diagnose import diagnose

    with faults.contained("work out the hints"):
        run = diagnose(_with_like_shapes(run, paths), has_every_op=not (tape.is_of_a_program or tape.is_partial))
    if tape.is_of_gradients and run.failure is not None:  # only now, since to the hints its ops are like any others
        run = dataclasses.replace(run, failure=dataclasses.replace(run.failure, phase="backward"))
    return stamped(run)


def stamped(run: Run) -> Report:
    """Add the rank and the time, unless it has a time of its own, and make it the latest report."""
    if not run.time:
        rank, world_size = ranks.place()
        now, launched = iso_time(time.time()), iso_time(psutil.Process().create_time())
        run = dataclasses.replace(run, rank=rank, world_size=world_size, time=now, launched=launched)
    report = as_report(run)
    remember(report)
    return report


def _with_like_shapes(run: Run, paths: "Paths") -> Run:
    """Give an exception's node the shapes of the weights that had yet to run, which its graph lacks."""
    failure = run.failure
    if failure is None or (failure.kind, failure.phase) != ("exception", "forward"):
        return run
    ran = {node.target for node in run.nodes if node.kind == "parameter"}
    with compat.unobserved():
        shapes = {path: shape for path, shape in paths.parameter_shapes().items() if path not in ran}
    nodes = (
        dataclasses.replace(node, facts=node.facts | {"like_shapes": shapes}) if node.name == failure.node else node
        for node in run.nodes
    )
    return dataclasses.replace(run, nodes=tuple(nodes)) if shapes else run


def _history(builder: Any, moment: Moment, blame: Blame) -> History | None:
    from fxdebug.analysis.onset import dated

    step, optimiser = latest_step(), moment.optimiser.ref()
    unfinished = None if step.is_over else history.Row(moment.step, step.series())
    parameters = [] if optimiser is None else parameters_of(optimiser)
    weights = {id(weight): builder.paths.of_parameter(id(weight)) for weight in parameters}
    nodes = {key: builder.names.get(value, "") for key, value in history.places(builder.tape)}
    found = moment.optimiser.log.history(unfinished, weights, nodes)
    if not found.steps:
        return None
    first_norms = moment.optimiser.weight_check.first_norms.items()
    first = {weights[key]: float(f"{norm:.6g}") for key, norm in first_norms if weights.get(key) in found.weight_norms}
    found = dataclasses.replace(found, first_weight_norms=first)
    if optimiser is not None:
        found = dataclasses.replace(found, optimiser=type(optimiser).__name__, param_groups=settings_of(optimiser))
    return dated(found, has_diverged=blame.kind == "divergence")


def _script_line(blame: Blame, surroundings: Surroundings) -> RawStack:
    """The last line of the user's own script on the way to the red node. A call's own stack may show it already."""
    red = blame.red
    op = red if not isinstance(red, Value) else _op_at(blame.tape, red)
    stack = [*op.stack, *(p for scope in op.scope.outwards() for p in scope.stack)] if isinstance(op, Op) else []
    visible = [place for place in (*stack, *blame.tape.caller) if stacks.is_users(place[0].co_filename)]
    own = [place for place in visible if stacks.is_own_script(place[0].co_filename)]
    if own and own[0] is visible[0] and not blame.tape.is_of_a_program:
        return []
    return own[:1] or surroundings.script_line()


def _op_at(tape: Tape, value: Value) -> Op | None:
    """The op that made a value, or else the first that used it."""
    return tape.ops[value.op] if value.op != OUTSIDE else next((op for op in tape.ops if value in op.inputs), None)


def _name_outsiders(tape: Tape, surroundings: Surroundings) -> None:
    """Name each tensor from before a program's step after the user's variable."""
    names = {id(tensor): name for name, tensor in reversed(list(surroundings.tensors(of_the_script=True)))}
    for value in tape.outsiders:
        if not (value.is_parameter or value.owner):
            value.variable = names.get(id(value.tensor()), "")


def _add_circumstances(check: Check, blame: Blame, surroundings: Surroundings, moment: Moment | None) -> None:
    """Add to the blame what the tape can't know."""
    red = blame.red
    origin = blame.facts.get("nonfinite_operand_born_in", red)
    if blame.tape.is_of_a_program:
        _name_outsiders(blame.tape, surroundings)
    if blame.is_in_unrecorded_loss:
        unrecorded_loss.explain(blame, surroundings)
    elif isinstance(red, Value) and blame.phase == "forward" and red.path and red.gradient_slot:
        blame.circumstances["input_is_unchecked"] = True
        unrecorded_loss.add_bad_variables(blame, surroundings)
    elif isinstance(origin, Value) and blame.phase == "forward" and origin.is_parameter:
        _add_when_it_went_bad(check, blame, origin, moment)
    if isinstance(origin, Value) and blame.phase == "forward":
        converted_data.name_origin(blame, origin, surroundings)
    if moment is not None and blame.phase != "forward":
        unrecorded_loss.add_stand_in(blame)
    if blame.is_incurable:
        blame.circumstances["is_incurable"] = True
    with compat.unobserved():
        bad_samples.add_sample(blame, moment.optimiser if moment else None, moment.step if moment else 0)
    if isinstance(origin, Value) and not _SOURCES.isdisjoint(blame.circumstances):
        blame.facts["source_is_known"] = True


def _add_what_the_error_calls_for(
    blame: Blame, error: BaseException, paths: "Paths", surroundings: Surroundings
) -> None:
    if any(map(device_errors.has_lost_a_peer, causes(error))):
        blame.circumstances["lost_peer"] = True
        blame.frames = surroundings.stack()
    elif is_out_of_memory(error):
        lack = next(filter(device_errors.is_out_of_memory, causes(error)))
        with compat.unobserved():
            blame.circumstances["memory"] = shortage.facts_of(lack, blame.tape, paths, surroundings)


def _add_when_it_went_bad(check: Check, blame: Blame, weight: Value, moment: Moment | None) -> None:
    """For a bad weight, note the update that spoiled it, or else the last time that it is known to have been sound."""
    if (spoiler := spoiler_of(weight.tensor())) is not None:
        if "follows_from" not in blame.circumstances:
            blame.circumstances["spoiled_in_update"] = spoiler.optimiser, spoiler.step
        return
    finite_call = check.model.finite_call
    if finite_call is None or finite_call >= check.number:
        return
    if moment is None or not moment.optimiser.stepped_at or moment.optimiser.has_bad_weights:
        blame.circumstances["finite_after_call"] = finite_call, check.number
    elif moment.optimiser.weight_check.reads.has_skipped:
        blame.circumstances["after_an_ordinary_update"] = moment.step - 1
    else:
        blame.circumstances["finite_after_update"] = moment.step - 1
