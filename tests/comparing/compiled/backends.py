"""Backends with a planted fault, and a small model for them."""

import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

aten = torch.ops.aten


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.SiLU(), nn.Tanh()), torch.randn(3, 4)


def retarget(graph, old, new):
    """Change the last call of an op."""
    for node in [node for node in graph.nodes if node.target == old][-1:]:
        node.target = new


def swapping(old, new):
    def backend(module, inputs):
        retarget(module.graph, old, new)
        module.recompile()
        return module.forward

    return backend


def boxed(backend):
    return lambda module, inputs: make_boxed_func(backend(module, inputs))


def as_it_is(module, inputs):
    return module.forward


def through_aot(forward=as_it_is, backward=as_it_is, **options):
    return aot_autograd(fw_compiler=boxed(forward), bw_compiler=boxed(backward), **options)


def doubling(module, inputs):
    return lambda *args: [None if result is None else 2 * result for result in module(*args)]
