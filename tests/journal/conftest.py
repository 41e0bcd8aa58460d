import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from fxdebug import cli
from tests.support import loaded

JOB = """\
import ctypes, os, pathlib, queue, signal, threading, time
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
torch.manual_seed(0)
class Data(Dataset):
    def __len__(self): return 240
    def __getitem__(self, index):
        x = torch.randn(16)
{sample}
        return x
model = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1))
{setup}
optimiser = torch.optim.SGD(model.parameters(), 0.05)
for step, x in enumerate({loader}, 1):
{each}
    loss = (model(x) - x[:, :1]).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
{after}
"""
RANKS = """\
import datetime, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), datetime.timedelta(seconds={timeout}), size, rank)
model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(rank)
"""


@pytest.fixture(scope="module")
def zygote():
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, str(Path(__file__).with_name("zygote.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, text=True) as process:
        yield process


class Jobs:
    """Writes a training script, and runs it in processes of its own."""

    def __init__(self, zygote, folder, capsys):
        self._zygote, self._capsys, self._names = zygote, capsys, []
        self.folder, self.out = folder, folder / "out"

    def start(self, sample="", setup="", each="", after="", loader="", workers=0, ranks=0, timeout=120, options=()):
        """Returns the names of its processes."""
        parts = {"sample": textwrap.indent(sample, " " * 8), "each": textwrap.indent(each, " " * 4)}
        setup = (RANKS.format(timeout=timeout) if ranks else "") + setup
        loader = loader or f"DataLoader(Data(), 8, num_workers={workers})"
        (self.folder / "job.py").write_text(JOB.format(setup=setup, after=after, loader=loader, **parts))
        names = [f"process{len(self._names) + rank}" for rank in range(ranks or 1)]
        for rank, name in enumerate(names):
            environment = {"RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks else {}
            arguments = ["run", "--out-dir", "out", "--stall-after", "1", *options, "job.py"]
            print(json.dumps([str(self.folder), name, environment, arguments]), file=self._zygote.stdin, flush=True)
        self._names += names
        return names

    def run(self, **job):
        """The exit status of each process."""
        return [self.status_of(name) for name in self.start(**job)]

    def status_of(self, name):
        return self._number(f"{name}.status")

    def send(self, name, number):
        os.kill(self._number(f"{name}.pid"), number)

    def is_running(self, name):
        return not (self.folder / f"{name}.status").exists()

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.log
            time.sleep(0.02)

    def report(self):
        """The one report, once it is saved."""
        self.wait_for(lambda: "  saved " in self.log)
        (report,) = loaded(self.out)
        return report

    def shown(self):
        cli.main(["show", str(self.out)])
        return self._capsys.readouterr().out

    @property
    def log(self):
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def left_nothing(self):
        return "fxdebug" not in self.log and not self.out.exists()

    @property
    def here(self):
        """The script's line that is marked."""
        lines = (self.folder / "job.py").read_text().splitlines()
        return next(f"job.py:{number}" for number, line in enumerate(lines, 1) if line.endswith("# here"))

    def stop(self):
        for name in filter(self.is_running, self._names):
            with contextlib.suppress(ProcessLookupError):
                self.send(name, signal.SIGKILL)

    def _number(self, file):
        self.wait_for((self.folder / file).exists)
        return int((self.folder / file).read_text())


@pytest.fixture
def jobs(zygote, tmp_path, capsys):
    jobs = Jobs(zygote, tmp_path, capsys)
    yield jobs
    jobs.stop()
