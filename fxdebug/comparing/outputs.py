"""Which output of the one side stands for which of the other."""

from collections.abc import Sequence
from typing import NamedTuple

from fxdebug.comparing import distance
from fxdebug.comparing.sides import Output


class Pair(NamedTuple):
    mine: Output
    theirs: Output
    error: float
    has_one_shape: bool

    @property
    def is_compiled(self) -> bool:
        return self.mine.is_compiled or self.theirs.is_compiled


def pair_outputs(mine: Sequence[Output], theirs: Sequence[Output]) -> list[Pair]:
    """Pair them by their places in the results where those are the same, and otherwise by shape and value."""
    by_path = {output.path: output for output in theirs}
    own_paths = {output.path for output in mine}
    left = [output for output in theirs if output.path not in own_paths]
    pairs = [_pair(own, by_path[own.path]) for own in mine if own.path in by_path]
    for own in mine:
        if own.path in by_path:
            continue
        if alike := [_pair(own, other) for other in left if other.data.shape == own.data.shape]:
            pairs.append(min(alike, key=lambda pair: pair.error))
            left.remove(pairs[-1].theirs)
    return pairs


def worst_of(pairs: Sequence[Pair]) -> Pair:
    return max(pairs, key=lambda pair: (not pair.has_one_shape, pair.error))


def _pair(mine: Output, theirs: Output) -> Pair:
    has_one_shape = mine.data.shape == theirs.data.shape
    return Pair(mine, theirs, distance.error(mine.data, theirs.data) if has_one_shape else 1, has_one_shape)
