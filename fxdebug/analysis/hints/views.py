"""Views that can't be taken: the wrong element count, layout, split sizes or dimension."""

import math
import re

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, clash, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_NO_SUCH_DIM = re.compile(r"Dimension out of range .*but got (-?\d+)|Dimension specified as (-?\d+)", re.I)


def element_count(red: Vertex, failure: Failure) -> Findings:
    tensor, model = red.tensor("input"), red.tensor("other")
    goal = list(model.shape) if model else red.trailing_sizes()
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
    yield from clash(hint, *sides[:3], then=[lineage.last_reshaper(tensor)])
    yield Finding(axes=unmatched)


def _unmatched(tensor: Vertex, goal: list[int]) -> list[Axis]:
    """The dimensions that are left once those that both shapes begin or end with are struck out."""
    dims, wanted = list(range(tensor.rank)), list(goal)
    if wanted[0] == -1 and len(dims) > 1 < len(wanted):  # as in view(-1, features), which keeps the batch
        dims, wanted = dims[1:], wanted[1:]
    for end in (0, -1):
        while len(dims) > 1 and wanted and tensor.shape[dims[end]] == wanted[end]:
            del dims[end], wanted[end]
    return [Axis(tensor, dim) for dim in dims]


def unflattened_size(red: Vertex, failure: Failure) -> Findings:
    tensor, dim, sizes = red.tensor("input"), red.argument("dim"), red.argument("sizes")
    if not (tensor and _has_dim(tensor, dim) and _are_sizes(sizes)):
        return
    fixed, axis = abs(math.prod(sizes)), tensor.axis(dim)
    if fixed and (axis.size % fixed if -1 in sizes else axis.size != fixed):
        yield from clash(f"the {axis.size} of dim {axis.dim} can't be split into {wording.sizes(sizes)}", axis)


def split_sizes(red: Vertex, failure: Failure) -> Findings:
    tensor, dim, sizes = red.tensor("input"), red.number("dim", 0), red.argument("sections")
    if tensor and _has_dim(tensor, dim) and _are_sizes(sizes) and sum(sizes) != tensor.shape[dim]:
        hint = f"the pieces add up to {sum(sizes)}, but dim {dim} has {tensor.shape[dim]}"
        yield from clash(hint, tensor.axis(dim))


def too_few_for_topk(red: Vertex, failure: Failure) -> Findings:
    tensor, dim, wanted = red.tensor("input"), red.number("dim", -1), red.number("k", 0)
    if tensor and _has_dim(tensor, dim) and wanted > tensor.shape[dim]:
        yield from clash(f"topk wants {wanted} of only {tensor.shape[dim]}", tensor.axis(dim))


def not_contiguous(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor and "view size is not compatible" in failure.message:
        changer = lineage.stride_changer(tensor)
        since = f" since {words.source(changer)}" if changer and not changer.is_outsider else ""
        hint = f"{words.shaped(tensor)} is not contiguous{since}; use reshape(), or contiguous() first"
        yield Finding(hint, [changer or tensor.maker])


def permuted_rank(red: Vertex, failure: Failure) -> Findings:
    tensor, order = red.tensor("input"), red.trailing_sizes()
    if tensor and order and len(order) != tensor.rank:
        hint = f"permute names {len(order)} dims and {words.shaped(tensor)} has {tensor.rank}"
        yield from wrong_rank(hint, tensor)


def resampled_rank(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor and re.search(r"spatial dimensions|Got \dD input|got \dD", failure.message):
        counted = wording.count(max(tensor.rank - 2, 0), "spatial dimension")
        yield from wrong_rank(f"{red.function} reads {words.shaped(tensor)} as [N,C] and {counted}", tensor)


def not_square(red: Vertex, failure: Failure) -> Findings:
    matrix = red.tensor("input")
    if matrix and matrix.rank > 1 and matrix.shape[-1] != matrix.shape[-2]:
        hint = f"{red.function} needs square matrices and got {words.shaped(matrix)}"
        yield from clash(hint, matrix.axis(-2), matrix.axis(-1))


def missing_dimension(red: Vertex, failure: Failure) -> Findings:
    found = _NO_SUCH_DIM.search(failure.message)
    if not found or not red.operands or red.function in ops.CLASS_LOSSES or red.function == "permute":
        return
    tensor, dim = red.operands[0], int(found[1] or found[2])
    # The message may speak of a dimension that torch asked for itself, of any operand.
    is_asked_for = any(
        dim in (item if isinstance(item, list) else [item]) for item in (*red.node.args, *red.node.kwargs.values())
    )
    if not _has_dim(tensor, dim) and (is_asked_for or len(red.operands) == 1):
        hint = f"{words.shaped(tensor)} has {wording.count(tensor.rank, 'dimension')}, so there is no dim {dim}"
        yield from wrong_rank(hint, tensor)


def empty_operand(red: Vertex, failure: Failure) -> Findings:
    if re.search(r"non-zero size|numel\(\) == 0|of 0 elements|non-?empty", failure.message):
        for tensor in [operand for operand in red.operands if operand.numel == 0][:1]:
            yield emptied(tensor, f"{words.shaped(tensor)} is empty")


def emptied(tensor: Vertex, hint: str) -> Finding:
    """A tensor with no elements, and the op that left it none."""
    axis = tensor.axis(tensor.shape.index(0))
    setter = axes.history(axis).setter
    while before := next((v for v in setter.operands if v.numel == 0), None):
        setter = before.maker
    masks = [lineage.value_maker(v).maker for v in setter.operands if v.dtype == "bool"]
    why = f"the mask of {words.source(setter)} is all False" if masks else f"{words.source(setter)} left it so"
    return Finding(hint + f"; {why}" * (not setter.is_outsider), [setter, *masks], [axis])


def _has_dim(tensor: Vertex, dim: object) -> bool:
    return type(dim) is int and -tensor.rank <= dim < tensor.rank


def _are_sizes(given: object) -> bool:
    return isinstance(given, list) and all(type(size) is int for size in given)


RULES: Table = [
    (ops.words("view view_as reshape reshape_as"), element_count),
    (ops.words("view view_as"), not_contiguous),
    ({"unflatten"}, unflattened_size),
    ({"split", "split_with_sizes"}, split_sizes),
    ({"topk"}, too_few_for_topk),
    ({"permute"}, permuted_rank),
    ({"interpolate"}, resampled_rank),
    (ops.words("cholesky inv inverse solve eigh eig det logdet slogdet"), not_square),
    (None, missing_dimension),
    (None, empty_operand),
]
