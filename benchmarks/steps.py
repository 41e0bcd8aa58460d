"""A healthy run's total time under each contestant, over that of the plain run, after the first calls."""

import contextlib
import itertools
import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence

from benchmarks.contestants import CONTESTANTS
from benchmarks.rows import Row
from benchmarks.workers import Worker

_ROUNDS = 50


def _race(row: Row, workers: dict[str, Worker]) -> tuple[int, dict[str, list[float]]]:
    """The steps that each contestant ran, and its seconds in each round. A round is one block each, in random order."""
    for worker in workers.values():
        worker.begin(row)
    for worker in workers.values():
        worker.wait_until_warm()
    times: dict[str, list[float]] = {name: [] for name in workers}
    shuffler, deadline = random.Random(0), time.monotonic() + row.seconds
    done, block = 0, math.ceil(row.steps / _ROUNDS)
    while done < row.steps and time.monotonic() < deadline:
        steps = min(block, row.steps - done)
        for name in shuffler.sample(list(workers), len(workers)):
            times[name].append(workers[name].seconds_for(steps))
        done += steps
    return done, times


def _ratio(times: Sequence[float], plain: Sequence[float]) -> str:
    """The ratio of the totals, with two standard errors from how the rounds scatter about it."""
    ratio = sum(times) / sum(plain)
    residuals = [own - ratio * base for own, base in zip(times, plain, strict=True)]
    error = statistics.stdev(residuals) * math.sqrt(len(plain)) / sum(plain) if len(plain) > 1 else math.nan
    return f"{ratio:.3f} ± {2 * error:.3f}"


def table(rows: Sequence[Row], device: str, *, profiles: bool = False) -> Iterator[Sequence[str]]:
    others = [name for name in CONTESTANTS if name != "plain" and any(name in row.contestants for row in rows)]
    yield ["Total time / plain, ± two standard errors", "steps", "plain", *others]
    for ranks, group in itertools.groupby(rows, key=lambda row: row.ranks):
        alike = list(group)
        names = dict.fromkeys(name for row in alike for name in ["plain", *row.contestants])
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(contextlib.closing(Worker(name, device, profiles, ranks))) for name in names
            }
            for row in alike:
                yield from _lines(row, {name: workers[name] for name in ["plain", *row.contestants]}, others)


def _lines(row: Row, racing: dict[str, Worker], columns: Sequence[str]) -> Iterator[Sequence[str]]:
    steps, times = _race(row, racing)
    peaks = {name: worker.end() for name, worker in racing.items()}
    ratios = [_ratio(times[name], times["plain"]) if name in racing else "" for name in columns]
    yield [row.title, f"{steps:,}", f"{sum(times['plain']) / steps * 1000:.3g} ms", *ratios]
    if peaks["plain"]:
        ratios = [f"{peaks[name] / peaks['plain']:.3f}" if name in racing else "" for name in columns]
        yield ["its peak device memory", "", f"{peaks['plain'] / 2**20:,.0f} MiB", *ratios]
