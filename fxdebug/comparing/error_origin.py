"""Following an error back from the results to where it jumps. It serves the values and the gradients alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.comparing.matching import JUMP
from fxdebug.comparing.op_traits import operands_of
from fxdebug.comparing.pairs import Pair
from fxdebug.comparing.results import Result

Item = TypeVar("Item", bound=Culprit)
Before = Callable[[Culprit], Sequence[Culprit]]  # what an item has its error from

_SHARP = 32  # times. Such a jump is no rounding, however small the error still is.
_GRADUAL = 5  # times the tolerance, up to which an error that has no jump is rounding


class Limits(NamedTuple):
    precision: float  # of the coarser dtype
    tolerance: float
    is_given: bool  # by the user


class Jump(NamedTuple):
    at: Culprit
    unmatched: Sequence[Culprit] = ()  # those on the way to it that have no error of their own, the earliest first
    is_gradual: bool = False  # it is only the steepest part of a slope


@dataclass
class Verdict:
    """Whether the two sides' values agree, or their gradients, and what is to blame if not."""

    limits: Limits
    errors: dict[Value, float]
    error: float  # the largest of the outputs', or of the leaves'
    jump: Jump | None = None  # None if they agree
    red: Culprit | None = None
    other_suspects: list[Op] = field(default_factory=list)  # that may be to blame instead
    mine: Result | None = None  # the result in which they differ most. One side may lack it.
    theirs: Result | None = None
    own_error: float | None = None  # of the red op, if it is to blame for that alone

    @property
    def is_of_numbers(self) -> bool:
        """False for a write or an output that one side lacks, and for another kind of dtype."""
        if self.mine is None or self.theirs is None:
            return self.mine is self.theirs
        pair = Pair(self.mine, self.theirs, self.error)
        return pair.is_made_by_both and pair.has_one_kind

    def concerns(self, pair: Pair) -> None:
        self.mine, self.theirs, self.error = pair


def find_jump(
    order: Sequence[Culprit], before: Before, errors: Mapping[Culprit, float], ends: Sequence[Culprit], limits: Limits
) -> Jump | None:
    """Where the error of `ends`, which are beyond the tolerance, first jumps. None if it is only rounding.

    The search stops at a tensor that agrees, since any difference behind it has been made up for.
    """
    worst = max(errors[end] for end in ends)
    agrees = max(2 * limits.precision, min(limits.tolerance, worst / 30))
    suspects = reached(ends, before, lambda item: errors.get(item, math.inf) > agrees)
    given: dict[Culprit, float] = {}  # the largest error that goes into each suspect
    for item in order:
        if item in suspects:
            given[item] = max((errors.get(other, given.get(other, 0)) for other in before(item)), default=0)
    growth = {item: errors[item] / max(given[item], limits.precision) for item in given if item in errors}
    jumps = [item for item in growth if growth[item] > (JUMP if errors[item] > limits.tolerance else _SHARP)]
    at = jumps[0] if jumps else max(growth, key=growth.__getitem__)
    is_gradual = growth[at] <= JUMP
    if is_gradual and not limits.is_given and worst <= _GRADUAL * limits.tolerance:
        return None
    between = reached([at], before, lambda item: item not in errors)
    return Jump(at, [item for item in given if item in between and item is not at], is_gradual)


def leading_to(tape: Tape, ends: Sequence[Value]) -> list[Value]:
    """The values that `ends` are made from: each after its operands, and a weight just before its first user."""
    wanted = set(ends)
    for op in reversed(tape.ops):
        if not wanted.isdisjoint(op.outputs):
            wanted.update(operands_of(op))
    used = (value for op in tape.ops if not wanted.isdisjoint(op.outputs) for value in (*op.inputs, *op.outputs))
    return [value for value in dict.fromkeys((*used, *ends)) if value in wanted]


def made_from(tape: Tape, value: Value) -> list[Value]:
    return [] if value.op == OUTSIDE else operands_of(tape.ops[value.op])


def reached(
    starts: Sequence[Item], before: Callable[[Item], Sequence[Item]], counts: Callable[[Item], bool]
) -> set[Item]:
    """The starts, and all that lies before them by way of items that count."""
    waiting, found = list(starts), set(starts)
    for item in waiting:
        new = [other for other in dict.fromkeys(before(item)) if other not in found and counts(other)]
        waiting += new
        found.update(new)
    return found
