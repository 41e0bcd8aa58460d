"""Following one dimension back through the graph, to the op that last set its size."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fxdebug.analysis.graph import Axis, Vertex, as_list
from fxdebug.schema import ops
from fxdebug.schema.facts import ELLIPSIS


class Step(NamedTuple):
    """Where an op got a dimension of its result from."""

    sources: list[Axis]
    sets: bool  # False if it handed its one source on as it was


class History(NamedTuple):
    """The way of a dimension, back to where it got its size."""

    origin: Axis  # the dimension as the op that set it made it
    movers: list[Vertex]  # the ops since that moved it or changed the rank around it, the latest first
    sources: list[Axis]  # what that op worked the size out from

    @property
    def setter(self) -> Vertex:
        return self.origin.tensor.maker


_SET = Step([], True)
_REVERSIBLE = ops.TRANSPOSES | ops.RESHAPES | {"getitem"}


def history(axis: Axis) -> History:
    """Follow a dimension back to the op that set its size."""
    moves: dict[tuple[int, int], Vertex] = {}  # by the position and the rank in which each left it
    is_settled = False
    while not (last := step(axis)).sets:
        op, source = axis.tensor.maker, last.sources[0]
        here, before = (axis.dim, axis.tensor.rank), (source.dim, source.tensor.rank)
        if not is_settled and (here != before or _outgrows_operands(op)):
            moves.setdefault(here, op)
            is_settled = op.function not in _REVERSIBLE
            while not is_settled and before in moves:  # views that undo each other explain nothing
                moves.popitem()
        axis = source
    return History(axis, list(moves.values()), last.sources)


def origin(axis: Axis, known: dict[Axis, Axis]) -> Axis:
    """The `origin` of a dimension's history. `known` caches the answers, for asking about many dimensions."""
    way = []
    while axis not in known and not (last := step(axis)).sets:
        way.append(axis)
        axis = last.sources[0]
    found = known.get(axis, axis)
    known.update(dict.fromkeys(way, found))
    return found


def resizings(axis: Axis) -> Iterator[History]:
    """Each op that changed a dimension's size, the latest first, for as long as it had one source."""
    while True:
        found = history(axis)
        yield found
        if len(found.sources) != 1:
            return
        axis = found.sources[0]


def reduced_dims(op: Vertex, rank: int) -> list[int]:
    """The dimensions of its operand that a reduction removes."""
    given = op.argument("dim", op.argument("axis"))
    dims = [dim for dim in as_list(given) if type(dim) is int]
    return sorted(dim % rank for dim in dims) if dims and rank else list(range(rank))


def factors_of(op: Vertex) -> tuple[Vertex, Vertex] | None:
    """The two sides of a matrix product."""
    left, right = op.tensor("input"), op.tensor("other")
    if left and right:
        return left, right
    return (op.inputs[-2], op.inputs[-1]) if len(op.inputs) >= 2 else None


def subscripts(op: Vertex) -> tuple[list[tuple[Vertex, str]], str]:
    """An einsum's operands, each with its letters, and the result's letters. Both are empty if unknown."""
    equation = op.node.args[0] if op.node.args else None
    if not isinstance(equation, str):
        return [], ""
    given, _, result = equation.replace(" ", "").partition("->")
    operands = [vertex for _, vertex in op.graph.tensors_in(op.node.args[1:])]
    terms = given.split(",")
    if len(terms) != len(operands):
        return [], ""
    return list(zip(operands, terms, strict=True)), result


def letters(term: str, rank: int) -> str:
    """One character for each dimension, with a digit for each under an ellipsis, from the right."""
    covered = rank - (len(term) - len("..."))
    return term.replace("...", "9876543210"[max(10 - covered, 0) :])


def indexed_dims(index: Any, tensor: Vertex) -> list[tuple[Any, int]]:
    """Each item of a subscript, with the first dimension of `tensor` that it applies to."""
    items = as_list(index)

    def width(item: Any) -> int:
        if item is None or item == ELLIPSIS:
            return 0
        mask = tensor.graph.referred(item)
        return mask.rank if mask and mask.dtype == "bool" else 1

    under_ellipsis = max(tensor.rank - sum(map(width, items)), 0)
    dim, placed = 0, []
    for item in items:
        placed.append((item, dim))
        dim += under_ellipsis if item == ELLIPSIS else width(item)
    return placed


