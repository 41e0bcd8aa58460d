"""The processes that a program starts under `fxdebug run`."""

import sys

import pytest

from fxdebug.commands import checking
from tests.support import line_of, loaded, red

SPAWNING = """
import os, sys, torch
import torch.distributed as dist
from torch import nn

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        nn.Tanh()(torch.tensor(torch.nan)).item()  # a loader's worker isn't checked
        return torch.full((4,), index / 4)

def work(rank, folder, shifts):
    stdout = os.dup(1)
    os.dup2(2, 1)  # on torch 2.9 gloo announces each rank on stdout, in any order
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    os.dup2(stdout, 1)
    for shift in shifts:
        train(rank, float(shift))
    dist.destroy_process_group()

def train(rank, shift):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    batches = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")
    for step, x in enumerate(batches, 1):
        loss = (model(x + rank).square() + (shift if (rank, step) == (1, 3) else 1)).sqrt().sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    if rank == 0:
        print(model.module.weight.tolist(), flush=True)

if __name__ == "__main__":
    start_method, folder, *shifts = sys.argv[1:]
    if start_method == "fork":
        import torch._dynamo  # once for both ranks
    torch.multiprocessing.start_processes(work, (folder, shifts), 2, start_method=start_method)
"""

FORKING = """
import torch

def work(rank):
    torch.ones(2) @ torch.ones(3)

torch.multiprocessing.start_processes(work, start_method="fork")
"""


def test_two_spawned_ranks_are_checked_and_neither_hangs(python, tmp_path, reports):
    (tmp_path / "train.py").write_text(SPAWNING)
    (tmp_path / "plain").mkdir()
    plain = python("train.py", "fork", tmp_path / "plain", "2")
    outcome = python("-m", "fxdebug", "run", "train.py", "spawn", tmp_path, "2", "-99")
    assert (outcome.status, outcome.out) == (0, f"{plain.out}[[nan, nan, nan, nan]]\n")
    by_rank = sorted(loaded(reports), key=lambda report: report.rank)  # the healthy run left none
    assert [(report.training_step, report.failure.received) for report in by_rank] == [(3, True), (3, False)]
    assert red(by_rank[1]).function == "sqrt"
    assert "this job had 1 report on rank 1" in outcome.err


def test_a_forked_workers_exception_gets_the_report_and_its_parents_none(python, tmp_path, reports):
    (tmp_path / "train.py").write_text(FORKING)
    assert python("-m", "fxdebug", "run", "train.py").status == 1
    assert [line_of(red(report)) for report in loaded(reports)] == ["torch.ones(2) @ torch.ones(3)"]


@pytest.mark.parametrize(
    ("command", "environment", "expected"),
    [
        ("train.py --lr 1", {"LOCAL_RANK": "1"}, "-m fxdebug run --verbose --stall-after=9 train.py --lr 1"),
        ("-u -m app", {"LOCAL_RANK": "1"}, "-u -m fxdebug run --verbose --stall-after=9 -m app"),
        ("train.py", {}, "train.py"),
        ("-c pass", {"LOCAL_RANK": "1"}, "-c pass"),
        ("-m fxdebug run train.py", {"LOCAL_RANK": "1"}, "-m fxdebug run train.py"),
    ],
)
def test_only_a_launched_rank_is_put_under_run(command, environment, expected):
    launched = []
    launch = checking._launching_checked(
        lambda _, args, env: launched.append(args), checking.Settings({"verbose": True}, "train", 9)
    )
    launch(None, [sys.executable, *command.split()], env=environment)
    assert launched == [[sys.executable, *expected.split()]]
