"""Walking back from a tensor to the op that gave it its rank, dtype, device, layout or values."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from fxdebug.analysis.axes import is_weight
from fxdebug.analysis.graph import Vertex, as_list
from fxdebug.schema import ops
from fxdebug.schema.facts import ELLIPSIS, WHOLE_SLICE, part

_KEEP_VALUES = ops.TRANSPOSES | ops.RESHAPES | ops.SPLITS | ops.COPIES | ops.CASTS | {"expand", "expand_as"}
_KEEP_STRIDES = ops.BROADCASTING | ops.ACTIVATIONS | ops.CASTS | (ops.COPIES - {"contiguous"}) | ops.RESHAPES
_MAKE_STRIDES = ops.TRANSPOSES | ops.SPLITS | ops.words("getitem slice select narrow expand expand_as unfold")
_MAY_COPY = ops.words("getitem clone contiguous")
_RARER_VIEWS = ops.words("diagonal as_strided real imag broadcast_to")
_VIEWS = (_MAKE_STRIDES | ops.RESHAPES | ops.COPIES | _RARER_VIEWS) - _MAY_COPY
_MAX_SEARCHED = 48

Change = tuple[Vertex, Vertex | None]  # a result, and the operand that had another rank


class Descent(NamedTuple):
    """How a tensor came by its dtype or its device."""

    origin: Vertex  # the cast, factory or outside tensor that first had it
    mixer: Vertex | None  # the latest op at which it spread to an operand that had another


def rank_changes(tensor: Vertex) -> Iterator[Change]:
    """The changes of rank on a tensor's way, the latest first, without views that undo each other."""
    views: dict[int, Change] = {}
    for result, before in _every_rank_change(tensor):
        if before is None or not is_view(result) or result.numel != before.numel:
            yield from views.values()
            views.clear()
            yield result, before
        else:
            views.setdefault(result.rank, (result, before))
            while before.rank in views:
                views.popitem()
    yield from views.values()


def _every_rank_change(tensor: Vertex) -> Iterator[Change]:
    while not tensor.is_outsider:
        op = tensor.maker
        operands = [v for v in op.operands if not is_weight(v)] or op.operands
        if not operands or op.function in ops.FACTORIES:
            yield tensor, None
            return
        main = operands[0]
        if op.function in ops.BROADCASTING:
            # The oldest operand of full rank, since a residual branch only hands back what it got.
            full = [v for v in operands if v.rank == tensor.rank]
            least = min(operands, key=lambda v: v.rank or tensor.rank)
            is_lifted = all(v.numel < tensor.numel for v in full) or 0 < main.rank < tensor.rank
            if is_lifted and least.rank != tensor.rank:
                yield tensor, least
            main = min(full, key=lambda v: v.index, default=main)
        elif main.rank != tensor.rank:
            yield tensor, main
        tensor = main


def rank_changers(tensor: Vertex, limit: int = 2) -> list[Vertex]:
    return [result.maker for result, _ in itertools.islice(rank_changes(tensor), limit)]


def last_reshaper(tensor: Vertex) -> Vertex:
    """The latest op on the tensor's way that changed its shape at all, or the outside tensor."""
    while alike := [v for v in tensor.maker.operands if v.shape == tensor.shape and not is_weight(v)]:
        tensor = alike[0]
    return tensor.maker


def dtype_descent(tensor: Vertex) -> Descent:
    return _descent(tensor, lambda vertex: vertex.dtype, _chooses_dtype)


def device_descent(tensor: Vertex) -> Descent:
    return _descent(tensor, lambda vertex: vertex.info.device, lambda op: "device" in op.node.kwargs)


def _chooses_dtype(op: Vertex) -> bool:
    return op.function == "one_hot" or (op.function in ops.FACTORIES and "dtype" in op.node.kwargs)


