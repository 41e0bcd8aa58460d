"""Peak memory over the plain run's, and growth over many steps. Each figure comes from a fresh process (Linux)."""

import gc
import multiprocessing
import os
import re
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import fxdebug
from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS

_STEPS, _SETTLED = 2000, 1000


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # freed tensors go back to the system, so the peak repeats
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _peak(name: str, contestant: str) -> int:
    """The highest resident size in three steps, above that of the process with its libraries loaded."""
    torch.set_num_threads(1)
    workloads.build(name).trainer()()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    workload = workloads.build(name)
    step = workload.trainer()
    with CONTESTANTS[contestant](workload.model):
        for _ in range(3):
            step()
    return _status("VmHWM") - before


def _loop(kind: str) -> tuple[torch.nn.Module, Callable[[], Any], int]:
    """A model, one turn of the loop, and the number of the model's calls in a turn."""
    if kind == "generate":
        config = hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64)
        model, prompt = hf.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2]])
        return model, lambda: model.generate(prompt, max_new_tokens=10, min_new_tokens=10), 10
    workload = workloads.build("MLP")
    return (
        workload.model,
        workload.trainer() if kind == "training" else lambda: workload.loss(workload.model),
        1,
    )


def _growth(kind: str, contestant: str) -> tuple[float, float]:
    """The peak in the second thousand steps over that in the first: of the resident size, and of Python's heap."""
    torch.set_num_threads(1)
    model, turn, calls = _loop(kind)
    peaks = []

    def loop() -> None:
        turn()  # what is imported on first use would hide a slow leak
        tracemalloc.start()
        for _ in range(_STEPS // _SETTLED):
            for _ in range(_SETTLED // calls):
                turn()
            peaks.append((_status("VmHWM"), tracemalloc.get_traced_memory()[1]))

    if contestant == "checked loop":
        fxdebug.checked(loop)()
    else:
        with fxdebug.watch() if contestant == "watch" else CONTESTANTS[contestant](model):
            loop()
    return peaks[1][0] / peaks[0][0], peaks[1][1] / peaks[0][1]


def peak_table() -> Iterator[Sequence[str]]:
    yield ["Peak memory / plain", *CONTESTANTS]
    for name in ("GPT-2", "ResNet-18"):
        plain, *others = (_in_fresh_process(_peak, name, contestant) for contestant in CONTESTANTS)
        yield [name, f"{plain / 2**20:.0f} MiB", *(f"{peak / plain:.3f}" for peak in others)]


def growth_table() -> Iterator[Sequence[str]]:
    contestants = ("plain", "default", "guard", "run", "watch", "checked loop")
    yield ["Peak after 2,000 steps / after 1,000: resident, Python heap", *contestants]
    for kind in ("training", "forward only", "generate"):
        yield [kind, *("{:.3f}, {:.2f}".format(*_in_fresh_process(_growth, kind, c)) for c in contestants)]
