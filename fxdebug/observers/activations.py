"""Noting how much each module's activations take, for when memory runs out at a call that wasn't recorded."""

import math

import torch
from torch import nn

from fxdebug import compat
from fxdebug.job.job import Job
from fxdebug.job.model import CheckedModel
from fxdebug.job.observer import Observer, ReturnedCall
from fxdebug.memory.shortage import activations_in
from fxdebug.safety.weak import WeakTable


class Activations(Observer):
    def __init__(self) -> None:
        self._measured_at: WeakTable[nn.Module, object] = WeakTable()

    def call_ended(self, call: ReturnedCall) -> None:
        """Measure a model's first call in training, and again once the job has had a larger batch."""
        log = Job.current.memory
        batch = [log.training.largest]
        if call.model is None or not torch.is_grad_enabled():
            return
        is_new = self._measured_at.get(call.model) != batch
        if not (is_new or call.check.plan.reads_at_once):  # as a call with larger inputs than any before does
            return
        sizes = activations_in(call.tape.ops[call.first_op :])
        if call.check.plan.is_automatic:
            _widen_graph_size(call.check.model, call.model, sizes.total())
        if is_new:
            self._measured_at[call.model] = batch
            for site, size in sizes.items():
                if (module := site.ref()) is not None:
                    log.activations[module] = size


def _widen_graph_size(model: CheckedModel, module: nn.Module, activations: int) -> None:
    with compat.no_torch_function():
        weights = (weight for weight in module.parameters() if not nn.parameter.is_lazy(weight))
        size = activations + sum(weight.numel() * weight.itemsize for weight in weights)
    model.graph_size = size if math.isinf(model.graph_size) else max(size, model.graph_size)
