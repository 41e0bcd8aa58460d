import copy

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import Apply, Net, around, assert_identical, failure_of, line_of, red, saved

X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Counting:
    """A backend that counts its compilations and the runs of their results."""

    compilations = runs = 0

    def __call__(self, graph, inputs):
        self.compilations += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


class Root(Net):
    def forward(self, x, shift=0.0):
        return (super().forward(x) * 0 + shift).sqrt()


def in_place(model, **options):
    model.compile(**options)
    return fxdebug.checked(model)


ORDERS = {
    "checked outside": lambda model, **options: fxdebug.checked(torch.compile(model, **options)),
    "checked inside": lambda model, **options: torch.compile(fxdebug.checked(model), **options),
    "in place": in_place,
    "function outside": lambda model, **options: fxdebug.checked(torch.compile(model.forward, **options)),
    "function inside": lambda model, **options: torch.compile(fxdebug.checked(model.forward), **options),
}
orders = pytest.mark.parametrize("wrap", ORDERS.values(), ids=ORDERS)
fullgraph = pytest.mark.parametrize("fullgraph", [False, True])


@orders
@fullgraph
def test_a_healthy_model_compiles_once_and_runs_compiled(wrap, fullgraph, reports):
    backend, model = Counting(), Net()
    expected = model(X)
    compiled = wrap(model, backend=backend, fullgraph=fullgraph)
    for _ in range(3):
        output = compiled(X)
        output.sum().backward()
    assert_identical(output, expected)
    assert (backend.compilations, backend.runs) == (1, 3)
    assert not reports.exists()


@orders
@fullgraph
def test_a_shape_error_that_dynamo_meets_gets_a_right_report(wrap, fullgraph, reports):
    report = failure_of(wrap(Net(hidden=7), backend="aot_eager", fullgraph=fullgraph), X, error=RuntimeError)
    assert (red(report).module, line_of(red(report))) == ("fc2", "return self.fc2(hidden)")
    assert len(saved(reports)) == 1


@orders
@pytest.mark.parametrize(("shift", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_nan_in_compiled_code_is_found_by_the_replay(wrap, shift, phase):
    compiled = wrap(Root(), backend="aot_eager", fullgraph=True)
    report = failure_of(lambda: compiled(X, shift).sum().backward())
    assert (red(report).function, report.failure.phase) == ("sqrt", phase)


def test_inductors_results_are_untouched():
    model = Root()
    expected = torch.compile(copy.deepcopy(model))(X, 2.0)
    compiled = torch.compile(fxdebug.checked(model))
    assert_identical(compiled(X, 2.0), expected)
    assert red(failure_of(compiled, X, -2.0)).function == "sqrt"


@pytest.mark.parametrize(
    "part", [lambda **o: torch.compile(Net(), **o), lambda **o: Apply(torch.compile(Net().forward, **o))]
)
def test_a_compiled_part_of_a_checked_model_stays_compiled(part, reports):
    backend = Counting()
    model = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), part(backend=backend), Apply(torch.sin)))
    for _ in range(3):
        model(X).sum().backward()
    assert (backend.compilations, backend.runs) == (1, 3)
    assert not reports.exists()


def test_a_submodule_compiled_in_place_stays_compiled():
    backend, model = Counting(), fxdebug.checked(nn.Sequential(Net(), Apply(lambda x: (x - 9).log())))
    model[0].compile(backend=backend)
    for _ in range(3):
        assert red(failure_of(model, X)).function == "log"
    assert (backend.compilations, backend.runs) == (1, 3)


def test_a_graph_break_in_an_unchecked_model_is_unaffected():
    def breaking(x):
        return x * 2 if x.sum() > 0 else x

    fxdebug.checked(Net())
    model = around(breaking)
    assert_identical(torch.compile(model, backend="eager")(X), model(X))


def test_the_backend_is_silent_on_a_healthy_model(reports):
    model = Net()
    output = torch.compile(model, backend="fxdebug")(X)
    output.sum().backward()
    assert_identical(output, model(X))
    assert not reports.exists()


def test_the_backend_warns_of_a_nan_with_the_users_line(reports):
    assert torch.compile(Root(), backend="fxdebug")(X, -1.0).isnan().all()
    assert line_of(red()) == "return (super().forward(x) * 0 + shift).sqrt()"
    assert saved(reports) == ["Root.json"]
    nodes = fxdebug.last_report().nodes
    assert {"fc1", "fc2"} <= {node.module for node in nodes if node.function == "linear"}
    assert "fc1.weight" in {node.target for node in nodes if node.kind == "parameter"}


def test_the_backend_reports_an_error_that_only_real_values_show():
    model = torch.compile(nn.Sequential(nn.Embedding(5, 4)), backend="fxdebug", options={"name": "Table"})
    report = failure_of(model, torch.tensor([7]), error=IndexError)
    assert (report.name, red(report).function) == ("Table", "embedding")


@pytest.mark.parametrize("grad", [False, True])
def test_a_function_that_inductor_compiled_works_inside_a_checked_model(grad, reports):
    inner = torch.compile(lambda x: (x @ x.T @ x).log().nan_to_num(0, 0, 0) * 2)
    model = around(lambda x: inner(x.detach()) + inner(x.abs() + 1))
    with torch.set_grad_enabled(grad):
        expected = model(X)
        assert_identical(fxdebug.checked(model)(X), expected)
    assert not reports.exists()
