"""Shapes that must line up and don't: broadcasting, in-place results, expand, cat and stack."""

import itertools
import re
from collections.abc import Iterator, Sequence

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank, clash, interleaved, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.analysis.hints.error_messages import (
    BROADCAST,
    EXPANSION,
    MISFIT,
    TOO_FEW_SIZES,
    Explanations,
    explains,
    quotes,
)
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_SLOT = re.compile(r"(?:Target sizes:|indexing result of shape) (\[.*?\])")
_SHRINKERS = ops.POOLS | ops.CONVOLUTIONS | {"interpolate"}
# How a join reads a part with too few dimensions, by its rank. None stands for an added size of 1.
_LIFTED: dict[str, list[tuple[int | None, ...]]] = {
    "hstack": [(None,)],
    "vstack": [(None, None), (None, 0)],
    "column_stack": [(None, None), (0, None)],
    "dstack": [(None, None, None), (None, 0, None), (0, 1, None)],
}
_JOINED_ALONG = {"hstack": 1, "vstack": 0, "column_stack": 1, "dstack": 2}


def disagreement(failure: Failure, tensors: Sequence[Vertex], skip: int = 0) -> tuple[Axis, Axis] | None:
    """The last pair of dimensions that can't broadcast and that the error quotes, without the `skip` at the end."""
    pairs = (pair for pair in differences(tensors, skip) if 1 not in (pair[0].size, pair[1].size))
    return next((pair for pair in pairs if quotes(failure, pair[0].size, pair[1].size)), None)


def differences(tensors: Sequence[Vertex], skip: int = 0) -> Iterator[tuple[Axis, Axis]]:
    """Each pair of dimensions that line up from the right and differ in size, the last first."""
    for back in range(skip + 1, max((tensor.rank for tensor in tensors), default=0) + 1):
        sides = [tensor.axis(-back) for tensor in tensors if tensor.rank >= back]
        yield from (pair for pair in itertools.combinations(sides, 2) if pair[0].size != pair[1].size)


def overhang(tensor: Vertex, shape: Sequence[int]) -> int | None:
    """The last dimension, counted from the end, in which `tensor` can't be stretched to `shape`."""
    pairs = enumerate(zip(reversed(tensor.shape), reversed(shape), strict=False), 1)
    return next((-back for back, (size, goal) in pairs if size not in (1, goal) and goal != -1), None)


def against(first: Axis, second: Axis) -> str:
    """`x f32[2,3] has 3 in dim 1 where y f32[2,4] has 4`."""
    text = f"{words.shaped(first.tensor)} has {first.size} in dim {first.dim}"
    text += f" where {words.shaped(second.tensor)} has {second.size}"
    return text if second.dim == first.dim else f"{text} in dim {second.dim}"


def mismatch(hint: str, first: Axis, second: Axis) -> Findings:
    """Two dimensions that should be equal, and what explains the difference."""
    short, long = sorted((first.tensor, second.tensor), key=lambda tensor: tensor.rank)
    changers = []
    if short.rank != long.rank:
        changers = [*lineage.rank_changers(short, 1), *lineage.rank_changers(long, 1)]
    if subscript := _aligning_subscript(short, long):
        leading = [*lineage.rank_changers(short, 1), lineage.value_maker(short).maker, short.maker]
        yield Finding(hint, [v for v in leading if not v.is_outsider])
        yield Finding(
            f"broadcasting lines shapes up from the right, and {words.shaped(short)} has fewer dimensions",
            [*changers, axes.history(first).setter, axes.history(second).setter],
            (first, second),
            f"{words.name(short)} would fit if indexed with {subscript}",
        )
        return
    rounded = _rounding(first, second) or _rounding(second, first)
    yield from clash(hint, first, second, first=rounded.related if rounded else (), then=changers)
    if rounded:
        yield rounded
    elif short.shape != long.shape and sorted(short.shape) == sorted(long.shape):
        yield Finding("the two have the same sizes in another order", advice="transpose or permute one of them")


def _aligning_subscript(short: Vertex, long: Vertex) -> str:
    """`[:, :, None]`, if the shorter shape is the longer one with dimensions left out."""
    if not 0 < short.rank < long.rank or overhang(short, long.shape) is None:
        return ""
    waiting, items = list(short.shape), []
    for size in long.shape:
        if waiting and waiting[0] in (size, 1):
            items.append(":")
            del waiting[0]
        else:
            items.append("None")
    return "" if waiting else f"[{', '.join(items)}]"


