"""Tying a dimension to the parameters that it has its size from, and to the layers that take it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fxdebug.analysis import axes
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.schema import ops


class Source(NamedTuple):
    """A parameter's dimension, on which the size of `side` depends."""

    side: Axis
    weight: Axis
    layer: Vertex | None  # the op that made features of it; None if the parameter itself has come to `side`
    resizers: tuple[Axis, ...]  # the dimension after each op since that changed its size, the earliest first

    @property
    def pieces(self) -> list[int]:
        """The sizes that a view split the layer's features into, such as the heads and their width, if one did."""
        if not (self.layer and self.resizers and self.resizers[0].tensor.function in ops.RESHAPES):
            return []
        view = self.resizers[0].tensor
        features = _contributors(self.resizers[0])
        sizes = [size for dim, size in enumerate(view.shape) if _contributors(Axis(view, dim)) == features]
        return sizes if len(sizes) > 1 and math.prod(sizes) == self.weight.size else []


class _Matrix(NamedTuple):
    """How a layer lays its weight against its input."""

    taken: Axis | None  # the input's features
    made: Axis  # the weight's dimension that gives the result's
    back: int  # where the result has those, counted from its end


def parameters_behind(side: Axis) -> Iterator[Source]:
    """Every parameter that a size was worked out from, the nearest first, up to the layers that made it."""
    waiting, seen = [Source(side, side, None, ())], {side}
    for found in waiting:
        axis, op = found.weight, found.weight.tensor.maker
        if op.node.kind == "parameter":
            yield found
        steps = []
        if found.layer is None:
            steps += [found._replace(weight=made, layer=op) for made in _made_from(axis)]
        for source in _contributors(axis):
            resizers = (axis, *found.resizers) if source.size != axis.size else found.resizers
            steps.append(found._replace(weight=source, resizers=resizers))
        waiting += [step for step in steps if step.weight not in seen]
        seen.update(step.weight for step in steps)


def projection(side: Axis) -> Source | None:
    """The one layer whose features were split into heads, if `side` has its size from those."""
    found = [source for source in parameters_behind(side) if source.layer]
    return found[0] if len(found) == 1 and found[0].pieces else None


def features_taken(op: Vertex) -> Axis | None:
    """The dimension of its input that a layer multiplies with its weight."""
    matrix = _matrix(op)
    return matrix.taken if matrix else None


def is_transposed_convolution(op: Vertex) -> bool:
    return "transpose" in op.function or op.argument("transposed") is True


def _matrix(op: Vertex) -> _Matrix | None:
    tensor, weight = op.tensor("input"), op.tensor("weight")
    if op.function in ops.MATMULS and (pair := axes.factors_of(op)) and axes.is_weight(pair[1]):
        tensor, weight = pair
    if not (tensor and weight and weight.rank > 1):
        return None
    if op.function == "embedding":
        return _Matrix(None, weight.axis(1), 1)
    if op.function in ops.CONVOLUTIONS and tensor.rank >= weight.rank - 1:
        made = weight.axis(1 if is_transposed_convolution(op) else 0)
        return _Matrix(tensor.axis(1 - weight.rank), made, weight.rank - 1)
    if tensor.rank and (op.function == "linear" or op.function in ops.MATMULS):
        return _Matrix(tensor.axis(-1), weight.axis(0 if op.function == "linear" else -1), 1)
    return None


def _made_from(axis: Axis) -> list[Axis]:
    """The dimension of a layer's weight that sets this one of its result: the features, or a kernel's span."""
    op, back = axis.tensor.maker, axis.tensor.rank - axis.dim
    matrix = _matrix(op)
    if op.function == ops.MULTI_HEAD and back == 1 and not axis.tensor.node.piece:
        return [weight.axis(0) for weight in op.tensors("out_proj_weight") if weight.rank]
    if matrix and back == matrix.back:
        return [matrix.made]
    if matrix and back < matrix.back and axes.step(axis).sets:
        return [matrix.made.tensor.axis(-back)]
    return []


def _contributors(axis: Axis) -> list[Axis]:
    """All that a dimension's size depends on, where its history follows only the likeliest."""
    op, back = axis.tensor.maker, axis.tensor.rank - axis.dim
    if op.function in ops.RESHAPES and op.operands:
        return _overlapping(axis, op.operands[0])
    if op.function in ops.BROADCASTING and len(op.operands) > 1:
        lined_up = [operand.axis(-back) for operand in op.operands if operand.rank >= back]
        return [other for other in lined_up if other.size == axis.size]
    return axes.step(axis).sources


def _overlapping(axis: Axis, tensor: Vertex) -> list[Axis]:
    """The dimensions of `tensor` that a view made `axis` from.

    One of size 1, such as a lone head, goes with the one that it was split off or is merged into.
    """
    start = math.prod(axis.tensor.shape[: axis.dim])
    spans = [(math.prod(tensor.shape[:dim]), size) for dim, size in enumerate(tensor.shape)]
    if axis.size == 1 and (start, 1) in spans:
        return [Axis(tensor, dim) for dim, span in enumerate(spans) if span == (start, 1)]
    end = max(start * axis.size, start + 1)
    dims = [dim for dim, (at, size) in enumerate(spans) if at < end and start < max(at * size, at + 1)]
    is_inferred = (axis.tensor.trailing_sizes() or [])[axis.dim : axis.dim + 1] == [-1]
    is_askew = dims != [tensor.rank - 1] and not {start, end} <= {1, *(at * size for at, size in spans)}
    if is_inferred and is_askew:  # a -1 that cuts across the old dimensions makes up for a wrong size in any of them
        dims = list(range(tensor.rank))
    return [Axis(tensor, dim) for dim in dims]
