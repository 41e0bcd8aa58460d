"""The kernel launches and host syncs that checking adds to a healthy step, counted on the stand-in accelerator."""

from collections.abc import Iterator, Sequence

import torch

from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS
from benchmarks.fresh import in_fresh_processes

_FIRST_STEPS, _STEPS = 40, 100
_LOSS_DEVICES = {"Llama, 8 layers": "sim", "The same, with the loss on the CPU": "cpu"}


def _count(contestant: str, loss_device: str) -> dict[str, int]:
    from tests import sim_device  # it becomes torch's accelerator for good, so only this process may import it

    torch.manual_seed(0)
    model, ids = workloads.llama(32, 100).to("sim"), torch.randint(100, (2, 16)).to("sim")
    workload = workloads.training(model, lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.to(loss_device))
    with CONTESTANTS[contestant](workload.models):
        for _ in range(_FIRST_STEPS):
            workload.step()
        with sim_device.counted() as counts:
            for _ in range(_STEPS):
                workload.step()
    return counts


def _count_rows(contestant: str) -> list[dict[str, int]]:
    return [_count(contestant, device) for device in _LOSS_DEVICES.values()]


def _excess(counts: dict[str, int], plain: dict[str, int]) -> str:
    return f"{counts['launches'] / plain['launches']:.3f}; {(counts['syncs'] - plain['syncs']) / _STEPS:.2f}"


def table() -> Iterator[Sequence[str]]:
    contestants = ("plain", "default", "trace", "run")
    yield ["On the stand-in: launches / plain; extra syncs a step", *contestants]
    for title, plain, *others in zip(_LOSS_DEVICES, *in_fresh_processes(_count_rows, contestants), strict=True):
        own = f"{plain['launches'] / _STEPS:,.0f}; {plain['syncs'] / _STEPS:.0f}"
        yield [title, own, *(_excess(counts, plain) for counts in others)]
