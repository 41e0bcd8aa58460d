"""A small training loop, and the ways in which it can be checked."""

import contextlib

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import program

every_way = pytest.mark.parametrize("way", ["trace", "guard", "watch", "run", "run auto", "run guard"])


def mlp(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


@contextlib.contextmanager
def checking(way, model, **options):
    """Check the model within the block. Nothing is raised unless the options say so."""
    options = {"on_nonfinite": "warn"} | options
    if way == "watch":
        with fxdebug.watch(**options):
            yield
    elif way.startswith("run"):
        with program(mode=way.partition(" ")[2] or "trace", **options):
            yield
    else:
        fxdebug.checked(model, mode=way, **options)
        yield
        fxdebug.unchecked(model)


def regress(model, optimiser, steps, before_step=lambda step: None, clip=None):
    for step in range(1, steps + 1):
        before_step(step)
        x = torch.randn(16, 4).to(next(model.parameters()).dtype)
        loss = nn.functional.mse_loss(model(x), x[:, :1])
        optimiser.zero_grad()
        loss.backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimiser.step()


def set_rate(optimiser, rate):
    optimiser.param_groups[0]["lr"] = rate
