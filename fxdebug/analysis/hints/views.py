"""Views that can't be taken: the wrong element count, layout, split sizes or dimension."""

import math
import re

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, clash, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex, are_sizes, as_list
from fxdebug.analysis.hints.broadcasting import goal_shape
from fxdebug.analysis.hints.error_messages import ELEMENT_COUNT, NO_SUCH_DIM, Explanations, explains
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_MISSING_DIM = re.compile(r"range of \[-(\d+), \d+\], but got (-?\d+)|Dimension specified as (-?\d+)")
_EMPTY_SAMPLE = r"non-batch dimensions|optional 0.dim batch|\(batch mode\)"  # these ops take an empty batch


@explains(ELEMENT_COUNT)
def element_count(red: Vertex, failure: Failure) -> Findings:
    tensor, goal = red.tensor("input"), goal_shape(red)
    if not (tensor and goal) or goal.count(-1) > 1 or min(goal) < -1:
        return
    fixed = math.prod(size for size in goal if size != -1)
    if fixed == tensor.numel or (-1 in goal and (not fixed or tensor.numel % fixed == 0)):
        return
    hint = f"{words.shaped(tensor)} has {wording.count(tensor.numel, 'element')}, "
    if -1 in goal:
        hint += f"which is no multiple of the {fixed} that {wording.sizes(goal)} fixes"
    else:
        hint += f"and {wording.sizes(goal)} needs {fixed}"
    unmatched = _unmatched(tensor, goal)
    if 1 < len(unmatched) < tensor.rank and goal[-1] != -1:
        sizes = [axis.size for axis in unmatched]
        hint += f"; dims {unmatched[0].dim} to {unmatched[-1].dim} make"
        hint += f" {math.prod(sizes)} = {wording.product(sizes)}"
    # Sizes that one op set, such as a height and a width, need to be traced only once.
    by_setter = {axes.history(axis).setter: axis for axis in unmatched}
    sides = [by_setter[setter] for setter in sorted(by_setter, key=lambda setter: -setter.index)]
    yield from clash(hint, *sides[:3], then=[lineage.last_reshaper(tensor)], advice=_fitting_view(tensor, goal))
    yield Finding(axes=unmatched)


def _fitting_view(tensor: Vertex, goal: list[int]) -> str:
    if len(goal) == 2 and tensor.rank > 2 and goal[0] in (-1, tensor.shape[0]):
        features = math.prod(tensor.shape[1:])
        return (
            f"use flatten(1) and size what follows for {features} features, or use inputs of the size it was built for"
        )
    if tensor.rank and tensor.numel == tensor.shape[0] * math.prod(goal[1:]):
        return f"take the first size from the tensor, which has {tensor.shape[0]} there: a last batch is often smaller"
    return "work the sizes out from the tensor's own shape, or mend the size that is not what you meant"


def _unmatched(tensor: Vertex, goal: list[int]) -> list[Axis]:
    """The dimensions that are left once those that both shapes begin or end with are struck out."""
    dims, wanted = list(range(tensor.rank)), list(goal)
    if wanted[0] == -1 and len(dims) > 1 and len(wanted) > 1:  # as in view(-1, features), which keeps the batch
        dims, wanted = dims[1:], wanted[1:]
    for end in (0, -1):
        while len(dims) > 1 and wanted and tensor.shape[dims[end]] == wanted[end]:
            del dims[end], wanted[end]
    return [Axis(tensor, dim) for dim in dims]


@explains("don't multiply up to", ELEMENT_COUNT)
def unflattened_size(red: Vertex, failure: Failure) -> Findings:
    tensor, dim, sizes = red.tensor("input"), red.argument("dim"), red.argument("sizes")
    if not (tensor and _has_dim(tensor, dim) and are_sizes(sizes)):
        return
    fixed, axis = abs(math.prod(sizes)), tensor.axis(dim)
    if not fixed:
        return
    fits = axis.size % fixed == 0 if -1 in sizes else axis.size == fixed
    if not fits:
        hint = f"the {axis.size} of dim {axis.dim} can't be split into {wording.sizes(sizes)}"
        yield from clash(hint, axis, advice=f"use sizes whose product is {axis.size}")


