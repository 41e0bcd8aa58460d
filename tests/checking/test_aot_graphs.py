"""The Interpreter as the compiler of AOTAutograd's forward and backward graphs."""

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func
from torch import fx

import fxdebug
from tests.support import assert_identical, failure_of, red

pytestmark = pytest.mark.usefixtures("without_pictures")


def boxed(module, inputs):
    return fxdebug.Interpreter(module).boxed_run


def wrapped(module, inputs):
    return make_boxed_func(fxdebug.Interpreter(module).run)


def gradient(function, x, seed=None):
    x = x.clone().requires_grad_()
    function(x).backward(seed)
    return x.grad


def root(x):
    return -x.sqrt().sum()


@pytest.mark.parametrize("compiler", [boxed, wrapped])
def test_only_a_gradient_that_the_graph_spoils_is_reported(compiler, reports):
    compiled, x = aot_function(root, compiler, compiler), torch.tensor([0.3, 2.0])
    assert_identical(gradient(compiled, x), gradient(root, x))
    assert gradient(compiled, x, torch.tensor(torch.nan)).isnan().all()
    assert not reports.exists()
    report = failure_of(gradient, compiled, torch.tensor([0.0, 1.0]))  # -inf in a part, which an output may hold
    assert (red(report).name, report.failure.phase) == ("div", "backward")
    assert "on_nonfinite" not in report.summary()


def test_an_exception_is_red_in_the_backward_graph():
    def broken(module, inputs):
        next(node for node in module.graph.nodes if node.name == "div").target = torch.ops.aten.mm.default
        return boxed(module, inputs)

    report = failure_of(gradient, aot_function(root, boxed, broken), torch.ones(2), error=RuntimeError)
    assert (red(report).target, report.failure.phase) == ("aten.mm.default", "backward")


def test_a_saved_nan_counts_only_once_it_spoils_a_gradient():
    compiled = aot_function(lambda x: torch.where(x > 0, x.sqrt(), 0).sum(), boxed, boxed)
    loss = compiled(torch.tensor([-1.0, 1.0], requires_grad=True))
    report = failure_of(loss.backward)
    assert red(report).kind == "input" and "The forward graph saved" in report.summary()


def test_a_float16_overflow_is_left_to_the_loss_scale(reports):
    compiled = aot_function(lambda x: (x * 9).float().sum(), boxed, boxed)
    assert gradient(compiled, torch.ones(2).half(), torch.tensor(2.0**14)).isinf().all()
    assert not reports.exists()


def test_boxed_run_empties_its_list_and_counts_it():
    interpreter, inputs = fxdebug.Interpreter(fx.symbolic_trace(root)), [torch.ones(2)]
    assert interpreter.boxed_run(inputs) == -2 and not inputs
    with pytest.raises(TypeError, match="a list of 1 input but got 0"):
        interpreter.boxed_run([])
