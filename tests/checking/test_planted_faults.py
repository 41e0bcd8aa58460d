"""One fault at a random place in a random model must be blamed on exactly that place."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxdebug
from tests.support import red

WIDTH, STEPS = 6, 4
FUTURE = torch.ones(STEPS, STEPS, dtype=torch.bool).triu(1)


def causal_attention(x):
    return (x @ x.mT).masked_fill(FUTURE, -torch.inf).softmax(-1) @ x


def additive_mask(x):
    mask = torch.zeros(STEPS, STEPS).masked_fill(FUTURE, torch.finfo().min)
    return (x @ x.mT + mask + mask).softmax(-1) @ x


def log_mask(x):
    return (x @ x.mT + (~FUTURE).float().log()).softmax(-1) @ x


def masked_nan(x):
    return x + torch.where(x > 0, x.detach().sqrt(), 0.0)


def through_a_view(x):
    x = x.clone()
    x[..., :2].mul_(0.5)
    return x


def in_pieces(x):
    left, right = x.chunk(2, dim=-1)
    return torch.cat([right.sin(), left], dim=-1)


HEALTHY = [causal_attention, additive_mask, log_mask, masked_nan, through_a_view, in_pieces, torch.tanh]
# The faulty step, the op that must be red, and the phase.
FAULTS = [
    (lambda x: x @ torch.ones(WIDTH + 1, WIDTH), "matmul", "forward"),
    (lambda x: x + torch.ones(WIDTH + 1), "add", "forward"),
    (lambda x: (x - x.max()).sub(1e-3).log(), "log", "forward"),
    (lambda x: (x.abs() + 99).exp() * 0, "exp", "forward"),
    (lambda x: (x * 0).div_(x.detach() * 0), "div", "forward"),
    (lambda x: x.masked_fill(torch.tensor(True), -torch.inf).softmax(-1), "softmax", "forward"),
    (lambda x: x + (x - x.detach()).sqrt(), "sqrt", "backward"),
    (lambda x: x + torch.where(x > 1e9, (-1 - x.abs()).sqrt(), 0.0), "sqrt", "backward"),
    (lambda x: x.exp().add_(1), "exp", "backward"),
]


class Block(nn.Module):
    def __init__(self, step, is_residual):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.step, self.is_residual = step, is_residual

    def forward(self, x):
        result = self.step(self.mix(self.norm(x)))
        return x + result if self.is_residual else result


blocks = st.lists(st.tuples(st.sampled_from(HEALTHY), st.booleans()), min_size=1, max_size=6)
modes = st.sampled_from(["trace", "guard"])


def train_step(plan, seed, mode):
    torch.manual_seed(seed)
    model = fxdebug.checked(nn.Sequential(*(Block(*block) for block in plan)), mode=mode, max_reports=0)
    model(torch.randn(2, STEPS, WIDTH)).square().mean().backward()
    return model


@settings(max_examples=120)
@given(blocks, st.sampled_from(FAULTS), st.integers(0, 6), st.booleans(), st.integers(0, 999), modes)
def test_a_planted_fault_is_blamed_exactly(plan, fault, place, is_residual, seed, mode):
    step, function, phase = fault
    place %= len(plan) + 1
    with pytest.raises((RuntimeError, fxdebug.NonFiniteError)):
        train_step([*plan[:place], (step, is_residual), *plan[place:]], seed, mode)
    assert (red().module, red().function, fxdebug.last_report().failure.phase) == (
        str(place),
        function,
        phase,
    )


@settings(max_examples=60)
@given(blocks, st.integers(0, 999), modes)
def test_with_no_fault_it_stays_silent(plan, seed, mode):
    before = fxdebug.last_report()
    model = train_step(plan, seed, mode)
    assert fxdebug.last_report() is before
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
