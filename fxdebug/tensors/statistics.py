"""The sizes of many tensors at once, with one read per device."""

import itertools
import math
import operator
import types
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.safety.weak import Ref
from fxdebug.tensors import devices
from fxdebug.tensors.fetching import fetch, fetch_from_one_device
from fxdebug.tensors.reading import ORDINARY, SUMMABLE, elements

_kind_of = operator.attrgetter("layout", "dtype", "is_cpu")
_gradient_of = operator.attrgetter("grad")


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Each one's Euclidean norm, which is finite just if its elements are. Call it inside `compat.unobserved`.

    A sharded tensor gives that of this rank's shard, and one that can't be read gives 0.
    """
    if not tensors:
        return []
    devices.join_streams()
    found = fetch_from_one_device(_plain_norms(tensors)) if _are_alike(tensors) else _mixed_norms(tensors)
    if math.inf in found:  # the squares of finite elements can overflow
        return [_careful_norm(t) if norm == math.inf else norm for t, norm in zip(tensors, found, strict=True)]
    return found


def with_gradients(leaves: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
    """Those leaves that have a `.grad`, and these gradients."""
    gradients = list(map(_gradient_of, leaves))
    if types.NoneType not in map(type, gradients):
        return leaves, gradients
    has_one = [gradient is not None for gradient in gradients]
    return list(itertools.compress(leaves, has_one)), list(itertools.compress(gradients, has_one))


class Measured:
    """The norms of some tensors, which stand until one of them is written. Use it inside `compat.unobserved`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.norms = norms(tensors)
        self._refs, self._versions = list(map(Ref, tensors)), compat.versions(tensors)

    def rescale(self, tensors: list[Tensor], factor: float) -> None:
        """Take in that these have just been multiplied in place."""
        versions = dict(zip(map(id, tensors), compat.versions(tensors), strict=True))
        for at, ref in enumerate(self._refs):
            if (version := versions.get(id(ref()))) is not None:
                self.norms[at] *= factor
                self._versions[at] = version

    def recall(self, tensors: list[Tensor]) -> list[float] | None:
        """The norms of these tensors, if all were measured and none has been written since."""
        measured = list(map(operator.call, self._refs))
        if len(measured) == len(tensors) and all(map(operator.is_, measured, tensors)):  # as with one optimiser
            return self.norms if self._versions == compat.versions(tensors) else None
        known = dict(zip(map(id, measured), zip(self._versions, self.norms, strict=True), strict=True))
        found = [known.get(key) for key in map(id, tensors)]
        if None in found or not found:
            return None
        versions, found_norms = map(list, zip(*found, strict=True))
        return found_norms if versions == compat.versions(tensors) else None


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether they are dense, of one wide dtype and in one device's memory, so that one call measures them all."""
    if not ORDINARY.issuperset(map(type, tensors)):
        return False
    kinds = set(map(_kind_of, tensors))
    if len(kinds) != 1:
        return False
    layout, dtype, is_cpu = kinds.pop()
    is_on_one_device = is_cpu or (len({tensor.device for tensor in tensors}) == 1 and not tensors[0].is_meta)
    return layout is torch.strided and dtype in SUMMABLE and is_on_one_device and compat.have_memory(tensors)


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
