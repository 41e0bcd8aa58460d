"""How much of what came from other ranks may be kept for a replay."""

import torch

from fxdebug.tensors import devices

_SHARE = 8  # an eighth of the free memory
_WITHOUT_A_FIGURE = 1 << 30  # bytes, where nothing says what is free


def fits(size: int, *, held: int = 0) -> bool:
    """Whether so many bytes may be kept, of which some are `held` already.

    What torch's allocator has cached doesn't count as free. So after a whole step, the job's own peak is allowed for.
    """
    in_use = devices.in_use()
    if in_use is None or not hasattr(in_use[1], "mem_get_info"):
        return size <= _WITHOUT_A_FIGURE
    free, _ = in_use[1].mem_get_info(torch.accelerator.current_device_index())
    return size <= (free + held) // _SHARE
