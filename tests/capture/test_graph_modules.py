"""A recorded GraphModule runs the code that calling it runs, and its report names nodes only where they ran."""

import warnings

import pytest
import torch
from torch import fx, nn

import fxdebug
from tests.support import Apply, assert_identical, failure_of, program, red, said

X = torch.linspace(-1, 1, 5)


def graph_module():
    def function(x):
        return torch.relu(x) * 2

    module = fx.symbolic_trace(function)
    return module, {node.name: node for node in module.graph.nodes}


def new_target(module, nodes):
    nodes["relu"].target = torch.tanh


def new_argument(module, nodes):
    nodes["mul"].update_arg(1, 3)


def erased_node(module, nodes):
    nodes["relu"].replace_all_uses_with(nodes["x"])
    module.graph.erase_node(nodes["relu"])


def inserted_node(module, nodes):
    with module.graph.inserting_after(nodes["mul"]):
        nodes["output"].args = (module.graph.call_function(torch.neg, (nodes["mul"],)),)


def new_input(module, nodes):
    with module.graph.inserting_after(nodes["x"]):
        nodes["mul"].update_arg(1, module.graph.placeholder("scale"))


def half_an_edit(module, nodes):
    nodes["relu"].op = "call_method"


def transformed_code(module, nodes):
    module.graph.on_generate_code(lambda _: lambda body: ["x = x + 1\n", *body])
    module.recompile()


def own_codegen(module, nodes):
    class Shifted(fx.CodeGen):
        def generate_output(self, output_args):
            return f"return {output_args} - 7"

    module.graph.set_codegen(Shifted())
    module.recompile()


def class_forward(module, nodes):
    type(module).forward = lambda self, x: x.cos()


def instance_forward(module, nodes):
    module.forward = lambda x: type(module).forward(module, x) + 1


CHANGES = [
    new_target, new_argument, erased_node, inserted_node, new_input, half_an_edit, transformed_code, own_codegen,
    class_forward, instance_forward,
]  # fmt: skip


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("was_recorded_before", [False, True])
def test_the_result_is_that_of_a_plain_call(change, was_recorded_before):
    module, nodes = graph_module()
    if was_recorded_before:
        fxdebug.record(module, (X,))
    change(module, nodes)
    plain = module(X)
    with fxdebug.watch():
        assert_identical(module(X), plain)
    with program():
        assert_identical(module(X), plain)
    assert_identical(fxdebug.trace(module, (X,))(X), plain)
    assert_identical(fxdebug.checked(nn.Sequential(module), mode="trace")(X), plain)
    assert_identical(fxdebug.checked(module, mode="trace")(X), plain)


@pytest.mark.parametrize("was_recorded_before", [False, True])
def test_the_report_shows_an_edit_only_once_it_is_compiled(was_recorded_before):
    def targets():
        return {node.target for node in fxdebug.record(module, (X,)).nodes} & {"torch.relu", "torch.tanh"}

    module, nodes = graph_module()
    if was_recorded_before:
        targets()
    new_target(module, nodes)
    assert targets() == {"torch.relu"}
    module.recompile()
    assert targets() == {"torch.tanh"}


def test_the_interpreter_runs_the_edited_graph_as_the_stock_one_does():
    module, nodes = graph_module()
    new_target(module, nodes)
    assert_identical(fxdebug.Interpreter(module).run(X), fx.Interpreter(module).run(X))


def test_results_come_in_plain_containers():
    result = fxdebug.checked(fx.symbolic_trace(lambda x: {"both": [x + 1, x - 1]}), mode="trace")(X)
    assert (type(result), type(result["both"])) == (dict, list)


def test_nodes_keep_their_names_beside_code_that_a_transformer_added():
    module, nodes = graph_module()
    nodes["relu"].name, nodes["relu"].target = "logarithm", torch.log
    module.graph.on_generate_code(lambda _: lambda body: ["x = x - 1\n", *body])
    module.recompile()
    assert red(fxdebug.record(module, (X,))).name == "logarithm"


def test_a_python_error_in_a_nested_graph_is_its_nodes():
    model = fxdebug.checked(Apply(fx.symbolic_trace(lambda batch: batch["image"] + 1)))
    report = failure_of(model, {"picture": X}, error=KeyError)
    assert (red(report).name, red(report).module) == ("getitem", "function")
    assert [node.name for node in report.nodes if not node.ran] == ["add", "output"]


def test_a_python_error_in_a_programs_graph_is_its_nodes():
    with pytest.raises(KeyError), program():
        fx.symbolic_trace(lambda batch: batch["image"] + 1)({"picture": X})
    assert red().name == "getitem"


def test_only_a_wrong_number_of_inputs_is_called_so():
    module, nodes = graph_module()
    transformed_code(module, nodes)
    with pytest.raises(TypeError) as plain:
        module(X, X)
    report = fxdebug.record(module, (X, X))
    assert report.failure.message == str(plain.value) and "expected 1 input" in said(report)
    assert "expected 1 input" not in said(fxdebug.record(module, (None,)))


def test_a_nodes_warning_keeps_its_place():
    def places():
        with warnings.catch_warnings(record=True, action="always") as caught:
            module(X)
        return [(warning.filename, warning.lineno) for warning in caught]

    module, nodes = graph_module()
    nodes["relu"].target = torch.tensor
    module.recompile()
    plain = places()
    fxdebug.checked(module, mode="trace")
    assert places() == plain != []
