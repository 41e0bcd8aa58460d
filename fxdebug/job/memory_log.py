"""What a job remembers of its memory, by which a lack of it can be explained."""

import functools
import math
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import nn

from fxdebug import compat
from fxdebug.job.history import Thinned
from fxdebug.safety import reserve
from fxdebug.safety.budget import Budget
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors import devices

CALLS_KEPT, UPDATES_KEPT = 8, 16

_SHARE = 0.001  # of the job's time, that the readings at one point may take
_FIRST, _ALLOWANCE = 48, 0.002  # readings that are taken whatever they cost, and then seconds at once
_KEPT = 16  # readings
_SETTLED = 3  # readings, by which an optimiser's state and the libraries' workspaces are made


class Gauge:
    """Reads the memory in use at one point of the loop, as often as that is cheap."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self.readings = Readings()
        self._budget = Budget(_SHARE, _ALLOWANCE)

    def read_if_due(self) -> bool:
        is_early = self.readings.count < _FIRST
        if not (is_early or self._budget.has_time()):
            return False
        self.latest = _in_use()
        self.readings.add(self.latest)
        if not is_early:
            self._budget.spend()
        return True


class Readings:
    """Some of a gauge's readings, evenly spread from the first that was settled."""

    count = 0

    def __init__(self) -> None:
        self._kept: Thinned[dict[str, float]] = Thinned(_KEPT)

    def add(self, reading: dict[str, float]) -> None:
        self.count += 1
        if self.count >= _SETTLED:
            self._kept.append(reading)

    def of(self, series: str) -> list[int]:
        kept = self._kept.entries()
        spread = kept if self.count < _SETTLED + 2 * _KEPT else [*kept[:-_KEPT], kept[-1]]
        return [int(reading.get(series, 0)) for reading in spread]

    def growth(self, series: str) -> int:
        sizes = self.of(series)
        return sizes[-1] - sizes[0] if sizes else 0


@dataclass
class Batches:
    """The shapes of the largest inputs, in training or else in evaluation."""

    latest: Sequence[int] = ()  # since the job last got through a step
    largest: Sequence[int] = ()  # before
    fitted: int = 0  # steps

    def end_step(self) -> None:
        if self.latest:
            self.fitted += 1
            if math.prod(self.latest) > math.prod(self.largest):
                self.largest = self.latest
            self.latest = ()


class MemoryLog:
    is_training = False  # the latest call of a model had gradients on, and was in train mode

    def __init__(self) -> None:
        reserve.keep()
        self.at_updates, self.at_calls = Gauge(), Gauge()
        self.since_update = Readings()  # at calls
        self.training, self.evaluation = Batches(), Batches()
        # Autograd's count of nodes as each of the latest calls began and updates ended, which gives a graph's age
        self.calls: deque[int] = deque(maxlen=CALLS_KEPT)
        self.updates: deque[int] = deque(maxlen=UPDATES_KEPT)
        self.activations: WeakTable[nn.Module, int] = WeakTable()  # each module's own bytes, in an earlier call

    @property
    def series(self) -> dict[str, float]:
        return self.at_updates.latest or self.at_calls.latest

    def begin_call(self, model: nn.Module | None) -> None:
        if self.at_calls.read_if_due():
            self.since_update.add(self.at_calls.latest)
        self.calls.append(compat.next_sequence_nr())
        self.is_training = torch.is_grad_enabled() and getattr(model, "training", True)
        if self.evaluation.latest:
            self.evaluation.end_step()

    def note_input(self, shape: Sequence[int]) -> None:
        batches = self.training if self.is_training else self.evaluation
        if not batches.latest or math.prod(shape) > math.prod(batches.latest):
            batches.latest = shape

    def end_update(self) -> dict[str, float]:
        """Returns the memory for the step's history. Between two readings, that is the earlier one."""
        self.at_updates.read_if_due()
        self.updates.append(compat.next_sequence_nr())
        self.training.end_step()
        if self.since_update.count:
            self.since_update = Readings()
        return self.at_updates.latest


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def _in_use() -> dict[str, float]:
    """The process's resident memory, and what torch has allocated on its fullest device."""
    found: dict[str, float] = {"host_memory": _process(os.getpid()).memory_info().rss}
    if (used := devices.in_use()) is not None:
        kind, module = used
        with suppress(RuntimeError):  # a backend's allocator need keep no statistics
            sizes = [compat.allocated_on(kind, index) for index in range(module.device_count())]
            found["device_memory"] = max(sizes, default=0)
    return found
