"""What the operands were where an op made NaN or inf out of good values."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxdebug.schema import ops
from fxdebug.schema.data import BadValues
from fxdebug.schema.facts import Facts, as_fact
from fxdebug.schema.wording import dtype_name, number
from fxdebug.tensors import reading
from fxdebug.tensors.containers import as_sequence
from fxdebug.tensors.reading import Number

Args = tuple[Any, ...]

LOST = object()  # in place of an operand that an in-place op has overwritten
_MAX_OPERANDS = 3


def given(args: Args, kwargs: dict[str, Any], position: int, name: str) -> Any:
    """An argument, whether it was passed by position or by name."""
    return args[position] if position < len(args) else kwargs.get(name)


def at_birth(function: str, args: Args, kwargs: dict[str, Any], result: Tensor) -> tuple[BadValues | None, Facts]:
    """Describe the non-finite values that an op made, and its operands. Those it inherited are zero in `result`."""
    bad = reading.bad_values(result)
    if bad is None or not bad.coordinates:
        return bad, {}
    place = bad.coordinates[0]
    made = reading.value_at(result, place)
    facts: Facts = {"made": as_fact(made)}
    if function in ops.UNARY_MATH or function in ops.NARROWING_CASTS or function in ops.BINARY_MATH:
        operands = [given(args, kwargs, 0, "input")]
        if function in ops.BINARY_MATH:
            operands.append(given(args, kwargs, 1, "exponent" if function == "pow" else "other"))
        values = [reading.value_at(operand, place) for operand in operands]
        facts["operand_values"] = list(map(as_fact, values))
        if made is not None and any(value is not None for value in values):
            name = dtype_name(result.dtype) if function in ops.NARROWING_CASTS else function
            bad = dataclasses.replace(bad, example=f"{_formula(name, values)} = {number(made)}")
        return bad, facts
    found = _READERS[function](args, kwargs) if function in _READERS else {}
    if not found:
        found = {"operand_bounds": list(map(reading.bounds, _tensors(args)))}
    return bad, facts | found


def _tensors(args: Args) -> list[Any]:
    """The first few tensor arguments, in the order of the node's inputs."""
    items = (item for arg in args for item in as_sequence(arg))
    return [item for item in items if isinstance(item, Tensor) or item is LOST][:_MAX_OPERANDS]


def _formula(function: str, values: list[Number | None]) -> str:
    if function in ops.REFLECTED:
        function, values = function[1:], values[::-1]
    texts = list(map(number, values))
    if function == "pow" and texts[0].startswith("-"):
        texts[0] = f"({texts[0]})"
    return f" {ops.SIGNS[function]} ".join(texts) if function in ops.SIGNS else f"{function}({', '.join(texts)})"


def _rows(masked: Tensor) -> Facts:
    if not (count := int(masked.count_nonzero())):
        return {}
    return {"masked_rows": count, "rows": masked.numel(), "first_masked_row": list(reading.places(masked)[0])}


def _softmax(args: Args, kwargs: dict[str, Any]) -> Facts:
    scores, dim = reading.real(given(args, kwargs, 0, "input")), given(args, kwargs, 1, "dim")
    return {} if scores is None or type(dim) is not int else _rows(scores.amax(dim) == -math.inf)


def _hidden(mask: Any) -> Tensor | None:
    data = reading.dense(mask)
    return data if data is None or data.dtype is torch.bool else data == -math.inf


def _multi_head_attention(args: Args, kwargs: dict[str, Any]) -> Facts:
    """Find the rows, as [sample, query], that the masks hide altogether."""
    query = reading.dense(given(args, kwargs, 0, "query"))
    padded = _hidden(given(args, kwargs, 14, "key_padding_mask"))
    barred = _hidden(given(args, kwargs, 16, "attn_mask"))
    if query is None or (padded is None and barred is None):
        return {}
    steps = query.shape[0]
    samples = query.shape[1] if query.ndim == 3 else 1
    if barred is None:
        assert padded is not None
        masked = padded.reshape(samples, 1, -1).all(-1)
    elif padded is None or barred.ndim == 3:
        barred = barred.reshape(samples if barred.ndim == 3 else 1, -1, *barred.shape[-2:])
        if padded is not None:
            barred = barred | padded.reshape(samples, 1, 1, -1)
        masked = barred.all(-1).any(1)
    else:  # counts each query's visible keys without a [sample, query, key] tensor
        masked = (~padded).reshape(samples, -1).float() @ (~barred).float().T == 0
    facts = _rows(masked.expand(samples, steps))
    if facts and padded is not None:
        facts["is_all_padding"] = bool(padded.reshape(samples, -1)[facts["first_masked_row"][0]].all())
    return facts


def ignored_index(args: Args, kwargs: dict[str, Any]) -> int:
    """The `ignore_index` of a class loss, which stands fifth in the functional and in the aten form."""
    ignored = given(args, kwargs, 4, "ignore_index")
    return ignored if type(ignored) is int else -100


def _class_loss(args: Args, kwargs: dict[str, Any]) -> Facts:
    target, ignored = reading.whole(given(args, kwargs, 1, "target")), ignored_index(args, kwargs)
    if target is None:
        return {}
    counted = target[target.long() != ignored].long()
    if not counted.numel():
        return {"all_ignored": ignored}
    weight = reading.real(given(args, kwargs, 2, "weight"))
    return {"weightless_targets": True} if weight is not None and not weight[counted].any() else {}


def _lengths(item: Any) -> list[int]:
    data = reading.whole(item)
    if data is not None:
        return data.reshape(-1).tolist()
    return list(item) if isinstance(item, list | tuple) and all(type(n) is int for n in item) else []


def _ctc_loss(args: Args, kwargs: dict[str, Any]) -> Facts:
    targets = reading.whole(given(args, kwargs, 1, "targets"))
    frames = _lengths(given(args, kwargs, 2, "input_lengths"))
    lengths = _lengths(given(args, kwargs, 3, "target_lengths"))
    if targets is None:
        return {}
    for sample, (has, length, end) in enumerate(zip(frames, lengths, itertools.accumulate(lengths), strict=False)):
        if has < 2 * length:
            labels = targets[sample, :length] if targets.ndim == 2 else targets[end - length : end]
            needs = length + int((labels[1:] == labels[:-1]).sum())  # a blank goes between equal labels
            if has < needs:
                return {"short_sample": sample, "frames": has, "frames_needed": needs}
    return {}


def _weight_norm(args: Args, kwargs: dict[str, Any]) -> Facts:
    direction, dim = reading.real(given(args, kwargs, 0, "v")), given(args, kwargs, 2, "dim") or 0
    if direction is None:
        return {}
    slices = direction.reshape(1, -1) if dim == -1 else direction.movedim(dim, 0).reshape(direction.shape[dim], -1)
    found = reading.places((slices == 0).all(1))
    return {"zero_slice": found[0][0]} if found else {}


_READERS: dict[str, Callable[[Args, dict[str, Any]], Facts]] = {
    "softmax": _softmax,
    "log_softmax": _softmax,
    "multi_head_attention_forward": _multi_head_attention,
    "cross_entropy": _class_loss,
    "cross_entropy_loss": _class_loss,
    "nll_loss": _class_loss,
    "nll_loss_forward": _class_loss,
    "ctc_loss": _ctc_loss,
    "weight_norm": _weight_norm,
    "weight_norm_interface": _weight_norm,
}
