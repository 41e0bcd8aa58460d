"""The steps inside a fused attention or norm, computed from its arguments, for a candidate that spells them out."""

import functools
import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxdebug.capture.tape import Op
from fxdebug.schema import ops

ATTENTIONS = frozenset({ops.ATTENTION, ops.MULTI_HEAD})
VARIANCE = {"layer_norm": "variance", "rms_norm": "mean square"}  # for each norm, the step to which eps is added

_PARAMETERS = {
    ops.ATTENTION: ("query", "key", "value", "attn_mask", "dropout_p", "is_causal"),
    ops.MULTI_HEAD: tuple(inspect.signature(F.multi_head_attention_forward).parameters),
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
}
_MADE_UP_KEYS = ops.words("bias_k add_zero_attn static_k static_v")


def arguments_of(op: Op) -> dict[str, Any]:
    """A fused op's arguments by name."""
    return dict(zip(_PARAMETERS[op.spec.name], op.args, strict=False)) | (op.kwargs or {})


def eps_of(function: str, given: dict[str, Any]) -> Any:
    """A norm's eps. None stands for the epsilon of the dtype."""
    return given.get("eps", 1e-5 if function == "layer_norm" else None)


def norm_steps(function: str, given: dict[str, Any]) -> dict[str, Tensor]:
    values, shape, eps = given["input"], given["normalized_shape"], eps_of(function, given)
    if eps is None:
        eps = torch.finfo(values.dtype).eps
    dims = (-1,) if isinstance(shape, int) else tuple(range(-len(shape), 0))
    variance = VARIANCE[function]
    steps: dict[str, Tensor] = {}
    if function == "layer_norm":
        steps["mean"] = values.mean(dims, keepdim=True)
        steps["centred values"] = values = values - steps["mean"]
    steps["squares"] = values.square()
    steps[variance] = steps["squares"].mean(dims, keepdim=True)
    steps[f"{variance} plus eps"] = widened = steps[variance] + eps
    steps |= {"divisor": widened.sqrt(), "inverse divisor": widened.rsqrt()}
    steps["normalised values"] = values / steps["divisor"]
    if (weight := given.get("weight")) is not None:  # which may come in before the division or after it
        steps |= {"weighted values": values * weight, "scaled values": steps["normalised values"] * weight}
    return steps


@dataclass
class Attention:
    query: Tensor  # [..., head, step, width], as is the key
    key: Tensor
    scale: float | None = None
    mask: Tensor | None = None  # to be added
    is_causal: bool = False
    around: dict[str, Tensor] = field(default_factory=dict)  # the steps that are no larger than the operands

    @property
    def count_scores(self) -> int:
        return math.prod(self.query.shape[:-1]) * self.key.shape[-2]

    @functools.cached_property
    def scores(self) -> dict[str, Tensor]:
        """The steps from the scores to the weights, each computed from the one before."""
        scores = self.query @ self.key.mT
        scale = self.scale or self.query.shape[-1] ** -0.5
        scaled = scores * scale
        masked = scaled if self.mask is None else scaled + self.mask
        if self.is_causal:
            masked = masked.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        return {"scores": scores, "scaled scores": scaled, "masked scores": masked, "weights": masked.softmax(-1)}


def attention_steps(function: str, given: dict[str, Any]) -> Attention | None:
    """The inside of an attention, or None if it makes up keys. Its tensors are boolean, or float32 at least."""
    given = {name: item for name, item in given.items() if item is not None and item is not False}
    if function == ops.MULTI_HEAD:
        return _multi_head(given) if _MADE_UP_KEYS.isdisjoint(given) else None
    query, key, mask = given["query"], given["key"], given.get("attn_mask")
    if "enable_gqa" in given:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    if mask is not None and mask.dtype is torch.bool:
        mask = _to_add(~mask)
    return Attention(query, key, given.get("scale"), mask, "is_causal" in given)


def _multi_head(given: dict[str, Any]) -> Attention:
    """The steps with the sample first, as in most code written by hand. The operands are [step, sample, width]."""
    heads, packed = given["num_heads"], given.get("in_proj_weight")
    weights = [given[f"{letter}_proj_weight"] for letter in "qkv"] if packed is None else packed.chunk(3)
    biases = given["in_proj_bias"].chunk(3) if "in_proj_bias" in given else (None, None, None)
    operands = [given[name].movedim(0, -2) for name in ("query", "key", "value")]
    projected = list(map(F.linear, operands, weights, biases))
    query, key, value = (each.unflatten(-1, (heads, -1)).transpose(-3, -2) for each in projected)
    masks = [_to_add(given["key_padding_mask"])[..., None, None, :]] if "key_padding_mask" in given else []
    if (barred := given.get("attn_mask")) is not None:
        masks.append(_to_add(barred.unflatten(0, query.shape[:-2]) if barred.ndim == 3 else barred))
    mask = functools.reduce(torch.add, masks) if masks else None
    around = dict(zip(("queries", "keys", "values"), projected, strict=True))
    if projected[0].shape == projected[1].shape:
        around["projections"] = torch.cat(projected, -1)
    around["weighted values"] = F.scaled_dot_product_attention(query, key, value, mask)
    return Attention(query, key, mask=mask, around=around)


def _to_add(hidden: Tensor) -> Tensor:
    return hidden.float().masked_fill(hidden, -math.inf) if hidden.dtype is torch.bool else hidden
