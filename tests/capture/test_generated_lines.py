"""A node with no `stack_trace` shows its fx name and its line of the generated code."""

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

import fxdebug
from tests.support import Net, failure_of, line_of, node_named, red

X = torch.linspace(-1, 1, 12).view(3, 4)
RUNNERS = [lambda graph: fxdebug.Interpreter(graph).run, lambda graph: fxdebug.checked(graph, mode="trace")]

pytestmark = pytest.mark.usefixtures("without_pictures")


def two_logs(x):
    return (x + 2).log().sub(1).log()


def assert_is_its_line(node, module):
    frame = node.stack[-1]
    assert (frame.file, frame.code) == ("<generated code>", module.code.split("\n")[frame.line - 1].strip())
    assert node.name in frame.code


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize("make", [fx.symbolic_trace, lambda function: make_fx(function)(X)])
def test_the_summary_quotes_the_call_and_the_generated_line(make, run):
    module = make(two_logs)
    report = failure_of(run(module), X)
    assert red(report).name == "log_1"
    for node in report.nodes[:-1]:
        assert_is_its_line(node, module)
    assert "│ log_1 = " in report.summary() and "call(*args, **kwargs)" in report.summary()


@pytest.mark.parametrize("run", RUNNERS)
def test_a_layer_that_raises_and_the_nodes_after_it_have_their_lines(run):
    module = fx.symbolic_trace(Net())
    report = failure_of(run(module), X[:, :3], error=RuntimeError)
    assert red(report).stack[-1].code.startswith("fc1 = self.fc1(x)")
    assert_is_its_line(node_named(report, "fc2"), module)


def test_a_node_that_a_pass_made_differs_from_those_that_remember_their_lines():
    module = fxdebug.trace(Net(), (X,))
    relu = next(node for node in module.graph.nodes if "relu" in str(node.target))
    interpreter = fxdebug.Interpreter(module)
    interpreter.run(X)
    with module.graph.inserting_before(relu):
        relu.args = (module.graph.call_function(torch.sqrt, relu.args),)
    interpreter.garbage_collect_values = False
    report = failure_of(interpreter.run, X * 100)
    module.recompile()
    assert_is_its_line(red(report), module)
    assert line_of(node_named(report, relu.name)) == "hidden = torch.relu(self.fc1(x))"


@pytest.mark.parametrize("run", RUNNERS)
def test_the_code_is_generated_once(run, monkeypatch):
    call, generated, original = run(fx.symbolic_trace(two_logs)), [], fx.Graph.python_code
    monkeypatch.setattr(fx.Graph, "python_code", lambda *args: generated.append(1) or original(*args))
    call(X + 9), call(X + 9)
    assert len(generated) == 1
