"""Writes to inputs and buffers, missing outputs and other kinds of dtype are differences too."""

import copy
import types

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import red

X = torch.linspace(-2, 2, 32).view(8, 4)


class Running(nn.Module):
    def __init__(self, update, name="total", *, persistent=True):
        super().__init__()
        self.update, self.name = update, name
        self.register_buffer(name, torch.ones(4), persistent=persistent)

    def forward(self, x):
        setattr(self, self.name, self.update(getattr(self, self.name), x.sum(0)))
        return 2 * x


def kept(total, x):
    return total


def behind_a_lambda(model):
    return lambda x: model(x)


def through_a_view(x):
    x[0].zero_()
    return x.sum(1)[1:]


def cached(change):
    return lambda x: (x.sin(), types.SimpleNamespace(keys=change(x)))


def attending(scale, kept=-1):
    def run(x):
        steps = [x.cos(), x.cos().exp() * scale]
        return steps[0] + steps[1] / scale, types.SimpleNamespace(keys=steps[kept])

    return run


ADDS = Running(torch.Tensor.add_)
DIFFERENT = {
    "the candidate writes to the input x": (lambda x: x.relu(), lambda x: x.relu_(), "relu"),
    "candidate writes to the input x, and": (lambda x: x.sum(1)[1:], through_a_view, "zero"),
    "the reference writes to the input x": (lambda x: x.relu_(), lambda x: x.relu(), "x"),
    "the reference writes to the buffer total": (ADDS, Running(kept), "total"),
    "comes from add at": (Running(torch.add), Running(kept), "total"),
    "comes from add_ at": (behind_a_lambda(ADDS), lambda x: 2 * x, "output"),
    "the candidate writes to the buffer total": (Running(kept), ADDS, "add"),
    "what the candidate writes to the buffer sums is off": (ADDS, Running(torch.sub, "sums"), "sub"),
    "buffer running_mean is off": (
        Running(torch.add, "running_mean"),
        Running(lambda total, x: total + x.flip(0), "running_mean"),
        "flip",
    ),
    "has momentum 0.2, where the reference has 0.1": (nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=0.2), "batch_norm"),
    "the reference returns the output[1]": (lambda x: (x.sin(), x.cos()), lambda x: (x.sin(),), "output"),
    "output[1].keys is off": (cached(torch.cos), cached(torch.tanh), "tanh"),
    "but it returns the result of mul": (attending(1), attending(1, kept=0), "output"),
    "writes to the input x, and the": (lambda x: x.T.sin(), lambda x: x.t_().sin(), "t"),
    "output[1] is 32, and the reference's is 8": (
        lambda x: (x.sin(), len(x)),
        lambda x: (x.sin(), x.numel()),
        "output",
    ),
    "is [1,8,4], and the reference's is [8,4]": (torch.sin, lambda x: x.sin().unsqueeze(0), "unsqueeze"),
    "candidate's output is off": (lambda x: x.max().item(), lambda x: x.max().item() * 1.001, "output"),
    "holds whole numbers": (torch.round, lambda x: x.round().long(), "long"),
    "holds truth values": (lambda x: (x > 0).long(), lambda x: x > 0, "gt"),
}
ALIKE = {
    "a write to a copy": (lambda x: x.relu(), lambda x: x.clone().relu_()),
    "a write that changes nothing": (lambda x: x.clamp(-9), lambda x: x.clamp_(-9)),
    "a new buffer for a written one": (ADDS, Running(torch.add)),
    "a renamed buffer": (ADDS, Running(torch.add, "sums")),
    "a buffer in bfloat16": (nn.BatchNorm1d(4), nn.BatchNorm1d(4).bfloat16()),
    "a buffer that isn't saved": (Running(torch.add, persistent=False), lambda x: 2 * x),
    "a buffer of the candidate's own": (lambda x: 2 * x, ADDS),
    "no cache": (cached(torch.cos), lambda x: (x.sin(),)),
    "a cache in another form": (attending(1), attending(2)),
    "a number but for rounding": (lambda x: x.exp().sum().item(), lambda x: x.bfloat16().exp().sum().item()),
    "narrower whole numbers": (lambda x: x.long(), lambda x: x.int()),
}


@pytest.mark.parametrize("phrase", DIFFERENT)
def test_a_difference_is_named_and_undone(phrase):
    reference, candidate, name = DIFFERENT[phrase]
    x = X.clone()
    report = fxdebug.compare(reference, candidate, (x,))
    assert phrase in report.summary()
    assert (red(report).function or red(report).target) == name
    assert torch.equal(x, X)
    assert ADDS.total.tolist() == [1] * 4


@pytest.mark.parametrize(("reference", "candidate"), ALIKE.values(), ids=ALIKE)
def test_a_look_alike_agrees(reference, candidate):
    assert fxdebug.compare(reference, candidate, (X,)).failure is None


def test_a_running_mean_of_nothing_but_rounding_agrees():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    assert fxdebug.compare(model, copy.deepcopy(model).bfloat16(), (torch.randn(64, 4),)).failure is None


def test_a_dropped_write_through_a_view_is_named_at_the_op_that_misses_it():
    def reference(x):
        hidden = x.sin()
        hidden[:, :2].mul_(3)
        return hidden.exp()

    report = fxdebug.compare(reference, lambda x: x.sin().exp(), (X,))
    assert (red(report).function, report.comparison.errors["exp"] > 0.1) == ("exp", True)
    assert "after mul_ at" in report.failure.hints[0]


def test_a_read_that_comes_before_a_write_to_shared_memory_is_a_difference():
    state = torch.zeros(8)
    half = state[:4]

    def model(is_early):
        def run(x):
            early = half.clone()
            state.add_(1)
            return x * (early if is_early else half.clone())

        return run

    assert fxdebug.compare(model(False), model(True), (X,)).failure is not None
    assert fxdebug.compare(model(False), model(False), (X,)).failure is None
