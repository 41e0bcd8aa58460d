"""A traced run that leaves no mark and tells nobody: the core of `record` and of guard mode's replay."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.blame import exception as raised
from fxdebug.blame import output as escape
from fxdebug.blame.blame import Blame, error_text
from fxdebug.capture.backward.hooks import root_nodes, walk
from fxdebug.capture.restoring import CarefulRecorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.values import Values
from fxdebug.checking import trace_mode
from fxdebug.checking.ledger import Invocation
from fxdebug.tensors.containers import replace

# From a call's result, the tensors to differentiate and the gradient that each starts with.
Seeds = Callable[[Any], Sequence[tuple[Tensor, Tensor]]]


class Rehearsal:
    """Run it inside `preserved.restoring()`."""

    def __init__(self, invocation: Invocation, preserved: Preserved, *, saves_calls: bool = False) -> None:
        self.invocation = _cut_loose(invocation)
        self.preserved = preserved
        self.tape = trace_mode.open_tape(self.invocation)
        self.recorder = CarefulRecorder(self.tape, Values(self.tape, saves_calls=saves_calls), preserved)
        if invocation.root is not None:
            preserved.module(invocation.root)

    def run(self, seeds: Seeds | None) -> Blame | None:
        """The first failure: of the forward pass or, with seeds, of the backward."""
        invocation, recorder = self.invocation, self.recorder
        trace_mode.add_inputs(recorder.values, invocation)
        try:
            with recorder.recording():
                result = recorder.run(invocation.call, invocation.module, invocation.args, invocation.kwargs)
        except Exception as error:  # the model's own, which is what a rehearsal is for
            if not raised.is_failure(error):
                raise
            return trace_mode.blame_for(recorder, error)
        earlier: Blame | None = self.tape.backward_blame
        blame = escape.close_output(recorder, result)
        if recorder.has_run_backward and earlier is not None and earlier.kind == "nonfinite":
            return earlier
        if blame is not None or seeds is None:
            return blame
        self.tape.backward_blame = None
        self._differentiate([(t, gradient) for t, gradient in seeds(result) if t.requires_grad])
        return self.tape.backward_blame

    def _differentiate(self, seeds: Sequence[tuple[Tensor, Tensor]]) -> None:
        if not seeds:
            return
        outputs, gradients = zip(*seeds, strict=True)
        nodes = walk(root_nodes(outputs))
        leaves = [node.variable for node in nodes if type(node) is compat.AccumulateGrad]
        # The graph is retained because it may reach into the caller's, through a tensor that the model holds.
        # `grad` runs no accumulation hook, such as DDP's, but a reentrant checkpoint refuses it.
        is_reentrant = any(compat.function_class(node) is torch.utils.checkpoint.CheckpointFunction for node in nodes)
        try:
            if is_reentrant:
                for value in self.tape.outsiders:  # the nested passes may run on another thread
                    if value.is_parameter and (parameter := value.tensor()) is not None:
                        self.preserved.gradient(parameter)
                torch.autograd.backward(outputs, gradients, retain_graph=True)
            elif leaves:
                torch.autograd.grad(outputs, leaves, gradients, retain_graph=True, allow_unused=True)
        except Exception as error:  # the model's own
            unplaced = Blame(self.tape, "exception", "backward", None, error_text(error), type(error).__name__)
            self.tape.backward_blame = self.tape.backward_blame or unplaced


def _cut_loose(invocation: Invocation) -> Invocation:
    """Give inputs that have a history a fresh one, so that the backward stops short of the caller's graph."""
    copies: dict[int, Tensor] = {}

    def fresh(tensor: Tensor) -> Tensor:
        if tensor.is_leaf:
            return tensor
        if id(tensor) not in copies:
            with torch.enable_grad():
                copies[id(tensor)] = _Fresh.apply(tensor.detach().requires_grad_())
        return copies[id(tensor)]

    args, kwargs = replace((invocation.args, invocation.kwargs), Tensor, fresh)
    return dataclasses.replace(invocation, args=args, kwargs=kwargs)


class _Fresh(torch.autograd.Function):
    """The same memory and strides, as a tensor that is neither a leaf nor a view and so may be written."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
