"""A small graph, and passes for it."""

import operator

import torch
from torch import fx, nn

import fxdebug


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(x.mean())
        hidden = torch.sigmoid(self.norm(self.first(x)))
        return self.last(torch.sub(hidden, x, alpha=3) / 7)


def traced(model=None):
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    model = model or Net()
    return fx.GraphModule(model, tracer.trace(model), type(model).__name__)


def check(*passes, graph=None, x=None, **options):
    given = passes[0] if len(passes) == 1 and hasattr(passes[0], "passes") else list(passes)
    return fxdebug.check_passes(graph or traced(), given, (torch.randn(5, 6) if x is None else x,), **options)


def blamed(report):
    assert report.failure is not None, report.summary()
    return report.comparison.stage, report.failure.node


def edits(report):
    return {name: edit.kind for name, edit in report.edits.items()}


def node(module, name):
    return next(each for each in module.graph.nodes if each.name == name)


def replace(module, name, function, args=None, called="new"):
    old = node(module, name)
    with module.graph.inserting_after(old):
        new = module.graph.create_node("call_function", function, args or old.args, name=called)
    old.replace_all_uses_with(new)
    module.graph.erase_node(old)
    module.recompile()
    return module


def divide_by_multiplying(module):
    """Right, but for the rounding."""
    return replace(module, "truediv", torch.mul, (node(module, "truediv").args[0], 1 / 7), "product")


def as_expit(module):
    """Right to the last bit."""
    node(module, "sigmoid").target = torch.special.expit
    module.recompile()


def forget_alpha(module):
    return replace(module, "sub", operator.sub, called="difference")
