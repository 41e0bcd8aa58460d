import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fxdebug
from tests.support import Net, assert_identical, red

X = torch.ones(3, 4)


class Router(nn.Module):
    def __init__(self, threads):
        super().__init__()
        self.branches = nn.ModuleList(Net() for _ in range(threads))
        self.together = threading.Barrier(threads)

    def forward(self, x, branch, fault):
        hidden = self.branches[branch].fc1(x)
        self.together.wait(60)  # every thread is in the middle of a call
        if fault == "forward":
            hidden = hidden[:, 1:]
        output = self.branches[branch].fc2(hidden)
        return (output * 0).sqrt() if fault == "backward" else output


def test_each_threads_failure_gets_its_own_report(reports):
    model = fxdebug.checked(Router(4))

    def step(branch, fault):
        try:
            model(X.repeat(branch + 1, 1), branch, fault).sum().backward()
        except (RuntimeError, fxdebug.NonFiniteError) as error:
            return fxdebug.load(error.__notes__[0].removeprefix("fxdebug: see ").replace(".svg", ".json"))

    with ThreadPoolExecutor(4) as pool:
        first, healthy, third, fourth = pool.map(step, range(4), ["forward", None, "backward", "forward"])
    assert healthy is None
    assert (red(first).module, red(fourth).module) == ("branches.0.fc2", "branches.3.fc2")
    assert (red(third).function, red(third).outputs[0].shape) == ("sqrt", (9, 2))
    assert len(list(reports.glob("*.json"))) == 3


class Embedded(Dataset):
    """Runs a checked model in the worker, and hands out a NaN on purpose."""

    def __init__(self):
        self.model = fxdebug.checked(Net().requires_grad_(False))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.model(X * index), (X - 9).log()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_workers_forked_inside_a_watch_block_are_unharmed(reports):
    data = Embedded()
    with fxdebug.watch():
        batches = list(DataLoader(data, num_workers=2, multiprocessing_context="fork"))
    assert_identical(batches, list(DataLoader(data)))
    assert not reports.exists()
