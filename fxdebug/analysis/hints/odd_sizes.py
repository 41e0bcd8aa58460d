"""The odd one out: a size that is wrong in one layer, and that the rest of the model agrees on."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxdebug.analysis import axes, layer_widths, words
from fxdebug.analysis.finding import Finding, Findings, Rank, present
from fxdebug.analysis.graph import Axis, Vertex, as_list
from fxdebug.analysis.layer_widths import Source
from fxdebug.analysis.like_layers import Oddity, Weights, layer_of
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import part

_OF_SIZES = re.compile(r"shape|size|dimension|channel|element|heads|features|values to unpack", re.I)
_REARRANGING = ops.RESHAPES | ops.SPLITS | ops.words("expand repeat repeat_interleave cat")
_MAX_BLAMED = 2
_LARGE_BLOCK = 3  # matrices. A block with so many more, all as usual, is no stack's adapter for another width.


class SizeError(NamedTuple):
    """The sizes that an op refused, and the weights behind them."""

    red: Vertex
    sides: list[Axis]  # the dimensions at odds, or all of its operands' if no rule knows which
    sizes: set[int]  # theirs, or else the numbers that the error quotes
    sources: list[Source]  # the parameters that those dimensions have their sizes from
    weights: Weights


def single_out(red: Vertex, failure: Failure, findings: Sequence[Finding]) -> list[Finding]:
    """The findings, with the blame on the one layer that is out of line, if there is such a layer.

    The statement of what didn't fit stays. The rest goes, since it looks for the mistake in the data.
    """
    error = _size_error(red, failure, findings)
    if error is None:
        return list(findings)
    blames = list(_unlike_its_peers(error)) or list(_unlike_the_other_readers(error))
    if not blames:
        return list(findings)
    statement = next((finding.hint for finding in findings if finding.hint), "")
    return [Finding(statement, axes=[axis for finding in findings for axis in finding.axes]), *blames]


def _size_error(red: Vertex, failure: Failure, findings: Sequence[Finding]) -> SizeError | None:
    is_of_values = "bad_index" in red.node.facts or "nonfinite_link" in red.node.facts
    if is_of_values or any(size < 0 for tensor in red.operands for size in tensor.shape):
        return None
    sides = list(dict.fromkeys(axis for finding in findings for axis in finding.axes))
    sizes = {side.size for side in sides}
    quoted = {int(number) for number in re.findall(r"\d{1,12}", failure.message)}
    every = [Axis(tensor, dim) for tensor in red.operands for dim in range(tensor.rank)]
    stored = [axis for axis in every if axes.is_weight(axis.tensor)]
    if not sides:
        code = red.code if red.node.kind == "marker" else ""
        if any(finding.hint for finding in findings) or not _OF_SIZES.search(f"{failure.message} {code}"):
            return None
        sides, sizes = [axis for axis in every if axis not in stored], quoted
    # A norm's size is an argument, and a depthwise convolution's is its groups, so no rule names their weights.
    if not any(side in stored and side.size > 1 for side in sides):
        unnamed = [axis for axis in stored if axis.size in quoted]
        sides += unnamed
        sizes = sizes | {axis.size for axis in unnamed}
    sources = [source for side in dict.fromkeys(sides) for source in layer_widths.parameters_behind(side)]
    weights = Weights(red)
    return SizeError(red, sides, sizes, [source for source in sources if not _is_a_bias(source, weights)], weights)


def _is_a_bias(source: Source, weights: Weights) -> bool:
    """Whether it is a bias that fits its own layer's weight, and so is no suspect beside that."""
    layer, _, name = source.weight.tensor.node.target.rpartition(".")
    return name == "bias" and source.weight.size in weights.shapes.get(f"{layer}.weight", ())[:2]


def _unlike_its_peers(error: SizeError) -> Findings:
    blamed: dict[str, list[Finding]] = {}
    for source in error.sources:
        path = source.weight.tensor.node.target
        for oddity in error.weights.oddities(path):
            if layer_of(path) not in blamed and _is_to_blame(error, source, oddity):
                blamed[layer_of(path)] = list(_odd_weight(error, source, oddity))
    for findings in list(blamed.values())[:_MAX_BLAMED]:
        yield from findings


