"""The ways of running a workload's models that are compared. Each keeps its state for as long as its `with` block."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

import fxdebug
from benchmarks import floors
from fxdebug.calls.options import Options
from fxdebug.job.job import Job
from fxdebug.monitor import lifetime
from fxdebug.program.recorder import checking_the_program

FIRST_STEPS = 12  # the default mode traces a model's first ten calls at most


@contextlib.contextmanager
def checked(models: Sequence[nn.Module], **options: Any) -> Iterator[None]:
    for model in models:
        fxdebug.checked(model, **options)
    yield
    for model in models:
        fxdebug.unchecked(model)


@contextlib.contextmanager
def without_a_journal(models: Sequence[nn.Module]) -> Iterator[None]:
    fxdebug.set_debug(True)
    Job.current.seeks_mistakes = True
    with checking_the_program():
        yield
    fxdebug.set_debug(False)


@contextlib.contextmanager
def journal() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        lifetime.start("benchmark", Options(out_dir=folder), 300.0, is_a_child=False)
        yield
        lifetime.end(None)


@contextlib.contextmanager
def _as_under_run(models: Sequence[nn.Module]) -> Iterator[None]:
    with without_a_journal(models), journal():
        yield


@contextlib.contextmanager
def _detect_anomaly(models: Sequence[nn.Module]) -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):
        context = torch.autograd.detect_anomaly()
    with context:
        yield


@contextlib.contextmanager
def _underflow_overflow(models: Sequence[nn.Module]) -> Iterator[None]:
    for model in models:
        DebugUnderflowOverflow(model)  # its hooks stay on for the model's life
    yield


CONTESTANTS: dict[str, Callable[[Sequence[nn.Module]], AbstractContextManager[None]]] = {
    "plain": lambda models: contextlib.nullcontext(),
    "control": lambda models: contextlib.nullcontext(),  # plain again: how far two processes differ by chance
    "floor": floors.of_a_guard,
    "run-floor": floors.of_a_program,
    "default": checked,
    "trace": lambda models: checked(models, mode="trace"),
    "guard": lambda models: checked(models, mode="guard"),
    "run": _as_under_run,
    "watch": lambda models: fxdebug.watch(),
    "detect_anomaly": _detect_anomaly,
    "DebugUnderflowOverflow": _underflow_overflow,
}
