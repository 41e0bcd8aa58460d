"""Naming the sample that an element of a batch came from, or else saying no more than is certain."""

import cmath
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fxdebug import compat
from fxdebug.capture.batches import Samples
from fxdebug.tensors.containers import find_tensors
from fxdebug.tensors.reading import Place
from fxdebug.text import clip

_MAX_LISTED = 32


def name_sample(samples: Samples | None, shape: Sequence[int], place: Place, value: complex | None) -> str:
    """`row 3 of the batch is sample 417 of the data set`, or nothing for a tensor from no DataLoader."""
    if samples is None:
        return ""
    loader = samples.loader()
    data = None if loader is None else compat.source_of(loader)[0]
    indices = samples.indices
    if len(indices) == 1:
        return f"the batch is {_sample(data, indices[0])}"
    if samples.keeps_order and shape and shape[0] == len(indices):
        return f"row {place[0]} of the batch is {_sample(data, indices[place[0]])}"
    holders = [index for index in indices if value is not None and _holds(_stored(data, index), value)]
    if len(holders) == 1:
        return f"that value is in {_sample(data, holders[0])}"
    listed = ", ".join(map(_index, indices[:_MAX_LISTED])) + ", …" * (len(indices) > _MAX_LISTED)
    return f"the batch was made from samples {listed} of the data set, which its collate_fn may have reordered"


def _sample(data: Any, index: Any) -> str:
    whole, inner = _behind_subsets(data, index)
    if whole is data:
        return f"sample {_index(index)} of the data set"
    return f"sample {_index(inner)} of the data set, which is item {_index(index)} of its Subset"


def _behind_subsets(data: Any, index: Any) -> tuple[Any, Any]:
    while type(data) is Subset and hasattr(index, "__index__"):
        data, index = data.dataset, data.indices[index]
    return data, index


def _index(index: Any) -> str:
    is_whole_number = hasattr(index, "__index__") and not getattr(index, "ndim", 0)
    return str(operator.index(index)) if is_whole_number else clip(repr(index), 80)


def _stored(data: Any, index: Any) -> Any:
    """The sample, if fetching it again runs none of the user's code, which may draw random numbers."""
    data, index = _behind_subsets(data, index)
    return data[index] if type(data) in (list, tuple, TensorDataset) else None


def _holds(sample: Any, value: complex) -> bool:
    tensors: list[Tensor] = [found.tensor for found in find_tensors(sample) if found.tensor.is_floating_point()]
    return any((tensor.isnan() if cmath.isnan(value) else tensor == value).any() for tensor in tensors)
