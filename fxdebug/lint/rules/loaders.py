"""Following a job's DataLoaders. Every worker of one may draw the same random numbers, or yield the same samples."""

import dis
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from fxdebug import compat, compat_loaders
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture import stacks
from fxdebug.capture.batches import samples_in
from fxdebug.capture.specs import Spec
from fxdebug.capture.tape import Op
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, at
from fxdebug.lint.job_facts import JobFacts
from fxdebug.lint.op_notes import checksum
from fxdebug.lint.steps import InspectedStep
from fxdebug.lint.weights import spread
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors import reading
from fxdebug.tensors.containers import find_tensors

_MAX_LOADERS = 8  # iterators, of which each epoch makes a new one
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_NODE = Spec("DataLoader", "DataLoader")

_RESEEDING = re.compile(r"seed|state|get_worker_info|default_rng", re.IGNORECASE)
_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL")


class _Batch(NamedTuple):
    checksums: list[int | None]  # for each of its tensors that isn't constant
    looks_drawn: list[bool]  # for each: its elements are floating, and nearly all differ
    indices: object  # of its samples, if it has any


class Loaders:
    """Compares the first batches of the first two workers of each loader."""

    _was_first = False
    _met = 0

    def __init__(self, job: JobFacts) -> None:
        self._job = job
        self._first_batches: WeakTable[Any, list[_Batch]] = WeakTable()
        self._found: Finding | None = None

    def take_in(self, loader: Any, batch: Any) -> bool:
        """Note a batch. True if it has shown the mistake."""
        self._count(loader)
        workers, is_set_up = compat_loaders.workers_of(loader)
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
        data = compat_loaders.source_of(loader)[0]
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
        job = self._job
        job.batches += 1
        is_first = compat_loaders.batches_given(loader) == 1
        data = compat_loaders.source_of(loader)[0]
        if not (is_first and self._was_first):
            job.restarted_size = 0
        elif not job.restarted_size and not isinstance(data, IterableDataset):
            with suppress(TypeError, NotImplementedError):
                job.restarted_size = len(data)  # only now, since that runs the user's code
        self._was_first = is_first

    def same_draws(self, step: InspectedStep, training: Training) -> Iterator[Finding]:
        """The finding, for each inspected step from then on, whose graph its report shows."""
        if self._found is not None:
            self._found.red = Op(_NODE, step.shown.tape.root, self._found.stack)
            yield self._found


def _summary(batch: Any) -> _Batch:
    tensors = [found.tensor for found in find_tensors(batch)[:16]]
    checksums: list[int | None] = []
    looks_drawn = []
    for data in map(reading.dense, tensors):
        distinct = 0 if data is None or data.is_complex() or data.numel() < 8 else len(spread(data, 256).unique())
        checksums.append(checksum(data) if data is not None and distinct > 1 else None)
        looks_drawn.append(data is not None and data.is_floating_point() and distinct > 0.9 * len(spread(data, 256)))
    samples = samples_in(tensors[0]) if tensors else None
    return _Batch(checksums, looks_drawn, object() if samples is None else repr(samples.indices))


def _are_alike(first: Sequence[_Batch], second: Sequence[_Batch]) -> bool:
    """Whether both workers give the same in two rounds, and that changes between the rounds.

    It has to be the whole batch, or else a tensor that looks like noise. Positions and masks may well be alike.
    """
    if first[0].indices == first[1].indices:  # the sampler has asked for the same samples twice
        return False
    rounds = list(zip(*(batch.checksums for batch in (*first, *second)), strict=False))
    alike = [a is not None and c is not None and a == b != c == d for a, b, c, d in rounds]
    is_whole = any(alike) and all(a == b and c == d for a, b, c, d in rounds)
    return is_whole or any(is_alike and drawn for is_alike, drawn in zip(alike, first[0].looks_drawn, strict=False))


def _copied_generator(data: Any) -> str:
    """The name of a generator that the user's `__getitem__` draws from on every path, and never seeds or replaces."""
    method = getattr(type(data), "__getitem__", None)
    code = getattr(method, "__code__", None)
    if code is None or not stacks.is_own_script(code.co_filename) or any(map(_RESEEDING.search, code.co_names)):
        return ""
    held = getattr(method, "__globals__", {}) | getattr(data, "__dict__", {})
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opcode in dis.hasjrel:
            break
        is_a_generator = instruction.opname in _LOADS and type(held.get(instruction.argval)) in _GENERATORS
        if is_a_generator and not following.opname.startswith("POP_JUMP"):
            return instruction.argval
    return ""
