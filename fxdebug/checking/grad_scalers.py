"""Following a loss scale from the GradScaler that applies it to the step that is skipped, or isn't."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.calls.recording import judge_loss
from fxdebug.capture import context
from fxdebug.capture.backward.scale import SCALE, scaled_tensors
from fxdebug.capture.context import thread
from fxdebug.capture.patching import Patch
from fxdebug.job.job import latest_step
from fxdebug.job.torch_optimisers import is_torchs_own, parameters_of
from fxdebug.safety import faults
from fxdebug.tensors import screen
from fxdebug.tensors.containers import find_tensors
from fxdebug.tensors.fetching import Later

_patches: dict[type, Patch] = {}


def patch_all() -> None:
    """Patch `scale` in GradScaler, and in each subclass that has its own, as FSDP's ShardedGradScaler does."""
    classes: list[type] = [torch.amp.GradScaler]
    for kind in classes:
        classes += kind.__subclasses__()
        if "scale" in vars(kind):
            _patches.setdefault(kind, Patch(kind, "scale", _scale)).hold(patch_all)


def unpatch_all() -> None:
    for patch in _patches.values():
        patch.release(patch_all)


def constructor(original: Callable[..., None]) -> Callable[..., None]:
    """Patch again whenever a scaler is made, since its subclass may be imported after checking has begun."""

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        patch_all()

    return __init__


def report_unskipped_overflow(optimiser: Optimizer) -> None:
    """Report an overflow under a scale by hand after all, if this step is about to take it into the weights."""
    step = latest_step()
    report = step.report_overflow
    if report is None or not is_torchs_own(optimiser) or hasattr(optimiser, "found_inf"):  # those may skip it
        return
    with faults.contained("judge the gradients"):
        if screen.read_gradients(parameters_of(optimiser))[1] is not None:
            step.report_overflow = None
            report()


def _scale(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        if context.is_standing_back():
            return original(self, outputs)
        if thread.recorder is not None and self.is_enabled() and isinstance(outputs, Tensor):
            judge_loss(thread.recorder, [outputs])
        scaled = original(self, outputs)
        with faults.contained("note the loss scale"), compat.no_torch_function():
            if (factor := compat.loss_scale(self)) is not None:
                later = Later(factor)
                for found in find_tensors(scaled):
                    compat.metadata(found.tensor)[SCALE] = later
                    if not found.tensor.requires_grad:
                        scaled_tensors[found.tensor] = later
        return scaled

    return scale