def _is_to_blame(error: SizeError, source: Source, oddity: Oddity) -> bool:
    """Whether the difference is what the op refused, and doesn't look meant. Like layers may rightly differ."""
    weight, dim = source.weight
    if weight.shape[dim] == oddity.usual[dim]:
        return False
    if not oddity.usual_matrices and not _stands_out_in_a_row(error, source, oddity):
        return False
    if len(oddity.peers) == 1 and _meets_a_peer(error, oddity) and not _is_within(error.red, oddity.block):
        return False  # of two that disagree, this one's block ran to its end
    if source.layer is None:
        return _takes_the_wrong_size(error, source, oddity)
    return _makes_the_wrong_size(error, source, oddity)


def _stands_out_in_a_row(error: SizeError, source: Source, oddity: Oddity) -> bool:
    """Whether a weight is odd by its peers alone, with no block around it, and isn't a step to another width."""
    weight = source.weight.tensor
    differences = sum(size != usual for size, usual in zip(weight.shape, oddity.usual, strict=True))
    is_a_step = differences > 1 and weight.node.module == oddity.block and (oddity.is_first or oddity.is_last)
    is_unique_size = error.weights.is_unique_size(source.weight.size, weight.node.target, oddity)
    return len(oddity.peers) > 1 and is_unique_size and not is_a_step


def _takes_the_wrong_size(error: SizeError, source: Source, oddity: Oddity) -> bool:
    red, (weight, dim) = error.red, source.weight
    wanted, usual = source.weight.size, oddity.usual[dim]
    if source.side.size != wanted or error.sizes.isdisjoint({usual, usual * red.number("groups", 1)}):
        return False
    if oddity.usual_matrices and (weight.rank == 1 or _has_begun(oddity.block, weight)):
        return True  # the layers beside it show what size its block is built for
    if wanted in oddity.extra_sizes:
        return False
    if oddity.usual_matrices and not oddity.is_first:
        return True
    if _is_in_the_data(error, wanted, usual):
        return False
    if not oddity.is_first or oddity.usual_matrices >= _LARGE_BLOCK:
        return True
    return _is_no_adapter(error, source, oddity)


def _is_no_adapter(error: SizeError, source: Source, oddity: Oddity) -> bool:
    """Whether a stack's first layer is wrong, and not just built for the data's width or a multiple after a cat."""
    wanted, usual = source.weight.size, oddity.usual[source.weight.dim]
    if not any(other.layer for other in error.sources if other.side.size == usual):
        return False
    if oddity.usual_matrices and len(set(oddity.usual[:2])) > 1:
        return True  # a block that widens and narrows again ends as wide as it begins
    return wanted % max(usual, 1) != 0 and error.weights.is_unique_size(
        wanted, source.weight.tensor.node.target, oddity
    )


def _makes_the_wrong_size(error: SizeError, source: Source, oddity: Oddity) -> bool:
    is_inside = oddity.is_alone and _is_within(error.red, oddity.block)
    is_unfinished = any(path.startswith(f"{oddity.block}.") for path in error.red.node.facts.get("like_shapes", ()))
    if is_inside and is_unfinished and oddity.usual_matrices and _is_plainly_handed_on(error, source):
        return True  # the rest of the block is waiting for the usual size
    if oddity.is_last and not (is_inside or _meets_a_peer(error, oddity)):
        return False  # the last layer of a stack often makes another width than the others do
    return _would_fit(error, source, oddity.usual[source.weight.dim])


def _is_plainly_handed_on(error: SizeError, source: Source) -> bool:
    """Whether all the features reach the op, however rearranged, and it has no weight that says what it wants."""
    is_whole = all(_keeps_the_rest(axis.tensor.maker) for axis in source.resizers)
    return is_whole and not _is_a_kernel(source) and not any(map(axes.is_weight, error.red.operands))


def _keeps_the_rest(op: Vertex) -> bool:
    """Whether the result's size follows its operand's. That of `[..., 8:]` does, and that of `[:, :8]` doesn't."""
    if op.function != "getitem":
        return op.function in _REARRANGING
    items = as_list(op.argument("index"))
    return len(op.operands) == 1 and all(part(item, "slice", [None, None])[1] is None for item in items)


def _would_fit(error: SizeError, source: Source, usual: int) -> bool:
    """Whether the op asks for what it would have got from a weight of the usual size."""
    size, made = source.side.size, source.weight.size
    if _is_a_kernel(source):
        return size + made - usual in error.sizes
    if error.red.function in ops.RESHAPES and (goal := error.red.trailing_sizes()):
        elements, fixed = source.side.tensor.numel * usual, abs(math.prod(goal)) * made
        return elements == fixed or (-1 in goal and fixed > 0 and elements % fixed == 0)
    return size - made + usual in error.sizes or any(size * usual == other * made for other in error.sizes)


