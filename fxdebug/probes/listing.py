"""Write out every value of a tensor as text."""

import sys

import numpy as np
import torch

from fxdebug.schema.wording import dtype_name
from fxdebug.tensors.arrays import has_values, present, to_array
from fxdebug.tensors.reading import padded_shape


def describe(tensor: torch.Tensor) -> str:
    """The line that gives dtype and shape."""
    line = f"dtype {dtype_name(tensor.dtype)}, shape {list(padded_shape(tensor))}, device {tensor.device}"
    if tensor.is_nested:
        return f"{line}, nested"
    return line if tensor.layout == torch.strided else f"{line}, {dtype_name(tensor.layout)}"


def list_values(tensor: torch.Tensor) -> str:
    """Every value, in the shortest form that reads back exactly, in aligned columns."""
    if not has_values(tensor):
        return "(no values)"
    words = to_array(tensor).astype(str)
    if tensor.is_nested:
        words[~present(tensor)] = "--"
    width = int(np.char.str_len(words).max(initial=0))
    return np.array2string(
        words,
        max_line_width=100,
        separator=", ",
        threshold=sys.maxsize,
        formatter={"all": lambda word: str(word).rjust(width)},
    )
