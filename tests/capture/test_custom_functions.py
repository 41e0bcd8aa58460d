"""The layers inside a custom Function can be red, and the Function is red for what its own code does."""

import math

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import Apply, assert_identical, failure_of, line_of, loaded, program, red

X = torch.ones(2, 4)


class Recomputing(torch.autograd.Function):
    """Runs `body` without a graph, and again in its backward, as reversible layers do."""

    @staticmethod
    def forward(ctx, x, body, on_gradient):
        ctx.x, ctx.body, ctx.on_gradient = x.detach(), body, on_gradient
        return body(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.requires_grad_()
            ctx.body(x).backward(gradient)
        return ctx.on_gradient(x.grad), None, None


def residual(net, x):
    left, right = x.chunk(2, -1)
    left = left + net.f(right)
    return torch.cat([left, right + net.g(left)], -1)


class Net(nn.Module):
    def __init__(self, body=residual, on_gradient=lambda gradient: gradient):
        super().__init__()
        self.stem, self.f = nn.Linear(4, 4), nn.Linear(2, 2)
        self.g = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval())
        self.body, self.on_gradient = body, on_gradient

    def forward(self, x):
        return Recomputing.apply(self.stem(x), lambda x: self.body(self, x), self.on_gradient).tanh()


def with_nan_in(path, net=None):
    net = net or Net()
    net.state_dict()[path].view(-1)[0] = math.nan
    return net


def red_of(model, backward=False):
    return red(fxdebug.record(model, (X,), backward=backward))


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("path", ["stem.weight", "f.weight", "g.0.bias", "g.1.running_var"])
def test_a_nan_in_a_layers_state_is_red(path, mode):
    report = failure_of(fxdebug.checked(with_nan_in(path), mode=mode, max_reports=0), X)
    assert red(report).target == path


def test_an_op_of_a_layer_that_makes_nan_is_red():
    net = Net()
    net.f = Apply(lambda x: (x - 99).log())
    assert (red_of(net).function, red_of(net).module) == ("log", "f")


def test_a_layer_of_the_wrong_size_is_red():
    net = Net()
    net.g[0] = nn.Linear(3, 2)
    report = fxdebug.record(net, (X,))
    assert red(report).module == "g.0"
    assert "expects 3 features and got 2" in report.failure.hints[0]


def test_a_layers_own_python_error_is_red_in_that_layer():
    net = Net()
    net.f = Apply(lambda x: x.no_such_method())
    assert (red_of(net).kind, red_of(net).module) == ("marker", "f")


def through_numpy(x):
    x.numpy()[0, 0] = math.nan
    return x


OWN_FAULTS = {
    "before a layer": lambda net, x: net.f(through_numpy(x[:, :2].clone())),
    "into its operand": lambda net, x: nn.ReLU()(through_numpy(x)),
    "between layers": lambda net, x: net.g(through_numpy(net.f(x[:, :2]))),
    "after the layers": lambda net, x: through_numpy(net.f(x[:, :2])),
    "without layers": lambda net, x: through_numpy(x.clone()),
    "in place and without layers": lambda net, x: through_numpy(x),
    "an exception": lambda net, x: net.f(x[:, :2]) + x,
}


@pytest.mark.parametrize("name", OWN_FAULTS)
def test_the_functions_own_fault_turns_it_red(name):
    node = red_of(Net(OWN_FAULTS[name]))
    assert node.function == "Recomputing"
    assert "Recomputing.apply" in line_of(node)


def test_a_nan_that_the_function_masks_is_no_failure():
    net = with_nan_in("f.weight", Net(lambda net, x: net.g(net.f(x[:, :2]).nan_to_num())))
    assert fxdebug.record(net, (X,)).failure is None


def with_a_graph(net, x):
    with torch.enable_grad():
        result = residual(net, x)
    return result if torch.is_grad_enabled() else result.detach()


@pytest.mark.parametrize("body", [residual, with_a_graph])
@pytest.mark.parametrize("on_gradient", [lambda gradient: gradient / 0, lambda gradient: gradient.view(3)])
def test_a_failure_in_its_backward_turns_the_function_red(on_gradient, body):
    assert red_of(Net(body, on_gradient), backward=True).function == "Recomputing"


def test_a_module_whose_tensors_it_reads_has_its_weight_named():
    class Reading(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            return x @ layer.weight

    net = with_nan_in("stem.weight")
    net.forward = lambda x: Reading.apply(x, net.stem)
    assert red_of(net).target == "stem.weight"


def test_a_healthy_call_is_unchanged_and_earns_no_warning():
    def step(net):
        result = net(X)
        result.sum().backward()
        return result, [weight.grad for weight in net.parameters()]

    plain, net = Net(), Net()
    net.load_state_dict(plain.state_dict())
    report = fxdebug.record(net, (X,))
    assert (report.failure, report.lints) == (None, ())
    assert "constant" not in {node.kind for node in report.nodes}
    assert_identical(step(fxdebug.checked(net, mode="trace")), step(plain))


def test_a_graph_from_trace_has_it_as_one_node():
    net = Net()
    graph = fxdebug.trace(net, (X,))
    assert not any("f.weight" in str(node.target) for node in graph.graph.nodes)
    assert_identical(graph(X * 3), net(X * 3))


@pytest.mark.parametrize("block", [fxdebug.watch, program])
def test_a_function_may_call_the_model_of_a_training_loop(block, reports):
    layer = nn.Linear(4, 4)
    with pytest.raises(fxdebug.NonFiniteError), block(on_nonfinite="raise"):
        for step in range(15):
            layer.weight.data[0, 0] = math.nan if step == 14 else 1
            Recomputing.apply(X.clone().requires_grad_(), lambda x: layer(x * 2) * 2, torch.clone).sum().backward()
    assert [red(report).target for report in loaded(reports)] == ["weight"]
