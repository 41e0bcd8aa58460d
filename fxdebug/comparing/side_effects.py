"""The differences that no error measures: a write or an output that one side lacks, and another kind of dtype."""

from collections.abc import Collection, Sequence

from fxdebug.blame.blame import Culprit
from fxdebug.comparing.error_origin import Jump, Verdict
from fxdebug.comparing.pairs import Pair
from fxdebug.comparing.results import Result
from fxdebug.comparing.sides import SideRun


def judge_side_effects(
    mine: SideRun, theirs: SideRun, pairs: Sequence[Pair], paired: Collection[Result], verdict: Verdict
) -> None:
    """Put the first such difference into a verdict that has none. `paired` includes what `pairs` leaves out."""
    assert mine.tape.output is not None
    red: Culprit = mine.tape.output
    odd = [pair for pair in pairs if not pair.has_one_kind or _is_one_sided(pair, verdict)]
    lacking = [result for result in theirs.results.values() if result not in paired and _is_owed(result)]
    extra = [result for result in mine.results.values() if result not in paired and result.place.kind == "input"]
    if odd:
        verdict.mine, verdict.theirs = odd[0].mine, odd[0].theirs
    elif lacking:
        verdict.mine, verdict.theirs = None, lacking[0]
    elif written := [result for result in extra if result.is_made]:
        verdict.mine, verdict.theirs = written[0], None
    else:
        return
    if verdict.mine is not None:
        red = mine.maker_of(verdict.mine)
    verdict.red, verdict.jump = red, Jump(red)


def _is_owed(result: Result) -> bool:
    """Whether the candidate has to match it. It may do without a cache, or a buffer that the reference doesn't save."""
    return result.is_made and result.place.kind != "held" and not result.is_scratch


def _is_one_sided(pair: Pair, verdict: Verdict) -> bool:
    """Whether only one side has changed an input or a buffer. A coarser dtype can lose a small change."""
    if pair.is_made_by_both:
        return False
    is_beyond_rounding = pair.error > (verdict.limits.tolerance if verdict.limits.is_given else 0)
    return is_beyond_rounding and (pair.mine.dtype is pair.theirs.dtype or pair.error > verdict.limits.precision)
