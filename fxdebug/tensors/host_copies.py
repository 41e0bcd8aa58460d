"""Copies of small integer tensors on the host, made without a wait. After an assert the device can't be read."""

import ctypes
import functools
import math
import threading

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.safety.interrupts import holding
from fxdebug.tensors import devices

BUDGET = 8 << 20  # bytes that one owner may ask for between two reads of the device

_RING = 4 * BUDGET
_BLANK = 0xA5  # each byte of a copy that is still on its way
_WHOLE = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool})
_lock = threading.RLock()
_end = 0


def is_small_and_whole(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.dtype in _WHOLE and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and compat.plain_data(tensor) is tensor and tensor.nbytes <= BUDGET


def start(tensor: Tensor) -> Tensor | None:
    """Start copying a tensor to the host.

    The copy arrives before any later kernel runs, and never if an earlier one has failed. It is overwritten once
    some tens of megabytes more have been copied. MPS can still be read after an assert, and gets none.
    """
    global _end
    if not devices.is_accelerator(tensor.device) or devices.is_mps(tensor.device) or not is_small_and_whole(tensor):
        return None
    devices.note_stream(tensor.device)
    with holding(_lock):
        first = _end if _end + tensor.nbytes <= _RING else 0
        _end = first + math.ceil(tensor.nbytes / 8) * 8  # aligned for any dtype
    with compat.unobserved():
        room = _ring()[first : first + tensor.nbytes].fill_(_BLANK)
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)


def receipt(device: torch.device) -> Tensor | None:
    """A copy that arrives only if none of the kernels launched so far fails."""
    return None if devices.is_mps(device) else start(_zero_on(device))


@functools.cache
def _zero_on(device: torch.device) -> Tensor:
    with compat.unobserved(), torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.uint8, device=device)


def has_arrived(copy: Tensor) -> bool:
    with compat.unobserved():
        return not copy.numel() or bool((copy.reshape(-1).view(torch.uint8) != _BLANK).any())


@functools.cache
def _ring() -> Tensor:
    """The pinned memory for the copies. It is never freed, since doing so after an assert aborts the process."""
    with torch.inference_mode(False):
        ring = torch.empty(_RING, dtype=torch.uint8, device="cpu", pin_memory=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(ring))
    return ring
