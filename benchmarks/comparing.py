"""What `compare` costs for GPT-2: its time against the number of ops, and its memory against one side's activations."""

import copy
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import fxdebug
from benchmarks.memory import measure_each, status

_LAYERS, _TOKENS = 12, (2, 128)
_REPEATS = 3


def _sides(layers: int, width: int) -> tuple[nn.Module, nn.Module, dict[str, Any]]:
    """The candidate's attention is by hand, so that some of its tensors have to be found by their values."""
    torch.manual_seed(0)
    reference = hf.GPT2Model(hf.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64, use_cache=False)).eval()
    candidate = copy.deepcopy(reference)
    candidate.set_attn_implementation("eager")
    return reference, candidate, {"input_ids": torch.randint(50257, _TOKENS)}


class _Activations(TorchFunctionMode):
    """Adds up the bytes of each result that is no view."""

    size = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result._base is None and not any(result is item for item in args):
            self.size += result.nbytes
        return result


def _peak(work: str) -> int:
    reference, candidate, kwargs = _sides(_LAYERS, 768)
    fxdebug.compare(*_sides(1, 64)[:2], (), kwargs)  # loads the modules
    if work == "activations":
        with _Activations() as counted:
            reference(**kwargs)
        return counted.size
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    with torch.set_grad_enabled("no_grad" not in work):
        _ = fxdebug.compare(reference, candidate, (), kwargs) if "compare" in work else candidate(**kwargs)
    return status("VmHWM") - before


def _median_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(_REPEATS))


def _times(layers: int, width: int) -> tuple[float, float]:
    """Of `compare`, and of a plain call of each side."""
    reference, candidate, kwargs = _sides(layers, width)
    compared = _median_seconds(lambda: fxdebug.compare(reference, candidate, (), kwargs))
    return compared, _median_seconds(lambda: (reference(**kwargs), candidate(**kwargs)))


def table() -> Iterator[Sequence[str]]:
    yield "Figure", "Ratio", "Of"
    works = ["activations", "plain", "compare", "plain no_grad", "compare no_grad"]
    size, *peaks = (peak / 2**20 for peak in measure_each(_peak, works))
    for title, (plain, compared) in (("Peak memory", peaks[:2]), ("The same under `no_grad`", peaks[2:])):
        more = compared - plain
        yield (
            f"{title}, above a plain call's, over one side's activations",
            f"{more / size:.2f}",
            f"{more:.0f} and {size:.0f} MiB",
        )
    compared, plain = _times(_LAYERS, 768)
    yield "Time, over a plain call of each side", f"{compared / plain:.2f}", f"{compared:.2f} and {plain:.2f} s"
    deep, shallow = (_times(layers, 64)[0] / layers for layers in (16 * _LAYERS, _LAYERS))
    yield (
        "Time per layer at width 64, with 192 layers over 12",
        f"{deep / shallow:.2f}",
        f"{deep * 1e3:.0f} and {shallow * 1e3:.0f} ms",
    )
