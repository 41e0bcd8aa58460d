"""Comparing a weight's shape with those of its peers: the same weight in the model's like layers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fxdebug.analysis.graph import Vertex

Shape = tuple[int, ...]
Pattern = tuple[str, str]  # a path before and after one of its numbers


class Oddity(NamedTuple):
    """A weight with a shape of its own, among peers that agree on another."""

    block: str  # the numbered module that holds it, such as `layers.3`
    usual: Shape
    peers: list[str]  # the paths of those with the usual shape
    is_first: bool  # of those and itself
    is_last: bool
    is_alone: bool  # the rest of its block has the usual sizes, as far as those in dispute go
    usual_matrices: int  # if so, how many of the matrices there have just the usual shape
    extra_sizes: set[int]  # those of the layers that only its block has, such as a shortcut to another width


class Weights:
    """The shape of each of a model's parameters, whether it ran or not."""

    def __init__(self, red: Vertex) -> None:
        self.shapes = {path: tuple(shape) for path, shape in red.node.facts.get("like_shapes", {}).items()}
        self.shapes |= {v.node.target: v.shape for v in red.graph.vertices if v.node.kind == "parameter"}
        self._families: dict[Pattern, dict[int, str]] = defaultdict(dict)
        self._held: dict[str, list[str]] = defaultdict(list)  # by each module above them
        for path in self.shapes:
            for dot in re.finditer(r"\.", path):
                self._held[path[: dot.start()]].append(path)
            for pattern, number in _numbers(path):
                self._families[pattern][number] = path

    def oddities(self, path: str) -> Iterator[Oddity]:
        """How a weight differs from its peers, once for each number in its path, such as a layer's and an expert's."""
        shape = self.shapes[path]
        for pattern, number in _numbers(path):
            family = {n: other for n, other in self._families[pattern].items() if len(self.shapes[other]) == len(shape)}
            block = ".".join(path.split(".")[: pattern[0].count(".") + 1])
            if any(self.shapes[other] != shape for other in family.values()):
                yield from self._among(family, number, block)

    def is_unique_size(self, size: int, path: str, oddity: Oddity | None) -> bool:
        """Whether no other layer is built for this size. Those that differ along with it, in its block, don't count."""
        own = {other for other in self.shapes if layer_of(other) == layer_of(path)}
        if oddity is not None:
            own |= {f"{oddity.block}.{name}" for name in self._around(oddity.peers[0], oddity.block)}
        return not any(size in shape[:2] for other, shape in self.shapes.items() if other not in own)

    def _among(self, family: dict[int, str], number: int, block: str) -> Iterator[Oddity]:
        shape, rest = self.shapes[family[number]], self._around(family[number], block)
        peers = self._majority(family, number, block)
        if not peers:
            return
        usual, theirs = self.shapes[family[peers[0]]], self._around(family[peers[0]], block)
        shared = {name: ours for name, ours in rest.items() if name in theirs}
        disputed = {size for pair in zip(shape, usual, strict=True) if pair[0] != pair[1] for size in pair}
        is_alone = not any(_differs_in(disputed, ours, theirs[name]) for name, ours in shared.items())
        alike = [name for name, ours in shared.items() if len(ours) > 1 and ours == theirs[name]]
        usual_matrices = len(alike) if is_alone else 0
        if usual_matrices < 2 and any(self.shapes[other] == shape for n, other in family.items() if n != number):
            return  # it may as well be of that other's kind, and the one layer beside it be wrong
        yield Oddity(
            block,
            usual,
            [family[n] for n in peers],
            is_first=number < peers[0],
            is_last=number > peers[-1],
            is_alone=is_alone,
            usual_matrices=usual_matrices,
            extra_sizes={size for name in rest if name not in theirs for size in rest[name][:2]},
        )

    def _majority(self, family: dict[int, str], number: int, block: str) -> list[int]:
        """The peers that agree on another shape. Only the blocks most like its own vote, as in a stage of a ResNet."""
        rest = self._around(family[number], block)
        gaps = {n: _gap(rest, self._around(other, block)) for n, other in sorted(family.items()) if n != number}
        least = min(gaps.values())
        votes = {n: self.shapes[family[n]] for n, gap in gaps.items() if gap == least}
        usual = Counter(votes.values()).most_common(1)[0][0]
        peers = [n for n, vote in votes.items() if vote == usual]
        # The first and the last of a stack have sizes of their own, so theirs is no dissent.
        dissent = set(votes) - set(peers) - {min(family), max(family)}
        return peers if len(peers) > len(dissent) and self.shapes[family[number]] not in votes.values() else []

    def _around(self, path: str, block: str) -> dict[str, Shape]:
        """The other layers' weights in the module that holds `path` at the depth of `block`, by their paths in it."""
        holder = ".".join(path.split(".")[: block.count(".") + 1])
        held = (other for other in self._held[holder] if layer_of(other) != layer_of(path))
        return {other.removeprefix(f"{holder}."): self.shapes[other] for other in held}


def layer_of(path: str) -> str:
    """The module that a weight belongs to, also where a parametrisation holds it."""
    return path.rpartition(".")[0].partition(".parametrizations.")[0]


def _numbers(path: str) -> Iterator[tuple[Pattern, int]]:
    """Each number in the path of a weight's module, as in `layers.3` or `conv3`."""
    for found in re.finditer(r"\d+", layer_of(path)):
        yield (path[: found.start()], path[found.end() :]), int(found[0])


def _differs_in(sizes: set[int], ours: Shape, theirs: Shape) -> bool:
    return any(size in sizes for size, other in zip(ours, theirs, strict=False) if size != other)


def _gap(ours: dict[str, Shape], theirs: dict[str, Shape]) -> tuple[int, int]:
    """How many weights two blocks have in different shapes, and how many only one of them has."""
    return sum(theirs.get(name, shape) != shape for name, shape in ours.items()), len(ours.keys() ^ theirs.keys())
