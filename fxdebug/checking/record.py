"""`record`: one run of a model, healthy or not, as a report."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat, compat_fx
from fxdebug.calls.dry_run import dry_run
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.capture import stacks
from fxdebug.capture.context import unrecorded
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.checking import patches
from fxdebug.report import Report
from fxdebug.reporting.describe import report_outside_a_job
from fxdebug.tensors.containers import outputs_of, replace


def record(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
) -> Report:
    """Run the model once and return the report. A failure is in the report, not raised, and no file is saved.

    `backward=True` differentiates the output's `loss` where it has one, else the sum of its floating
    tensors. Buffers, gradients and the random stream are left as they were.
    """
    if isinstance(model, torch.export.ExportedProgram):
        # Its input guards would be red for any input of another size, so let the layer that can't take it fail.
        unguarded = record(compat_fx.unguarded_module(model), args, kwargs, backward)
        return unguarded if unguarded.failure else record(model.module(), args, kwargs, backward)
    invocation = invocation_of(model, args, kwargs)
    with patches.installed(), dry_run(invocation, RestoringRecorder) as run:
        with compat.grad_mode(has_grad=True, is_inference=False) if backward else contextlib.nullcontext():
            blame = run.find_failure(_seeds if backward else None)
        gradients = run.gradients if blame is None else blame.gradients
        with unrecorded():
            return report_outside_a_job(run.recorder.tape, name_of(invocation.root or model), blame, gradients)


def invocation_of(model: Any, args: Any, kwargs: Any) -> Invocation:
    """Check a model and its arguments, given as `torch.export` takes them."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not callable(model) or isinstance(model, type):
        kind = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"expected a module or a function, not {kind}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of positional inputs, such as (x,), not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of keyword inputs, not {type(kwargs).__name__}")
    caller = stacks.nearest_user_frame(sys._getframe())
    if isinstance(model, nn.Module):
        model = compat.compiled_original(model) or model
        return Invocation(patches.call_module_natively, model, tuple(args), dict(kwargs or {}), caller)
    bound = getattr(model, "__self__", None)
    owner = bound if isinstance(bound, nn.Module) else None
    return Invocation(model, None, tuple(args), dict(kwargs or {}), caller, owner)


def with_gradients(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same inputs, of which the floating ones take a gradient. This is for a model with no weights."""

    def differentiable(tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        with torch.enable_grad():
            return tensor.detach().requires_grad_().clone()  # a leaf would refuse the model's in-place ops

    return replace(args, Tensor, differentiable), replace(kwargs, Tensor, differentiable)


def _seeds(result: Any) -> list[tuple[Tensor, Tensor]]:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    tensors = outputs_of(loss if isinstance(loss, Tensor) else result)
    return [(tensor, torch.ones_like(tensor)) for tensor in tensors if tensor.requires_grad]
