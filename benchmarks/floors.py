"""The least that a healthy step can cost: one straight path that reads and keeps what a report would need.

It decides nothing and builds no record. It has no history, journal or samples, knows of no other thread, mode or rank,
and could not turn what it keeps into a report.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from fxdebug import compat
from fxdebug.capture import stacks
from fxdebug.capture.backward.formulas import STAY_FINITE
from fxdebug.capture.backward.hooks import root_nodes, walk
from fxdebug.capture.recorder import SCOPE_CODE
from fxdebug.capture.snapshot import Contents
from fxdebug.tensors import screen
from fxdebug.tensors.containers import outputs_of

_WEIGHTS_EVERY = 16  # steps


class _Guard:
    """Keeps each call's starting point, and screens its output and its weights' gradients."""

    _is_inside = False
    _steps = 0

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._weights = [weight for model in models for weight in model.parameters()]
        self._call_module, self._run_engine = getattr(*compat.MODULE_CALL), getattr(*compat.ENGINE_CALL)
        self.kept: list[Any] = []
        self._outputs: set[Any] = set()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return self._call_module(module, *args, **kwargs)
            return self.call(module, args, kwargs)

        with (
            mock.patch.object(*compat.MODULE_CALL, call),
            mock.patch.object(*compat.ENGINE_CALL, self.backward),
            register_optimizer_step_pre_hook(self.before_step),
            register_optimizer_step_post_hook(self.after_step),
        ):
            yield

    def call(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # no backward pass can follow
            self.kept.clear()
        modules, custom, buffers, weights = compat.survey(model)
        self.kept += args, torch.default_generator.clone_state(), *compat.versions(weights), *map(torch.clone, buffers)
        self.kept += compat.hook_tables_in_use(modules, weights)
        if custom:
            self.kept.append(contents := Contents(is_routine=True))
            contents.add(kwargs)
            for module in custom:
                contents.add_module(module)
        self.kept += [screen.read_simple(x)[1] for x in args if x.is_floating_point()]
        self._is_inside = True
        result = self._call_module(model, *args, **kwargs)
        self._is_inside = False
        for tensor in outputs_of(result):
            screen.is_fresh_result_surely_finite(tensor)
            if tensor.grad_fn is not None:
                self._outputs.add(tensor.grad_fn)
        return result

    def backward(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        self.watch(walk(root_nodes(roots), self._outputs.__contains__))
        result = self._run_engine(roots, *args, **kwargs)
        self._read([weight.grad for weight in self._weights if weight.grad is not None])
        self._outputs.clear()
        return result

    def watch(self, nodes: dict[Any, int]) -> None:
        for node in nodes.keys() & self._outputs:
            node.register_prehook(self.kept.append)

    def before_step(self, *unused: Any) -> None:
        self.kept.clear()

    def after_step(self, *unused: Any) -> None:
        self._steps += 1
        if self._steps % _WEIGHTS_EVERY == 0:
            compat.call_unobserved(self._read, self._weights)

    def _read(self, tensors: Sequence[Tensor]) -> None:
        self.kept += map(Tensor.item, compat.each_norm(tensors))


class _Program(_Guard, TorchFunctionMode):
    """Also holds each op between the calls with its lines, and screens its results and gradients. Any may fail."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__(models)
        self._unscreened: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if type(result) is Tensor:
            self.kept += func, result, stacks.walk_flat(sys._getframe(1), SCOPE_CODE), *args
            if result.dtype is torch.float32 and torch.is_grad_enabled():
                self._unscreened.append(result)
        return result

    def call(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        compat.pop_mode()
        self.kept.append(stacks.walk_flat(sys._getframe(1), SCOPE_CODE))
        result = super().call(model, args, kwargs)
        compat.push_mode(self)
        return result

    def watch(self, nodes: dict[Any, int]) -> None:
        super().watch(nodes)
        if self._unscreened:
            compat.call_unobserved(compat.flatten_together, self._unscreened).max().item()
            self._unscreened.clear()
        for node in nodes.keys() - self._outputs:
            if type(node).__name__ not in STAY_FINITE:
                node.register_hook(_screen)

    def before_step(self, *unused: Any) -> None:
        compat.pop_mode()
        super().before_step()

    def after_step(self, *unused: Any) -> None:
        super().after_step()
        compat.push_mode(self)


def _screen(produced: Sequence[Tensor | None], incoming: Any) -> None:
    screen.are_gradients_surely_finite(produced)


def of_a_guard(models: Sequence[nn.Module]) -> contextlib.AbstractContextManager[None]:
    return _Guard(models).installed()


@contextlib.contextmanager
def of_a_program(models: Sequence[nn.Module]) -> Iterator[None]:
    program, zero_grad = _Program(models), torch.optim.Optimizer.zero_grad

    def zero_grad_unseen(optimiser: torch.optim.Optimizer) -> None:
        with compat.no_torch_function():
            zero_grad(optimiser)

    with program.installed(), mock.patch.object(torch.optim.Optimizer, "zero_grad", zero_grad_unseen), program:
        yield
