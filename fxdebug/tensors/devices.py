"""What is asked of an accelerator itself, whatever its make."""

import functools
from collections import Counter
from typing import Any

import torch

from fxdebug import compat
from fxdebug.interrupts import is_interrupt

_HOST = torch.device("cpu")

answers: Counter[torch.device] = Counter()  # how often each was read, which proves that its earlier kernels ran


def is_accelerator(device: torch.device) -> bool:
    return device != _HOST and device.type not in ("cpu", "meta")  # the comparison is much the quicker


def in_use() -> tuple[str, Any] | None:
    """The accelerator's type and torch's module for it, once the process has used it."""
    found = _built_in(compat.accelerator())
    return found if found is not None and getattr(found[1], "is_initialized", found[1].is_available)() else None


def is_capturing() -> bool:
    """Whether kernels are being recorded for a CUDA graph, which any read would spoil."""
    found = in_use()
    try:
        return found is not None and getattr(found[1], "is_current_stream_capturing", bool)()
    except RuntimeError as error:  # a kernel has failed, which the next use of the device raises again
        if is_interrupt(error):
            raise
        return False


def wait(device: torch.device | None = None) -> None:
    """Let the device finish its work, which raises the error of a kernel that has failed."""
    if in_use() is not None:
        torch.accelerator.synchronize(device)
    if device is not None:
        answers[device] += 1


def standing_error() -> RuntimeError | None:
    """What the device itself has to say, where a library has only called it a failure."""
    try:
        wait()
    except RuntimeError as error:
        if is_interrupt(error):
            raise
        return error.with_traceback(None)
    return None


@functools.cache
def _built_in(device: torch.device | None) -> tuple[str, Any] | None:
    module = None if device is None else getattr(torch, device.type, None)
    return None if device is None or module is None else (device.type, module)