def _rounding(axis: Axis, other: Axis) -> Finding | None:
    """A downsampling that couldn't divide the other side's size evenly, and an upsampling since."""
    has_grown = False
    for past in axes.resizings(axis):
        if not past.sources:
            break
        before, after = past.sources[0].size, past.origin.size
        is_uneven = 0 < after < before and before % after and round(before / after) > 1
        if has_grown and is_uneven and before == other.size and past.setter.function in _SHRINKERS:
            hint = f"{words.source(past.setter)} rounded {before} to {after}, which upsampling can't undo"
            return Finding(
                hint, [past.setter], advice="pad or crop to one size, or use inputs that halve evenly", rank=Rank.ROOT
            )
        has_grown |= after > before
    return None


@explains(BROADCAST, EXPANSION)
def broadcast_sizes(red: Vertex, failure: Failure) -> Findings:
    tensors = [tensor for tensor in red.operands if tensor is not red.tensor("out")]
    if pair := disagreement(failure, tensors):
        yield from mismatch(f"can't broadcast: {against(*pair)}", *pair)


@explains(MISFIT, TOO_FEW_SIZES)
def grown_target(red: Vertex, failure: Failure) -> Findings:
    tensors = red.operands
    if not red.node.inplace or red.tensor("out") or disagreement(failure, tensors):
        return
    advice = "if the result is meant to be larger, write it out of place"
    for other in tensors[1:]:
        if (dim := overhang(other, tensors[0].shape)) is not None:
            sides = tensors[0].axis(dim), other.axis(dim)
            yield from clash(f"an in-place op can't grow its target: {against(*sides)}", *sides, advice=advice)
        elif other.rank > tensors[0].rank:
            hint = f"an in-place op can't grow {words.shaped(tensors[0])} to {other.rank} dimensions"
            yield from wrong_rank(hint, other, tensors[0], advice=advice)


@explains(TOO_FEW_SIZES, "repeat dims can not be smaller")
def expanded_rank(red: Vertex, failure: Failure) -> Findings:
    tensor, goal = red.tensor("input"), goal_shape(red)
    if tensor and goal and len(goal) < tensor.rank:
        hint = f"{wording.sizes(goal)} has fewer dimensions than {words.shaped(tensor)}"
        yield from wrong_rank(hint, tensor, advice=f"give {red.function} a size for each of the {tensor.rank}")


@explains(EXPANSION)
def expanded_sizes(red: Vertex, failure: Failure) -> Findings:
    tensor, model, goal = red.tensor("input"), red.tensor("other"), goal_shape(red)
    if not tensor or (dim := overhang(tensor, goal)) is None:
        return
    hint = f"only a size of 1 can expand, and {words.shaped(tensor)} has {tensor.shape[dim]}"
    hint += f" where {wording.sizes(goal)} has {goal[dim]}"
    if model:
        yield from mismatch(hint, tensor.axis(dim), model.axis(dim))
    else:
        advice = "unsqueeze the dimension that is to expand, or use repeat to copy a larger one"
        yield from clash(hint, tensor.axis(dim), then=lineage.rank_changers(tensor, 1), advice=advice)


def goal_shape(red: Vertex) -> list[int]:
    """What a view or an expansion was asked for, as sizes or by another tensor."""
    model = red.tensor("other")
    return list(model.shape) if model else red.trailing_sizes() or []


@explains(MISFIT, "cannot be broadcast to indexing result")
def stored_size(red: Vertex, failure: Failure) -> Findings:
    target, value = red.tensor("input"), red.tensor("value")
    if not (target and value):
        return
    if red.function == "copy":
        slot = list(target.shape)
    elif quoted := _SLOT.search(failure.message):
        slot = [int(size) for size in re.findall(r"\d+", quoted[1])]
    else:
        return
    if (dim := overhang(value, slot)) is not None:
        hint = f"{words.shaped(value)} doesn't fit the {wording.sizes(slot)} that it is written to"
        advice = f"write to a part of the value's size, or cut the value to {wording.sizes(slot)}"
        yield from clash(hint, value.axis(dim), then=[lineage.last_reshaper(target)], advice=advice)


@explains("stack expects each tensor to be equal size", "(Number of dimensions|Sizes) of tensors must match")
def stacked_shapes(red: Vertex, failure: Failure) -> Findings:
    parts = red.tensors("tensors")
    other = next((part for part in parts if part.shape != parts[0].shape), None)
    if other and other.rank != parts[0].rank:
        yield from _unequal_ranks(red, parts[0], other)
    elif other:
        pairs = list(differences([parts[0], other]))[::-1]
        yield from mismatch(f"stack needs equal shapes: {against(*pairs[0])}", *pairs[0])
        yield Finding(axes=[side for pair in pairs for side in pair])


