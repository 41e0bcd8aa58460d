"""Indices outside a table, a dimension or the classes, and subscripts that don't fit their tensor."""

import re

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, clash, interleaved, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import WHOLE_SLICE

_OF_INDICES = re.compile(r"out of (range|bounds)|[Cc]lass values|index", re.I)


def index_out_of_range(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    is_the_cause = facts.get("asserted") or _OF_INDICES.search(failure.message)
    if "bad_index" not in facts or not is_the_cause or not (found := _lookup(red)):
        return
    indices, axis = found
    value, limit, count = facts["bad_index"], facts["index_limit"], facts["bad_indices"]
    uncast = indices.operands[0] if indices.function in ops.CASTS and not words.is_named(indices) else indices
    held = f"{words.name(uncast)} holds {value}" + f" at {wording.sizes(facts['bad_index_at'])}" * bool(indices.rank)
    if red.function.startswith("embedding") and axis:
        room = f"{words.subject(red) if words.is_layer(red) else 'the table'} has {wording.count(limit, 'row')}"
    elif red.function in ops.CLASS_LOSSES or axis is None:
        room = f"there {'is' if limit == 1 else 'are'} {wording.count(limit, 'class')}"
    else:
        room = f"dim {axis.dim} of {words.shaped(axis.tensor)} has {limit}"
    hint = f"{held}, but {room}" + f" (0 to {limit - 1})" * (limit > 0)
    hint += f"; {count} of {indices.numel} are out of range" * (count > 1)
    sized = [axes.history(axis).setter] if axis and not axes.is_weight(axis.tensor) else []
    makers = [*lineage.value_makers(indices, 3), indices.maker]
    yield Finding(hint, interleaved([makers, sized]), [axis] if axis else [])
    if value == facts["highest_index"] == limit:
        yield Finding(f"the highest is just one too high: count from 0, or make room for {limit + 1}")
    elif value < 0 and red.function in ops.CLASS_LOSSES:
        yield Finding(f"if {value} marks targets to skip, pass ignore_index={value}")


def _lookup(red: Vertex) -> tuple[Vertex, Axis | None] | None:
    """The indices, and the dimension that they index."""
    tensor = red.tensor("input")
    if tensor is None:
        return None
    if red.function == "one_hot":
        return tensor, None
    if red.function.startswith("embedding"):
        return (tensor, table.axis(0)) if (table := red.tensor("weight")) else None
    if red.function in ops.CLASS_LOSSES:
        return (target, tensor.axis(min(1, tensor.rank - 1))) if (target := red.tensor("target")) else None
    if red.function in ops.INDEX_ALONG_A_DIM:
        return (indices, tensor.axis(red.number("dim", 0))) if (indices := red.tensor("index")) else None
    index = red.argument("index")
    if red.function not in ops.SUBSCRIPTS:  # in aten's form, None stands for a whole dimension
        index = [WHOLE_SLICE if item is None else item for item in index]
    item, dim = axes.indexed_dims(index, tensor)[red.node.facts["bad_item"]]
    return (indices, tensor.axis(dim)) if (indices := red.graph.referred(item)) else None


def subscript_fit(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor is None:
        return
    if re.search("too many indices|invalid index of a 0-dim", failure.message):
        hint = f"{words.shaped(tensor)} has only {wording.count(tensor.rank, 'dimension')} to index"
        yield from wrong_rank(hint, tensor, *(mask for mask in red.tensors("index") if mask.dtype == "bool"))
        return
    for item, dim in axes.indexed_dims(red.argument("index"), tensor):
        mask = red.graph.referred(item)
        if type(item) is int and dim < tensor.rank and not -tensor.shape[dim] <= item < tensor.shape[dim]:
            # A list of numbers is recorded as a tuple is, so the message has to agree.
            if re.search(rf"index {item} .* size {tensor.shape[dim]}\b", failure.message):
                hint = f"dim {dim} of {words.shaped(tensor)} has {tensor.shape[dim]}, so no index {item}"
                yield from clash(hint, tensor.axis(dim))
        elif mask and mask.dtype == "bool":
            pairs = zip(mask.shape, tensor.shape[dim:], strict=False)
            for at in [at for at, (size, wanted) in enumerate(pairs) if size != wanted][:1]:
                hint = f"the mask {words.shaped(mask)} doesn't cover {words.shaped(tensor)}"
                yield from clash(hint, mask.axis(at), tensor.axis(dim + at))


def gathered_shape(red: Vertex, failure: Failure) -> Findings:
    tensor, indices = red.tensor("input"), red.tensor("index")
    if not (tensor and indices and tensor.rank):
        return
    if indices.rank != tensor.rank:
        hint = f"{red.function} needs an index of {tensor.rank} dimensions and got {words.shaped(indices)}"
        yield from wrong_rank(hint, indices, tensor)
        return
    along = red.number("dim", 0) % tensor.rank
    for dim in [d for d in range(tensor.rank) if d != along and indices.shape[d] > tensor.shape[d]][:1]:
        hint = f"the index {words.shaped(indices)} is larger than {words.shaped(tensor)} in dim {dim}"
        yield from clash(hint, indices.axis(dim), tensor.axis(dim))


RULES: Table = [
    (None, index_out_of_range),
    (ops.SUBSCRIPTS, subscript_fit),
    (ops.words("gather scatter scatter_add scatter_reduce"), gathered_shape),
]
