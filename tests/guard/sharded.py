"""Run on two ranks: short trainings of a sharded model, whose fault comes in a call that the default mode guards."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxdebug
from fxdebug import compat_distributed
from fxdebug.guard import collectives, room
from tests.support import program

LATE = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(4, 8), nn.Linear(8, 4), torch.tanh

    def forward(self, x):
        return x + self.down(nn.functional.dropout(self.function(self.up(x)), 0.1))


def by_fully_shard(model, mesh):
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def by_the_wrapper(model, mesh):
    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=torch.device("cpu"))


def by_tensors(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def slope_of_one_unit(x):
    """In the first block, its NaN reaches only rows of gradients that FSDP hands to rank 0."""
    return torch.cat([(x[:, :1] * 0).sqrt(), x[:, 1:]], 1)


# The way of sharding, that of checking, the block and its faulty function, and the ranks that have it.
CASES = {
    "another rank's shard": (by_fully_shard, "checked", 0, slope_of_one_unit, [1]),
    "an error in a unit": (by_fully_shard, "run", 1, lambda x: x[:, :3], [0, 1]),
    "a flat parameter": (by_the_wrapper, "run", 1, lambda x: (x - 9).log(), [1]),
    "a backward pass over tensors": (by_tensors, "checked", 0, slope_of_one_unit, [1]),
}
OUT_OF_MEMORY = by_tensors, "checked", 1, lambda x: x.repeat(1 << 24, 1 << 24), [0, 1]


def train(mesh, case, mode, folder):
    """The losses, and how many collectives this rank has begun."""
    shard, way, place, function, faulty_ranks = case
    torch.manual_seed(0)
    blocks, losses = [Block(), Block()], []
    model, begun = shard(nn.Sequential(*blocks), mesh), compat_distributed.collectives_begun()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    options = {"mode": mode, "out_dir": folder, "name": "Model", "on_nonfinite": "warn"}
    if mode and way == "checked":
        fxdebug.checked(model, **options)
    with contextlib.suppress(RuntimeError), program(**options) if mode and way == "run" else contextlib.nullcontext():
        for step in range(1, LATE + 1):
            if step == LATE and dist.get_rank() in faulty_ranks:
                blocks[place].function = function
            loss = model(torch.randn(3, 4)).float().square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(repr(loss.item()))
    return [losses, compat_distributed.collectives_begun() - begun]


def train_with_a_checked_part(mesh, folder):
    block = Block()
    model = fully_shard(nn.Sequential(block), mesh=mesh)
    fxdebug.checked(block, out_dir=folder, on_nonfinite="warn")
    for function in [torch.tanh] * LATE + [slope_of_one_unit]:
        block.function = function
        model(torch.randn(3, 4)).sum().backward()


def accumulate(mesh, folder):
    """Rank 1 fails in a micro-batch whose gradients are not reduced."""
    block = Block()
    model = fully_shard(nn.Sequential(block), mesh=mesh)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    with program(out_dir=folder, on_nonfinite="warn"):
        for step in range(1, LATE + 4):
            for is_last in (False, True):
                is_bad = step == LATE + 3 and not is_last and dist.get_rank() == 1
                block.function = (lambda x: (x * 0).sqrt()) if is_bad else torch.tanh
                model.set_requires_gradient_sync(is_last)
                model(torch.randn(3, 4)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()


def run_all(mesh, folder):
    results = {}
    accumulate(mesh, folder / "accumulation")
    train_with_a_checked_part(mesh, folder / "a part")
    train(mesh, OUT_OF_MEMORY, "auto", folder / "out of memory")
    for case in CASES:
        results[case] = [train(mesh, CASES[case], mode, folder / f"{case} {mode}") for mode in (None, "auto", "trace")]
    with mock.patch.object(room, "_WITHOUT_A_FIGURE", 0), mock.patch.object(collectives, "_known_to_fit", 0):
        train(mesh, CASES["another rank's shard"], "auto", folder / "no room for weights")
        train(mesh, CASES["a backward pass over tensors"], "auto", folder / "no room for results")
        train(mesh, CASES["a flat parameter"], "guard", folder / "no room in guard mode")
    return results
