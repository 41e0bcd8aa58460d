"""What a pass must keep besides the values, and which of its edits a report points to."""

import copy
import types

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental import const_fold, optimization

from tests.passes.graphs import blamed, check, node, replace, traced


def drop(module, *names):
    for name in names:
        old = node(module, name)
        old.replace_all_uses_with(old.args[0])
        module.graph.erase_node(old)
    module.recompile()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.conv, self.norm = nn.Parameter(torch.rand(1)), nn.Conv1d(5, 2, 1), nn.BatchNorm1d(2)

    def forward(self, x):
        return self.norm(self.conv(x[None] * self.scale.exp()))


def fuse(module):
    return optimization.fuse(module, no_trace=True)


def freeze(module):
    module.scale.requires_grad_(False)
    return module


def bake(module):
    module.register_buffer("baked", module.scale.detach().exp())
    node(module, "scale").target = "baked"
    drop(module, "exp")


@pytest.mark.parametrize("function", [freeze, bake, lambda module: freeze(fuse(module))])
def test_a_weight_that_no_longer_trains_is_a_fault(function):
    report = check(function, graph=traced(Scaled().eval()), backward=True)
    assert (blamed(report)[1], report.failure.phase) == ("scale", "backward")


@pytest.mark.parametrize("function", [fuse, const_fold.split_const_subgraphs])
def test_a_weight_that_is_folded_into_one_that_trains_is_no_fault(function):
    assert check(function, graph=traced(Scaled().eval()), backward=True).failure is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: {"a": list(out["a"])}, None),
        (lambda out: {"a": out["a"][0]}, "the output['a'] was a sequence of 1, and is now a single value"),
        (lambda out: (out["a"],), "the output was a dict, and is now a sequence of 1"),
    ],
)
def test_the_structure_of_the_result_must_stay(change, message):
    def edit(module):
        node(module, "output").args = (change(node(module, "output").args[0]),)
        module.recompile()

    failure = check(edit, graph=fx.symbolic_trace(lambda x: {"a": (x.sin(),)})).failure
    assert (failure and failure.message) == message


def test_an_output_in_another_dtype_or_in_an_inputs_memory_gets_a_note():
    graph = fx.symbolic_trace(lambda x: ((x * 2).double(), x.clone(), x.t()))
    notes = check(lambda module: drop(module, "double", "clone"), graph=graph).comparison.notes
    assert [note.partition(",")[0] for note in notes[1:3]] == [
        "After lambda: The output[0] is float32",
        "After lambda: The output[1] now shares memory with an input",
    ]
    assert len(check(copy.deepcopy, graph=graph).comparison.notes) == 1


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("both", torch.zeros(2, 5, 6))
        self.register_buffer("keys", self.both[0])

    def forward(self, x):
        self.keys.copy_(x)
        return self.both + 1


def test_buffers_that_share_memory_do_so_in_every_copy():
    def part(module):
        module.keys = module.keys.clone()

    def hoist(module):
        node(module, "both").prepend(node(module, "keys"))
        node(module, "add").append(node(module, "copy_"))
        module.recompile()

    assert check(copy.deepcopy, graph=traced(Cache())).failure is None
    for function in (part, hoist):
        assert blamed(check(function, graph=traced(Cache())))[0] == function.__name__


def test_a_change_that_reaches_the_old_graph_too_is_a_fault():
    config = types.SimpleNamespace(factor=1)
    graph = replace(traced(), "sigmoid", lambda x: x * config.factor)
    assert "though copies" in check(lambda module: setattr(config, "factor", 2), graph=graph).failure.message


def test_a_gradient_that_is_only_rounding_is_not_the_error_of_right_passes():
    graph = traced(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)))
    x = torch.randn(2, 3, 6, 6)
    report = check(lambda module: module.to(memory_format=torch.channels_last), graph=graph, x=x, backward=True)
    assert report.failure is None and report.comparison.error < 1e-5


@pytest.mark.parametrize("function", [torch.add, torch.sub])
def test_the_nodes_of_a_lowering_are_suspected_together(function):
    def lower(module):
        x = node(module, "x")
        with module.graph.inserting_before(node(module, "addmm")):
            product = module.graph.call_function(torch.mm, (x, x))
        replace(module, "addmm", function, (product, x))

    report = check(lower, graph=fx.symbolic_trace(lambda x: torch.addmm(x, x, x).relu()), x=torch.randn(4, 4))
    if function is torch.add:
        assert report.failure is None
    else:
        assert report.verdict.cause == "lower added mm and new, which together replace addmm"
        assert "at mm or new\n" in report.summary() and "new = torch.sub(mm, x)" in report.summary()


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 6))

    def forward(self, x):
        total = self.total[0]
        x.cos()
        total.add_(x.mean(0))
        return x.relu()


def test_the_nearest_edit_is_one_that_bears_on_the_red_node():
    summary = check(lambda module: drop(module, "cos", "add_"), graph=traced(Averaging())).summary()
    assert "nearest edit is that it removed add_" in summary and "x.cos()" not in summary

    def unrelated(module):
        drop(module, "cos")
        module.total += 1

    assert "cos" not in check(unrelated, graph=traced(Averaging())).verdict.cause
    report = check(nn.Module.eval, graph=traced(nn.Sequential(nn.ReLU(), nn.Dropout(), nn.Linear(6, 6))))
    assert list(report.edits) == ["_1"] and report.verdict.cause.endswith("changed _1")


def test_an_erased_input_is_red():
    def erase(module):
        module.graph.erase_node(node(module, "x"))
        module.recompile()

    graph = fx.symbolic_trace(lambda x: torch.ones(2))
    assert check(erase, graph=graph).verdict.cause == "erase removed x"


def test_a_hint_calls_a_node_by_its_name_in_the_graph():
    graph = fx.symbolic_trace(lambda x: x.unsqueeze(0).sin().unsqueeze(0))
    assert "the result of unsqueeze_1" in check(lambda module: drop(module, "unsqueeze_1"), graph=graph).summary()
