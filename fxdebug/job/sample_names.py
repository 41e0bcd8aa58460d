"""Finding the sample that an element of a batch came from, or else those that it may have."""

import ast
import cmath
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fxdebug import compat_loaders
from fxdebug.capture import source
from fxdebug.capture.batches import Samples
from fxdebug.schema.circumstances import Sample
from fxdebug.tensors.containers import Path, walk
from fxdebug.tensors.reading import Place
from fxdebug.text import clip

_MAX_LISTED = 32
_COLUMNS = (list, tuple, Tensor, np.ndarray)


def find_sample(samples: Samples | None, shape: Sequence[int], place: Place, value: complex | None) -> Sample | None:
    """The sample that holds this element of a batch, or None for a tensor from no DataLoader."""
    if samples is None:
        return None
    loader = samples.loader()
    data = None if loader is None else compat_loaders.source_of(loader)[0]
    indices = samples.indices
    if len(indices) == 1:
        return _sample(data, indices[0], Sample(found_by="size"))
    if samples.keeps_order and shape and shape[0] == len(indices):
        return _sample(data, indices[place[0]], Sample(found_by="row", row=place[0]))
    holders = [i for i in indices if value is not None and _holds(_stored(data, i), value, samples.path)]
    if len(holders) == 1:
        return _sample(data, holders[0], Sample(found_by="value"))
    if 1 < len(holders) < len(indices):
        return _several(data, holders, Sample(found_by="value"))
    return _several(data, indices, Sample())


def every_sample(samples: Samples) -> Sample:
    """All the samples of a batch."""
    loader = samples.loader()
    data = None if loader is None else compat_loaders.source_of(loader)[0]
    if len(samples.indices) == 1:
        return _sample(data, samples.indices[0], Sample(found_by="size"))
    return _several(data, samples.indices, Sample(found_by="all"))


def _several(data: Any, indices: Sequence[Any], sample: Sample) -> Sample:
    sample["among"] = [index_text(behind_subsets(data, index)[1]) for index in indices[:_MAX_LISTED]]
    sample["batch_size"] = len(indices)
    return sample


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
    """What the data set holds for a sample, found without running the user's code, which may draw random numbers."""
    data, index = behind_subsets(data, index)
    if type(data) in (list, tuple, TensorDataset):
        return data[index]
    columns: list[Any] = [getattr(data, "__dict__", {}).get(name) for name in _attributes_looked_up(type(data))]
    if not hasattr(index, "__index__"):
        return None
    return [column[index] for column in columns if type(column) in _COLUMNS and 0 <= index < len(column)]


def _attributes_looked_up(kind: type) -> list[str]:
    """The attributes that a data set's `__getitem__` subscripts with its very index, as in `self.documents[index]`."""
    code = getattr(inspect.getattr_static(kind, "__getitem__", None), "__code__", None)
    if code is None or code.co_argcount != 2 or hasattr(kind, "__getitems__"):
        return []
    function: Any = source.statement(code, len(code.co_code) - 2)
    while function is not None and getattr(function, "name", "") != code.co_name:
        function = getattr(function, "parent", None)
    nodes = list(ast.walk(function)) if function is not None else []
    own, index = code.co_varnames[:2]
    if any(isinstance(node, ast.Name) and node.id == index and isinstance(node.ctx, ast.Store) for node in nodes):
        return []
    lookups = [node.value for node in nodes if isinstance(node, ast.Subscript) and ast.unparse(node.slice) == index]
    return [node.attr for node in lookups if isinstance(node, ast.Attribute) and ast.unparse(node.value) == own]


def _holds(sample: Any, value: complex, path: Path) -> bool:
    """Whether the sample holds the value. If it has the key that the batch's tensor has, only that part counts."""
    parts = [(place, part) for place, part, is_end in walk(sample, enters_objects=False) if is_end]
    keys = {step for step in path if type(step) is str}
    for _, part in [(place, part) for place, part in parts if keys & set(place)] or parts:
        if isinstance(part, Tensor | np.ndarray | np.number | int | float):
            found = part != part if cmath.isnan(value) else part == value
            if found.any() if isinstance(found, Tensor | np.ndarray) else found:
                return True
    return False
