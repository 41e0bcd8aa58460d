"""The steps inside a fused norm, computed from its arguments, for a candidate that spells them out."""

from typing import Any

import torch
from torch import Tensor

VARIANCE = {"layer_norm": "variance", "rms_norm": "mean square"}  # the step to which eps is added


def eps_of(function: str, given: dict[str, Any]) -> Any:
    """None stands for the epsilon of the dtype."""
    return given.get("eps", 1e-5 if function == "layer_norm" else None)


def norm_steps(function: str, given: dict[str, Any]) -> dict[str, Tensor]:
    values, shape, eps = given["input"], given["normalized_shape"], eps_of(function, given)
    dims, variance = tuple(range(-1 if isinstance(shape, int) else -len(shape), 0)), VARIANCE[function]
    steps: dict[str, Tensor] = {}
    if function == "layer_norm":
        steps["mean"] = values.mean(dims, keepdim=True)
        steps["centred values"] = values = values - steps["mean"]
    steps["squares"] = values.square()
    steps[variance] = steps["squares"].mean(dims, keepdim=True)
    steps[f"{variance} plus eps"] = widened = steps[variance] + (torch.finfo(values.dtype).eps if eps is None else eps)
    steps |= {"divisor": widened.sqrt(), "inverse divisor": widened.rsqrt()}
    steps["normalised values"] = values / steps["divisor"]
    if (weight := given.get("weight")) is not None:  # which may come in before the division or after it
        steps |= {"weighted values": values * weight, "scaled values": steps["normalised values"] * weight}
    return steps
