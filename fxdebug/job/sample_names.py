"""Finding the sample that an element of a batch came from, or else those that it may have."""

import cmath
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fxdebug import compat
from fxdebug.capture.batches import Samples
from fxdebug.schema.circumstances import Sample
from fxdebug.tensors.containers import find_tensors
from fxdebug.tensors.reading import Place
from fxdebug.text import clip

_MAX_LISTED = 32


def find_sample(samples: Samples | None, shape: Sequence[int], place: Place, value: complex | None) -> Sample | None:
    """The sample that holds this element of a batch, or None for a tensor from no DataLoader."""
    if samples is None:
        return None
    loader = samples.loader()
    data = None if loader is None else compat.source_of(loader)[0]
    indices = samples.indices
    if len(indices) == 1:
        return _sample(data, indices[0], Sample(found_by="size"))
    if samples.keeps_order and shape and shape[0] == len(indices):
        return _sample(data, indices[place[0]], Sample(found_by="row", row=place[0]))
    holders = [index for index in indices if value is not None and _holds(_stored(data, index), value)]
    if len(holders) == 1:
        return _sample(data, holders[0], Sample(found_by="value"))
    return Sample(among=list(map(index_text, indices[:_MAX_LISTED])), batch_size=len(indices))


def _sample(data: Any, index: Any, sample: Sample) -> Sample:
    """The sample with its index in the data set added, and in its Subset if it is in one."""
    whole, inner = behind_subsets(data, index)
    sample["index"] = index_text(inner)
    if whole is not data:
        sample["index_in_subset"] = index_text(index)
    return sample


def behind_subsets(data: Any, index: Any) -> tuple[Any, Any]:
    while type(data) is Subset and hasattr(index, "__index__"):
        data, index = data.dataset, data.indices[index]
    return data, index


def index_text(index: Any) -> str:
    is_whole_number = hasattr(index, "__index__") and not getattr(index, "ndim", 0)
    return str(operator.index(index)) if is_whole_number else clip(repr(index), 80)


def _stored(data: Any, index: Any) -> Any:
    """The sample, if fetching it again runs none of the user's code, which may draw random numbers."""
    data, index = behind_subsets(data, index)
    return data[index] if type(data) in (list, tuple, TensorDataset) else None


def _holds(sample: Any, value: complex) -> bool:
    tensors: list[Tensor] = [found.tensor for found in find_tensors(sample) if found.tensor.is_floating_point()]
    return any((tensor.isnan() if cmath.isnan(value) else tensor == value).any() for tensor in tensors)