def _descent(tensor: Vertex, trait: Callable[[Vertex], str], chooses: Callable[[Vertex], bool]) -> Descent:
    mixer = None
    while True:
        op = tensor.maker
        operands = op.operands[:1] if op.function in ops.CASTS else op.operands
        alike = [v for v in operands if trait(v) == trait(tensor)]
        if not alike or chooses(op):
            return Descent(op, mixer)
        is_mixed = any(trait(v) != trait(tensor) and v.dtype != "bool" for v in operands)
        if mixer is None and is_mixed and (op.function in ops.BROADCASTING or op.function in ("cat", "stack")):
            mixer = op
        tensor = min(alike, key=is_weight)


def stride_changer(tensor: Vertex) -> Vertex | None:
    """The view that left a tensor non-contiguous. Pointwise ops hand their operand's layout on."""
    while not tensor.is_outsider:
        op = tensor.maker
        if op.function in _MAKE_STRIDES and not _takes_whole_rows(op):
            return op
        if not op.operands or (op.function not in _KEEP_STRIDES and op.function not in _MAKE_STRIDES):
            return None
        tensor = next((v for v in op.operands if v.shape == tensor.shape), op.operands[0])
    return tensor


def _takes_whole_rows(op: Vertex) -> bool:
    """Whether it is a subscript that cuts nothing but the first dimension, which can't break contiguity."""
    if op.function != "getitem":
        return False
    items = as_list(op.argument("index"))
    has_step = bool(items) and part(items[0], "slice", [None])[-1] not in (None, 1)
    return not has_step and all(item in (None, WHOLE_SLICE, ELLIPSIS) for item in items[1:])


def is_view(tensor: Vertex) -> bool:
    """Whether the tensor may share its operand's memory."""
    op = tensor.maker
    return _is_plain_subscript(op) or (op.function in _VIEWS and bool(op.operands))


def _is_plain_subscript(op: Vertex) -> bool:
    """Whether it indexes with numbers and slices, and not with a tensor."""
    return op.function == "getitem" and len(op.operands) == 1


def value_maker(tensor: Vertex) -> Vertex:
    """The tensor as it was computed, before any views, copies and casts."""
    op = tensor.maker
    while op.operands and (op.function in _KEEP_VALUES or _is_plain_subscript(op)):
        tensor = op.operands[-1 if op.function == "rewritten" else 0]
        op = tensor.maker
    return tensor


def value_makers(tensor: Vertex, limit: int = 3) -> list[Vertex]:
    """The nearest ops that computed a tensor's values, one for each line, up to a layer with weights."""
    by_line: dict[Hashable, Vertex] = {}
    waiting = [tensor]
    for found in waiting:
        op = value_maker(found).maker
        if op.node.kind != "parameter" or found is tensor:
            by_line.setdefault(line_of(op), op)
        if len(by_line) == limit:
            break
        is_layer = op.function in ops.WITH_WEIGHTS and any(map(is_weight, op.operands))
        if not is_layer and op.function not in ops.FACTORIES and op.function != ops.ITERATIONS_BETWEEN:
            operands = op.operands[::-1] if op.function in ("copy", "setitem") else op.operands
            waiting += sorted(operands, key=lambda v: v.dtype == "bool")[: _MAX_SEARCHED - len(waiting)]
    return list(by_line.values())


def returner(tensor: Vertex) -> Vertex:
    """The op that made a tensor, past the views with which a recurrent or attention layer ends."""
    op = tensor.maker
    before = op.operands[0].maker if op.operands and is_view(op) else op
    is_layers = before.function in (*ops.RECURRENT, ops.MULTI_HEAD) and before.node.stack == op.node.stack
    return before if is_layers else op


def first_flagged(tensor: Vertex) -> Vertex:
    """Where a non-finite tensor's flag first shows."""
    while earlier := [operand for operand in tensor.maker.operands if operand.info.flag]:
        tensor = max(earlier, key=lambda operand: operand.info.flag == tensor.info.flag)
    return tensor


def line_of(vertex: Vertex) -> Hashable:
    """A key that the ops of one line of one module share. Whatever has no line is its own key."""
    if vertex.is_outsider or not vertex.node.stack:
        return vertex
    return vertex.node.module, vertex.node.stack[-1].file, vertex.node.stack[-1].line
