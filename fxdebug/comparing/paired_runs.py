"""One run of the reference and one of the candidate, with the verdict on them."""

from collections.abc import Sequence

from fxdebug.capture.context import unrecorded
from fxdebug.comparing.error_origin import Verdict
from fxdebug.comparing.gradients import judge_gradients
from fxdebug.comparing.matching import Matcher
from fxdebug.comparing.outputs import pair_outputs
from fxdebug.comparing.reference import Reference
from fxdebug.comparing.sides import Side
from fxdebug.comparing.values import judge_values
from fxdebug.tensors.containers import Path

Paths = Sequence[tuple[Path, Path]]  # of outputs: the reference's, and the candidate's


class PairedRuns:
    values: Verdict | None = None  # None if there is nothing to compare
    gradients: Verdict | None = None

    def __init__(self, reference: Side, candidate: Side, tolerance: float | None, differentiated: Paths = ()) -> None:
        self.reference, self.candidate = reference, candidate
        self.matcher = Matcher(Reference())
        own_paths = [path for _, path in differentiated]
        self.theirs = reference.run(self.matcher.reference, [path for path, _ in differentiated])
        self.mine = candidate.run(self.matcher, own_paths)
        is_whole = not any(ran.blame or ran.tape.broken for ran in (self.theirs, self.mine))
        with unrecorded():
            self.pairs = pair_outputs(self.mine.outputs, self.theirs.outputs) if is_whole else []
            if self.pairs:
                self.values = judge_values(self.mine.tape, self.matcher, self.pairs, tolerance)
            if self.values is not None and self.values.red is None and differentiated:
                ends = [pair.mine.value for pair in self.pairs if pair.mine.path in own_paths]
                self.gradients = judge_gradients(self.mine.tape, self.matcher, ends, self.values)

    def paths_to_differentiate(self) -> Paths:
        """The paths of the loss if both have one, and otherwise of all the outputs that both have."""
        pairs = [pair for pair in self.pairs if pair.theirs.path == ("loss",)] or self.pairs
        return [(pair.theirs.path, pair.mine.path) for pair in pairs]
