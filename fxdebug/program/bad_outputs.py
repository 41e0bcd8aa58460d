"""Whether a model's non-finite output counts in a program, where the user chose no boundary.

That depends on what the caller goes on to do with it, so it is followed through the ops after the call.
"""

import enum
from collections.abc import Sequence

from fxdebug.blame.output import bad_results, is_failure
from fxdebug.capture.tape import Op, Tape, Value


class Verdict(enum.Enum):
    COUNTS = enum.auto()
    HARMLESS = enum.auto()
    OPEN = enum.auto()  # the caller may yet mask it


class BadOutput:
    """The results of one call, some of which are failures by the rule for a checked call."""

    def __init__(self, tape: Tape, results: Sequence[Value], bad: Sequence[Value], end: int) -> None:
        """`end` is the index of the first op after the call."""
        self.results, self.bad = results, bad
        self._tape = tape
        self._followed = end
        self._carriers = set(bad)
        self._others = {value for value in results if value not in self._carriers}
        self._is_used = self._is_read = self._is_masked = self._is_other_used = False

    @property
    def leaves_nothing_to_train_on(self) -> bool:
        """Whether each result with a gradient is bad."""
        return not any(value.requires_grad for value in self._others)

    def verdict(self, *, is_last_word: bool) -> Verdict:
        for op in self._tape.ops[self._followed :]:
            self._follow(op)
        self._followed = len(self._tape.ops)
        if self._is_masked:
            return Verdict.HARMLESS
        is_alive = any(value.ref() is not None for value in self._carriers)
        if is_alive and not (self._is_read or is_last_word):
            return Verdict.OPEN
        return Verdict.HARMLESS if self._is_other_used and not self._is_used else Verdict.COUNTS

    def _follow(self, op: Op) -> None:
        self._is_other_used |= not self._others.isdisjoint(op.inputs)
        if self._carriers.isdisjoint(op.inputs) or op.spec.name.endswith("_like"):
            return
        self._is_used = True
        self._is_read |= op.spec.role == "read" and not self._is_masked
        results = [value for value in op.outputs if value.is_floating]
        carriers = [value for value in results if value.faults or is_failure(self._tape, value)]
        self._carriers.update(carriers)
        self._is_masked |= bool(results) and not carriers and not self._is_read


def bad_output(tape: Tape, results: Sequence[Value], end: int) -> BadOutput | None:
    bad = bad_results(tape, results)
    return BadOutput(tape, results, bad, end) if bad else None
