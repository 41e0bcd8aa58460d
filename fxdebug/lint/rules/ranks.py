"""The ranks of one DDP model hold different weights, or get the same batches.

The first two ranks each leave a note in the process group's store. Whichever comes second compares them, so none waits.
"""

import gc
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fxdebug import compat, compat_distributed
from fxdebug.calls import ranks
from fxdebug.calls.invocation import name_of
from fxdebug.capture.specs import Spec
from fxdebug.capture.tape import Op, RawStack, Tape
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, at
from fxdebug.lint.rules.data import checksums_of
from fxdebug.lint.steps import InspectedStep
from fxdebug.safety.interrupts import suppress

_COMPARED_AFTER = 8  # inspected steps
_WEIGHTS, _ELEMENTS = 8, 64  # that are compared


@dataclass
class _Seen:
    batches: list[list[list[int]]] = field(default_factory=list)  # the checksums of each of the first steps
    wording: str = ""  # of what the comparison has shown
    names: dict[str, object] = field(default_factory=dict)


def ranks_apart(step: InspectedStep, training: Training) -> Iterator[Finding]:
    if step.update is None or not ranks.has_peers():
        return
    seen = training.memory.setdefault("ranks", _Seen())
    if len(seen.batches) < _COMPARED_AFTER:
        seen.batches.append(checksums_of(step))
        if len(seen.batches) == _COMPARED_AFTER:
            _compare(step, training, seen)
    if seen.wording:
        tape = step.shown.tape
        call = _first_call(tape) or step.shown.stack
        node = Op(Spec("DistributedDataParallel", "DistributedDataParallel"), tape.root, call)
        finding = Finding(seen.wording, node, call, seen.names | {"where": at(call)}, times=1, is_of_this_rank=True)
        if seen.wording == "ranks-same-batches" and _is_read_in_order(step):
            finding.symptom = symptoms.is_flat_or_long
        yield finding


def _is_read_in_order(step: InspectedStep) -> bool:
    """Whether the batch is from a DataLoader that doesn't shuffle, as in a smoke test, where it does no harm."""
    loaded = [value.samples for value in step.shown.tape.outsiders if value.samples is not None]
    return bool(loaded) and not any(samples.are_shuffled for samples in loaded)


def _compare(step: InspectedStep, training: Training, seen: _Seen) -> None:
    called = [compat.compiled_original(model) or model for model in step.models]
    ddp = _ddp_around(step, called)
    if ddp is None or ddp.process_group.size() < 2 or (rank := dist.get_rank(ddp.process_group)) > 1:
        return
    reduced = set(map(id, compat_distributed.reduced_parameters(ddp)))
    samples = [step.weights[weight].sample for weight in step.held if id(weight) in reduced][:_WEIGHTS]
    numbers = [number for sample in samples if sample is not None for number in sample[:_ELEMENTS].tolist()]
    seen.names = {"model": name_of(ddp.module), "ranks": ddp.process_group.size(), "compared": _COMPARED_AFTER}
    group = dist.get_global_rank(ddp.process_group, 0)
    key = f"fxdebug/mistakes/{group}/{name_of(ddp.module)}/{training.first_pass}"
    other = _exchange(key, rank, {"batches": seen.batches, "weights": numbers})
    if other is None or len(other["weights"]) != len(numbers):
        return
    are_apart = not np.allclose(numbers, other["weights"], rtol=1e-6, atol=0, equal_nan=True)
    if are_apart and not step.passes[-1].check.syncs_gradients:
        seen.wording = "ddp-never-synced"
    elif are_apart and ddp not in called:
        seen.wording = "ddp-bypassed"
    elif other["batches"] == seen.batches and any(batch != seen.batches[0] for batch in seen.batches):
        seen.wording = "ranks-same-batches"


def _ddp_around(step: InspectedStep, called: list[Any]) -> DistributedDataParallel | None:
    """The DDP that holds the step's weights. To find one that wasn't called takes a search of the whole heap."""
    held = set(map(id, step.held))
    wrappers = [model for model in called if isinstance(model, DistributedDataParallel)]
    for item in wrappers or gc.get_referrers(DistributedDataParallel):
        is_built = issubclass(type(item), DistributedDataParallel) and hasattr(item, "reducer")
        if is_built and not held.isdisjoint(map(id, item.parameters())):
            return item
    return None


def _exchange(key: str, rank: int, own: dict[str, Any]) -> dict[str, Any] | None:
    """Leave this rank's note. Returns the other's if this one came second."""
    with suppress(RuntimeError):  # the rank that keeps the store may have ended
        store = compat_distributed.default_store()
        store.set(f"{key}/{rank}", json.dumps(own))
        if store.add(key, 1) == 2 and store.check([f"{key}/{1 - rank}"]):
            return json.loads(store.get(f"{key}/{1 - rank}"))
    return None


def _first_call(tape: Tape) -> RawStack:
    """The stack of the first call of a model."""
    calls = (scope for scope in tape.scopes if scope.parent is tape.root and scope.site and scope.site.tree.has_weights)
    return next((scope.stack for scope in calls), [])
