"""Keeping the stock transformer on its fused path, which any active mode would take it off. Its results differ."""

from collections.abc import Callable
from typing import Any

import torch

from fxdebug import compat
from fxdebug.capture.context import thread
from fxdebug.capture.patching import Patch, held
from fxdebug.safety.interrupts import Switch


def _blind_to_the_recorder(original: Callable[..., bool]) -> Callable[..., bool]:
    def has_torch_function(operands: Any) -> bool:
        if thread.recorder is None:
            return original(operands)
        with compat.without_mode(thread.recorder):
            return original(operands)

    return has_torch_function


_PATCH = Patch(torch.overrides, "has_torch_function", _blind_to_the_recorder)


def fused_paths_kept() -> Switch[None]:
    """Hide the recorder from torch's choice of a path. Only for one call, since TorchScript can't compile the patch."""
    return held(_PATCH)
