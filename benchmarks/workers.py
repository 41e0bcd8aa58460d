"""A long-lived process for each contestant, which keeps its state between blocks and its patches to itself."""

import contextlib
import cProfile
import gc
import multiprocessing
import os
import pstats
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS
from benchmarks.rows import Row


class Worker:
    """One process for each rank. Starting it and `begin` return at once, so that all get ready at the same time."""

    def __init__(self, contestant: str, device: str, profiles: bool, ranks: int = 1) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._name, self._folder = contestant, tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(ranks):
            pipe, far_end = spawn.Pipe()
            place = rank, ranks, Path(self._folder.name, "store")
            process = spawn.Process(target=_serve, args=(far_end, contestant, device, profiles and not rank, place))
            process.start()
            self._pipes.append(pipe)
            self._processes.append(process)

    def begin(self, row: Row) -> None:
        self._send(row)

    def wait_until_warm(self) -> None:
        self._answer()

    def seconds_for(self, steps: int) -> float:
        self._send(steps)
        return self._answer()

    def end(self) -> float:
        """Drop the row. Returns its peak of device memory after the first steps, in bytes, or 0 on the CPU."""
        self._send(0)
        return self._answer()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def _send(self, order: Row | int) -> None:
        for pipe in self._pipes:
            pipe.send(order)

    def _answer(self) -> float:
        """The largest of the ranks' answers."""
        try:
            return max(pipe.recv() for pipe in self._pipes)
        except (EOFError, ConnectionError):
            sys.exit(f"the worker for {self._name} has failed")


def _join(rank: int, ranks: int, store: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=ranks)


def _serve(pipe: Connection, contestant: str, device: str, profiles: bool, place: tuple[int, int, Path]) -> None:
    torch.set_num_threads(1)
    if place[1] > 1:
        _join(*place)
    while True:
        _serve_row(pipe, pipe.recv(), contestant, device, profiles)
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
        pipe.send(torch.cuda.max_memory_allocated() if device == "cuda" else 0)


def _serve_row(pipe: Connection, row: Row, contestant: str, device: str, profiles: bool) -> None:
    workload, profile = workloads.build(row.make, device), cProfile.Profile()
    gc.collect()  # importing the model's library leaves a full collection due, at whoever next keeps a few objects
    with CONTESTANTS[contestant](workload.models):
        seconds = _seconds(workload.step, row.first_steps, device)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        pipe.send(seconds)
        for steps in iter(pipe.recv, 0):
            with profile if profiles else contextlib.nullcontext():
                seconds = _seconds(workload.step, steps, device)
            pipe.send(seconds)
    if profiles and contestant != "plain":
        print(f"{row.title}: {contestant}", file=sys.stderr)
        pstats.Stats(profile, stream=sys.stderr).sort_stats("tottime").print_stats(40)


def _seconds(step: Callable[[], object], count: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start
