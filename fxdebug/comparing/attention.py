"""The steps inside a fused attention, computed from its arguments, for a candidate that spells them out."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxdebug.schema import ops

FUSED = frozenset({ops.ATTENTION, ops.MULTI_HEAD})

_MADE_UP_KEYS = ops.words("bias_k add_zero_attn static_k static_v")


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
        """Each is computed from the one before."""
        scores = self.query @ self.key.mT
        scaled = scores * (self.scale or self.query.shape[-1] ** -0.5)
        masked = scaled if self.mask is None else scaled + self.mask
        if self.is_causal:
            masked = masked.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        return {"scores": scores, "scaled scores": scaled, "masked scores": masked, "weights": masked.softmax(-1)}


def unfused(function: str, given: dict[str, Any]) -> Attention | None:
    """The tensors among the arguments are boolean, or float32 at least. None for an attention that makes up keys."""
    given = {name: item for name, item in given.items() if item is not None and item is not False}
    if function == ops.MULTI_HEAD:
        return _multi_head(given) if _MADE_UP_KEYS.isdisjoint(given) else None
    query, key, mask = given["query"], given["key"], given.get("attn_mask")
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3) if "enable_gqa" in given else key
    mask = _to_add(~mask) if mask is not None and mask.dtype is torch.bool else mask
    return Attention(query, key, given.get("scale"), mask, "is_causal" in given)


def _multi_head(given: dict[str, Any]) -> Attention:
    """Its operands are [step, sample, width]. The steps have the sample first, as in most code written by hand."""
    heads, packed = given["num_heads"], given.get("in_proj_weight")
    weights = [given[f"{letter}_proj_weight"] for letter in "qkv"] if packed is None else packed.chunk(3)
    biases = given["in_proj_bias"].chunk(3) if "in_proj_bias" in given else [None] * 3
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
