"""Real failures, each recorded once for all the tests that draw it."""

import functools

import torch
from torch import nn

import fxdebug
from tests.jobs import checking, set_rate
from tests.support import Apply


def train(model, optimiser, steps, before_step=lambda step, x: None, way="run auto"):
    """The last report of a job that learns its first input."""
    with checking(way, model, max_reports=0):
        for step in range(1, steps + 1):
            x = torch.randn(16, 4).to(next(model.parameters()).dtype)
            before_step(step, x)
            loss = nn.functional.mse_loss(model(x), x[:, 1:2])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if not loss.isfinite():
                break
    return fxdebug.last_report()


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))


@functools.cache
def overflowing():
    """The rate jumps at step 20, and the loss overflows a few steps later."""
    model = layers()
    optimiser = torch.optim.SGD(model[2:].parameters(), 0.05)
    return train(model, optimiser, 60, lambda step, x: set_rate(optimiser, 0.05 if step < 20 else 4))


@functools.cache
def diverging():
    """The loss shoots up after step 20, and stays finite."""
    model = layers()
    optimiser = torch.optim.Adam(model[4].parameters(), 0.01)
    return train(model, optimiser, 50, lambda step, x: set_rate(optimiser, 0.01 if step < 20 else 90 * step))


@functools.cache
def bad_sample():
    model = layers()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    return train(model, optimiser, 15, lambda step, x: step < 15 or x[3, 0].fill_(torch.nan))


@functools.cache
def failed_update():
    model = layers().half()
    return train(model, torch.optim.Adam(model.parameters()), 1)


@functools.cache
def half_overflow():
    """Layer 2 makes the numbers large, and layer 4 overflows."""
    model = layers().half().requires_grad_(False)
    model[2].weight.fill_(900)
    model[4].weight.fill_(99)
    return fxdebug.record(model, (torch.randn(16, 4).half(),))


@functools.cache
def steep_gradient():
    """The gradient is 1e30 when it arrives at a slope of 1e10."""
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x * 1e10), Apply(torch.sin), Apply(lambda x: x * 1e30))
    return fxdebug.record(model, (torch.randn(2, 4),), backward=True)
