"""The kernel launches and host syncs that checking adds to a healthy step, counted on the stand-in accelerator."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS
from benchmarks.fresh import in_fresh_processes

_FIRST_STEPS, _STEPS = 40, 193  # one period of the samples, so that they have their true share
_LOSS_DEVICES = {"Llama, 8 layers": "sim", "The same, with the loss on the CPU": "cpu"}


def _count(contestant: str, loss_device: str) -> list[dict[str, int]]:
    """The counts of each step."""
    from tests import sim_device  # it becomes torch's accelerator for good, so only this process may import it

    torch.manual_seed(0)
    model, ids = workloads.llama(32, 100).to("sim"), torch.randint(100, (2, 16)).to("sim")
    workload = workloads.training(model, lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.to(loss_device))
    steps = []
    with CONTESTANTS[contestant](workload.models):
        for _ in range(_FIRST_STEPS + _STEPS if contestant != "plain" else 2):
            with sim_device.counted() as counts:
                workload.step()
            steps.append(counts)
    return steps[-1:] if contestant == "plain" else steps[_FIRST_STEPS:]


def _count_rows(contestant: str) -> list[list[dict[str, int]]]:
    return [_count(contestant, device) for device in _LOSS_DEVICES.values()]


def _excess(steps: list[dict[str, int]], plain: dict[str, int], average: Callable[[Iterable[int]], float]) -> str:
    launches, syncs = (average(step[name] for step in steps) for name in ("launches", "syncs"))
    return f"{launches / plain['launches']:.3f}; {syncs - plain['syncs']:.2f}"


def table() -> Iterator[Sequence[str]]:
    contestants = ("plain", "default", "run")
    yield ["On the stand-in: launches / plain; extra syncs a step", *contestants]
    for title, (plain,), *others in zip(_LOSS_DEVICES, *in_fresh_processes(_count_rows, contestants), strict=True):
        own = f"{plain['launches']:,}; {plain['syncs']}"
        for name, average in (("median", statistics.median), ("mean", statistics.fmean)):
            yield [f"{title}, {name}", own, *(_excess(steps, plain, average) for steps in others)]
