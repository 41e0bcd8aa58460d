"""Peak memory over the plain run's, and growth over many steps. Each figure comes from a fresh process (Linux)."""

import gc
import itertools
import os
import re
import sys
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxdebug
from benchmarks import rows, workloads
from benchmarks.contestants import CONTESTANTS, FIRST_STEPS
from benchmarks.fresh import Figure, in_fresh_processes
from benchmarks.workloads import Workload

LONG_JOB = 100_000  # steps
_STEPS, _SETTLED = 2000, 1000


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure_each(measure: Callable[[str], Figure], contestants: Sequence[str]) -> list[Figure]:
    # Freed tensors go back to the system, so the peak repeats.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        return in_fresh_processes(measure, contestants)


def _peak(make: Callable[[], Workload], contestant: str) -> int:
    """The highest resident size in the first steps, traced and guarded, above that with the libraries loaded."""
    workloads.build(make).step()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    workload = workloads.build(make)
    with CONTESTANTS[contestant](workload.models):
        for _ in range(FIRST_STEPS):
            workload.step()
    return status("VmHWM") - before


def _tiny_training() -> Workload:
    """A tiny model, and Adam, on a DataLoader's shuffled epochs of 50 steps."""
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(200, 8)
    loader = DataLoader(TensorDataset(x, x[:, :1] + torch.randn(200, 1)), 4, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def loss() -> torch.Tensor:
        x, target = next(batches)
        return nn.functional.mse_loss(model(x), target)

    return workloads.training(model, loss, torch.optim.Adam)


def _sizes_after(marks: Sequence[int], contestant: str) -> list[tuple[int, int]]:
    """The resident size, and the number of blocks in Python's heap, after each of these numbers of steps."""
    workload, sizes = workloads.build(_tiny_training), []
    with CONTESTANTS[contestant](workload.models):
        for done, mark in itertools.pairwise([0, *marks]):
            for _ in range(mark - done):
                workload.step()
            resident = status("VmRSS")
            gc.collect()
            sizes.append((resident, sys.getallocatedblocks()))
    return sizes


def _ten_tokens() -> Workload:
    config = hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64)
    model, prompt = hf.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2]])
    return Workload([model], lambda: model.generate(prompt, max_new_tokens=10, min_new_tokens=10))


# Each loop, and the number of the model's calls in one turn of it.
_LOOPS = {
    "training": (workloads.mlp, 1),
    "forward only": (partial(workloads.mlp, trains=False), 1),
    "generate": (_ten_tokens, 10),
}


def _growth(kind: str, contestant: str) -> tuple[float, float]:
    """The peak in the second thousand steps over that in the first: of the resident size, and of Python's heap."""
    make, calls = _LOOPS[kind]
    workload, peaks = workloads.build(make), []

    def loop() -> None:
        workload.step()  # what is imported on first use would hide a slow leak
        tracemalloc.start()
        for _ in range(_STEPS // _SETTLED):
            for _ in range(_SETTLED // calls):
                workload.step()
            peaks.append((status("VmHWM"), tracemalloc.get_traced_memory()[1]))

    if contestant == "checked loop":
        fxdebug.checked(loop)()
    else:
        with CONTESTANTS[contestant](workload.models):
            loop()
    return peaks[1][0] / peaks[0][0], peaks[1][1] / peaks[0][1]


def peak_table() -> Iterator[Sequence[str]]:
    contestants = ("plain", "default", "trace", "guard", "run", "detect_anomaly", "DebugUnderflowOverflow")
    yield ["Peak memory / plain", *contestants]
    for row in (rows.CPU["gpt2"], rows.CPU["resnet"]):
        plain, *others = measure_each(partial(_peak, row.make), contestants)
        yield [row.title, f"{plain / 2**20:.0f} MiB", *(f"{peak / plain:.3f}" for peak in others)]


def growth_table(steps: int) -> Iterator[Sequence[str]]:
    contestants, marks = ("run", "default", "plain"), [steps * percent // 100 for percent in (2, 10, 25, 50, 100)]
    yield ["Training: resident size, Python's blocks", f"step {marks[0]:,}", *(f"by {mark:,}" for mark in marks[1:])]
    found = measure_each(partial(_sizes_after, marks), contestants)
    for contestant, ((resident, blocks), *later) in zip(contestants, found, strict=True):
        changes = (f"{(size - resident) / 2**20:+.2f} MiB, {count - blocks:+,}" for size, count in later)
        yield [contestant, f"{resident / 2**20:.0f} MiB, {blocks:,}", *changes]


def loops_table() -> Iterator[Sequence[str]]:
    contestants = ("plain", "default", "trace", "guard", "run", "watch", "checked loop")
    yield ["Peak after 2,000 steps / after 1,000: resident, Python heap", *contestants]
    for kind in _LOOPS:
        found = measure_each(partial(_growth, kind), contestants)
        yield [kind, *(f"{resident:.3f}, {heap:.2f}" for resident, heap in found)]
