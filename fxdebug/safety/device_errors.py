"""Telling a device's errors apart by their type and first line. The footer of every CUDA error speaks of assertions.

After a kernel has failed on CUDA, every use of the device raises. MPS raises the kernel's own message once, at the
next wait, and then works on.
"""

import re

_OF_A_DEVICE = re.compile(r"^(CUDA|HIP|cuDNN|cuFFT|cusolver|Triton) (driver )?error|CU(BLAS|DNN)_STATUS_", re.I)
_ASSERT = "device-side assert"
_STICKY = re.compile(
    rf"{_ASSERT}|illegal (memory access|instruction)|misaligned address|unspecified launch failure|uncorrectable ECC"
)
_LOST_WORK = "command buffer execution failed"  # on MPS, for any cause but a kernel's own check
_NO_HOST_MEMORY = re.compile(r"(can't|Cannot) allocate memory|not enough memory|std::bad_alloc|^bad allocation")
_NO_MEMORY = re.compile(
    r"(CUDA|HIP|[XN]PU|MPS backend|error:|\[(CUDA|HIP)\]:.*) out of memory|(_STATUS|FFT)_\w*ALLOC(ATION)?_FAILED"
    r"|_ERROR_OUT_OF_(DEVICE_)?MEMORY|RESOURCE_EXHAUSTED: Out of memory"
    rf"|^Invalid buffer size: |{_NO_HOST_MEMORY.pattern}"
)
_ASKED = re.compile(r"(?:ried to allocate|Unable to allocate|Invalid buffer size:) (\d{1,20}(?:\.\d*)?) ([bKMGTPE])")
_NO_PEER = re.compile(
    r"/gloo/.*(Timed out|Connection (closed|reset)|Read error|Broken pipe|Application timeout)"
    r"|Watchdog caught collective|NCCL communicator was aborted|remote process exited",
    re.I,
)


def is_of_a_device(error: BaseException) -> bool:
    line = _first_line(error)
    return _is_accelerator_error(error) or _LOST_WORK in line or bool(_OF_A_DEVICE.search(line))


def is_failed_kernel(error: BaseException) -> bool:
    """Whether it tells of a kernel that was launched earlier, and not of the call that raised it."""
    return _is_sticky(error) or _is_raised_once(error)


def is_assert(error: BaseException) -> bool:
    """Whether a kernel has rejected its operands' values."""
    if _is_raised_once(error):
        return _LOST_WORK not in _first_line(error)
    return is_of_a_device(error) and _ASSERT in _first_line(error)


def belongs_to_the_job(error: BaseException) -> bool:
    """Whether the job would have got this error itself, had a read of ours not met it first.

    A sticky one that repeats the error being handled is no news, and nor is a lack of memory for our own work.
    """
    if _is_sticky(error):
        earlier = error.__context__
        while earlier is not None and not is_of_a_device(earlier):
            earlier = earlier.__context__
        return earlier is None
    return _is_raised_once(error) or (_is_accelerator_error(error) and not is_out_of_memory(error))


def is_out_of_memory(error: BaseException) -> bool:
    is_named_so = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named_so or bool(_NO_MEMORY.search(_first_line(error)))


def is_out_of_host_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_HOST_MEMORY.search(_first_line(error)))


def bytes_asked_for(error: BaseException) -> int:
    """What an allocation that failed was for, or 0."""
    is_numpys = isinstance(error, MemoryError) and type(error).__module__.startswith("numpy")
    found = _ASKED.search(str(error) if is_numpys else _first_line(error))
    return int(float(found[1]) * 1024 ** "bKMGTPE".index(found[2])) if found else 0


def has_lost_a_peer(error: BaseException) -> bool:
    """Whether a collective has given up, because another rank has ended or never came."""
    return bool(_NO_PEER.search(_first_line(error)))


def _is_accelerator_error(error: BaseException) -> bool:
    return type(error).__name__ == "AcceleratorError"


def _is_sticky(error: BaseException) -> bool:
    line = _first_line(error)
    return bool(_OF_A_DEVICE.search(line) and _STICKY.search(line))


def _is_raised_once(error: BaseException) -> bool:
    return is_of_a_device(error) and not _OF_A_DEVICE.search(_first_line(error))


def _first_line(error: BaseException) -> str:
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else ""
    return text.partition("\n")[0] if isinstance(text, str) else ""
