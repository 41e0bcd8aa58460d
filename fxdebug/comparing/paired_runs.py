"""One run of the reference and one of the candidate, with the verdict on them."""

from collections.abc import Collection, Sequence

from fxdebug.capture.context import unrecorded
from fxdebug.capture.tape import Op, Value
from fxdebug.comparing.distance import coarser_precision, tolerance_for
from fxdebug.comparing.error_origin import Verdict, leading_to
from fxdebug.comparing.gradients import judge_gradients
from fxdebug.comparing.matching import JUMP, Matcher
from fxdebug.comparing.pairs import Pair, pair_results
from fxdebug.comparing.reference import Reference
from fxdebug.comparing.results import Place, Result, places_to_differentiate
from fxdebug.comparing.side_effects import judge_side_effects
from fxdebug.comparing.sides import Side, SideRun
from fxdebug.comparing.values import judge_values
from fxdebug.schema import ops

Places = Sequence[tuple[Place, Place]]  # of outputs: the reference's, and the candidate's


class Runs:
    """What is known once both sides have run, in their own dtypes or in float64."""

    theirs: SideRun
    mine: SideRun
    matcher: Matcher
    pairs: Sequence[Pair] = ()
    values: Verdict | None = None  # None if there is nothing to compare
    gradients: Verdict | None = None

    @property
    def agree_in_values(self) -> bool:
        return self.values is not None and self.values.red is None

    def ends(self, places: Sequence[Place]) -> list[Value]:
        return [self.mine.values[place] for place in places if place in self.mine.values]


class PairedRuns(Runs):
    """The two sides as they are."""

    paired: Collection[Result] = ()

    def __init__(self, reference: Side, candidate: Side, tolerance: float | None, differentiated: Places = ()) -> None:
        self.reference, self.candidate = reference, candidate
        self.their_places = [place for place, _ in differentiated]
        self.own_places = [place for _, place in differentiated]
        self.matcher = Matcher(Reference())
        self.theirs = reference.run(self.matcher.reference, self.their_places)
        self.mine = candidate.run(self.matcher, self.own_places)
        if not (self.theirs.is_whole and self.mine.is_whole):
            return
        with unrecorded():
            pairs = pair_results(self.mine.results, self.theirs.results)
            self.paired = {result for pair in pairs for result in (pair.mine, pair.theirs)}
            self.pairs = [
                pair for pair in self._without_working_caches(pairs) if not self._is_rewritten_statistic(pair)
            ]
            is_returned = any(result.place.kind == "output" for result in self.theirs.results.values())
            if not self.pairs or (is_returned and all(pair.mine.place.kind != "output" for pair in self.pairs)):
                return
            self.values = judge_values(self.mine, self.theirs, self.matcher, self.pairs, tolerance)
            if self.values.red is None:
                judge_side_effects(self.mine, self.theirs, self.pairs, self.paired, self.values)
            if differentiated:
                self.gradients = judge_gradients(self.mine.tape, self.matcher, self.ends(self.own_places), self.values)

    def _without_working_caches(self, pairs: list[Pair]) -> list[Pair]:
        """A cached tensor that the outputs are made from is judged by those, as a rewrite may keep it in another form.

        It still counts if it is another of the reference's tensors than the one that belongs there.
        """
        outputs = self.ends([pair.mine.place for pair in pairs if pair.mine.place.kind == "output"])
        working = set(leading_to(self.mine.tape, outputs))

        def counts(pair: Pair) -> bool:
            value = self.mine.values[pair.mine.place]
            if pair.mine.place.kind != "held" or value not in working:
                return True
            match = self.matcher.matches.get(value)
            return match is not None and match.error < pair.error / JUMP

        return list(filter(counts, pairs))

    def _is_rewritten_statistic(self, pair: Pair) -> bool:
        """Whether a norm keeps it of an operand that isn't the reference's, as with permuted channels."""
        norm = self.mine.maker_of(pair.mine) if pair.mine.place.kind == "state" and pair.is_made_by_both else None
        if not isinstance(norm, Op) or norm.spec.name not in ops.NORMS or not pair.mine.dtype.is_floating_point:
            return False
        match = self.matcher.matches.get(norm.inputs[0])
        return match is None or match.error > tolerance_for(coarser_precision(pair.mine.data, pair.theirs.data))

    def places_to_differentiate(self) -> Places:
        """Those of the loss if both have one, and otherwise of all the outputs that both have."""
        own = {pair.theirs.place: pair.mine.place for pair in self.pairs}
        return [(place, own[place]) for place in places_to_differentiate(own)]