@explains("zero-dimensional tensor .* cannot be concatenated")
def joined_scalar(red: Vertex, failure: Failure) -> Findings:
    parts = red.tensors("tensors")
    if scalars := [part for part in parts if not part.rank]:
        fix = "use stack" if scalars == parts else "unsqueeze it"
        yield from wrong_rank(f"{words.shaped(scalars[0])} has no dimension to join along", scalars[0], advice=fix)


@explains("must have same number of dimensions", "Number of dimensions of tensors must match")
def joined_ranks(red: Vertex, failure: Failure) -> Findings:
    parts = _parts(red)
    if other := next((part for part in parts if len(_as_read(red, part)) != len(_as_read(red, parts[0]))), None):
        yield from _unequal_ranks(red, parts[0], other)


def _unequal_ranks(red: Vertex, first: Vertex, other: Vertex) -> Findings:
    hint = f"{red.function} needs equal ranks and got {words.shaped(first)} and {words.shaped(other)}"
    short, long = sorted((first, other), key=lambda part: part.rank)
    yield from wrong_rank(hint, short, long, advice=f"unsqueeze {words.name(short)} to {long.rank} dimensions")


@explains("Sizes of tensors must match")
def joined_sizes(red: Vertex, failure: Failure) -> Findings:
    parts = _parts(red)
    shapes = [_as_read(red, part) for part in parts]
    if not (shapes and shapes[0]):
        return
    along = _JOINED_ALONG.get(red.function, red.number("dim", red.number("axis", 0))) % len(shapes[0])
    for other, shape in zip(parts, shapes, strict=True):
        if len(shape) != len(shapes[0]):
            continue
        wrong = [dim for dim, size in enumerate(shape) if size != shapes[0][dim] and dim != along]
        if not wrong:
            continue
        need = f"joining along dim {along} needs the rest equal"
        if parts[0].rank == other.rank == len(shape):
            yield from _unjoinable(red, need, parts, other, wrong)
        else:
            yield from _unjoinable_once_lifted(red, need, (parts[0], other), wrong[0])
        return


def _unjoinable(red: Vertex, need: str, parts: Sequence[Vertex], other: Vertex, wrong: list[int]) -> Findings:
    sides = parts[0].axis(wrong[0]), other.axis(wrong[0])
    yield from mismatch(f"{need}: {against(*sides)}", *sides)
    yield Finding(axes=[part.axis(dim) for dim in wrong for part in (parts[0], other)])
    is_rounding = _rounding(*sides) or _rounding(*reversed(sides))
    if not is_rounding and _differ_only_in(parts, wrong[0]):
        is_dim_given = red.function != "cat" or len(red.arguments) > 1
        advice = "" if is_dim_given else f"pass dim={wrong[0]}: without one it joins along dim 0"
        yield Finding(f"only dim {wrong[0]} differs, so they would join along that one", advice=advice)


def _unjoinable_once_lifted(red: Vertex, need: str, pair: Sequence[Vertex], wrong: int) -> Findings:
    read = [f"{words.shaped(part)} as {wording.sizes(_as_read(red, part))}" for part in pair]
    hint = f"{red.function} reads {wording.listed(read)}, and {need}"
    sides = [Axis(part, dim) for part in pair if (dim := _own_dims(red, part)[wrong]) is not None]
    changers = interleaved(lineage.rank_changers(part, 1) for part in pair)
    yield from clash(hint, *sides, then=changers, advice="unsqueeze the parts yourself, and cat them along a named dim")


def _parts(red: Vertex) -> list[Vertex]:
    """The tensors to join, without the empty vectors, which torch skips."""
    return [part for part in red.tensors("tensors") if _as_read(red, part) != [0]]


def _own_dims(red: Vertex, part: Vertex) -> Sequence[int | None]:
    """For each dimension that the join sees, the part's own, or None where the join adds one."""
    lifted = _LIFTED.get(red.function, [])
    return lifted[part.rank] if part.rank < len(lifted) else range(part.rank)


def _as_read(red: Vertex, part: Vertex) -> list[int]:
    """The part's shape as the join sees it."""
    return [1 if dim is None else part.shape[dim] for dim in _own_dims(red, part)]


def _differ_only_in(parts: Sequence[Vertex], dim: int) -> bool:
    return len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) == 1


_EXPANSIONS = ops.words("expand expand_as broadcast_to")
RULES: Explanations = [
    (ops.BROADCASTING | {"masked_select", "prelu_kernel"}, broadcast_sizes),
    (ops.BROADCASTING, grown_target),
    (_EXPANSIONS | {"repeat"}, expanded_rank),
    (_EXPANSIONS, expanded_sizes),
    ({"setitem", "index_put", "copy"}, stored_size),
    ({"stack"}, stacked_shapes),
    ({"cat"}, joined_scalar),
    (ops.JOINS, joined_ranks),
    (ops.JOINS, joined_sizes),
]
