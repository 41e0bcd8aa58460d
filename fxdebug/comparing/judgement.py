"""The further runs that two sides' first ones call for, and which of all their verdicts stands."""

from dataclasses import dataclass, field

from fxdebug.blame.blame import Culprit
from fxdebug.capture.context import unrecorded
from fxdebug.capture.tape import OUTSIDE, Tape, Value
from fxdebug.comparing import distance, own_errors
from fxdebug.comparing.error_origin import Verdict, made_from
from fxdebug.comparing.matching import Basis
from fxdebug.comparing.op_traits import have_one_setting, only_passes_on
from fxdebug.comparing.paired_runs import PairedRuns, Runs
from fxdebug.comparing.side_effects import judge_side_effects
from fxdebug.comparing.unwidened import judge_unwidened
from fxdebug.comparing.wide.runs import WideRuns


@dataclass
class Judgement:
    real: PairedRuns
    wide: WideRuns | None = None
    own_errors: dict[Value, float] = field(default_factory=dict)  # in the real dtypes
    is_rounding: bool = False  # an error is beyond the tolerance, but the reference's own rounding is as large

    def difference(self) -> tuple[Runs, Verdict] | None:
        """The runs that show how the sides differ, and their verdict. Those in float64 see more sharply."""
        every: list[Runs] = [self.real] if self.wide is None else [self.wide, self.real]
        verdicts = [*((runs, runs.values) for runs in every), *((runs, runs.gradients) for runs in every)]
        for runs, verdict in verdicts:
            if verdict is not None and verdict.red is not None and verdict.red in self.as_it_ran(runs):
                return runs, verdict
        return None

    def harmless(self) -> Value | None:
        """The first result that is wrong in float64, though no later op makes up for it and no output shows it."""
        if self.wide is None or self.wide.obstacle or self.difference() is not None:
            return None
        wide = own_errors.by_value(self.wide.own_errors, self.real.matcher, list(self.own_errors))
        wrong = (value for value, own in wide.items() if own.is_wrong and own.is_replaced)
        return next((value for value in wrong if self.own_errors[value] >= wide[value].error / 2), None)

    def as_it_ran(self, runs: Runs) -> dict[Culprit, Culprit]:
        """For each op and value of the candidate's in these runs, the same in its own dtypes."""
        tape, real = runs.mine.tape, self.real.mine.tape
        by_key = {key: value for value, key in self.real.matcher.keys.items()}
        ends = self.real.mine.values
        values = {value: ends[place] for place, value in runs.mine.values.items() if place in ends}
        values |= {value: by_key[key] for value, key in runs.matcher.keys.items() if key in by_key}
        found: dict[Culprit, Culprit] = dict(values.items())
        for value, same in values.items():
            if value.op != OUTSIDE and same.op != OUTSIDE:
                found[tape.ops[value.op]] = real.ops[same.op]
        if tape is real:
            found |= {op: op for op in tape.ops}
        if tape.output is not None and real.output is not None:
            found[tape.output] = real.output
        return found


def judgement_of(real: PairedRuns, tolerance: float | None) -> Judgement:
    """Measure the candidate's own errors and, unless the user has set the tolerance, run both sides in float64."""
    judgement, verdict = Judgement(real), real.values
    if verdict is None:
        return judgement
    is_one_program = _is_one_program(real)
    errors = [error for match in real.matcher.matches.values() for error in (match.error, match.gradient_error)]
    if is_one_program and not any(errors) and not any(pair.error for pair in real.pairs):
        judgement.own_errors = {value: 0 for value in verdict.errors if value.op != OUTSIDE}
        return judgement
    replacing = own_errors.Replacing(real.matcher.reference, real.matcher, verdict.limits.precision)
    real.candidate.run(replacing, ())
    found = own_errors.by_value(replacing.own_errors, real.matcher, list(verdict.errors))
    judgement.own_errors = _to_rank(real.mine.tape, verdict.errors, found)
    has_kernels = any(op.spec.hides_kernels for op in real.mine.tape.ops)
    if tolerance is not None or (is_one_program and not has_kernels and real.gradients is None):
        return judgement
    if judgement.difference() is None and not any(each.is_wrong for each in found.values()):
        real.matcher.reference.forget_tensors()
    judgement.wide = WideRuns(real, verdict.limits)
    with unrecorded():
        _weigh(judgement, judgement.wide, verdict, replacing.own_errors)
    return judgement


def _to_rank(tape: Tape, errors: dict[Value, float], found: dict[Value, own_errors.OwnError]) -> dict[Value, float]:
    """Without the errors that are made up for, and those that an op has from other indices than the reference's."""
    own = {value: each.error for value, each in found.items()}
    rewritten = own_errors.made_up_for(tape, errors, own_errors.making_up(errors, own))
    indices = {value for value, error in errors.items() if error and not value.is_inexact}
    return {
        value: error
        for value, error in own.items()
        if not (value in rewritten and found[value].is_wrong) and indices.isdisjoint(made_from(tape, value))
    }


def _weigh(judgement: Judgement, wide: WideRuns, values: Verdict, own: own_errors.OwnErrors) -> None:
    """Mend the real runs' verdicts by what those in float64 have shown, or have failed to."""
    real, in_float64 = judgement.real, wide.gradients or wide.values
    if in_float64 is not None and in_float64.red is not None:
        if in_float64.red in judgement.as_it_ran(wide):
            return
        wide.obstacle = "The candidate takes another way in float64"
    for verdict in filter(None, (values, real.gradients)):
        if verdict.red is not None and wide.is_the_references_rounding(verdict):
            verdict.red, verdict.jump, verdict.other_suspects, judgement.is_rounding = None, None, [], True
    if values.red is None:
        judge_side_effects(real.mine, real.theirs, real.pairs, real.paired, values)
    if values.red is None:
        judge_unwidened(real, values, own, {} if wide.obstacle else wide.own_errors)


def _is_one_program(runs: PairedRuns) -> bool:
    """Whether both sides make the same calls on the same stored numbers, so that only their dtypes can differ."""
    matches, entries = runs.matcher.matches, runs.matcher.reference.entries
    for op in runs.mine.tape.ops:
        for value in op.outputs:
            if value not in runs.matcher.keys or only_passes_on(op, value):
                continue
            match = matches.get(value)
            if match is None or match.basis is not Basis.SAME_OP or not have_one_setting(op, match.entry.op):
                return False
    for value, data in runs.matcher.outsiders.items():
        if value in matches and matches[value].error and not distance.is_a_cast_of(data.cpu(), matches[value].theirs):
            return False
    ends = ((runs.mine.values[pair.mine.place], runs.theirs.values[pair.theirs.place]) for pair in runs.pairs)
    return all(own in matches and matches[own].entry is entries.get(theirs) for own, theirs in ends)
