import pytest
import torch
from torch import fx, nn

import fxdebug
from tests.support import Net, assert_identical, failure_of, line_of, node_named, red

X = torch.linspace(-1, 1, 12).view(3, 4)


class Scaled(Net):
    def forward(self, x, scale):
        first, second = x.chunk(2, dim=1)
        joined = torch.cat([second, first], dim=1).view(x.size(0), -1)
        return super().forward(joined.log1p()) * scale


def symbolic(model, args, kwargs):
    tracer = fx.Tracer()
    tracer.record_stack_traces = True
    return fx.GraphModule(model, tracer.trace(model))


def exported(model, args, kwargs):
    return torch.export.export(model, args, kwargs).module()


@pytest.fixture(params=[symbolic, exported, fxdebug.trace])
def graph(request):
    return request.param(Scaled(), (X / 2,), {"scale": torch.ones(2)})


def test_results_are_those_of_the_graph(graph, reports):
    scale = torch.tensor([2.0, 3.0])
    assert_identical(fxdebug.Interpreter(graph).run(X / 2, scale=scale), graph(X / 2, scale=scale))
    assert not reports.exists()


@pytest.mark.parametrize("run", [lambda graph: fxdebug.Interpreter(graph).run, fxdebug.checked])
def test_the_failing_node_is_red_and_later_ones_never_ran(graph, run):
    graph.get_submodule("fc2").weight.data = torch.ones(2, 7)
    with pytest.raises(RuntimeError) as plain:
        graph(X / 2, scale=torch.ones(2))
    with pytest.raises(RuntimeError) as caught:
        run(graph)(X / 2, scale=torch.ones(2))
    report = fxdebug.last_report()
    assert str(caught.value) == str(plain.value)
    assert (red().module, line_of(red())) == ("fc2", "return self.fc2(hidden)")
    assert {node.name for node in graph.graph.nodes} <= {node.name for node in report.nodes}
    assert red().name in {node.name for node in graph.graph.nodes}
    skipped = [node.name for node in report.nodes if not node.ran]
    assert (skipped[0], skipped[-1]) == ("mul", "output")


def test_a_nan_is_traced_to_its_node(graph):
    node = red(failure_of(fxdebug.Interpreter(graph).run, X * 2, scale=torch.ones(2)))
    assert (node.name, line_of(node)) == ("log1p", "return super().forward(joined.log1p()) * scale")


def test_a_backward_is_followed_too(graph):
    x = (X / 2).requires_grad_()
    output = fxdebug.Interpreter(graph).run(x, scale=torch.full((2,), 3e38))
    assert failure_of((output * 0 + output.detach().sign() * output * 9).sum().backward).failure.phase == "backward"


@pytest.mark.parametrize("given", [(X,), (X, X, X)])
def test_a_wrong_number_of_inputs_gives_both_counts(graph, given):
    with pytest.raises(TypeError, match=rf"expected 2 inputs \(x, scale\) but got {len(given)}"):
        fxdebug.Interpreter(graph).run(*given)


def test_a_leaf_module_is_the_graphs_own_node():
    report = failure_of(fxdebug.Interpreter(fx.symbolic_trace(Net(hidden=7))).run, X, error=RuntimeError)
    assert (red(report).name, red(report).op, red(report).target) == ("fc2", "call_module", "fc2")
    assert node_named(report, "relu").outputs[0].shape == (3, 8)
    assert all(node.stack for node in report.nodes)


def test_a_key_error_stays_one():
    interpreter = fxdebug.Interpreter(fx.symbolic_trace(lambda batch: batch["image"] + 1))
    assert red(failure_of(interpreter.run, {"picture": X}, error=KeyError)).name == "getitem"


def test_the_roots_hooks_run():
    graph = fx.symbolic_trace(nn.ReLU())
    graph.register_forward_hook(lambda module, args, output: output + 1)
    assert_identical(fxdebug.Interpreter(graph).run(X), X.relu() + 1)
    assert "forward" not in vars(graph)


def test_a_subclass_can_override_a_node():
    class Negating(fxdebug.Interpreter):
        def call_function(self, target, args, kwargs):
            return -super().call_function(target, args, kwargs)

    assert_identical(Negating(fx.symbolic_trace(lambda x: torch.sin(x))).run(X), -X.sin())


def test_starred_parameters_and_defaults_are_bound():
    def function(x, gain=2.0, *rest, **more):
        return x * gain + rest[0] + more["bias"]

    assert fxdebug.Interpreter(fx.symbolic_trace(function)).run(torch.ones(1), 3.0, 1.0, bias=5.0).item() == 9


def test_a_plain_module_is_refused():
    with pytest.raises(TypeError, match="not Net; use checked or trace"):
        fxdebug.Interpreter(Net())


def test_an_exported_program_on_the_wrong_input_blames_the_layer_not_its_guards():
    assert red(fxdebug.record(torch.export.export(Net(), (X,)), (X[:, :3],))).module == "fc1"
