import pytest
import torch
from torch import nn

import fxdebug
from tests.support import Net, node_named

X = torch.ones(3, 4)


def labels(function):
    return [
        (node.function, node.label) for node in fxdebug.record(function, (X,)).nodes if node.kind in ("op", "piece")
    ]


def test_a_node_is_named_after_its_variable():
    def function(x):
        scores = (x + 1).softmax(-1)
        scores *= 2
        low, high = x.min(), x.max()
        return scores, low, high

    assert labels(function) == [
        ("add", ""),
        ("softmax", "scores"),
        ("mul", "scores"),
        ("min", "low"),
        ("max", "high"),
    ]


def test_the_pieces_of_a_split_get_their_own_names():
    def function(x):
        query, _, value = x.unbind(0)
        return query + value

    assert [label for kind, label in labels(function) if kind == "getitem"] == ["query", "", "value"]


def test_only_a_modules_result_takes_the_name_of_its_call():
    block = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def function(x):
        features = block(x)
        return features

    assert labels(function) == [("linear", ""), ("relu", "features")]


def test_where_one_line_runs_many_ops_none_is_named():
    def function(x):
        total = sum([x, x])
        sample = torch.distributions.Normal(x, 1.0, validate_args=False).rsample()
        return total, sample

    assert {label for _, label in labels(function)} == {""}


def test_the_carets_mark_the_running_expression():
    frame = node_named(fxdebug.record(Net(), (X,)), "linear").stack[-1]
    assert frame.code[slice(*frame.span)] == "self.fc1(x)"


def test_annotate_names_a_node_and_annotate_nodes_keeps_that_name():
    def function(x):
        first = fxdebug.annotate(x + 1, name="shifted", description="x + 1", graph_attributes={"color": "blue"})
        second = max([x.sum()])
        fxdebug.annotate_nodes()
        return first * second

    report = fxdebug.record(function, (X,))
    shifted = node_named(report, "shifted")
    assert (shifted.description, shifted.attributes) == ("x + 1", {"color": "blue"})
    assert node_named(report, "mul").inputs == ("shifted", "second")


def test_a_module_can_be_annotated_before_the_run():
    model = Net()
    assert fxdebug.annotate(model.fc1, name="Lift") is model.fc1
    assert {module.path: module.label for module in fxdebug.record(model, (X,)).modules}["fc1"] == "Lift"


def test_with_nothing_recording_a_tensor_is_left_alone():
    assert fxdebug.annotate(X, name="kept") is X
    fxdebug.annotate_nodes()
    assert not vars(X)
    assert "kept" not in {node.name for node in fxdebug.record(torch.sin, (X,)).nodes}


def test_annotating_something_else_is_explained():
    with pytest.raises(TypeError, match="a tensor or a module, not tuple"):
        fxdebug.checked(lambda x: fxdebug.annotate(x.chunk(2), name="halves"))(X)
