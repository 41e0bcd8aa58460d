"""Shapes that must line up and don't: broadcasting, in-place results, expand, cat and stack."""

import re
from collections.abc import Sequence

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, clash, interleaved, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_SLOT = re.compile(r"(?:Target sizes:|indexing result of shape) (\[.*?\])")
_SHRINKERS = ops.POOLS | ops.CONVOLUTIONS | {"interpolate"}


def disagreement(tensors: Sequence[Vertex], skip: int = 0, stretches: bool = True) -> tuple[Axis, Axis] | None:
    """The last pair of dimensions that can't broadcast, leaving out the `skip` at the end."""
    for back in range(skip + 1, max((tensor.rank for tensor in tensors), default=0) + 1):
        sides = [tensor.axis(-back) for tensor in tensors if tensor.rank >= back]
        sides = [side for side in sides if side.size != 1 or not stretches]
        if other := next((side for side in sides if side.size != sides[0].size), None):
            return sides[0], other
    return None


def overhang(tensor: Vertex, shape: Sequence[int]) -> int | None:
    """The last dimension, counted from the end, in which `tensor` can't be stretched to `shape`."""
    pairs = enumerate(zip(reversed(tensor.shape), reversed(shape), strict=False), 1)
    return next((-back for back, (size, goal) in pairs if size not in (1, goal) and goal != -1), None)


def against(first: Axis, second: Axis) -> str:
    return (
        f"{words.shaped(first.tensor)} has {first.size} in dim {first.dim}"
        f" where {words.shaped(second.tensor)} has {second.size}" + f" in dim {second.dim}" * (second.dim != first.dim)
    )


def mismatch(hint: str, first: Axis, second: Axis) -> Findings:
    """Two dimensions that should be equal, and what explains the difference."""
    short, long = sorted((first.tensor, second.tensor), key=lambda tensor: tensor.rank)
    rounded = _rounding(first, second) or _rounding(second, first)
    subscript = _aligning_subscript(short, long)
    leading = [*lineage.rank_changers(short, 1), lineage.value_maker(short).maker, short.maker] if subscript else []
    changers = [lineage.rank_changers(t, 1) for t in (short, long) if short.rank != long.rank]
    if subscript:
        yield Finding(hint, [v for v in leading if not v.is_outsider])
        yield Finding(
            f"broadcasting lines shapes up from the right; {words.shaped(short)} would fit if indexed with {subscript}",
            [*interleaved(changers), axes.history(first).setter, axes.history(second).setter],
            (first, second),
        )
        return
    yield from clash(hint, first, second, first=rounded.related if rounded else (), then=interleaved(changers))
    if rounded:
        yield rounded
    elif short.shape != long.shape and sorted(short.shape) == sorted(long.shape):
        yield Finding("the two have the same sizes in another order")


def _aligning_subscript(short: Vertex, long: Vertex) -> str:
    """`[:, :, None]`, if the shorter shape is the longer one with dimensions left out."""
    if not 0 < short.rank < long.rank or overhang(short, long.shape) is None:
        return ""
    waiting, items = list(short.shape), []
    for size in long.shape:
        fits = bool(waiting) and waiting[0] in (size, 1)
        items.append(":" if fits else "None")
        waiting = waiting[fits:]
    return "" if waiting else f"[{', '.join(items)}]"


def _rounding(axis: Axis, other: Axis) -> Finding | None:
    """A downsampling that couldn't divide the other side's size evenly, and an upsampling since."""
    has_grown = False
    for past in axes.resizings(axis):
        before, after = past.sources[0].size if past.sources else 0, past.origin.size
        is_uneven = 0 < after < before and before % after and round(before / after) > 1
        if has_grown and is_uneven and before == other.size and past.setter.function in _SHRINKERS:
            hint = f"{words.source(past.setter)} rounded {before} to {after}, which upsampling can't undo"
            return Finding(f"{hint}; pad or crop to one size", [past.setter])
        has_grown |= after > before
    return None


