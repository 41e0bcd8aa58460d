"""Telling a device's errors apart by their first line. The footer of every CUDA error speaks of assertions."""

import re

_OF_A_DEVICE = re.compile(r"^(CUDA|HIP|cuDNN|cuFFT|cusolver|Triton) (driver )?error|CU(BLAS|DNN)_STATUS_", re.I)
_ASSERT = "device-side assert"
_FATAL = re.compile(
    rf"{_ASSERT}|illegal (memory access|instruction)|misaligned address|unspecified launch failure|uncorrectable ECC"
)
_NO_MEMORY = re.compile(r"(CUDA|HIP|XPU|MPS backend|error:) out of memory|_STATUS_ALLOC_FAILED|can't allocate memory")


def is_of_a_device(error: BaseException) -> bool:
    return bool(_OF_A_DEVICE.search(_first_line(error)))


def is_fatal(error: BaseException) -> bool:
    """Whether a kernel has failed. Some later call raises that, and so does every use of the device from then on."""
    return is_of_a_device(error) and bool(_FATAL.search(_first_line(error)))


def is_assert(error: BaseException) -> bool:
    return is_of_a_device(error) and _ASSERT in _first_line(error)


def is_out_of_memory(error: BaseException) -> bool:
    is_named_so = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named_so or bool(_NO_MEMORY.search(_first_line(error)))


def _first_line(error: BaseException) -> str:
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else ""
    return text.partition("\n")[0] if isinstance(text, str) else ""
