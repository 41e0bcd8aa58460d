"""The ranks of one DDP model hold different weights, or get the same batches.

The first two ranks each leave a note in the process group's store. Whichever comes second compares them, so none waits.
"""

import gc
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fxdebug import compat
from fxdebug.calls import ranks
from fxdebug.calls.invocation import name_of
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, at
from fxdebug.lint.rules.data import checksums_of
from fxdebug.lint.steps import InspectedStep
from fxdebug.safety.interrupts import suppress

_COMPARED_AFTER = 8  # inspected steps
_COMPARED = 8  # weights


def ranks_apart(step: InspectedStep, training: Training) -> Iterator[Finding]:
    if "ranks" in training.memory:
        yield from training.memory["ranks"]
        return
    if step.update is None or not ranks.has_peers():
        return
    batches = training.memory.setdefault("batches", [])
    batches.append(checksums_of(step))
    if len(batches) == _COMPARED_AFTER:
        training.memory["ranks"] = list(_compare(step, training, batches))
        yield from training.memory["ranks"]


def _compare(step: InspectedStep, training: Training, batches: list[Any]) -> Iterator[Finding]:
    ddp, is_bypassed = _ddp_of(step)
    if ddp is None or (rank := dist.get_rank(ddp.process_group)) > 1 or ddp.process_group.size() < 2:
        return
    reduced = set(map(id, compat.reduced_parameters(ddp)))
    samples = [step.weights[weight].sample for weight in step.held if id(weight) in reduced][:_COMPARED]
    own = {
        "batches": batches,
        "weights": [number for one in samples if one is not None for number in one[:64].tolist()],
    }
    first = dist.get_global_rank(ddp.process_group, 0)
    other = _exchange(
        f"fxdebug/mistakes/{first}/{name_of(ddp.module)}/{training.first_pass}/{step.optimiser_name}", rank, own
    )
    if other is None or len(other["weights"]) != len(own["weights"]):
        return
    if is_bypassed and not np.allclose(own["weights"], other["weights"], rtol=1e-6, atol=0, equal_nan=True):
        wording = "ddp-bypassed"
    elif other["batches"] == batches and any(one != batches[0] for one in batches):
        wording = "ranks-same-batches"
    else:
        return
    finding = step.found_in_the_update(wording, (), model=name_of(ddp.module), ranks=ddp.process_group.size())
    calls = (op for op in step.shown.tape.ops if op.scope.site is not None and op.scope.site.tree.has_weights)
    outermost = next(([*op.scope.outwards()][-2].stack for op in calls if op.scope.parent is not None), [])
    finding.names |= {"where": at(outermost), "compared": _COMPARED_AFTER}
    finding.times, finding.is_of_this_rank = 1, True
    yield finding


def _ddp_of(step: InspectedStep) -> tuple[DistributedDataParallel | None, bool]:
    """The DDP around the step's weights, and whether the step has called what is inside it without going through it."""
    held = set(map(id, step.held))
    models = [compat.compiled_original(model) or model for model in step.models]
    called = [model for model in models if isinstance(model, DistributedDataParallel)]
    others = [item for item in gc.get_referrers(DistributedDataParallel) if type(item) is DistributedDataParallel]
    for ddp in (*called, *others):
        if hasattr(ddp, "reducer") and not held.isdisjoint(map(id, ddp.parameters())):
            return ddp, ddp not in called and not ranks.has_been_called(ddp)
    return None, False


def _exchange(key: str, rank: int, own: dict[str, Any]) -> dict[str, Any] | None:
    """Leave this rank's note. Returns the other's if this one came second."""
    with suppress(RuntimeError):  # the rank that keeps the store may have ended
        store = compat.default_store()
        store.set(f"{key}/{rank}", json.dumps(own))
        if store.add(key, 1) == 2 and store.check([f"{key}/{1 - rank}"]):
            return json.loads(store.get(f"{key}/{1 - rank}"))
    return None
