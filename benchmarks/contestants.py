"""The ways of running a model that are compared. Each is on only inside its `with` block."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

import fxdebug


@contextlib.contextmanager
def _checked(model: nn.Module, mode: str) -> Iterator[None]:
    fxdebug.checked(model, mode=mode)
    yield
    fxdebug.unchecked(model)  # which takes the patches out, so the plain step doesn't pay for them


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
    "default": lambda model: _checked(model, "trace"),
    "guard": lambda model: _checked(model, "guard"),
    "detect_anomaly": _detect_anomaly,
    "DebugUnderflowOverflow": _underflow_overflow,
}