def is_weight(tensor: Vertex) -> bool:
    """Whether it is a stored tensor, perhaps transposed or cast."""
    for _ in range(3):  # bounded, since walks ask this at every step
        if tensor.inputs and (tensor.function in ops.TRANSPOSES or tensor.function in ops.CASTS):
            tensor = tensor.inputs[0]
    return tensor.is_stored


def step(axis: Axis) -> Step:
    """Follow a dimension back through the one op that made its tensor."""
    op = axis.tensor.maker
    if not op.operands or op.function in ops.FACTORIES:
        return _SET
    if op.function in ops.REDUCTIONS and len(op.operands) == 1:
        return _reduced(op, axis)
    return _STEPS.get(op.function, _by_position)(op, axis)


def _from(tensor: Vertex, dim: int, axis: Axis) -> Step:
    if not 0 <= dim < tensor.rank:
        return _SET
    return Step([Axis(tensor, dim)], tensor.shape[dim] != axis.size)


def _first_that_hands_on(steps: Iterator[Step]) -> Step:
    return next((found for found in steps if not found.sets), _SET)


def _outgrows_operands(op: Vertex) -> bool:
    return op.function in ops.BROADCASTING and all(operand.numel < op.numel for operand in op.operands)


def _by_position(op: Vertex, axis: Axis) -> Step:
    """Take the same dimension of an operand that lines up, as for pointwise ops, pools, pads and unknown ops."""
    first, result = op.operands[0], axis.tensor
    if first.rank == result.rank or first.shape[: axis.dim + 1] == result.shape[: axis.dim + 1]:
        return _from(first, axis.dim, axis)
    return _SET


def _broadcast(op: Vertex, axis: Axis) -> Step:
    operands = op.operands[:1] if op.node.inplace else sorted(op.operands, key=is_weight)
    steps = (_from(operand, axis.dim + operand.rank - axis.tensor.rank, axis) for operand in operands)
    return _first_that_hands_on(steps)


def _expanded(op: Vertex, axis: Axis) -> Step:
    return _from(op.operands[0], axis.dim + op.operands[0].rank - axis.tensor.rank, axis)


def _transposed(op: Vertex, axis: Axis) -> Step:
    tensor = op.operands[0]
    order = list(range(tensor.rank))
    given = [dim % tensor.rank for dim in op.trailing_sizes() or ()]
    if op.function == "permute":
        order = given
    elif op.function in ("t", "T", "H"):
        order.reverse()
    elif op.function in ("mT", "mH", "adjoint"):
        order[-2:] = reversed(order[-2:])
    elif len(given) != 2:
        return _SET
    elif op.function in ("movedim", "moveaxis"):
        order.insert(given[1], order.pop(given[0]))
    else:
        order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
    return _from(tensor, order[axis.dim], axis) if len(order) == tensor.rank else _SET


def _reshaped(op: Vertex, axis: Axis) -> Step:
    """Take the old dimensions that cover the same stretch of the flattened tensor."""
    tensor = op.operands[0]
    start = math.prod(axis.tensor.shape[: axis.dim])
    end, before, covered = start * axis.size, 1, []
    for dim, size in enumerate(tensor.shape):
        if before == start and size == axis.size:
            return Step([Axis(tensor, dim)], False)
        if max(before, start) < min(before * size, end):
            covered.append(Axis(tensor, dim))
        before *= size
    return Step(covered, True)


def _reduced(op: Vertex, axis: Axis) -> Step:
    tensor = op.operands[0]
    if tensor.rank == axis.tensor.rank:
        same = _from(tensor, axis.dim, axis)
        return _SET if same.sets else same
    gone = [op.number("dim", 0) % tensor.rank] if op.function == "unbind" else reduced_dims(op, tensor.rank)
    kept = [dim for dim in range(tensor.rank) if dim not in gone]
    return _from(tensor, kept[axis.dim], axis) if len(kept) == axis.tensor.rank else _SET