@explains("split_sizes to sum exactly", "Split sizes .*add up to")
def split_sizes(red: Vertex, failure: Failure) -> Findings:
    tensor, dim, sizes = red.tensor("input"), red.number("dim", 0), red.argument("sections")
    if tensor and _has_dim(tensor, dim) and are_sizes(sizes) and sum(sizes) != tensor.shape[dim]:
        hint = f"the pieces add up to {sum(sizes)}, but dim {dim} has {tensor.shape[dim]}"
        yield from clash(hint, tensor.axis(dim), advice=f"use pieces that add up to {tensor.shape[dim]}")


@explains("k out of range", "k not in range")
def too_few_for_topk(red: Vertex, failure: Failure) -> Findings:
    tensor, dim, wanted = red.tensor("input"), red.number("dim", -1), red.number("k", 0)
    if tensor and _has_dim(tensor, dim) and wanted > tensor.shape[dim]:
        hint = f"{red.function} wants {wanted} of only {tensor.shape[dim]}"
        yield from clash(hint, tensor.axis(dim), advice=f"ask for min(k, size({dim})), if dim {dim} is the one meant")


@explains(r"start \(-?\d+\) \+ length \(\d+\) exceeds", "start out of range")
def narrowed_range(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    dim, start, length = map(red.argument, ("dim", "start", "length"))
    if tensor and _has_dim(tensor, dim):
        asked = f"takes {length} from index {start} on" if are_sizes([start, length]) else "reaches past the end"
        axis = tensor.axis(dim)
        hint = f"narrow {asked}, but dim {axis.dim} of {words.shaped(tensor)} has only {axis.size}"
        yield from clash(hint, axis, advice=f"keep start + length within {axis.size}")


@explains("view size is not compatible", "Cannot view a tensor with shape")
def not_contiguous(red: Vertex, failure: Failure) -> Findings:
    if tensor := red.tensor("input"):
        changer = lineage.stride_changer(tensor)
        since = f" since {words.source(changer)}" if changer and not changer.is_outsider else ""
        hint = f"{words.shaped(tensor)} is not contiguous{since}"
        yield Finding(hint, [changer or tensor.maker], advice="use reshape(), or contiguous() first")


@explains("does not match the length of the desired ordering", "Attempting to permute a tensor of rank")
def permuted_rank(red: Vertex, failure: Failure) -> Findings:
    tensor, order = red.tensor("input"), red.trailing_sizes()
    if tensor and order and len(order) != tensor.rank:
        hint = f"permute names {len(order)} dims and {words.shaped(tensor)} has {tensor.rank}"
        advice = f"name all {tensor.rank}, or give it a tensor with {len(order)} dimensions"
        yield from wrong_rank(hint, tensor, advice=advice)


@explains(r"t\(\) expects a tensor with <= 2 dimensions")
def transposed_rank(red: Vertex, failure: Failure) -> Findings:
    if tensor := red.tensor("input"):
        hint = f"t() takes a matrix and got {words.shaped(tensor)}"
        yield from wrong_rank(hint, tensor, advice="use mT, which swaps the last two dimensions")


@explains("same number of spatial dimensions", r"Got \dD input, but", "Only 3D, 4D and 5D")
def resampled_rank(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    is_of_the_mode = "Only 3D, 4D and 5D" in failure.message and tensor and 3 <= tensor.rank <= 5
    if tensor and not is_of_the_mode:
        counted = wording.count(max(tensor.rank - 2, 0), "spatial dimension")
        hint = f"{red.function} reads {words.shaped(tensor)} as [N,C] and {counted}"
        yield from wrong_rank(hint, tensor, advice="put a batch and a channel dimension before the ones to be resized")


@explains("square matrices")
def not_square(red: Vertex, failure: Failure) -> Findings:
    matrix = red.tensor("input")
    if matrix and matrix.rank > 1 and matrix.shape[-1] != matrix.shape[-2]:
        hint = f"{red.function} needs square matrices and got {words.shaped(matrix)}"
        yield from clash(hint, matrix.axis(-2), matrix.axis(-1))


@explains(NO_SUCH_DIM)
def missing_dimension(red: Vertex, failure: Failure) -> Findings:
    found = _MISSING_DIM.search(failure.message)
    if not found or not red.operands or red.function in ops.CLASS_LOSSES:
        return
    tensor, rank, dim = red.operands[0], int(found[1] or 0), int(found[2] or found[3])
    # The message may speak of a dimension that torch asked for itself, of any operand.
    is_asked_for = any(dim in as_list(item) for item in red.arguments)
    is_its_range = rank in (tensor.rank, tensor.rank + 1)  # an op that adds a dimension allows one more
    if not _has_dim(tensor, dim) and is_its_range and (is_asked_for or len(red.operands) == 1):
        hint = f"{words.shaped(tensor)} has {wording.count(tensor.rank, 'dimension')}, so there is no dim {dim}"
        yield from wrong_rank(hint, tensor, advice="name a dim that it has, or give it the dimension that it lacks")


@explains("cannot be converted to Scalar", "with more than one value is ambiguous", "only one element tensors can be")
def not_one_value(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor and tensor.numel > 1 and red.node.kind == "read":
        fix = "any() or all()" if red.function == "bool" else "a reduction such as mean()"
        hint = f"{words.shaped(tensor)} has {tensor.numel} elements where one is needed"
        sides = [Axis(tensor, dim) for dim, size in enumerate(tensor.shape) if size > 1]
        yield Finding(hint, lineage.value_makers(tensor, 2), sides, f"{fix} would leave one")


@explains("non-zero size", r"numel\(\) == 0", "of 0 elements", "non-?empty", "empty dimension", _EMPTY_SAMPLE)
def empty_operand(red: Vertex, failure: Failure) -> Findings:
    first = 1 if re.search(_EMPTY_SAMPLE, failure.message) else 0
    if tensor := next((operand for operand in red.operands if 0 in operand.shape[first:]), None):
        yield emptied(tensor, f"{words.shaped(tensor)} is empty")


def emptied(tensor: Vertex, hint: str) -> Finding:
    """A tensor with no elements, and the op that left it none."""
    axis = tensor.axis(tensor.shape.index(0))
    setter = axes.history(axis).setter
    while before := next((v for v in setter.operands if v.numel == 0), None):
        setter = before.maker
    masks = [lineage.value_maker(v).maker for v in setter.operands if v.dtype == "bool"]
    if masks:
        hint += f"; the mask of {words.source(setter)} is all False"
    elif not setter.is_outsider:
        hint += f"; {words.source(setter)} left it so"
    return Finding(hint, [setter, *masks], [axis], "if it may rightly be empty, skip this where numel() is 0")


def _has_dim(tensor: Vertex, dim: object) -> bool:
    return type(dim) is int and -tensor.rank <= dim < tensor.rank


RULES: Explanations = [
    (ops.words("view view_as reshape reshape_as"), element_count),
    (ops.words("view view_as"), not_contiguous),
    ({"unflatten"}, unflattened_size),
    ({"split", "split_with_sizes"}, split_sizes),
    ({"topk", "kthvalue"}, too_few_for_topk),
    ({"narrow", "narrow_copy"}, narrowed_range),
    ({"permute"}, permuted_rank),
    ({"t"}, transposed_rank),
    ({"interpolate"}, resampled_rank),
    (ops.words("cholesky inv inverse solve eigh eig det logdet slogdet"), not_square),
    (None, missing_dimension),
    (None, not_one_value),
    (None, empty_operand),
]
