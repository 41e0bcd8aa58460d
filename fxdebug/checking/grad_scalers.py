"""Following a loss scale from the GradScaler that applies it to the step that is skipped, or isn't."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.calls.recording import judge_loss
from fxdebug.capture import context
from fxdebug.capture.backward.scale import SCALE, scaled_tensors
from fxdebug.capture.context import thread
from fxdebug.capture.patching import Patch
from fxdebug.job.optimiser import parameters_of
from fxdebug.job.step import latest_step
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
    """A subclass may be imported after checking has begun."""

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        patch_all()

    return __init__


def before_step(optimiser: Optimizer, args: Any, kwargs: Any) -> None:
    """Torch's hook. An overflow under a scale by hand is a failure after all if the step takes it into the weights."""
    if is_dynamo_compiling() or (report := latest_step().report_overflow) is None:
        return
    may_skip = not type(optimiser).__module__.startswith("torch.optim.") or hasattr(optimiser, "found_inf")
    with faults.contained("judge the gradients"):
        if not may_skip and screen.read_gradients(parameters_of(optimiser))[1] is not None:
            latest_step().report_overflow = None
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


compat.hide_from_dynamo(before_step, callees_too=True)
