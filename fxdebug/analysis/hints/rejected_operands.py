"""Ops that raise over their operands' values, or for lack of memory."""

import heapq
import itertools
import math
import re

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure, TensorInfo

_MAX_LARGEST = 3


def not_probabilities(red: Vertex, failure: Failure) -> Findings:
    if not re.search("between 0 and 1|probability|p_in|multinomial", failure.message):
        return
    top = math.inf if red.function == "multinomial" else 1
    for (role, tensor), ends in zip(red.roles(), red.node.facts.get("operand_bounds", ()), strict=False):
        low, high = map(float, ends or (0, 0))
        if low < 0 or high > top:
            allowed = "0 to 1" if top == 1 else "weights of 0 or more"
            hint = f"{words.name(tensor)} runs from {wording.number(low)} to {wording.number(high)}"
            hint += f", and {red.function} takes {allowed}"
            advice = "turn raw scores into probabilities first, with softmax or sigmoid"
            if red.function == "binary_cross_entropy":
                advice = (
                    "for raw scores use binary_cross_entropy_with_logits"
                    if role == "input"
                    else "map the targets to 0 and 1"
                )
            yield Finding(hint, lineage.value_makers(tensor, 2), advice=advice)
            return
    if (row := red.node.facts.get("zero_row")) is not None and red.operands:
        name = words.name(red.operands[0])
        which = f"row {wording.sizes(row)} of {name}" if row else name
        hint = f"{which} is all zeros, which leaves nothing to draw"
        yield Finding(hint, lineage.value_makers(red.operands[0]), advice="leave one choice open in each row")


def singular_matrix(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    if not (re.search("singular|positive-definite", failure.message) and red.operands):
        return
    matrix, hint, advice = red.operands[0], "", ""
    if rows := facts.get("equal_rows"):
        hint = f"rows {rows[0]} and {rows[1]} of {words.name(matrix)} are equal, so it is singular"
    elif facts.get("is_symmetric") is False and red.function == "cholesky":
        hint = f"{words.name(matrix)} is not symmetric"
    elif ends := facts.get("eigenvalue_bounds"):
        least, most = (wording.number(float(end)) for end in ends)
        hint = f"the eigenvalues of {words.name(matrix)} run from {least} to {most}"
    low, high = map(float, facts.get("eigenvalue_bounds") or (-1, 0))
    if hint and low >= -1e-4 * high:
        advice = "add a small multiple of the identity, which would make it positive definite"
    yield Finding(hint, lineage.value_makers(matrix), advice=advice)


def out_of_memory(red: Vertex, failure: Failure) -> Findings:
    if failure.phase == "forward" and (result := _result_of(red)):
        yield Finding(f"the result would be {result}, {wording.amount(_bytes(result))}")
    owners = (v for v in red.graph.vertices if v.is_tensor and v.numel > 0 and not _is_view(v))
    if largest := heapq.nlargest(_MAX_LARGEST, owners, key=lambda tensor: _bytes(tensor.info)):
        items = [f"{v.info}, {wording.amount(_bytes(v.info))}, from {words.source(v)}" for v in largest]
        yield Finding("\n  ".join(["the largest tensors recorded:", *items]), [v.maker for v in largest])


def _result_of(red: Vertex) -> TensorInfo | None:
    """The result that a product or an arithmetic op was about to allocate."""
    tensors = red.operands
    tail: tuple[int, ...] = ()
    shapes = [tensor.shape for tensor in tensors]
    pair = axes.factors_of(red) if red.function in ops.MATMULS else None
    if pair and min(pair[0].rank, pair[1].rank) > 1:
        tensors, shapes = list(pair), [side.shape[:-2] for side in pair]
        tail = pair[0].shape[-2], pair[1].shape[-1]
    elif red.function not in ops.words("add sub mul div pow") or red.node.inplace or not tensors:
        return None
    sizes = [max(column) for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    return TensorInfo((*reversed(sizes), *tail), tensors[0].dtype, tensors[0].info.device, None)


def _is_view(tensor: Vertex) -> bool:
    return tensor.node.inplace or lineage.is_view(tensor)


def _bytes(tensor: TensorInfo) -> int:
    bits = re.search(r"\d+", tensor.dtype)
    itemsize = max(int(bits[0]) // 8, 1) if bits else 1
    return math.prod(tensor.shape) * itemsize


RULES: Table = [
    (ops.words("binary_cross_entropy bernoulli multinomial"), not_probabilities),
    (ops.INVERSIONS, singular_matrix),
]
