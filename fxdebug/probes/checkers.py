"""Find the coordinates of a tensor's elements that pass a check."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxdebug.tensors.arrays import SPARSE_LAYOUTS, present, to_array
from fxdebug.tensors.reading import densify

Checker = str | Callable[[torch.Tensor], Any]

CHECKERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "negative": lambda values: values < 0,
    "positive": lambda values: values > 0,
    "zero": lambda values: values == 0,
    "nan": np.isnan,
    "inf": np.isinf,
    "positive_inf": lambda values: values == np.inf,
    "negative_inf": lambda values: values == -np.inf,
    "finite": np.isfinite,
    "normal": np.isfinite,
    "abnormal": lambda values: ~np.isfinite(values),
}


def matches(tensor: torch.Tensor, checker: Checker) -> list[tuple[int, ...]]:
    """The coordinates that pass, in row-major order."""
    if callable(checker):
        found = _coordinates(tensor, _own_mask(tensor, checker))
    elif not isinstance(checker, str):
        raise TypeError(f"a checker is a name or a function, not {type(checker).__name__}")
    elif checker not in CHECKERS:
        raise ValueError(f"unknown checker {checker!r}; pass a function or one of {', '.join(CHECKERS)}")
    else:
        with np.errstate(invalid="ignore"):  # ordering a complex NaN
            found = _named_matches(tensor, CHECKERS[checker])
    if not found.shape[1]:  # of a scalar
        return [() for _ in found]
    return list(zip(*found.T.tolist(), strict=True))


def _named_matches(tensor: torch.Tensor, check: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    if tensor.layout not in SPARSE_LAYOUTS or check(np.zeros(())):
        return _coordinates(tensor, check(to_array(tensor)))
    # The dense form may not fit in memory, and none of its added zeros could match.
    sparse = tensor.to_sparse_coo().coalesce()
    hits = np.argwhere(check(to_array(sparse.values())))
    return np.hstack([to_array(sparse.indices()).T[hits[:, 0]], hits[:, 1:]])


def _coordinates(tensor: torch.Tensor, mask: np.ndarray) -> np.ndarray:
    return np.argwhere(mask & present(tensor) if tensor.is_nested else mask)


def _own_mask(tensor: torch.Tensor, checker: Callable[[torch.Tensor], Any]) -> np.ndarray:
    copy = densify(tensor).clone()  # a checker that works in place must not reach the model's tensor
    shape = tuple(copy.shape)
    result = checker(copy)
    mask = to_array(result) if isinstance(result, torch.Tensor) else np.asarray(result)
    if mask.dtype != bool or mask.shape != shape:
        raise ValueError(
            f"a checker must return a bool mask of shape {list(shape)}, "
            f"but this one returned {mask.dtype} of shape {list(mask.shape)}"
        )
    return mask
