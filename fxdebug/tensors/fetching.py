"""Bringing numbers to the host. Each read stalls it until the device is done, so reads are shared."""

import threading
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.tensors import devices

_MAX_WAITING = 128  # in a job that never reads


class Later:
    """Tensors of one element each, whose numbers come along with the next read of their device."""

    numbers: list[float] | None = None

    def __init__(self, *scalars: Tensor) -> None:
        """Start waiting for the numbers. Call this with torch functions disabled."""
        self.device = scalars[0].device
        if scalars[0].is_cpu:
            self.numbers = list(map(Tensor.item, scalars))
            return
        with compat.unobserved():
            self.scalars = [scalar.detach().reshape(()) for scalar in scalars]
        devices.note_stream(self.device)
        _waiting.all.append(self)
        if len(_waiting.all) > _MAX_WAITING:
            _waiting.all[0].get()

    def get(self) -> list[float]:
        if self.numbers is None:
            with compat.unobserved():
                self.numbers = fetch(self.scalars)
        return self.numbers

    def first(self) -> float:
        return self.get()[0]


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.all: list[Later] = []


_waiting = _Waiting()


def fetch(scalars: Sequence[Tensor]) -> list[float]:
    """The numbers in tensors of no dimensions, with one read per device. Call it inside `compat.unobserved`."""
    groups: dict[torch.device, list[int]] = defaultdict(list)
    for index, scalar in enumerate(scalars):
        groups[scalar.device].append(index)
    numbers: dict[int, float] = {}
    for indices in groups.values():
        numbers |= zip(indices, fetch_from_one_device([scalars[index] for index in indices]), strict=True)
    return [numbers[index] for index in range(len(scalars))]


def fetch_from_one_device(scalars: Sequence[Tensor]) -> list[float]:
    if scalars[0].is_cpu:
        return list(map(Tensor.item, scalars))
    device = scalars[0].device
    along = [later for later in _waiting.all if later.device == device]
    _waiting.all = [later for later in _waiting.all if later not in along]
    devices.join_streams()
    numbers = torch.stack([*scalars, *(scalar for later in along for scalar in later.scalars)]).tolist()
    devices.answers[device] += 1
    rest = iter(numbers[len(scalars) :])
    for later in along:
        later.numbers = [next(rest) for _ in later.scalars]
    return numbers[: len(scalars)]
