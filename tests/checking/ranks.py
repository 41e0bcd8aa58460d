"""For two ranks: short trainings, each with a fault on rank 1 or with none."""

import contextlib
import functools
import itertools
import json

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fxdebug
from tests.guard import sharded as late_faults
from tests.support import program

STEPS, FAULTY_STEP = 15, 13
SETUPS = ["ddp", "ddp-outside", "ddp-accumulating", "fsdp"]
MODES = ["auto", "trace", "guard"]
SHARDINGS = ["blocks", "blocks in bfloat16", "tensors"]
CASES = list(itertools.product(SETUPS, MODES, ["none", "forward", "backward"]))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, x, shift):
        hidden = self.norm(self.first(x))
        return self.last(hidden + (hidden * 0 + shift).sqrt())


class InputRoot(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x.sqrt())


def wrap(setup, check):
    torch.manual_seed(0)
    model = Model()
    if setup == "fsdp":
        fully_shard(model.first)
        return check(fully_shard(model))
    return check(DistributedDataParallel(model)) if setup == "ddp-outside" else DistributedDataParallel(check(model))


def train(setup, check, fault):
    """The losses, and the step in which NonFiniteError was raised."""
    model, losses = wrap(setup, check), []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for step in range(1, STEPS + 1):
        is_faulty = dist.get_rank() == 1 and step == FAULTY_STEP
        shift = {"forward": -1.0, "backward": 0.0}.get(fault, 1.0) if is_faulty else 1.0
        syncs = setup != "ddp-accumulating" or step % 2 == 0
        try:
            with contextlib.nullcontext() if syncs else model.no_sync():
                loss = model(torch.randn(3, 4), shift).square().mean()
                loss.backward()
        except fxdebug.NonFiniteError:
            return losses, step
        losses.append(loss.item())
        if syncs:
            optimiser.step()
            optimiser.zero_grad()
    return losses, None


def unshared_fault(mode, folder):
    """A bad gradient that no reduction spreads, so that rank 1 would raise alone. Returns the steps done."""
    model = wrap("ddp", lambda _: fxdebug.checked(InputRoot(), mode=mode, out_dir=folder))
    for _ in range(2):
        x = torch.full((3, 4), float(dist.get_rank() == 0), requires_grad=True)
        loss = model(x).sum()
        torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
    return 2


def evaluated(check):
    model = check(wrap("ddp", lambda model: model)).eval()
    with torch.no_grad():
        for shift in shifts():
            dist.all_reduce(model(torch.randn(3, 4), shift))


def reduced_by_hand(check):
    model = check(Model())
    for shift in shifts():
        model(torch.randn(3, 4), shift).sum().backward()
        dist.all_reduce(model.last.bias.grad)


def checked_on_one_rank(check):
    model = wrap("ddp", check if dist.get_rank() == 1 else lambda model: model)
    for shift in shifts():
        model(torch.randn(3, 4), shift).sum().backward()


def replicated_over_one_rank(check):
    alone, _ = dist.new_subgroups(1)
    model = DistributedDataParallel(check(Model()), process_group=alone)
    for shift in shifts():
        model(torch.randn(3, 4), shift).sum().backward()
        dist.barrier()


def weighted_in_float16(check):
    """One rank's weight may pass for a loss scale."""
    model = wrap("ddp", check)
    for shift in shifts():
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(3, 4), shift).float().mean()
        (loss * (0.5 + dist.get_rank())).backward()


def shifts():
    return [-1.0 if (step, dist.get_rank()) == (FAULTY_STEP, 1) else 1.0 for step in range(1, STEPS + 1)]


# In each of these, one rank would raise alone and leave the other waiting.
UNSURE = [evaluated, reduced_by_hand, weighted_in_float16, replicated_over_one_rank, checked_on_one_rank]


def overflow_in_one_shard(folder):
    """A routine overflow on rank 1 alone, in a formula on DTensors."""
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    model = parallelize_module(Block().half(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    model.down.weight.to_local().data.fill_(99.0 if dist.get_rank() else 0.1)
    fxdebug.checked(model, out_dir=folder)
    torch.amp.GradScaler("cpu", 1024.0).scale(model(torch.ones(3, 4).half()).float().sum()).backward()
    dist.barrier()
    return not model.up.weight.grad.to_local().isfinite().all()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.shift = nn.Linear(4, 8), nn.Linear(8, 4), 2.0

    def forward(self, x):
        return x + self.down((self.up(x).tanh() * 0 + self.shift).sqrt())


def sharded(sharding, shift, folder):
    """The fault comes late, in the second of three blocks. Both ranks have it."""
    torch.manual_seed(0)
    model, mesh = nn.Sequential(Block(), Block(), Block()), init_device_mesh("cpu", (2,))
    for block in model:
        if sharding == "tensors":
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        else:
            fully_shard(block, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if "16" in sharding else None))
    model = model if sharding == "tensors" else fully_shard(model, mesh=mesh)
    fxdebug.checked(model, on_nonfinite="warn", out_dir=folder, name="Model")
    for step in range(1, FAULTY_STEP + 1):
        model[1].shift = shift if step == FAULTY_STEP else 2.0
        model(torch.randn(3, 4)).sum().backward()


CAN_PIPE = torch.__version__ >= "2.10"  # in 2.9, a pipeline over gloo may abort even without fxdebug


def piped(folder):
    """Two stages, of which the first makes a NaN."""
    stage = fxdebug.checked(Block(), on_nonfinite="warn", out_dir=folder, name="Model")
    schedule = ScheduleGPipe(PipelineStage(stage, dist.get_rank(), 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    for step in range(1, FAULTY_STEP + 1):
        stage.shift = -1.0 if (step, dist.get_rank()) == (FAULTY_STEP, 0) else 2.0
        schedule.step(target=torch.ones(4, 4)) if dist.get_rank() else schedule.step(torch.randn(4, 4))


def as_a_program(shift, folder):
    model = wrap("ddp", lambda model: model)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    with program(out_dir=folder, name="Model"):
        for step in range(1, FAULTY_STEP + 1):
            optimiser.zero_grad()
            model(torch.randn(3, 4), shift if (step, dist.get_rank()) == (FAULTY_STEP, 1) else 1.0).sum().backward()
            optimiser.step()


def main(folder):
    results = {}
    for setup, mode, fault in CASES:
        name = f"{setup}-{mode}-{fault}"
        options = {"mode": mode, "out_dir": folder / name, "name": "Model"}
        losses, raised_in = train(setup, lambda model, options=options: fxdebug.checked(model, **options), fault)
        plain = train(setup, lambda model: model, fault)[0] if fault == "none" else None
        results[name] = {"losses": losses, "plain": plain, "raised_in": raised_in}
    results |= {f"unshared-{mode}": unshared_fault(mode, folder / f"unshared-{mode}") for mode in MODES}
    for shift in (2.0, -1.0, 0.0):
        as_a_program(shift, folder / f"program {shift}")
        for sharding in SHARDINGS:
            sharded(sharding, shift, folder / f"{sharding} {shift}")
    results |= late_faults.run_all(init_device_mesh("cpu", (2,)), folder)
    if CAN_PIPE:
        piped(folder / "piped")
    results["overflowed"] = overflow_in_one_shard(folder / "overflow")
    for job in UNSURE:
        job(functools.partial(fxdebug.checked, out_dir=folder / job.__name__))
    (folder / f"rank{dist.get_rank()}.txt").write_text(json.dumps(results))
