"""Short ways to run a function under fxdebug and to read what it concluded."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

import fxdebug


class Twins(NamedTuple):
    """A run that earns a hint, and a look-alike on which `phrase` must not appear."""

    model: Callable
    args: tuple
    hint: str
    alike: tuple
    phrase: str | None = None  # by default, the look-alike gets no hint at all
    alike_model: Callable | None = None


def each(table):
    return pytest.mark.parametrize("twins", table.values(), ids=table)


def check(twins, backward=False):
    said = hints(twins.model, *twins.args, backward=backward)
    assert twins.hint in said, said
    said = hints(twins.alike_model or twins.model, *twins.alike, backward=backward)
    assert twins.phrase not in said if twins.phrase else not said, said


def hints(model, *args, backward=False):
    failure = fxdebug.record(model, args, backward=backward).failure
    return "\n".join(failure.hints) if failure else ""


def related_lines(model, *args, backward=False):
    report = fxdebug.record(model, args, backward=backward)
    nodes = {node.name: node for node in report.nodes}
    return [nodes[name].stack[-1].code for name in report.failure.related]


def x(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def values(*numbers, dtype=torch.float32):
    return torch.tensor(numbers, dtype=dtype)


def leaf(*numbers, dtype=torch.float32):
    return values(*numbers, dtype=dtype).requires_grad_()


class Holder(nn.Module):
    """A model whose forward is `run(self, *args)`, so that its layers have paths."""

    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.run(self, *args)


def layer(module, **kwargs):
    """The module under the path `layer`."""
    return Holder(lambda self, *args: self.layer(*args, **kwargs), layer=module)


class Root(torch.autograd.Function):
    """A square root whose backward is the function that it is given."""

    @staticmethod
    def forward(ctx, a, backward):
        ctx.run = backward
        return a.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.run(gradient)
