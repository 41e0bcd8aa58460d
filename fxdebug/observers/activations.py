"""Noting how much each module's activations take, for when memory runs out at a call that wasn't recorded."""

import torch
from torch import nn

from fxdebug.job.job import Job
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
        if call.model is None or not torch.is_grad_enabled() or self._measured_at.get(call.model) == batch:
            return
        self._measured_at[call.model] = batch
        for site, size in activations_in(call.tape.ops[call.first_op :]).items():
            if (module := site.ref()) is not None:
                log.activations[module] = size
