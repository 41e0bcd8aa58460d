"""Following a job's DataLoaders. Every worker of one may draw the same random numbers, or yield the same samples."""

import random
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture import stacks
from fxdebug.capture.batches import samples_in
from fxdebug.capture.specs import Spec
from fxdebug.capture.tape import Op
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, at
from fxdebug.lint.op_notes import checksum
from fxdebug.lint.steps import InspectedStep
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors import reading
from fxdebug.tensors.containers import find_tensors

_MAX_LOADERS = 8  # iterators, of which each epoch makes a new one
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_NODE = Spec("DataLoader", "DataLoader")

Batch = tuple[list[int | None], object]  # a checksum for each tensor that isn't constant, and the samples' indices


class Loaders:
    """Compares the first batches of the first two workers of each loader."""

    batches = 0  # that any loader has given
    restarted_size = 0  # of the data set, while one iterator after another gives only its first batch
    _was_first = False
    _met = 0

    def __init__(self) -> None:
        self._first_batches: WeakTable[Any, list[Batch]] = WeakTable()
        self._found: Finding | None = None

    def take_in(self, loader: Any, batch: Any) -> bool:
        """Note a batch. True if it has shown the mistake."""
        self._count(loader)
        workers, is_set_up = compat.workers_of(loader)
        if workers < 2 or (loader not in self._first_batches and self._met >= _MAX_LOADERS):
            return False
        self._met += loader not in self._first_batches
        batches = self._first_batches.setdefault(loader, [])
        if len(batches) >= workers + 2:
            return False
        with compat.unobserved():
            batches.append(_summary(batch))
        if len(batches) < workers + 2:
            return False
        data = compat.source_of(loader)[0]
        generator = "" if is_set_up else _copied_generator(data)
        if generator:
            wording = "workers-share-a-generator"
        elif _are_alike(batches[:2], batches[workers:]):
            wording = "workers-repeat-samples" if isinstance(data, IterableDataset) else "workers-draw-alike"
        else:
            return False
        stack = Surroundings().stack()
        names = {"data": type(data).__name__, "workers": workers, "generator": generator, "where": at(stack)}
        self._found = Finding(wording, None, stack, names, times=1)
        return True

    def _count(self, loader: Any) -> None:
        self.batches += 1
        is_first = compat.batches_given(loader) == 1
        if not (is_first and self._was_first):
            self.restarted_size = 0
        elif not self.restarted_size and isinstance(data := compat.source_of(loader)[0], Sized):
            self.restarted_size = len(data)  # only now, since that runs the user's code
        self._was_first = is_first

    def same_draws(self, step: InspectedStep, training: Training) -> Iterator[Finding]:
        """The finding, for each inspected step from then on, whose graph its report shows."""
        if self._found is not None:
            self._found.red = Op(_NODE, step.shown.tape.root, self._found.stack)
            yield self._found


def _summary(batch: Any) -> Batch:
    tensors = [found.tensor for found in find_tensors(batch)[:16]]
    checksums: list[int | None] = []
    for data in map(reading.dense, tensors):
        varies = data is not None and data.numel() >= 8 and not data.is_complex() and data.min() != data.max()
        checksums.append(checksum(data) if data is not None and varies else None)
    samples = samples_in(tensors[0]) if tensors else None
    return checksums, object() if samples is None else repr(samples.indices)


def _are_alike(first: Sequence[Batch], second: Sequence[Batch]) -> bool:
    """Whether some tensor is the same from both workers in two rounds, and changes between them."""
    if first[0][1] == first[1][1]:  # the sampler has asked for the same samples twice
        return False
    rounds = zip(*(checksums for checksums, _ in (*first, *second)), strict=False)
    return any(a is not None and c is not None and a == b != c == d for a, b, c, d in rounds)


def _copied_generator(data: Any) -> str:
    """The name of a generator that the user's data set holds and draws from, and never seeds or replaces."""
    method = getattr(type(data), "__iter__" if isinstance(data, IterableDataset) else "__getitem__", None)
    code = getattr(method, "__code__", None)
    if code is None or not stacks.is_own_script(code.co_filename) or isinstance(data, IterableDataset):
        return ""
    if any(
        "seed" in name or "state" in name.lower() or name in ("get_worker_info", "default_rng")
        for name in code.co_names
    ):
        return ""
    held = getattr(method, "__globals__", {}) | getattr(data, "__dict__", {})
    return next((name for name in code.co_names if type(held.get(name)) in _GENERATORS), "")