def _indexed(op: Vertex, axis: Axis) -> Step:
    tensor = op.operands[0]
    placed = indexed_dims(op.argument("index"), tensor)
    if not placed:
        return _SET
    starts = [dim for _, dim in placed]
    if len(op.operands) > 1:
        # Index tensors put their own dimensions in; only those at the end are sure to be the old ones.
        is_behind = axis.dim + tensor.rank - axis.tensor.rank > starts[-1]
        return _expanded(op, axis) if is_behind else _SET
    old_dims = []  # one for each dimension of the result; -1 for a new one
    for (item, start), stop in zip(placed, [*starts[1:], tensor.rank], strict=True):
        if item is None:
            old_dims.append(-1)
        old_dims += range(start + 1 if type(item) is int else start, stop)
    return _from(tensor, old_dims[axis.dim], axis) if len(old_dims) == axis.tensor.rank else _SET


def _joined(op: Vertex, axis: Axis) -> Step:
    along = op.number("dim", op.number("axis", 0)) % axis.tensor.rank
    added = 1 if op.function == "stack" else 0  # dimensions
    parts = [part for part in op.inputs if part.is_tensor and part.rank == axis.tensor.rank - added]
    if axis.dim != along and parts:
        part = min(parts, key=lambda part: part.is_outsider)  # new keys tell more than those of a cache
        return _from(part, axis.dim - added if axis.dim > along else axis.dim, axis)
    if op.function == "stack":
        return _SET
    return Step([Axis(part, along) for part in parts], len(parts) != 1)


def _projected(op: Vertex, axis: Axis) -> Step:
    """Take the input's dimension, except for the last: the weight sets that, even to the size that it had."""
    tensor = op.tensor("input")
    return _SET if tensor is None or axis.dim == axis.tensor.rank - 1 else _from(tensor, axis.dim, axis)


def _recurred(op: Vertex, axis: Axis) -> Step:
    return _SET if axis.tensor.node.piece else _projected(op, axis)


def _convolved(op: Vertex, axis: Axis) -> Step:
    weight = op.tensor("weight")
    is_channel = weight is None or axis.dim == axis.tensor.rank - weight.rank + 1
    return _SET if is_channel else _by_position(op, axis)


def _multiplied(op: Vertex, axis: Axis) -> Step:
    pair, back = factors_of(op), axis.tensor.rank - axis.dim
    if pair is None or min(pair[0].rank, pair[1].rank) < 2:
        return _by_position(op, axis)
    sides = {1: pair[1:], 2: pair[:1]}.get(back, pair)  # the columns, the rows, or a batch dimension
    steps = (_from(side, side.rank - back, axis) for side in sides if not is_weight(side))
    return _first_that_hands_on(steps)


def _contracted(op: Vertex, axis: Axis) -> Step:
    terms, result = subscripts(op)
    letter = letters(result, axis.tensor.rank)[axis.dim : axis.dim + 1]
    steps = (
        _from(operand, letters(term, operand.rank).find(letter), axis)
        for operand, term in terms
        if letter and not is_weight(operand)
    )
    return _first_that_hands_on(steps)


def _attended(op: Vertex, axis: Axis) -> Step:
    tensor = op.tensor("value" if axis.dim == axis.tensor.rank - 1 else "query")
    return _from(tensor, axis.dim, axis) if tensor else _SET


_FAMILIES: list[tuple[frozenset[str], Callable[[Vertex, Axis], Step]]] = [
    (ops.BROADCASTING - {"cosine_similarity", "pairwise_distance"}, _broadcast),
    (ops.words("expand expand_as broadcast_to repeat tile"), _expanded),
    (ops.TRANSPOSES, _transposed),
    (ops.RESHAPES, _reshaped),
    (ops.words("unbind select"), _reduced),
    (ops.words("getitem"), _indexed),
    (ops.words("cat stack"), _joined),
    (ops.words("linear embedding one_hot") | ops.CELLS, _projected),
    (ops.RECURRENT, _recurred),
    (ops.CONVOLUTIONS, _convolved),
    (ops.MATMULS, _multiplied),
    (ops.words("einsum"), _contracted),
    (ops.words(ops.ATTENTION), _attended),
]
_STEPS = {function: step for family, step in _FAMILIES for function in family}
