"""Shapes that don't fit a linear layer, a matrix product, an einsum, a convolution or a pool."""

import math
from typing import NamedTuple

from fxdebug.analysis import axes, layer_widths, lineage, words
from fxdebug.analysis.finding import Finding, Findings, clash, present, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex, as_list
from fxdebug.analysis.hints.broadcasting import against, differences, disagreement
from fxdebug.analysis.hints.error_messages import (
    BROADCAST,
    MISFIT,
    NO_SUCH_DIM,
    PRODUCT,
    Explanations,
    explains,
    quotes,
)
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_FIXED_RANKS = {"mm": (2, 2), "addmm": (2, 2), "bmm": (3, 3), "baddbmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}
# The argument with which each layer is told the width of its input
_WIDTH_ARGUMENTS = {
    "linear": "in_features",
    **dict.fromkeys(ops.CONVOLUTIONS, "in_channels"),
    **dict.fromkeys(("batch_norm", "instance_norm"), "num_features"),
    **dict.fromkeys(ops.CELLS, "input_size"),
    "group_norm": "num_channels",
    "layer_norm": "normalized_shape",
}
_SPATIAL = {1: "L", 2: "H,W", 3: "D,H,W"}


def wrong_width(red: Vertex, got: Axis, expected: int, noun: str, weight: Axis | None = None) -> Findings:
    """A layer that was built for another size, or that finds its size in another dimension."""
    tensor, past = got.tensor, axes.history(got)
    hint = f"{words.subject(red)} expects {wording.count(expected, noun)} and got {got.size}{_made_of(past)}"
    elsewhere = [Axis(tensor, d) for d, size in enumerate(tensor.shape) if size == expected and d != got.dim]
    # A batch that happens to be of that size is no sign of a forgotten transpose.
    is_transposed = any(mover.function in ops.TRANSPOSES for mover in past.movers)
    elsewhere = [axis for axis in elsewhere if (axis.dim or is_transposed) and expected > 1]
    batchless, joiner = _without_batch(past, expected), _joined_elsewhere(got, expected)
    suspects = []
    if elsewhere:
        other = axes.history(elsewhere[-1])
        suspects += [*other.movers[:1], other.setter]
    if batchless:
        suspects += lineage.rank_changers(batchless)
    advice = _rebuild_or_refit(red, got, expected, noun)
    yield from clash(hint, *present(got, weight), first=present(joiner), then=suspects, advice=advice)
    if joiner:
        hint = f"{words.source(joiner)} joined another dimension; along this one it would make {expected}"
        yield Finding(hint, advice=f"give that cat dim={got.dim - tensor.rank}")
    elif batchless:
        hint = f"all of {words.shaped(batchless)} makes {expected}: as one sample it needs a batch dimension"
        yield Finding(hint, advice="unsqueeze(0) the sample")
    elif noun == "feature" and tensor.rank > 2 and math.prod(tensor.shape[1:]) == expected:
        yield Finding(f"each sample of {words.shaped(tensor)} has {expected} values in all", advice="flatten(1) it")
    elif tensor.rank == 1 and len(past.sources) > 1 and past.sources[0].size * expected == got.size:
        hint = f"{words.source(past.setter)} has flattened the batch of {past.sources[0].size} too"
        yield Finding(hint, advice="use flatten(1) there, which keeps the batch")
    elif elsewhere:
        yield _misplaced(got, elsewhere[-1], noun)


def _rebuild_or_refit(red: Vertex, got: Axis, expected: int, noun: str) -> str:
    """Either side may be the wrong one, and only the user knows which."""
    layer, setter = words.subject(red), axes.history(got).setter
    if words.is_layer(red) and red.function in _WIDTH_ARGUMENTS:
        rebuild = f"build {layer} with {_WIDTH_ARGUMENTS[red.function]}={got.size}"
    else:
        rebuild = f"size {layer} for {wording.count(got.size, noun)}"
    if setter.function in ops.RESHAPES:
        return f"{rebuild}, or give the model inputs of the size that it was built for"
    verb = "have" if setter.is_outsider else "make"
    return f"{rebuild}, or let {words.source(setter)} {verb} {expected}"


def _made_of(past: axes.History) -> str:
    """` = 32·7·7` after a flatten, ` = 8 + 4` after a cat."""
    sizes = [source.size for source in past.sources]
    if past.setter.function == "cat" and 1 < len(sizes) <= 6:
        return f" = {' + '.join(map(str, sizes))}"
    return f" = {wording.product(sizes)}" if len(sizes) > 1 and math.prod(sizes) == past.origin.size else ""


def _joined_elsewhere(got: Axis, expected: int) -> Vertex | None:
    """A cat along another dimension, of just so many parts as would have made the expected size."""
    others = (axes.history(Axis(got.tensor, dim)) for dim in range(got.tensor.rank) if dim != got.dim)
    joins = (past for past in others if past.setter.function == "cat" and len(past.sources) * got.size == expected)
    return next((past.setter for past in joins if past.setter.index > axes.history(got).setter.index), None)


def _without_batch(past: axes.History, expected: int) -> Vertex | None:
    """The tensor whose first dimension a flatten spared as the batch, though it belongs to the features."""
    if past.setter.function not in ops.RESHAPES or not past.sources or past.origin.tensor.rank != 2:
        return None
    flattened = past.sources[0].tensor
    return flattened if flattened.numel == expected and flattened.rank <= 3 else None


def _misplaced(got: Axis, found: Axis, noun: str) -> Finding:
    tensor = got.tensor
    if noun == "channel" and found.dim == tensor.rank - 1:
        order = [*range(got.dim), found.dim, *range(got.dim, found.dim)]
        advice = f"if it is channels-last, permute({', '.join(map(str, order))}) it"
        return Finding(f"{words.shaped(tensor)} has its {found.size} last", advice=advice)
    hint = f"{words.shaped(tensor)} has its {found.size} in dim {found.dim}, but dim {got.dim} is the one read"
    return Finding(hint, advice=f"if those are the {noun}s, movedim({found.dim}, {got.dim}) it")


@explains("need to be at least 1D")
def linear_scalar(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor and not tensor.rank:
        yield from wrong_rank(
            f"{words.subject(red)} needs a feature dimension and got a scalar", tensor, advice="unsqueeze(-1) it"
        )


@explains(PRODUCT)
def linear_width(red: Vertex, failure: Failure) -> Findings:
    tensor, weight = red.tensor("input"), red.tensor("weight")
    if tensor and tensor.rank and weight and weight.rank in (1, 2) and tensor.shape[-1] != weight.shape[-1]:
        yield from wrong_width(red, tensor.axis(-1), weight.shape[-1], "feature", weight.axis(-1))


@explains(MISFIT)
def linear_bias(red: Vertex, failure: Failure) -> Findings:
    weight, bias = red.tensor("weight"), red.tensor("bias")
    if weight and weight.rank == 2 and bias and bias.rank == 1 and bias.shape[0] not in (1, weight.shape[0]):
        hint = f"the weight makes {wording.count(weight.shape[0], 'feature')} but the bias has {bias.shape[0]}"
        yield from clash(hint, weight.axis(0), bias.axis(0))


@explains(r"input\d size does not match weight size")
def bilinear_width(red: Vertex, failure: Failure) -> Findings:
    dim = 1 if "input1" in failure.message else 2
    tensor, weight = red.tensor(f"input{dim}"), red.tensor("weight")
    if tensor and tensor.rank and weight and weight.rank == 3 and tensor.shape[-1] != weight.shape[dim]:
        yield from wrong_width(red, tensor.axis(-1), weight.shape[dim], "feature", weight.axis(dim))


@explains("must be (a matrix|2-?D|a 3D tensor)", "(1D tensors|@ vector) expected", "to be at least 1D", NO_SUCH_DIM)
def matmul_ranks(red: Vertex, failure: Failure) -> Findings:
    if (pair := axes.factors_of(red)) is None:
        return
    ranks = _FIXED_RANKS.get(red.function, (pair[0].rank or 1, pair[1].rank or 1))
    if odd := [(tensor, rank) for tensor, rank in zip(pair, ranks, strict=True) if tensor.rank != rank]:
        first, needed = odd[0]
        hint = f"{red.function} needs {wording.count(needed, 'dimension')} and got {words.shaped(first)}"
        advice = "use matmul, which takes any number of dimensions" if first.rank else "multiply by a scalar with *"
        yield from wrong_rank(hint, *(tensor for tensor, _ in odd), advice=advice)


@explains(PRODUCT)
def inner_sizes(red: Vertex, failure: Failure) -> Findings:
    pair = axes.factors_of(red)
    if pair is None or not (pair[0].rank and pair[1].rank):
        return
    left, right = pair
    columns, rows = left.axis(-1), right.axis(-2 if right.rank > 1 else 0)
    if columns.size == rows.size:
        return
    if axes.is_weight(right):
        yield from wrong_width(red, columns, rows.size, "feature", rows)
    else:
        hint = f"the inner sizes differ: {words.shaped(left)} has {wording.count(columns.size, 'column')}"
        yield from clash(f"{hint} and {words.shaped(right)} has {wording.count(rows.size, 'row')}", columns, rows)
        if right.rank > 1 and right.shape[-1] == columns.size:
            hint = f"they would fit with the last two dimensions of {words.name(right)} transposed"
            yield Finding(hint, advice=f"transpose(-2, -1) {words.name(right)}")


@explains(BROADCAST, "of batch2 tensor")
def batch_sizes(red: Vertex, failure: Failure) -> Findings:
    pair = axes.factors_of(red) or ()
    if red.function in _FIXED_RANKS:
        batch = next((b for b in differences(pair, skip=2) if quotes(failure, b[0].size, b[1].size)), None)
    else:
        batch = None if "batch2" in failure.message else disagreement(failure, pair, skip=2)
    if batch:
        which = "batch or head" if batch[0].tensor.rank > 3 else "batch"
        yield from clash(f"the {which} dimensions differ: {batch[0].size} against {batch[1].size}", *batch)


@explains("the number of subscripts in the equation")
def einsum_ranks(red: Vertex, failure: Failure) -> Findings:
    terms, _ = axes.subscripts(red)
    for operand, term in terms:
        if len(axes.letters(term, operand.rank)) != operand.rank:
            named = wording.count(len(term.replace("...", "")), "dimension")
            hint = f"'{term}' names {named} and {words.shaped(operand)} has {operand.rank}"
            yield from wrong_rank(hint, operand, advice="give each dimension a letter, or ... for those that lead")
            return


@explains("does not broadcast with previously seen", "is repeated for operand")
def einsum_sizes(red: Vertex, failure: Failure) -> Findings:
    terms, _ = axes.subscripts(red)
    seen: dict[str, Axis] = {}
    for operand, term in terms:
        for dim, letter in enumerate(axes.letters(term, operand.rank)[: operand.rank]):
            axis = Axis(operand, dim)
            if axis.size == 1:
                continue
            known = seen.setdefault(letter, axis)
            if known.size != axis.size:
                shown = "..." if letter.isdigit() else letter
                hint = f"'{shown}' is {known.size} in {words.shaped(known.tensor)}"
                yield from clash(f"{hint} and {axis.size} in {words.shaped(operand)}", known, axis)
                return


@explains("must have the same number of columns")
def distance_widths(red: Vertex, failure: Failure) -> Findings:
    points = [tensor.axis(-1) for tensor in red.operands if tensor.rank]
    if len(points) == 2 and points[0].size != points[1].size:
        yield from clash(f"cdist needs points of one width: {against(*points)}", *points)


class _Convolution(NamedTuple):
    """A convolution whose weight has the right rank."""

    input: Vertex
    weight: Vertex
    spatial: int
    channels: int
    is_transposed: bool

    @property
    def layout(self) -> str:
        return f"[N,{self.channels},{_SPATIAL[self.spatial]}]"

    @property
    def has_its_rank(self) -> bool:
        return self.input.rank - self.spatial in (1, 2)


def _convolution(red: Vertex) -> _Convolution | None:
    tensor, weight = red.tensor("input"), red.tensor("weight")
    if not (tensor and weight and weight.rank - 2 in _SPATIAL):
        return None
    spatial, groups = weight.rank - 2, red.number("groups", 1)
    if not red.function.endswith((f"{spatial}d", "convolution")) or groups < 1:
        return None
    is_transposed = layer_widths.is_transposed_convolution(red)
    channels = weight.shape[0] if is_transposed else weight.shape[1] * groups
    return _Convolution(tensor, weight, spatial, channels, is_transposed)


@explains(r"\(batched\) input to conv", r"Expected \d-dimensional input for")
def convolution_rank(red: Vertex, failure: Failure) -> Findings:
    conv = _convolution(red)
    if conv and not conv.has_its_rank:
        hint = f"{words.subject(red)} expects {conv.layout} and got {words.shaped(conv.input)}"
        yield from wrong_rank(hint, conv.input, advice=into_layout(conv.input, conv.spatial + 2, conv.layout))


def into_layout(tensor: Vertex, rank: int, layout: str) -> str:
    """Advice on how to give a tensor so many dimensions."""
    if tensor.rank < rank:
        return f"add what is missing of {layout}, with unsqueeze or unflatten"
    if 1 in tensor.shape:
        return f"squeeze the dimension of size 1 that is no part of {layout}"
    return f"flatten the dimensions that are no part of {layout} into the batch"


@explains(r"to have \d+ channels", "Invalid channel dimensions")
def convolution_channels(red: Vertex, failure: Failure) -> Findings:
    conv = _convolution(red)
    if not (conv and conv.has_its_rank):
        return
    got = conv.input.axis(-conv.spatial - 1)
    if got.size == conv.channels:
        return
    yield from wrong_width(red, got, conv.channels, "channel", conv.weight.axis(0 if conv.is_transposed else 1))
    if got.dim == 0:
        hint = f"{words.shaped(conv.input)} is read as one sample without a batch, not as {conv.layout}"
        advice = "unsqueeze(1) adds the channel" if conv.channels == 1 else ""
        if advice and conv.input.shape[-1] == 1:
            advice = "if its channel comes last, movedim(-1, 0) it"
        yield Finding(hint, advice=advice)
        yield from wrong_rank("", conv.input)


@explains("Kernel size can't be greater than actual input size", "Output size is too small")
def convolution_kernel(red: Vertex, failure: Failure) -> Findings:
    conv = _convolution(red)
    if conv and conv.has_its_rank and not conv.is_transposed:
        dilations = _per_dimension(red.argument("dilation", 1), conv.spatial)
        spans = [step * (size - 1) + 1 for step, size in zip(dilations, conv.weight.shape[2:], strict=False)]
        yield from _too_small(red, conv.input, spans)


@explains(
    r"\dD or \dD",
    r"Expected \d to \d dimensions",
    r"Expected \d-dimensional tensor",
    "Input dimension should be at least",
    NO_SUCH_DIM,
)
def pool_rank(red: Vertex, failure: Failure) -> Findings:
    tensor, spatial = red.tensor("input"), int(red.function[-2])
    if tensor and tensor.rank - spatial not in (1, 2):
        hint = f"{words.subject(red)} expects [N,C,{_SPATIAL[spatial]}] and got {words.shaped(tensor)}"
        yield from wrong_rank(hint, tensor, advice=into_layout(tensor, spatial + 2, f"[N,C,{_SPATIAL[spatial]}]"))


@explains("Output size is too small", "Invalid computed output size", "smaller than kernel size")
def pool_kernel(red: Vertex, failure: Failure) -> Findings:
    tensor, spatial = red.tensor("input"), int(red.function[-2])
    if tensor and red.argument("ceil_mode") is not True:
        yield from _too_small(red, tensor, _per_dimension(red.argument("kernel_size"), spatial))


def _per_dimension(given: object, spatial: int) -> list[int]:
    sizes = as_list(given)
    if len(sizes) == 1:
        sizes = sizes * spatial
    return [size for size in sizes if type(size) is int]


def _too_small(red: Vertex, tensor: Vertex, spans: list[int]) -> Findings:
    given = red.argument("padding", 0)
    paddings = _per_dimension(0 if given == "valid" else given, len(spans))
    for dim, (span, padding) in enumerate(zip(spans, paddings, strict=False), tensor.rank - len(spans)):
        if min(dim, padding) >= 0 and tensor.shape[dim] + 2 * padding < span:
            hint = f"the kernel of {words.subject(red)} spans {span}, but dim {dim} has only {tensor.shape[dim]}"
            if padding:
                hint += f" plus {2 * padding} of padding"
            yield from clash(
                hint, Axis(tensor, dim), advice="use larger inputs, more padding, or less pooling and stride"
            )
            return


RULES: Explanations = [
    ({"linear"}, linear_scalar),
    ({"linear"}, linear_width),
    ({"linear"}, linear_bias),
    ({"bilinear"}, bilinear_width),
    (ops.MATMULS, matmul_ranks),
    (ops.MATMULS, inner_sizes),
    (ops.MATMULS, batch_sizes),
    ({"einsum"}, einsum_ranks),
    ({"einsum"}, einsum_sizes),
    ({"cdist"}, distance_widths),
    (ops.CONVOLUTIONS, convolution_rank),
    (ops.CONVOLUTIONS, convolution_channels),
    (ops.CONVOLUTIONS, convolution_kernel),
    (ops.POOLS | ops.ADAPTIVE_POOLS, pool_rank),
    (ops.POOLS, pool_kernel),
]
