import dataclasses

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.analysis import axes
from fxdebug.analysis.diagnose import diagnose
from fxdebug.analysis.graph import Graph
from fxdebug.schema.data import Failure, Node, Run, TensorInfo
from tests import models
from tests.analysis.asking import ids, x


def node(name, function, inputs, shape, **fields):
    outputs = () if shape is None else (TensorInfo(shape, "float32", "cpu", None),)
    args = tuple({"node": given} for given in inputs)
    fields = {"op": "call_function", "function": function, "args": args} | fields
    return Node(name, target=function, module="", inputs=inputs, stack=(), outputs=outputs, **fields)


def long_run(length, failure):
    nodes = [node("n0", "zeros", (), (2, 3)), node("other", "ones", (), (2, 4))]
    nodes += [node(f"n{i + 1}", "add", (f"n{i}", f"n{i}"), (2, 3)) for i in range(length)]
    nodes.append(node("red", "mul", (f"n{length}", "other"), None))
    return Run("Long", failure, tuple(nodes))


def raised(red, **fields):
    return dataclasses.replace(Failure("exception", "forward", red, (), "RuntimeError", "sizes", ()), **fields)


def test_a_size_is_followed_through_twenty_thousand_nodes():
    assert diagnose(long_run(20_000, raised("red"))).failure.related[:2] == ("n0", "other")


def test_hints_and_related_nodes_that_were_there_stay_first():
    failure = diagnose(long_run(9, raised("red", hints=("known",), related=("n1", "n2", "n3", "n4")))).failure
    assert failure.hints[0] == "known"
    assert failure.related == ("n1", "n2", "n3", "n4", "n0")


def test_a_failure_without_a_node_is_left_as_it_is():
    assert diagnose(long_run(1, raised(None))).failure == raised(None)


@pytest.mark.parametrize(
    "move",
    [
        lambda a: a.permute(2, 0, 1),
        lambda a: a.movedim(0, -1).mT,
        lambda a: a.T if a.ndim == 2 else a[0].T,
        lambda a: a[None, :, 1, ..., None],
        lambda a: a[ids(2)],
        lambda a: a.unsqueeze(1).flatten(0, 1),
        lambda a: a.sum(0) + a.amax(0, keepdim=True),
        lambda a: a.max(1).values,
        lambda a: a.unbind(1)[2],
        lambda a: torch.stack([a, a], 1),
        lambda a: torch.einsum("...ij,...kj->...ki", a, a),
        lambda a: a.mT @ a,
        lambda a: a.expand(2, -1, -1, -1),
    ],
)
def test_each_size_is_followed_to_the_dimension_that_it_came_from(move):
    shape = (3, 5, 7)
    result = Graph(fxdebug.record(move, (x(*shape),))).vertices[-1].inputs[0]
    for dim, size in enumerate(result.shape):
        origin = axes.history(result.axis(dim)).origin
        assert origin.tensor.is_outsider == (size in shape) or origin.tensor.dtype == "int64"
        assert origin.size == size


@pytest.mark.parametrize("name", models.NAMES)
def test_a_broken_real_model_is_told_both_widths(name):
    model, args, kwargs = models.build(name)
    path = models.break_middle_layer(model)
    failure = fxdebug.record(model, args, kwargs).failure
    layer, _, expected, _, _, _, got, *_ = next(hint for hint in failure.hints if " expects " in hint).split()
    assert (layer, int(expected)) == (path, int(got) + 1)
    assert failure.related


def test_an_exported_program_names_its_layer():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 2))
    exported = torch.export.export(model, (ids(3),))
    assert "layer 0 has 4 rows" in fxdebug.record(exported, (ids(3) + 9,)).failure.hints[0]


@pytest.mark.parametrize(
    ("call", "shapes", "roles"),
    [
        (nn.LSTMCell(4, 8), [(2, 5)], "input hx[0] weight_ih weight_hh bias_ih bias_hh"),
        (nn.GRU(3, 4), [(5, 2, 3), (2, 4)], "input hx"),
        (lambda a, b: torch.einsum("ij,jk", a, b), [(2, 3), (4, 5)], "operands[0] operands[1]"),
    ],
)
def test_each_operand_has_its_parameters_name(call, shapes, roles):
    report = fxdebug.record(call, tuple(map(torch.ones, shapes)))
    assert [operand.role for operand in report.failure.operands] == roles.split()
