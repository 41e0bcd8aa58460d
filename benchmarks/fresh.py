"""Measuring in a fresh process for each contestant, for the figures that a busy machine doesn't change."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch

Figure = TypeVar("Figure")


def in_fresh_processes(measure: Callable[[str], Figure], contestants: Sequence[str]) -> list[Figure]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, spawn, initializer=torch.set_num_threads, initargs=(1,), max_tasks_per_child=1) as pool:
        return list(pool.map(measure, contestants))
