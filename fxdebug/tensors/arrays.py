"""The values of a tensor of any dtype, device and layout in NumPy, and their statistics."""

import math

import numpy as np
import torch

from fxdebug.schema.data import TensorInfo
from fxdebug.schema.wording import dtype_name
from fxdebug.tensors.reading import densify, known_sizes, padded_shape, shape_of

SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_PACKED = ("bits", "float4")  # torch can't convert these to numbers, so their bytes are shown


def has_values(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and type(tensor).__name__ != "FakeTensor"


def short_form(tensor: torch.Tensor) -> str:
    """Such as `f32[2,3]`."""
    return str(TensorInfo(known_sizes(shape_of(tensor)), dtype_name(tensor.dtype), "", None))


def present(tensor: torch.Tensor) -> np.ndarray:
    """Which elements of a padded nested tensor are its own."""
    mask = np.zeros(padded_shape(tensor), bool)
    for index, row in enumerate(tensor.unbind()):
        mask[index][tuple(map(slice, row.shape))] = True
    return mask


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """The values in NumPy, widened without loss where it lacks the dtype. May share the tensor's memory."""
    if not has_values(tensor):
        raise ValueError(f"this {short_form(tensor)} tensor is a meta tensor, which holds no values")
    if dtype_name(tensor.dtype).startswith(_PACKED):
        tensor = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.uint16)
    tensor = densify(tensor.cpu())
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True)


def stored(tensor: torch.Tensor) -> tuple[np.ndarray, int]:
    """The values that are really held, and how many zeros a sparse layout implies besides."""
    if tensor.layout in SPARSE_LAYOUTS:
        values = to_array((tensor.coalesce() if tensor.is_sparse else tensor).values())
        return values, math.prod(tensor.shape) - values.size
    values = to_array(tensor)
    return (values[present(tensor)] if tensor.is_nested else values), 0


def flag_of(tensor: torch.Tensor) -> str | None:
    """`nan`, `inf` or `-inf`, in that priority, or None."""
    if not has_values(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values, _ = stored(tensor)
    if np.isfinite(values).all():
        return None
    if np.isnan(values).any():
        return "nan"
    return "inf" if tensor.is_complex() or (values == np.inf).any() else "-inf"


def statistics(tensor: torch.Tensor) -> dict[str, float]:
    """The range, mean and sample deviation of the finite values, and counts of the others."""
    values, zeros = stored(tensor) if has_values(tensor) else (np.empty(0), 0)
    counts = {"nan": int(np.isnan(values).sum()), "inf": int(np.isinf(values).sum())}
    finite = values[np.isfinite(values)]
    finite = (np.abs(finite) if tensor.is_complex() else finite).astype(np.float64)
    if not (count := finite.size + zeros):
        return dict.fromkeys(("min", "max", "mean", "std"), math.nan) | counts
    with np.errstate(all="ignore"):
        mean = finite.sum() / count
        variance = (np.square(finite - mean).sum() + zeros * mean * mean) / max(count - 1, 1)
    return {
        "min": float(finite.min(initial=0.0 if zeros else math.inf)),
        "max": float(finite.max(initial=0.0 if zeros else -math.inf)),
        "mean": float(mean),
        "std": math.sqrt(variance),
    } | counts
