"""Indices outside a table, a dimension or the classes, and subscripts that don't fit their tensor."""

import re

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank, clash, interleaved, present, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.analysis.hints.broadcasting import against, differences
from fxdebug.analysis.hints.error_messages import ASSERTED, Explanations, explains
from fxdebug.analysis.hints.losses import classes_of
from fxdebug.analysis.hints.zeros import applied
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import WHOLE_SLICE

_SHIFTS = ops.words("add sub repeat masked_fill")


@explains(ASSERTED, wording.OF_INDICES.pattern)
def index_out_of_range(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    if "bad_index" not in facts:
        return
    indices, axis = _lookup(red)
    if indices is None:
        return
    value, limit, count = facts["bad_index"], facts["index_limit"], facts["bad_indices"]
    uncast = indices.operands[0] if indices.function in ops.CASTS and not words.is_named(indices) else indices
    held = f"{words.name(uncast)} holds {value}"
    if indices.rank:
        held += f" at {wording.sizes(facts['bad_index_at'])}"
    if red.function.startswith("embedding") and axis:
        room = f"{words.subject(red) if words.is_layer(red) else 'the table'} has {wording.count(limit, 'row')}"
    elif red.function in ops.CLASS_LOSSES or axis is None:
        room = f"there {'is' if limit == 1 else 'are'} {wording.count(limit, 'class')}"
    else:
        room = f"dim {axis.dim} of {words.shaped(axis.tensor)} has {limit}"
    hint = f"{held}, but {room}"
    if limit > 0:
        hint += f" (0 to {limit - 1})"
    if count > 1:
        hint += f"; {count} of {indices.numel} are out of range"
    sized = [axes.history(axis).setter] if axis and not axes.is_weight(axis.tensor) else []
    makers = [*lineage.value_makers(indices, 3), indices.maker]
    too_long = list(_too_long(red, indices)) if value >= limit and _are_positions(red, indices, axis) else []
    advice = too_long[0].advice if too_long else _against_a_bad_index(red, words.name(uncast), axis)
    yield Finding(hint, interleaved([makers, sized]), present(axis), advice)
    yield from too_long
    if value == facts["highest_index"] == limit and not too_long:
        yield Finding("the highest is just one too high", rank=Rank.DETAIL)


def _against_a_bad_index(red: Vertex, name: str, axis: Axis | None) -> str:
    facts, is_a_loss = red.node.facts, red.function in ops.CLASS_LOSSES
    value, highest, limit = facts["bad_index"], facts["highest_index"], facts["index_limit"]
    if value < 0 and is_a_loss:
        return f"if {value} marks targets to skip, pass ignore_index={value}"
    if value < 0:
        return f"if {value} marks padding, put a valid index there first, as with clamp(min=0), and mask the result"
    if is_a_loss and value == highest == 255 > limit:
        return "map 255 to its class, as an image's mask needs, or pass ignore_index=255 if it marks what to skip"
    setter = axes.history(axis).setter if axis else None
    if red.function.startswith("embedding"):
        room = f"make room for {highest + 1} rows in {words.subject(red) if words.is_layer(red) else 'the table'}"
    elif red.function == "one_hot":
        room = f"pass num_classes={highest + 1}"
    elif is_a_loss:
        layer = words.subject(setter) if setter and words.is_layer(setter) else "the model"
        room = f"raise the outputs of {layer} to {highest + 1}"
    else:
        room = f"index a dimension of {highest + 1} or more, if this is the wrong one"
    if highest == limit > 0:
        return f"{room}, or subtract 1 from {name} if they count from 1"
    return f"mend what makes {name}, so that it stays below {limit}; or {room}"


def _are_positions(red: Vertex, indices: Vertex, axis: Axis | None) -> bool:
    """Whether a table is looked up by a count along a sequence, or by what the user calls positions."""
    if not (red.function == "embedding" or (axis and lineage.value_maker(axis.tensor).is_stored)):
        return False
    counter, facts = _counter(indices), red.node.facts
    if counter.function == "arange":
        return counter.number("step", 1) == 1
    if counter.function == "cumsum" and indices.rank and facts["bad_index"] >= facts["bad_index_at"][-1]:
        return True  # it has grown at every step, as a count of segments doesn't
    return any("position" in tensor.node.label.lower() for tensor in (indices, counter))


def _counter(indices: Vertex) -> Vertex:
    """The op that made the indices, before a cache's length was added or the padding masked."""
    while True:
        op = lineage.value_maker(indices).maker
        tensors = [tensor for tensor in op.operands if tensor.rank and tensor.dtype != "bool"]
        is_shift = op.function in _SHIFTS and len(tensors) == 1
        is_masking = op.function == "mul" and len(op.operands) == 2 and op.operands[0].shape == op.operands[1].shape
        if not (tensors and (is_shift or is_masking)):
            return op
        indices = tensors[0]


def _too_long(red: Vertex, indices: Vertex) -> Findings:
    facts, counter = red.node.facts, _counter(indices)
    highest, limit = facts["highest_index"], facts["index_limit"]
    if counter.function == "arange":
        steps = counter.numel
    else:
        steps = indices.shape[-1] if indices.rank else 1
    advice = f"cut the sequence to {limit} positions (in generation, the last ones), or size the table for the longest"
    if steps == limit == highest > 1:
        hint, advice = (
            f"the {steps} positions would just fit the table if they began at 0",
            "count the positions from 0",
        )
    elif steps > limit:
        hint = f"the sequence is longer than the table: it has {steps} positions, and there is room for {limit}"
    else:
        hint = f"the sequence is longer than the table: it has got as far as position {highest}"
    yield Finding(hint, [counter], advice=advice)


def _lookup(red: Vertex) -> tuple[Vertex | None, Axis | None]:
    """The indices, if they are a tensor, and the dimension that they index, if there is one."""
    tensor = red.tensor("input")
    if tensor is None or red.function == "one_hot":
        return tensor, None
    if red.function.startswith("embedding"):
        table = red.tensor("weight")
        return (tensor, table.axis(0)) if table else (None, None)
    if red.function in ops.CLASS_LOSSES:
        return red.tensor("target"), classes_of(tensor)
    if red.function in ops.INDEX_ALONG_A_DIM:
        return red.tensor("index"), tensor.axis(red.number("dim", 0))
    index = red.argument("index")
    if red.function not in ops.SUBSCRIPTS:  # in aten's form, None stands for a whole dimension
        index = [WHOLE_SLICE if item is None else item for item in index]
    item, dim = axes.indexed_dims(index, tensor)[red.node.facts["bad_item"]]
    return red.graph.referred(item), tensor.axis(dim)


@explains("too many indices", "invalid index of a 0-dim")
def subscript_rank(red: Vertex, failure: Failure) -> Findings:
    if tensor := red.tensor("input"):
        hint = f"{words.shaped(tensor)} has only {wording.count(tensor.rank, 'dimension')} to index"
        masks = [mask for mask in red.tensors("index") if mask.dtype == "bool"]
        advice = "index fewer dimensions, or keep the one that was dropped" if tensor.rank else "read it with item()"
        yield from wrong_rank(hint, tensor, *masks, advice=advice)


@explains(r"index -?\d+ is out of bounds")
def subscript_number(red: Vertex, failure: Failure) -> Findings:
    if (tensor := red.tensor("input")) is None:
        return
    for item, dim in axes.indexed_dims(red.argument("index"), tensor):
        if type(item) is not int or dim >= tensor.rank or -tensor.shape[dim] <= item < tensor.shape[dim]:
            continue
        # A list of numbers is recorded as a tuple is, so the message has to agree.
        if re.search(rf"index {item} .* size {tensor.shape[dim]}\b", failure.message):
            hint = f"dim {dim} of {words.shaped(tensor)} has {tensor.shape[dim]}, so no index {item}"
            advice = f"use an index below {tensor.shape[dim]}, or -1 for the last; or this is the wrong dim"
            if not tensor.shape[dim]:
                advice = "if it may rightly be empty, test its len() first"
            yield from clash(hint, tensor.axis(dim), advice=advice)


@explains("The shape of the mask")
def subscript_mask(red: Vertex, failure: Failure) -> Findings:
    if (tensor := red.tensor("input")) is None:
        return
    for item, dim in axes.indexed_dims(red.argument("index"), tensor):
        mask = red.graph.referred(item)
        if mask and mask.dtype == "bool":
            pairs = zip(mask.shape, tensor.shape[dim:], strict=False)
            if wrong := [at for at, (size, wanted) in enumerate(pairs) if size != wanted]:
                hint = f"the mask {words.shaped(mask)} doesn't cover {words.shaped(tensor)}"
                yield from clash(hint, mask.axis(wrong[0]), tensor.axis(dim + wrong[0]))


@explains("(Index tensor must|indices should) have the same number of dimensions")
def gathered_rank(red: Vertex, failure: Failure) -> Findings:
    tensor, indices, source = map(red.tensor, ("input", "index", "src"))
    if not (tensor and indices):
        return
    rank = max(tensor.rank, 1)  # a scalar counts as a vector
    for what, odd in (("an index", indices), ("a src", source)):
        if odd and max(odd.rank, 1) != rank:
            hint = f"{red.function} needs {what} of {wording.count(rank, 'dimension')} and got {words.shaped(odd)}"
            yield from wrong_rank(hint, odd, tensor, advice=_to_rank(odd, rank, red.number("dim", 0)))
            return


def _to_rank(tensor: Vertex, rank: int, dim: int) -> str:
    if tensor.rank == rank - 1:
        return f"pass {applied(tensor, f'unsqueeze({dim})')}"
    return f"reshape {words.name(tensor)} to {wording.count(rank, 'dimension')}"


@explains("[Ee]xpected index .* to be (no larger|smaller) than")
def gathered_sizes(red: Vertex, failure: Failure) -> Findings:
    tensor, indices, source = map(red.tensor, ("input", "index", "src"))
    if not (tensor and indices and indices.rank == tensor.rank > 0):
        return
    limits = [tensor.axis(dim) for dim in range(tensor.rank) if dim != red.number("dim", 0) % tensor.rank]
    if source and source.rank == tensor.rank:
        limits += map(source.axis, range(source.rank))
    if limit := next((limit for limit in limits if indices.shape[limit.dim] > limit.size), None):
        hint = f"the index {words.shaped(indices)} is larger than {words.shaped(limit.tensor)} in dim {limit.dim}"
        yield from clash(hint, indices.axis(limit.dim), limit)


@explains("Index (is supposed|has) to be a vector", "Index should have dimension 1 or 0")
def index_vector(red: Vertex, failure: Failure) -> Findings:
    if indices := red.tensor("index"):
        hint = f"{red.function} needs an index of 1 dimension and got {words.shaped(indices)}"
        yield from wrong_rank(hint, indices, advice=f"pass {applied(indices, 'flatten()')}")


@explains(r"Number of indices \(\d+\) should be equal to")
def source_count(red: Vertex, failure: Failure) -> Findings:
    indices, source = red.tensor("index"), red.tensor("source")
    if indices and source and source.rank:
        slices = source.axis(red.number("dim", 0))
        hint = f"{red.function} needs as many indices as {words.shaped(source)} has in dim {slices.dim},"
        hint += f" and got {words.shaped(indices)}"
        yield from clash(hint, *map(indices.axis, range(indices.rank)), slices)


@explains(
    "source tensor shape must match self tensor shape",
    "must have same slice shapes",
    "their dimensionality must match",
    "out of bounds of the source tensor",
)
def source_shape(red: Vertex, failure: Failure) -> Findings:
    tensor, source = red.tensor("input"), red.tensor("source")
    if not (tensor and source and tensor.rank):
        return
    if source.rank != tensor.rank:
        hint = f"{red.function} needs a source of {wording.count(tensor.rank, 'dimension')}"
        advice = (
            f"reshape or expand {words.name(source)} to the sizes of {words.shaped(tensor)}, but for the indexed dim"
        )
        yield from wrong_rank(f"{hint} and got {words.shaped(source)}", source, tensor, advice=advice)
        return
    along = red.number("dim", 0) % tensor.rank
    if pair := next((pair for pair in differences([source, tensor]) if pair[0].dim != along), None):
        yield from clash(f"{red.function} needs equal sizes outside dim {along}: {against(*pair)}", *pair)


_GATHERS = ops.words("gather scatter scatter_add scatter_reduce take_along_dim")
RULES: Explanations = [
    (None, index_out_of_range),
    (ops.SUBSCRIPTS, subscript_rank),
    (ops.SUBSCRIPTS, subscript_number),
    (ops.SUBSCRIPTS, subscript_mask),
    (_GATHERS, gathered_rank),
    (_GATHERS, gathered_sizes),
    (ops.WRITE_SLICES | {"index_select", "index_fill"}, index_vector),
    (ops.WRITE_SLICES, source_count),
    (ops.WRITE_SLICES, source_shape),
]