def _is_a_kernel(source: Source) -> bool:
    return source.weight.dim > 1 and source.layer is not None and source.layer.function in ops.CONVOLUTIONS


def _meets_a_peer(error: SizeError, oddity: Oddity) -> bool:
    return any(source.weight.tensor.node.target in oddity.peers for source in error.sources)


def _is_within(op: Vertex, block: str) -> bool:
    return f"{op.node.module}.".startswith(f"{block}.")


def _has_begun(block: str, weight: Vertex) -> bool:
    """Whether another layer of the block ran before this weight's."""
    earlier = (v for v in weight.graph.vertices[: weight.index] if v.node.kind == "parameter")
    return any(_is_within(v, block) and layer_of(v.node.target) != layer_of(weight.node.target) for v in earlier)


def _is_in_the_data(error: SizeError, wanted: int, got: int) -> bool:
    """Whether the wanted size is in another dimension, or would be made by joining an input on."""
    data = [side.tensor for side in error.sides if side.size == got and not axes.is_weight(side.tensor)]
    inputs = [v for v in error.red.graph.vertices if v.node.kind == "input" and v.is_floating and v.rank > 1]
    return any(wanted in v.shape for v in data) or any(wanted - got == v.shape[-1] != got for v in inputs)


def _odd_weight(error: SizeError, source: Source, oddity: Oddity) -> Findings:
    weight, (first, *others) = source.weight.tensor, oddity.peers
    peers = f"{first} and {len(others)} more like it are" if others else f"{first} is"
    hint = f"{weight.node.target} is the odd one out: it is {wording.sizes(weight.shape)}"
    hint += f", where {peers} {wording.sizes(oddity.usual)}"
    resizers = [axis.tensor.maker for axis in source.resizers[:2]]
    advice = f"build {layer_of(weight.node.target) or weight.node.target} like the others, with a size of "
    advice += f"{oddity.usual[source.weight.dim]} in the place of {source.weight.size}"
    yield Finding(hint, present(weight, source.layer, *resizers), [source.weight], advice, Rank.ROOT)
    if source.pieces and source.side.size in error.sizes:
        yield Finding(words.descent(source))


def _unlike_the_other_readers(error: SizeError) -> Findings:
    """A layer that refuses a width which others took, and wants one that the model has nowhere else."""
    data = [side for side in error.sides if not axes.is_weight(side.tensor)]
    for source in error.sources:
        if source.layer is not None:
            continue
        weight, wanted = source.weight.tensor, source.weight.size
        got = [side for side in data if side != source.side]
        if len(got) != 1 or not got[0].size or wanted % got[0].size == 0 or source.side.size != wanted:
            continue  # a multiple may be waiting for a cat or a flatten
        is_known = _is_in_the_data(error, wanted, got[0].size) or _is_a_width(wanted, error.red, source.side)
        if is_known or not error.weights.is_unique_size(wanted, weight.node.target, None):
            continue
        if readers := list(dict.fromkeys(map(words.subject, _readers(got[0], error.red)))):
            others = f" and {wording.count(len(readers) - 1, 'more layer')} take" if readers[1:] else " takes"
            hint = f"{weight.node.target} is the odd one out: {readers[-1]}{others} the same {got[0].size}"
            hint += f", and no other weight has a size of {wanted}"
            advice = f"build it with a size of {got[0].size} in the place of {wanted}"
            yield Finding(hint, [weight], [source.weight], advice, Rank.ROOT)
            return


def _is_a_width(size: int, red: Vertex, side: Axis) -> bool:
    """Whether some other tensor, which may be the one that was meant, has this size."""
    tensors = (v for v in red.graph.vertices[: red.index] if v.shape != side.tensor.shape and not axes.is_weight(v))
    return any(size in tensor.shape[1:] for tensor in tensors)


def _readers(width: Axis, red: Vertex) -> Iterator[Vertex]:
    """The layers whose matrices took this very dimension."""
    origins: dict[Axis, Axis] = {}
    for op in red.graph.vertices[: red.index]:
        taken = layer_widths.features_taken(op)
        if taken and taken.size == width.size and axes.origin(taken, origins) == axes.origin(width, origins):
            yield op
