"""Which result of the one side stands for which of the other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxdebug.comparing import distance
from fxdebug.comparing.results import Result, Results, kind_of

_BESIDE = 0.1  # of a neighbour's size, against which a smaller buffer is measured


class Pair(NamedTuple):
    mine: Result
    theirs: Result
    error: float

    @property
    def has_one_shape(self) -> bool:
        return self.mine.data.shape == self.theirs.data.shape

    @property
    def has_one_kind(self) -> bool:
        return kind_of(self.mine.dtype) == kind_of(self.theirs.dtype)

    @property
    def is_made_by_both(self) -> bool:
        return self.mine.is_made and self.theirs.is_made


def pair_results(mine: Results, theirs: Results) -> list[Pair]:
    """Pair them by their places where those are the same, and otherwise by shape and value.

    State that neither side has written is left out.
    """
    both = [place for place in mine if place in theirs and (mine[place].is_made or theirs[place].is_made)]
    pairs = [pair_of(mine[place], theirs[place], theirs) for place in both]
    left = [result for place, result in theirs.items() if place not in mine and result.is_made]
    for own in (result for place, result in mine.items() if place not in theirs and result.is_made):
        if alike := [pair_of(own, other, theirs) for other in left if _may_stand_for(own, other)]:
            pairs.append(min(alike, key=lambda pair: pair.error))
            left.remove(pairs[-1].theirs)
    return pairs


def pair_of(mine: Result, theirs: Result, all_of_theirs: Results) -> Pair:
    if mine.data.shape != theirs.data.shape:
        return Pair(mine, theirs, 1)
    if theirs.place.kind != "state" or theirs.data.ndim != 1 or not (mine.is_made and theirs.is_made):
        return Pair(mine, theirs, distance.error(mine.data, theirs.data))
    # A running mean may be nothing but rounding.
    least = _BESIDE * max(distance.root_mean_square(each.data) for each in _neighbours(theirs, all_of_theirs))
    return Pair(mine, theirs, distance.error(mine.data, theirs.data, least))


def worst_of(pairs: Sequence[Pair]) -> Pair:
    return max(pairs, key=lambda pair: pair.error if pair.has_one_shape else math.inf)


def _may_stand_for(mine: Result, theirs: Result) -> bool:
    """Outputs need one shape, and so do buffers under other names. An input or a cache has only its place."""
    is_movable = mine.place.kind == theirs.place.kind and mine.place.kind in ("output", "state")
    return is_movable and mine.data.shape == theirs.data.shape


def _neighbours(buffer: Result, results: Results) -> list[Result]:
    """A running mean with the running variance beside it, or any other buffer alone."""
    name = str(buffer.place.path[0]).replace("running_mean", "running_var")
    return [buffer, results.get(buffer.place._replace(path=(name,)), buffer)]
