"""Following `clip_grad_norm_`, which is one node. Its norms follow from a guard's, so it needs no read of its own."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture import context
from fxdebug.capture.context import is_standing_back, thread
from fxdebug.job.job import latest_step
from fxdebug.job.step import Clipping
from fxdebug.safety import faults
from fxdebug.safety.weak import Ref
from fxdebug.tensors import statistics
from fxdebug.tensors.fetching import Later

_EPS = 1e-6  # that torch adds to the norm


def total_norm(original: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the first half off the tape, and work its result out on the host."""

    @functools.wraps(original)
    def measure(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        with context.suspended():
            norm = original(*args, **kwargs)
            if args and type(args[0]) is list and (args[1] if args[1:] else kwargs.get("norm_type", 2)) == 2:
                with faults.contained("note the clipping"), compat.no_torch_function():
                    _note_norm(args[0], norm)
        return norm

    compat.hide_from_dynamo(measure, callees_too=False)
    return measure


def clip_to_norm(original: Callable[..., Any]) -> Callable[..., Any]:
    """Note the norm in the second half. An infinite limit is a way to measure the norm, and no clipping."""

    @functools.wraps(original)
    def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(parameters, max_norm, total_norm, *args, **kwargs)
        with context.suspended():
            note_scaling = None
            with faults.contained("note the clipping"), compat.no_torch_function():
                note_scaling = _note_clipping(parameters, max_norm, total_norm)
            result = original(parameters, max_norm, total_norm, *args, **kwargs)
            if note_scaling is not None:
                with faults.contained("note the clipping"), compat.no_torch_function():
                    note_scaling()
        return result

    compat.hide_from_dynamo(clip, callees_too=False)
    return clip


def _note_norm(gradients: list[Tensor], result: Tensor) -> None:
    step = latest_step()
    norms = None if step.gradients is None or type(result) is not Tensor else step.gradients.recall(gradients)
    if norms is not None and (norm := math.hypot(*norms)) < math.sqrt(torch.finfo(result.dtype).max) / 2:
        step.total_norm = Ref(result), compat.version(result), norm  # too small to have overflowed


def _note_clipping(parameters: Any, max_norm: Any, total_norm: Any) -> Callable[[], None] | None:
    """Returns what brings the guard's norms up to date afterwards, if anything can."""
    if not isinstance(total_norm, Tensor) or thread.preserved is not None or is_standing_back():
        return None
    if (data := compat.plain_data(total_norm)) is None:
        return None
    step, norm = latest_step(), None
    if step.total_norm is not None:
        ref, version, known = step.total_norm
        norm = known if id(ref()) == id(total_norm) and version == compat.version(total_norm) else None
    if math.isfinite(max_norm):
        read = Later(data).first if norm is None else functools.partial(float, norm)
        step.clipping = Clipping(read, data.dtype, float(max_norm), Surroundings().stack())
    if norm is None or step.gradients is None or type(parameters) is not list:
        return None
    gradients = statistics.with_gradients(parameters)[1]
    if step.gradients.recall(gradients) is None:
        return None
    return functools.partial(step.gradients.rescale, gradients, min(abs(float(max_norm)) / (norm + _EPS), 1.0))
