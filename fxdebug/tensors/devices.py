"""What is asked of an accelerator itself, whatever its make, and how our reads wait for the job's work on it.

A read waits for the streams on which this thread's ops were seen. A wait for the whole device would include NCCL's
streams, where a receive may be waiting for an answer to something that this rank has yet to send.
"""

import functools
import threading
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.safety.interrupts import is_interrupt

_HOST = torch.device("cpu")
_MPS = "mps"
_EXTERNAL_STREAMS = 1 << 20  # the id of another library's stream is its address, and that library may destroy it

answers: Counter[torch.device] = Counter()  # how often each was read, which proves that its earlier kernels ran


class _Seen(threading.local):
    def __init__(self) -> None:
        self.streams: set[torch.Stream] = set()


_seen = _Seen()


def is_mps(device: torch.device) -> bool:
    """Whether it is Apple's GPU, which can be read after an assert, and copies to the host without pinned memory."""
    return device.type == _MPS


def is_accelerator(device: torch.device) -> bool:
    return device != _HOST and device.type not in ("cpu", "meta")  # the comparison is much the quicker


def in_use() -> tuple[str, Any] | None:
    """The accelerator's type and torch's module for it, once the process has used it."""
    device = compat.accelerator()
    if device is None:
        return None
    kind = _type_of(device)
    module = vars(torch).get(kind)  # a backend from outside torch may register its module at any time
    if module is None:
        return None
    is_initialized = getattr(module, "is_initialized", module.is_available)
    return (kind, module) if is_initialized() else None


def is_distributed() -> bool:
    """Whether this process has joined a process group."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_capturing() -> bool:
    """Whether kernels are being recorded for a CUDA graph, which any read would spoil."""
    found = in_use()
    if found is None or not hasattr(found[1], "is_current_stream_capturing"):
        return False
    try:
        return found[1].is_current_stream_capturing()
    except RuntimeError as error:  # a kernel has failed, which the next use of the device raises again
        if is_interrupt(error):
            raise
        return False


def note_stream(device: torch.device) -> None:
    """Remember the device's current stream, on which a kernel has just been launched."""
    found = in_use()
    if found is not None and found[0] == device.type:
        stream = torch.accelerator.current_stream(device)
        if stream.stream_id < _EXTERNAL_STREAMS:
            _seen.streams.add(stream)


def join_streams() -> None:
    """Make the kernels that are launched next wait for the other streams. The host doesn't wait."""
    for stream in _seen_streams():
        current = torch.accelerator.current_stream(stream.device)
        if stream != current and not is_capturing():
            current.wait_stream(stream)


def wait(device: torch.device) -> None:
    """Let the device finish the job's work, which raises the error of a kernel that has failed."""
    if in_use() is not None:
        join_streams()
        if is_mps(device):  # which has one stream, and no call to wait for that
            torch.accelerator.synchronize(device)
        else:
            torch.accelerator.current_stream(device).synchronize()
    answers[device] += 1


def wait_for_all() -> None:
    """Wait for each device on which this thread has been seen to work."""
    if not is_capturing():
        for device in _seen_devices():
            wait(device)


def standing_error() -> RuntimeError | None:
    """What the device itself has to say, where a library has only called it a failure."""
    try:
        for device in _likely_devices():
            wait(device)
    except RuntimeError as error:
        if is_interrupt(error):
            raise
        return error.with_traceback(None)
    return None


def may_be_arriving(tensor: Tensor) -> bool:
    """Whether it is on the host, in memory that a `non_blocking` copy may have yet to fill."""
    found = in_use()
    if found is None or type(tensor) is not Tensor:
        return False
    with compat.unobserved():
        if not tensor.is_cpu or not compat.has_storage(tensor):
            return False
        return bool(_seen.streams) if found[0] == _MPS else tensor.is_pinned()


def wait_for_copies() -> None:
    """Let the `non_blocking` copies to the host arrive. Right after a read that costs no wait."""
    if not is_capturing():
        join_streams()
        for device in _likely_devices():
            if is_mps(device) or not torch.accelerator.current_stream(device).query():
                wait(device)


def wait_for_unseen_streams() -> bool:
    """Wait for the whole of each device, unless that might hang. Returns whether it has waited."""
    if is_distributed() or is_capturing():
        return False
    for device in _likely_devices():
        torch.accelerator.synchronize(device)
    return True


def current() -> torch.device | None:
    """The device that the job gets if it names no index, once it has used the accelerator."""
    found = in_use()
    return None if found is None else torch.device(found[0], torch.accelerator.current_device_index())


def _seen_streams() -> set[torch.Stream]:
    """The streams on which this thread's ops were seen. A forked child inherits them, but can't use the device."""
    return _seen.streams if _seen.streams and in_use() is not None else set()


def _seen_devices() -> set[torch.device]:
    return {stream.device for stream in _seen_streams()}


def _likely_devices() -> set[torch.device]:
    """The devices seen, or else the current one. That is a last resort, since a wait would set up an unused one."""
    if seen := _seen_devices():
        return seen
    device = current()
    return set() if device is None else {device}


@functools.cache
def _type_of(device: torch.device) -> str:
    return device.type