def broadcast_sizes(red: Vertex, failure: Failure) -> Findings:
    tensors = [tensor for tensor in red.operands if tensor is not red.tensor("out")]
    if pair := disagreement(tensors):
        yield from mismatch(f"can't broadcast: {against(*pair)}", *pair)
    elif red.node.inplace and tensors == red.operands:
        for other in tensors[1:]:
            if (dim := overhang(other, tensors[0].shape)) is not None:
                sides = tensors[0].axis(dim), other.axis(dim)
                yield from clash(f"an in-place op can't grow its target: {against(*sides)}", *sides)
            elif other.rank > tensors[0].rank:
                hint = f"an in-place op can't grow {words.shaped(tensors[0])} to {other.rank} dimensions"
                yield from wrong_rank(hint, other, tensors[0])


def expand_sizes(red: Vertex, failure: Failure) -> Findings:
    tensor, model = red.tensor("input"), red.tensor("other")
    goal = model.shape if model else red.trailing_sizes()
    if not (tensor and goal):
        return
    if len(goal) < tensor.rank:
        hint = f"{wording.sizes(goal)} has fewer dimensions than {words.shaped(tensor)}"
        yield from wrong_rank(hint, tensor)
    elif red.function != "repeat" and (dim := overhang(tensor, goal)) is not None:
        hint = f"only a size of 1 can expand, and {words.shaped(tensor)} has {tensor.shape[dim]}"
        hint += f" where {wording.sizes(goal)} has {goal[dim]}"
        if model:
            yield from mismatch(hint, tensor.axis(dim), model.axis(dim))
        else:
            yield from clash(hint, tensor.axis(dim), then=lineage.rank_changers(tensor, 1))


def stored_size(red: Vertex, failure: Failure) -> Findings:
    target, value = red.tensor("input"), red.tensor("value")
    quoted = _SLOT.search(failure.message)
    slot = [int(size) for size in re.findall(r"\d+", quoted[1])] if quoted else None
    slot = list(target.shape) if target and red.function == "copy" else slot
    if target and value and slot is not None and (dim := overhang(value, slot)) is not None:
        hint = f"{words.shaped(value)} doesn't fit the {wording.sizes(slot)} that it is written to"
        yield from clash(hint, value.axis(dim), then=[lineage.last_reshaper(target)])


def joined_sizes(red: Vertex, failure: Failure) -> Findings:
    is_stack = red.function == "stack"
    parts = [part for part in red.tensors("tensors") if is_stack or part.shape != (0,)]
    if not parts or (red.function in ("hstack", "vstack") and min(part.rank for part in parts) < 2):
        return
    first = parts[0]
    if other := next((part for part in parts if part.rank != first.rank), None):
        hint = f"{red.function} needs equal ranks and got {words.shaped(first)} and {words.shaped(other)}"
        yield from wrong_rank(hint, *sorted((first, other), key=lambda part: part.rank))
        return
    along = red.number("dim", red.number("axis", int(red.function == "hstack")))
    if not is_stack and not -first.rank <= along < first.rank:
        return
    for other in parts[1:]:
        differing = [dim for dim in range(first.rank) if first.shape[dim] != other.shape[dim]]
        if wrong := [dim for dim in differing if is_stack or dim != along % first.rank]:
            sides = first.axis(wrong[0]), other.axis(wrong[0])
            need = "stack needs equal shapes" if is_stack else f"joining along dim {along} needs the rest equal"
            yield from mismatch(f"{need}: {against(*sides)}", *sides)
            yield Finding(axes=[part.axis(dim) for dim in wrong for part in (first, other)])
            is_rounding = _rounding(*sides) or _rounding(*reversed(sides))
            if not is_stack and not is_rounding and _differ_only_in(parts, wrong[0]):
                yield Finding(f"only dim {wrong[0]} differs, so they would join along that one")
            return


def _differ_only_in(parts: Sequence[Vertex], dim: int) -> bool:
    return len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) == 1


RULES: Table = [
    (ops.BROADCASTING | {"masked_select"}, broadcast_sizes),
    (ops.words("expand expand_as broadcast_to repeat"), expand_sizes),
    ({"setitem", "index_put", "copy"}, stored_size),
    (ops.words("cat stack hstack vstack"), joined_sizes),
]
