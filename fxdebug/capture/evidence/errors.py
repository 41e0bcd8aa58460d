"""What the operands held when an op raised, and what a failed line of Python was doing."""

import ast
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug.capture import source
from fxdebug.capture.evidence.first_nonfinite import Args, given, ignored_index
from fxdebug.schema import ops
from fxdebug.schema.facts import Facts
from fxdebug.tensors import reading

_MAX_MATRIX = 512  # rows; the eigenvalues of a larger one would take noticeable time
_SETTINGS = ("input_size", "hidden_size", "proj_size", "num_layers", "bidirectional", "batch_first", "num_features")


def at_error(function: str, args: Args, kwargs: dict[str, Any]) -> Facts:
    """What the operands of an op that raised held. Any argument may be of the wrong type, rank or size."""
    return _READERS[function](args, kwargs) if function in _READERS else {}


def reads_errors_of(function: str) -> bool:
    return function in _READERS


def at_marker(entry: TracebackType | None, module: nn.Module | None) -> Facts:
    """What plain Python that raised was doing, from the user's innermost frame or else the innermost module."""
    if entry is not None:
        return _unpacking(source.statement(entry.tb_frame.f_code, entry.tb_lasti))
    held = vars(module) if module is not None else {}
    settings = {name: held[name] for name in _SETTINGS if type(held.get(name)) in (int, bool)}
    return {"layer_settings": settings}


def _unpacking(statement: ast.stmt | None) -> Facts:
    """Describe an `a, b = value`: the count of names, the value's text, and the tensor whose shape it is."""
    if not (isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple | ast.List)):
        return {}
    value, names = statement.value, statement.targets[0].elts
    if any(isinstance(name, ast.Tuple | ast.List | ast.Starred) for name in names):
        return {}
    facts: Facts = {"names": len(names), "unpacked": ast.unparse(value)[:200]}
    whole = value.value if isinstance(value, ast.Subscript) else value
    read = whole.func if isinstance(whole, ast.Call) and not whole.args else whole
    if isinstance(read, ast.Attribute) and read.attr in ("shape", "size"):
        facts["shape_of"] = ast.unparse(read.value)[:200]
    return facts


def _size(item: Any, dim: Any) -> int | None:
    if not isinstance(item, Tensor) or item.is_nested or type(dim) is not int:
        return None
    size = item.shape[dim] if -item.ndim <= dim < item.ndim else None
    return size if type(size) is int else None


def _outside(item: Any, size: int | None, *, wraps: bool = False, ignored: int | None = None) -> Facts:
    """The first index that isn't below `size`. Negative ones count from the end only where it `wraps`."""
    indices = reading.whole(item)
    if indices is None or size is None:
        return {}
    indices = indices.long()
    bad = (indices >= size) | (indices < (-size if wraps else 0))
    if ignored is not None:
        bad &= indices != ignored
    if not (found := reading.places(bad)):
        return {}
    return {
        "bad_index": int(indices[found[0]]),
        "bad_index_at": list(found[0]),
        "bad_indices": int(bad.count_nonzero()),
        "highest_index": int(indices.max()),
        "index_limit": size,
    }


def _embedding(args: Args, kwargs: dict[str, Any]) -> Facts:
    first, second = given(args, kwargs, 0, "input"), given(args, kwargs, 1, "weight")
    return _outside(first, _size(second, 0)) or _outside(second, _size(first, 0))  # aten has the table first


def _class_loss(args: Args, kwargs: dict[str, Any]) -> Facts:
    scores = given(args, kwargs, 0, "input")
    classes = _size(scores, 1) or _size(scores, 0)
    return _outside(given(args, kwargs, 1, "target"), classes, ignored=ignored_index(args, kwargs))


def _one_hot(args: Args, kwargs: dict[str, Any]) -> Facts:
    classes = given(args, kwargs, 1, "num_classes")
    return _outside(given(args, kwargs, 0, "tensor"), classes if type(classes) is int and classes > 0 else None)


def _along_a_dim(args: Args, kwargs: dict[str, Any]) -> Facts:
    size = _size(given(args, kwargs, 0, "input"), given(args, kwargs, 1, "dim"))
    return _outside(given(args, kwargs, 2, "index"), size)


def _subscript(args: Args, kwargs: dict[str, Any]) -> Facts:
    if len(args) < 2 or not isinstance(args[0], Tensor) or args[0].is_nested:
        return {}
    items = args[1] if isinstance(args[1], tuple) else (args[1],)

    def width(item: Any) -> int:
        if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):  # a mask
            return item.ndim
        return 0 if item is None or item is ... else 1

    dim = 0
    for position, item in enumerate(items):
        is_index = isinstance(item, Tensor) and item.dtype is not torch.uint8
        if is_index and (facts := _outside(item, _size(args[0], dim), wraps=True)):
            return facts | {"bad_item": position}
        dim += args[0].ndim - sum(map(width, items)) if item is ... else width(item)
    return {}


def _aten_subscript(args: Args, kwargs: dict[str, Any]) -> Facts:
    if len(args) < 2 or not isinstance(args[1], list | tuple):
        return {}
    return _subscript((args[0], tuple(slice(None) if item is None else item for item in args[1])), kwargs)


def _probabilities(args: Args, kwargs: dict[str, Any]) -> Facts:
    return {"operand_bounds": [reading.bounds(item) for item in args[:2]]}


def _multinomial(args: Args, kwargs: dict[str, Any]) -> Facts:
    weights = reading.real(given(args, kwargs, 0, "input"))
    rows = [] if weights is None or not weights.ndim else reading.places((weights == 0).all(-1))
    facts = _probabilities(args[:1], kwargs)
    if rows:
        facts["zero_row"] = list(rows[0])
    return facts


def _square_matrix(args: Args, kwargs: dict[str, Any]) -> Facts:
    matrix = reading.real(given(args, kwargs, 0, "input"))
    if matrix is None or matrix.ndim < 2 or not matrix.shape[-1] == matrix.shape[-2] <= _MAX_MATRIX:
        return {}
    if matrix.numel() > 4 * _MAX_MATRIX**2:
        return {}
    matrix = matrix.cpu().double()
    if not matrix.isfinite().all():
        return {}
    facts: Facts = {}
    if matrix.ndim == 2:
        first_seen: dict[tuple[float, ...], int] = {}
        pairs = ([first_seen.setdefault(tuple(row), at), at] for at, row in enumerate(matrix.tolist()))
        facts["equal_rows"] = next((pair for pair in pairs if pair[0] != pair[1]), None)
    facts["is_symmetric"] = torch.allclose(matrix, matrix.mT, rtol=1e-3, atol=1e-6)
    if facts["is_symmetric"]:
        facts["eigenvalue_bounds"] = reading.bounds(torch.linalg.eigvalsh(matrix))
    return facts


_FAMILIES: dict[frozenset[str], Callable[[Args, dict[str, Any]], Facts]] = {
    ops.words("embedding embedding_bag"): _embedding,
    ops.CLASS_LOSSES | ops.words("cross_entropy_loss nll_loss_nd nll_loss_forward"): _class_loss,
    ops.words("one_hot"): _one_hot,
    ops.INDEX_ALONG_A_DIM: _along_a_dim,
    ops.SUBSCRIPTS: _subscript,
    ops.words("index index_put"): _aten_subscript,
    ops.words("binary_cross_entropy bernoulli"): _probabilities,
    ops.words("multinomial"): _multinomial,
    ops.INVERSIONS: _square_matrix,
}
_READERS = {function: reader for family, reader in _FAMILIES.items() for function in family}
