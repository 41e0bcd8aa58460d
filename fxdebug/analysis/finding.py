"""What a rule looks at, what it finds, and the findings that many rules share."""

import enum
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fxdebug.analysis import axes, layer_widths, lineage, words
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_RANK_CHANGES = {1: "added an axis", -1: "dropped an axis"}


class Rank(enum.IntEnum):
    """A finding's place in the summary."""

    ROOT = 0  # it lies behind the red op's own trouble, so it leads
    USUAL = 1
    DETAIL = 2  # true, but it adds little, so the summary leaves it out


@dataclass(frozen=True)
class Finding:
    """A proven statement about a failure, the nodes behind it, the dimensions at odds, and what to try against it."""

    hint: str = ""
    related: Sequence[Vertex] = ()
    axes: Sequence[Axis] = ()
    advice: str = ""
    rank: Rank = Rank.USUAL

    @property
    def text(self) -> str:
        """The statement with its advice, as `failure.hints` has it."""
        return "; ".join(part for part in (self.hint, self.advice) if part)


Item = TypeVar("Item")
Findings = Iterator[Finding]
Rule = Callable[[Vertex, Failure], Findings]
Table = Sequence[tuple[Container[str] | None, Rule]]  # each rule with its functions; None stands for all


def apply(table: Table, red: Vertex, failure: Failure) -> Findings:
    """The findings of each rule that is for the op."""
    for functions, rule in table:
        if functions is None or red.function in functions:
            yield from rule(red, failure)


def clash(
    hint: str, *sides: Axis, first: Sequence[Vertex] = (), then: Sequence[Vertex] = (), advice: str = ""
) -> Findings:
    """Dimensions that disagree, and where each got its size. `first` and `then` are further suspects.

    The advice gives way to that of any finding which explains the difference.
    """
    traced = [(side, axes.history(side)) for side in sides if not axes.is_weight(side.tensor)]
    suspects = interleaved([*(_suspects(side, past) for side, past in traced), then])
    suspects += [side.tensor.maker for side in sides if not side.tensor.is_outsider]
    yield Finding(hint, [*first, *ops_first(suspects)], sides)
    if len(sides) == 2:
        yield from _batch_remade(*sides)
        yield from _batch_remade(*reversed(sides))
        yield from _odd_factor(*sides)
    origins = []
    is_plain = True  # from the operands' own lines in the summary
    for side, past in traced:
        if side.tensor.is_outsider or past.setter in first:
            continue
        if past.sources and (projection := layer_widths.projection(side)):
            yield Finding(words.descent(projection))
        else:
            origins.append((side.size, _provenance(past)))
            is_plain &= past.setter is side.tensor.maker and not words.is_layer(past.setter)
    if origins:
        (size, setter), *others = dict.fromkeys(origins)
        text = f"the {size} comes from {setter}" + "".join(f", the {n} from {s}" for n, s in others)
        yield Finding(text, rank=Rank.DETAIL if is_plain else Rank.USUAL)
    yield Finding(advice=advice or _where_to_change(sides))


def _batch_remade(side: Axis, other: Axis) -> Findings:
    """A `view(-1, features)` with the wrong number of features, which raises nothing and changes the batch."""
    view = axes.history(side).origin
    op = view.tensor
    goal = op.trailing_sizes() if op.function in ("view", "reshape") and view.dim == 0 else None
    if not (goal and len(goal) == 2 and goal[0] == -1 and op.operands):
        return
    before = op.operands[0]
    # To keep the last dimension is to merge the others on purpose, as of a batch of sequences.
    if before.rank > 2 and before.shape[0] == other.size != side.size and goal[1] not in (1, before.shape[-1]):
        features = math.prod(before.shape[1:])
        hint = f"{words.source(op)} turns a batch of {other.size} into {side.size} rows: each sample of {before.info}"
        hint += f" has {features} features, not {goal[1]}"
        yield Finding(hint, advice=f"use flatten(1), and size the next layer for {features} features", rank=Rank.ROOT)


def _odd_factor(side: Axis, other: Axis) -> Findings:
    """Two flattened dimensions that differ in just one of those that went into them, such as the steps."""
    pasts = axes.history(side), axes.history(other)
    mine, theirs = (past.sources if past.setter.function in ops.RESHAPES else [] for past in pasts)
    if len(mine) < 2 or len(mine) != len(theirs):
        return
    odd = [pair for pair in zip(mine, theirs, strict=True) if pair[0].size != pair[1].size]
    sizes = [[axis.size for axis in factors] for factors in (mine, theirs)]
    if len(odd) == 1 and list(map(math.prod, sizes)) == [side.size, other.size]:
        hint = f"the {side.size} is {wording.product(sizes[0])}, and the {other.size} is {wording.product(sizes[1])}"
        yield Finding(hint, advice=_where_to_change(odd[0]))


