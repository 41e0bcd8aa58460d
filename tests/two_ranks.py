"""Running a module's `main(folder)` on two gloo ranks over loopback. They are forks, so torch is imported only once."""

import datetime
import gc
import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from fxdebug.render import save
from fxdebug.safety import faults


def run_on_two_ranks(module, folder):
    command = [sys.executable, "-m", __name__, module.__name__, str(folder)]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr.decode()[-6000:]
    return folder


def _be_rank(rank, main, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank)
    main(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    faults.strict = True
    save.svg_of = lambda views: "<svg/>"  # as `without_pictures` does
    main = importlib.import_module(sys.argv[1]).main
    importlib.import_module("torch._dynamo")  # which every optimiser imports
    gc.freeze()  # as `small_heap` does
    torch.multiprocessing.start_processes(_be_rank, (main, Path(sys.argv[2])), 2, start_method="fork")
