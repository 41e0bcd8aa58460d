"""The ways of running a model that are compared. Each is on only inside its `with` block."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

import fxdebug
from fxdebug.checking.job.program import checking_the_program


@contextlib.contextmanager
def checked(model: nn.Module, mode: str, **options: Any) -> Iterator[None]:
    fxdebug.checked(model, mode=mode, **options)
    yield
    fxdebug.unchecked(model)  # which takes the patches out, so the plain step doesn't pay for them


@contextlib.contextmanager
def _as_under_run(model: nn.Module) -> Iterator[None]:
    fxdebug.set_debug(True)
    with checking_the_program():
        yield
    fxdebug.set_debug(False)


@contextlib.contextmanager
def _detect_anomaly(model: nn.Module) -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):
        context = torch.autograd.detect_anomaly()
    with context:
        yield


@contextlib.contextmanager
def _underflow_overflow(model: nn.Module) -> Iterator[None]:
    debugger = DebugUnderflowOverflow(model)
    yield
    for module in model.modules():  # it offers no way to take its hooks off
        for key in [key for key, hook in module._forward_hooks.items() if hook == debugger.forward_hook]:
            del module._forward_hooks[key]


CONTESTANTS: dict[str, Callable[[nn.Module], AbstractContextManager[None]]] = {
    "plain": lambda model: contextlib.nullcontext(),
    "default": lambda model: checked(model, "trace"),
    "guard": lambda model: checked(model, "guard"),
    "run": _as_under_run,
    "detect_anomaly": _detect_anomaly,
    "DebugUnderflowOverflow": _underflow_overflow,
}
