"""The time of a training step under each contestant, over that of the plain step."""

import contextlib
import io
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from unittest import mock

from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS, checked
from fxdebug.checking.reports import exit_summary

_REPEATS = 500
_BLOCK_SECONDS = 0.05  # a short step is repeated for about this long, so the collector's share counts


def ratios(name: str, rounds: int, contestants: Sequence[str]) -> tuple[float, dict[str, list[float]]]:
    """The plain step's time, and each round's ratio to it. A round runs every contestant, in random order."""
    workload = workloads.build(name)
    step = workload.trainer()

    def measure(contestant: str, repeats: int) -> float:
        with CONTESTANTS[contestant](workload.model):
            if repeats > 1:
                step()  # switching contestants empties Python's caches, which only a short step notices
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            return (time.perf_counter() - start) / repeats

    for contestant in contestants:
        measure(contestant, 1)
    repeats = max(1, round(_BLOCK_SECONDS / measure("plain", 3)))
    shuffler = random.Random(0)
    times = [{c: measure(c, repeats) for c in shuffler.sample(contestants, len(contestants))} for _ in range(rounds)]
    plain = statistics.median(one["plain"] for one in times)
    return plain, {c: [one[c] / one["plain"] for one in times] for c in contestants if c != "plain"}


def summary(values: Sequence[float]) -> str:
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.3f} ({low:.2f}–{high:.2f})"


def table(rounds: int) -> Iterator[Sequence[str]]:
    yield ["Step time / plain: median (quartiles)", *CONTESTANTS]
    for name in workloads.WORKLOADS:
        plain, found = ratios(name, rounds, list(CONTESTANTS))
        yield [name, f"{plain * 1000:.3g} ms", *map(summary, found.values())]


def _seconds_per_step(way: str, is_spoiled: bool) -> float:
    workload = workloads.build("MLP")
    step = workload.trainer()
    if is_spoiled:
        for weight in workload.model.parameters():
            weight.data.fill_(math.nan)
    with CONTESTANTS[way](workload.model) if way == "run" else checked(workload.model, way, on_nonfinite="warn"):
        step()  # which has the report
        start = time.perf_counter()
        for _ in range(_REPEATS):
            step()
        return (time.perf_counter() - start) / _REPEATS


def repeating_table() -> Iterator[Sequence[str]]:
    ways = ("trace", "guard", "run")
    yield ["MLP step with NaN weights / healthy step: median (quartiles)", *ways]
    quiet = contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FXDEBUG_DIR=folder), quiet:
        found = [[_seconds_per_step(way, True) / _seconds_per_step(way, False) for _ in range(7)] for way in ways]
        exit_summary.tell()
    yield [f"{_REPEATS} steps", *map(summary, found)]
