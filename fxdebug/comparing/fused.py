"""The arguments of a fused op by name, from which the steps inside it are computed."""

import inspect
from typing import Any

import torch.nn.functional as F

from fxdebug.capture.tape import Op
from fxdebug.schema import ops

_PARAMETERS = {
    ops.ATTENTION: ("query", "key", "value", "attn_mask", "dropout_p", "is_causal"),
    ops.MULTI_HEAD: tuple(inspect.signature(F.multi_head_attention_forward).parameters),
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
}


def arguments_of(op: Op) -> dict[str, Any]:
    return dict(zip(_PARAMETERS[op.spec.name], op.args, strict=False)) | (op.kwargs or {})