def _where_to_change(sides: Sequence[Axis]) -> str:
    """`change the 8 of text (Linear) at net.py:9 to 6, or the 6 of the input x to 8`."""
    setters = [words.source(axes.history(side).setter) for side in sides]
    if len(sides) != 2 or sides[0].size == sides[1].size or setters[0] == setters[1]:
        return ""
    one, other = (side.size for side in sides)
    if any(axes.history(side).setter.function.endswith("pad_packed_sequence") for side in sides):
        return f"pass total_length={max(one, other)} to pad_packed_sequence, which else pads to the batch's longest"
    return f"change the {one} of {setters[0]} to {other}, or the {other} of {setters[1]} to {one}"


def _provenance(past: axes.History) -> str:
    """What set a size. An input's size is seldom the mistake, so for that it adds the op that moved it here."""
    if past.setter.is_outsider and past.movers:
        return f"{words.source(past.setter)} by way of {words.source(past.movers[0])}"
    return words.source(past.setter)


def wrong_rank(hint: str, *tensors: Vertex, advice: str = "") -> Findings:
    """Tensors with the wrong number of dimensions, and the op that last changed it. The advice is as for `clash`."""
    suspects = interleaved(map(_rank_suspects, tensors))
    yield Finding(hint, [suspect for suspect in suspects if suspect.node.kind != "parameter"])
    for tensor in tensors:
        result, before = next(lineage.rank_changes(tensor), (tensor, None))
        if before is not None and not axes.is_weight(tensor):
            change = _RANK_CHANGES.get(result.rank - before.rank, "changed the rank")
            if result.function in ops.BROADCASTING and result.rank > before.rank:
                change += " by broadcasting"
            hint = f"{words.source(result)} {change}: {before.info} → {result.info}"
            yield Finding(hint, advice=_against_the_change(result, before))
    yield Finding(advice=advice)


def _against_the_change(result: Vertex, before: Vertex) -> str:
    """Advice for a change of rank that comes unasked."""
    op = result.maker
    if op.function == "squeeze" and len(op.arguments) == 1 and before.shape[0] == 1:
        return "give squeeze a dim: without one it also drops a batch of 1"
    return ""


def _rank_suspects(tensor: Vertex) -> list[Vertex]:
    """The ops that last changed the rank, and those after which an axis may have been forgotten."""
    changers = lineage.rank_changers(tensor, 3)
    return [*changers[:2], lineage.value_maker(tensor).maker, *changers[2:], tensor.maker]


def interleaved(lists: Iterable[Sequence[Vertex]]) -> list[Vertex]:
    """The first of each list, then the second of each, and so on."""
    return present(*itertools.chain(*itertools.zip_longest(*lists)))


def present(*items: Item | None) -> list[Item]:
    """The items that aren't None."""
    return [item for item in items if item is not None]


def ops_first(suspects: Iterable[Vertex]) -> list[Vertex]:
    """The suspects with inputs and weights last, since a line of the model tells more than they do."""
    return sorted(suspects, key=lambda vertex: vertex.is_outsider)


def makers_of(tensors: Iterable[Vertex]) -> list[Vertex]:
    """The nearest ops that computed those of the tensors that aren't weights."""
    return interleaved(lineage.value_makers(tensor, 2) for tensor in tensors if not axes.is_weight(tensor))


def _suspects(side: Axis, past: axes.History) -> list[Vertex]:
    """What set the size and what moved it, then what set the sizes that it was worked out from."""
    earlier = _latest_first(past.sources)
    earliest = _latest_first([source for before in earlier for source in before.sources])
    setters = list(dict.fromkeys(before.setter for before in (*earlier, *earliest[:1])))
    found = [past.setter]
    if past.sources and (projection := layer_widths.projection(side)):
        found += present(projection.layer)
    found += [*past.movers[:1], *setters[:2], lineage.value_maker(side.tensor).maker, *setters[2:3]]
    return ops_first(dict.fromkeys(found))


def _latest_first(sources: Sequence[Axis]) -> list[axes.History]:
    return sorted(map(axes.history, sources[:4]), key=lambda past: -past.setter.index)
