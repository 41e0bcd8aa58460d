"""Two gloo ranks that train one model in each of a few ways. Each way's reports go to a folder of its own."""

import contextlib
import itertools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import fxdebug
from fxdebug.checking import job_lifecycle
from fxdebug.job.job import Job
from tests.lint.jobs import Net, batch, train
from tests.support import program

WAYS = ("healthy", "bypassed", "same batches", "full batch", "in order", "averaged by hand", "softmax", "never synced")
SHARDINGS = ("fully_shard", "flat weights", "own weights")


def job(way, rank):
    ddp = DistributedDataParallel(type(way.title().replace(" ", ""), (Net,), {})())
    torch.manual_seed(0 if way in ("same batches", "full batch", "in order") else rank)
    whole = batch()
    batches = {"full batch": itertools.repeat(whole), "in order": iter(DataLoader(TensorDataset(*batch(400)), 32))}

    def loss(ddp):
        x, y = next(batches[way]) if way in batches else batch()
        scores = ddp.module(x) if way in ("bypassed", "averaged by hand") else ddp(x)
        return F.cross_entropy(scores.softmax(1) if way == "softmax" else scores, y)

    optimiser = torch.optim.Adam(ddp.parameters())
    if way == "averaged by hand":
        optimiser.register_step_pre_hook(lambda *_: [dist.all_reduce(w.grad) for w in ddp.parameters()] and None)
    with ddp.no_sync() if way == "never synced" else contextlib.nullcontext():
        train(ddp, optimiser, loss, steps=12)


def sharded(way, rank):
    """FSDP frees the weights that a pass has used, and its older form keeps stale views of them in the layers."""
    model = Net()
    if way == "fully_shard":
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model.body, mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=way == "own weights")
    torch.manual_seed(rank)
    train(model, steps=12)


def main(folder):
    fxdebug.set_debug(False)
    for way in (*WAYS, *SHARDINGS):
        Job.current = job_lifecycle.new_job()
        with program(out_dir=os.path.join(folder, way)):
            (job if way in WAYS else sharded)(way, dist.get_rank())
        Job.current.end()
        dist.barrier()
