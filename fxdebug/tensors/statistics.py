"""The sizes of many tensors at once, with one read per device."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.tensors.fetching import fetch, fetch_from_one_device
from fxdebug.tensors.reading import elements

_ORDINARY = frozenset({Tensor, torch.nn.Parameter})
_WIDE = frozenset({torch.float32, torch.float64, torch.bfloat16})


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Each one's Euclidean norm, which is finite just if its elements are. Call it inside `compat.unobserved`.

    A sharded tensor gives that of this rank's shard, and one that can't be read gives 0.
    """
    found = fetch_from_one_device(_plain_norms(tensors)) if _are_alike(tensors) else _mixed_norms(tensors)
    if math.inf in found:  # the squares of finite elements can overflow
        return [_careful_norm(t) if norm == math.inf else norm for t, norm in zip(tensors, found, strict=True)]
    return found


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    kinds = {(type(tensor) in _ORDINARY and tensor.layout, tensor.dtype, tensor.device) for tensor in tensors}
    if len(kinds) != 1:
        return False
    layout, dtype, device = kinds.pop()
    return layout is torch.strided and dtype in _WIDE and device.type != "meta"


def _plain_norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    wider = torch.float32 if tensors[0].dtype is torch.float16 else None
    return compat.each_norm(list(tensors), 2, dtype=wider)


def _mixed_norms(tensors: Sequence[Tensor]) -> list[float]:
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if (data := elements(tensor)) is not None:
            groups[data.device, data.dtype][index] = data
    started: dict[int, Tensor] = {}
    for group in groups.values():
        started |= zip(group, _plain_norms(list(group.values())), strict=True)
    found = dict(zip(started, fetch(list(started.values())), strict=True))
    return [found.get(index, 0.0) for index in range(len(tensors))]


def _careful_norm(tensor: Tensor) -> float:
    data = elements(tensor)
    assert data is not None
    largest = max(abs(end.item()) for end in torch.aminmax(data))
    if largest == math.inf:
        return largest
    return min(largest * _plain_norms([data / largest])[0].item(), torch.finfo(torch.float64).max)
