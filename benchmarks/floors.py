"""The least that a healthy step can cost: bare hooks that read and keep what a report would need, and act on none."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from fxdebug import compat
from fxdebug.tensors.containers import outputs_of


@contextlib.contextmanager
def of_a_guard(models: Sequence[nn.Module]) -> Iterator[None]:
    """Only what a guarded step has to read and to keep for a replay, with nothing that acts on it."""
    weights, kept = [weight for model in models for weight in model.parameters()], dict[str, Any]()

    def before_call(model: nn.Module, args: Any) -> None:
        kept["start"] = torch.default_generator.clone_state(), compat.versions(compat.survey(model)[-1])
        kept["input"] = [end.item() for x in args if x.is_floating_point() for end in torch.aminmax(x)]

    def after_call(model: nn.Module, args: Any, result: Any) -> None:
        for tensor in outputs_of(result):
            kept["output"] = tensor.detach().sum().item()
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: kept.update(gradient=gradient))

    def before_step(*unused: Any) -> None:
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        kept["norms"] = [norm.item() for norm in compat.each_norm(gradients)], compat.versions(weights)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_pre_hook(before_step))
        for model in models:
            hooks.enter_context(model.register_forward_pre_hook(before_call))
            hooks.enter_context(model.register_forward_hook(after_call))
        yield


class _BareRecorder(TorchFunctionMode):
    """Holds each op's operands and result until the step ends. It notes no line, and screens nothing."""

    def __init__(self) -> None:
        self.ops: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if type(result) is torch.Tensor:
            self.ops += (func, result, *args)
        return result

    def pause(self, *unused: Any) -> None:
        if compat.is_top_mode(self):
            compat.pop_mode()
        if not torch.is_grad_enabled():  # no backward pass can follow
            self.ops.clear()

    def resume(self, *unused: Any) -> None:
        compat.push_mode(self)

    def end_step(self, *unused: Any) -> None:
        self.pause()
        self.ops.clear()


@contextlib.contextmanager
def of_a_program(models: Sequence[nn.Module]) -> Iterator[None]:
    """A guard's floor, and a recorder that sees the ops between the calls, any of which may be the one that fails."""
    recorder = _BareRecorder()
    with contextlib.ExitStack() as hooks:
        hooks.callback(recorder.pause)
        hooks.enter_context(register_optimizer_step_pre_hook(recorder.end_step))
        hooks.enter_context(of_a_guard(models))
        for model in models:
            hooks.enter_context(model.register_forward_pre_hook(recorder.pause, prepend=True))
            hooks.enter_context(model.register_forward_hook(recorder.resume))
        yield
