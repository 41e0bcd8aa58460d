"""The time of steps that repeat a failure which has its report, over that of healthy steps checked in the same way."""

import contextlib
import io
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from unittest import mock

from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS, FIRST_STEPS, checked
from fxdebug.job.job import Job

_STEPS, _ROUNDS = 500, 7
_WAYS = {
    "default": partial(checked, on_nonfinite="warn"),
    "trace": partial(checked, on_nonfinite="warn", mode="trace"),
    "guard": partial(checked, on_nonfinite="warn", mode="guard"),
    "run": CONTESTANTS["run"],
}


def _seconds(way: str, *, is_spoiled: bool) -> float:
    workload = workloads.build(workloads.mlp)
    weights = [weight.detach().numpy() for weight in workload.models[0].parameters()]  # written to with no op
    with _WAYS[way](workload.models):
        for _ in range(FIRST_STEPS):
            workload.step()
        if is_spoiled:
            for weight in weights:
                weight.fill(math.nan)
        workload.step()  # which has the report
        start = time.perf_counter()
        for _ in range(_STEPS):
            workload.step()
        return time.perf_counter() - start


def _summary(way: str) -> str:
    ratios = [_seconds(way, is_spoiled=True) / _seconds(way, is_spoiled=False) for _ in range(_ROUNDS)]
    low, median, high = statistics.quantiles(ratios, n=4)
    return f"{median:.3f} ({low:.2f}–{high:.2f})"


def table() -> Iterator[Sequence[str]]:
    yield ["MLP step with NaN weights / healthy step: median (quartiles)", *_WAYS]
    quiet = contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FXDEBUG_DIR=folder), quiet:
        found = [_summary(way) for way in _WAYS]
        Job.current.end()
    yield [f"{_STEPS} steps", *found]
