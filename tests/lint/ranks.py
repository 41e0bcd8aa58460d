"""Two gloo ranks that train one DDP model in each of a few ways. Each way's reports go to a folder of its own."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import fxdebug
from fxdebug.checking import job_lifecycle
from fxdebug.job.job import Job
from fxdebug.safety import faults
from tests.lint.jobs import Net, batch, train
from tests.support import program

WAYS = ("healthy", "bypassed", "same batches", "full batch", "averaged by hand", "softmax", "never synced")


def job(way, rank):
    ddp = DistributedDataParallel(type(way.title().replace(" ", ""), (Net,), {})())
    torch.manual_seed(0 if way in ("same batches", "full batch") else rank)
    whole = batch()

    def loss(ddp):
        x, y = whole if way == "full batch" else batch()
        scores = ddp.module(x) if way in ("bypassed", "averaged by hand") else ddp(x)
        return F.cross_entropy(scores.softmax(1) if way == "softmax" else scores, y)

    optimiser = torch.optim.Adam(ddp.parameters())
    if way == "averaged by hand":
        optimiser.register_step_pre_hook(lambda *_: [dist.all_reduce(w.grad) for w in ddp.parameters()] and None)
    with ddp.no_sync() if way == "never synced" else contextlib.nullcontext():
        train(ddp, optimiser, loss, steps=12)


def main(rank, folder):
    faults.strict = True
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    fxdebug.set_debug(False)
    for way in WAYS:
        Job.current = job_lifecycle.new_job()
        with program(out_dir=os.path.join(folder, way)):
            job(way, rank)
        Job.current.end()
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
