"""Each op's own error: the candidate runs again, and each of its results gives way to the reference's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.comparing import distance
from fxdebug.comparing.error_origin import made_from, reached
from fxdebug.comparing.matching import JUMP, Basis, Key, Match, Matcher
from fxdebug.comparing.op_traits import have_one_setting, only_passes_on, path_of
from fxdebug.comparing.reference import Reference

_FEW = 0.25  # of a tensor's elements


@dataclass(frozen=True)
class OwnError:
    """How one result stands to the reference's when the op has the reference's inputs."""

    error: float
    is_wrong: bool  # it is beyond rounding
    is_replaced: bool  # or else the ops after it have inherited it
    has_other_settings: bool  # than the same op of the reference's
    is_same_op: bool
    strays: distance.Strays | None


OwnErrors = Mapping[Key, OwnError]


class Replacing(Matcher):
    """Measures own errors. Whole numbers are never replaced, since the reference's may be no valid indices here."""

    def __init__(self, reference: Reference, real: Matcher, precision: float, finest: float = 0) -> None:
        """`real` is from the first run, in which later ops have confirmed matches that are only guesses at first."""
        reference.rewind()
        super().__init__(reference, finest)
        self.precision = precision
        self.own_errors: dict[Key, OwnError] = {}
        confirmed = ((value, match) for value, match in real.matches.items() if match.basis >= Basis.ROLE)
        self._confirmed = {real.keys[value]: _place_of(match) for value, match in confirmed}

    def on_result(self, value: Value, data: Tensor, op: Op) -> Tensor | None:
        super().on_result(value, data, op)
        match = self.matches.get(value)
        if match is not None and self._confirmed.get(self.keys[value]) == _place_of(match):
            match.basis = max(match.basis, Basis.ROLE)
        if match is None or match.basis is Basis.GUESS:
            return None
        mine = data.cpu()
        is_wrong = not self.is_rounding(mine, value, match)
        if is_wrong and match.error > JUMP * self.given_error(op):
            match.strays = self._few_strays(mine, match)
        is_replaced = self.replaces(value, op, match, is_wrong=is_wrong) and _can_be_replaced(value, data, op)
        is_same_op = match.basis is Basis.SAME_OP and match.entry.op.spec.name == op.spec.name
        has_other_settings = is_same_op and not have_one_setting(op, match.entry.op)
        self.own_errors[self.keys[value]] = OwnError(
            match.error, is_wrong, is_replaced, has_other_settings, is_same_op, match.strays
        )
        if not is_replaced:
            return None
        error, match.error = match.error, 0
        return distance.in_place_of(mine, match.theirs) if error else None

    def is_rounding(self, mine: Tensor, value: Value, match: Match) -> bool:
        return is_within(mine, match, self.precision)

    def _few_strays(self, mine: Tensor, match: Match) -> distance.Strays | None:
        allowed = JUMP * distance.tolerance_for(max(self.finest, distance.precision_of(mine.dtype)))
        strays = distance.find_strays(mine, match.theirs, allowed)
        return strays if strays is not None and strays.number <= _FEW * mine.numel() else None

    def replaces(self, value: Value, op: Op, match: Match, *, is_wrong: bool) -> bool:
        """A tensor that only looks like one of the reference's may be a step on the way to it, and has to stay."""
        return match.basis is not Basis.VALUE or not is_wrong


def allowance_at(precision: float) -> float:
    """The error that one op may have. In float32 a long sum alone takes many roundings."""
    return max(JUMP * precision, distance.tolerance_for(min(precision, distance.FLOAT32)))


def is_within(mine: Tensor, match: Match, precision: float) -> bool:
    """Whether one op's rounding at this precision explains the error, by the norm and element by element."""
    allowed = allowance_at(precision)
    if not match.error or match.error > allowed:
        return not match.error
    return mine.is_floating_point() and distance.find_strays(mine, match.theirs, JUMP * allowed) is None


def making_up(errors: Mapping[Value, float], own_errors: Mapping[Value, float]) -> list[Value]:
    """The results that are nearer the reference's than their own error: their ops undo an earlier difference."""
    return [value for value, own in own_errors.items() if errors.get(value, own) < own / 2]


def made_up_for(tape: Tape, errors: Mapping[Value, float], ends: Iterable[Value]) -> set[Value]:
    """The results that undo a difference, with those before them that have it."""
    found: set[Value] = set()
    for end in ends:
        limit = 2 * errors[end]
        found |= reached([end], lambda value: made_from(tape, value), lambda value: errors.get(value, 1) > limit)  # noqa: B023
    return found


def by_value(own_errors: OwnErrors, matcher: Matcher, order: Sequence[Value]) -> dict[Value, OwnError]:
    """The own errors of those of another run's results that have one."""
    keys = matcher.keys
    made = (value for value in order if value.op != OUTSIDE and value in keys)
    return {value: own_errors[keys[value]] for value in made if keys[value] in own_errors}


def _place_of(match: Match) -> tuple[str, str, str]:
    return path_of(match.entry.op), match.entry.op.spec.name, match.entry.stage


def _can_be_replaced(value: Value, data: Tensor, op: Op) -> bool:
    """A view shares its memory, and a cast's rounding belongs to the op that takes it."""
    is_a_view = op.spec.role == "view" and op.spec.kind != "rewritten"
    return value.is_inexact and not (is_a_view or only_passes_on(op, value) or distance.is_expanded(data))
