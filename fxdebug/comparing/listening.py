"""Showing each of a run's tensors to a listener as it comes. The listener may put other values in its place."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture import specs
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.tape import OUTSIDE, Op, RawStack, Value
from fxdebug.comparing.results import data_of
from fxdebug.comparing.widening import Widening
from fxdebug.safety import faults

_LEFTOVER = 0.75  # in uninitialised memory: the same on both sides, and wrong for code that reads it
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)


class Listener(abc.ABC):
    """Is shown a run's tensors. They are detached, live only for the call, and may be on any device."""

    @abc.abstractmethod
    def on_outsider(self, value: Value, data: Tensor, user: Op) -> None:
        """Take an input, a weight or a constant, before its first use."""

    @abc.abstractmethod
    def on_result(self, value: Value, data: Tensor, op: Op) -> Tensor | None:
        """Take an op's result, and return the values that the run is to go on with, if they are others."""

    @abc.abstractmethod
    def on_gradient(self, value: Value, gradient: Tensor) -> None: ...


class ShowingRecorder(RestoringRecorder):
    """Shows each tensor to the listener. Given a list for its hooks, it shows the gradients too."""

    first_iterations = 64  # since a difference raises no flag that would have a later one recorded

    def __init__(
        self, listener: Listener, hooks: list[Any] | None, widening: Widening | None, preserved: Preserved
    ) -> None:
        super().__init__(preserved)
        self._listener, self._hooks, self._widening = listener, hooks, widening
        self._shown: set[Value] = set()
        self.on_op = lambda _, op: self.show(op.outputs, op)

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: RawStack) -> Op | None:
        op = super().begin(spec, args, kwargs, stack)
        if op is not None:
            self.show(op.inputs, op)
        return op

    def show(self, values: Sequence[Value], op: Op) -> None:
        """Show those of an op's operands or results that are new."""
        for value in values:
            if value in self._shown or isinstance(value.ref(), _LAZY):
                continue
            self._shown.add(value)
            with compat.unobserved(), torch.autocast("cpu", enabled=False):
                tensor = value.tensor()
                if tensor is None or (data := self._data_of(value, tensor)) is None:
                    continue
                if value.op == OUTSIDE:
                    self._listener.on_outsider(value, data, op)
                else:  # a result, or an operand that was written through a view
                    self._show_result(value, tensor, data)
                if self._hooks is not None and tensor.requires_grad:
                    self._hooks.append(tensor.register_hook(functools.partial(self._show_gradient, value)))

    def _data_of(self, value: Value, tensor: Tensor) -> Tensor | None:
        if self._widening is None:
            return data_of(tensor)
        return data_of(self._widening.rounded(tensor) if value.op == OUTSIDE else self._widening.stand_in(tensor))

    def _show_result(self, value: Value, tensor: Tensor, data: Tensor) -> None:
        op = self.tape.ops[value.op]
        if op.spec.role == "empty":
            data.data.fill_(_LEFTOVER if value.is_inexact else 0)
        if (others := self._listener.on_result(value, data, op)) is None:
            return
        operands = (operand for operand in map(Value.tensor, op.inputs) if operand is not None)
        if op.spec.hides_kernels or any(compat.shares_memory(tensor, operand) for operand in operands):
            self.preserved.may_write(tensor)  # it may be memory of the user's
        data.data.copy_(others)  # `data` counts no write, which autograd would refuse

    def _show_gradient(self, value: Value, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        with faults.contained("compare a gradient"), compat.unobserved():
            data = data_of(gradient.to_dense() if gradient.is_sparse else gradient)
            if data is not None:
                self._listener.on_gradient(value, data)
