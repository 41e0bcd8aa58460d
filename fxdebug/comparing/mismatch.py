"""The blame for a difference: its red node on the candidate's own tape, and what differs by how much."""

from fxdebug.blame.blame import Blame
from fxdebug.capture.tape import OUTSIDE, Value
from fxdebug.comparing.error_origin import Verdict
from fxdebug.comparing.judgement import Judgement
from fxdebug.comparing.paired_runs import Runs
from fxdebug.comparing.results import Result, kind_of
from fxdebug.comparing.sides import SideRun
from fxdebug.schema.wording import count, rough, sizes
from fxdebug.tensors.containers import spell

_MAX_OTHER_SUSPECTS = 5


def blame_mismatch(judgement: Judgement, runs: Runs, verdict: Verdict) -> Blame:
    assert verdict.red is not None and verdict.jump is not None
    same = judgement.as_it_ran(runs)
    blame = Blame(judgement.real.mine.tape, "mismatch", "forward", same[verdict.red], "", "Mismatch")
    if verdict is runs.gradients:
        leaves = (leaf for leaf in verdict.errors if leaf.op == OUTSIDE and leaf in same)
        leaf = same[max(leaves, key=verdict.errors.__getitem__)]
        assert isinstance(leaf, Value)
        blame.phase, blame.leaf, blame.message = "backward", leaf, _how_far(judgement, runs, verdict)
    else:
        blame.message = _what_differs(judgement, runs, verdict)
    suspects = [same[op] for op in verdict.other_suspects if op in same]
    blame.candidates = suspects[:_MAX_OTHER_SUSPECTS]
    if suspects:
        others = count(len(suspects), "other op")
        blame.notes.append(f"The reference computes this in other steps, so {others} near it may be the cause instead.")
    if verdict.jump.is_gradual:
        blame.notes.append("The error builds up gradually, and the red node is only where it grows most.")
    if verdict.own_error is not None:
        own = f"given the reference's inputs, the red op is off by {rough(verdict.own_error)}"
        blame.notes.append(f"That is within the tolerance, but {own}, and by more than rounding in some elements.")
    return blame


def name_of(result: Result, ran: SideRun) -> str:
    """Such as `the output['logits']`, `the input x` or `the buffer norm.running_mean`."""
    kind, path = result.place
    if kind == "input":
        return f"the input {ran.tape.parameter_name(path[0])}{spell(path[1:])}"
    if kind != "state":
        return f"the output{spell(path)}"
    if isinstance(path[0], str):
        return f"the buffer {path[0]}"
    return (
        f"a {'weight' if ran.values[result.place].is_parameter else 'stored tensor'} of size {sizes(result.data.shape)}"
    )


def _what_differs(judgement: Judgement, runs: Runs, verdict: Verdict) -> str:
    mine, theirs = verdict.mine, verdict.theirs
    if theirs is not None and (mine is None or not mine.is_made):
        verb = "returns" if theirs.place.kind == "output" else "writes to"
        return f"the reference {verb} {name_of(theirs, runs.theirs)}, and the candidate doesn't"
    assert mine is not None
    name = name_of(mine, runs.mine)
    if theirs is None or not theirs.is_made:
        return f"the candidate writes to {name}, and the reference doesn't"
    subject = (
        f"the candidate's {name.removeprefix('the ')}"
        if mine.place.kind in ("output", "held")
        else f"what the candidate writes to {name}"
    )
    if kind_of(mine.dtype) != kind_of(theirs.dtype):
        return f"{subject} holds {kind_of(mine.dtype)}, and the reference's {kind_of(theirs.dtype)}"
    if mine.data.shape != theirs.data.shape:
        return f"{subject} is {sizes(mine.data.shape)}, and the reference's is {sizes(theirs.data.shape)}"
    if not (mine.data.ndim or mine.data.is_floating_point()):
        return f"{subject} is {mine.data.item()}, and the reference's is {theirs.data.item()}"
    return f"{subject} {_how_far(judgement, runs, verdict)}"


def _how_far(judgement: Judgement, runs: Runs, verdict: Verdict) -> str:
    """By the runs in the models' own dtypes, if the difference shows there."""
    real = judgement.real.gradients if verdict is runs.gradients else judgement.real.values
    assert real is not None
    if verdict is not real:
        is_of_one_result = (real.mine and real.mine.place) == (verdict.mine and verdict.mine.place)
        if real.red is None or not (is_of_one_result and real.is_of_numbers):
            return (
                f"is off by {rough(verdict.error)} of its size with both sides in float64, where no rounding hides it"
            )
    return f"is off by {rough(real.error)} of its size, and the tolerance is {rough(real.limits.tolerance)}"
