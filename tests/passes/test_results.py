"""Passes that change what the graph computes, and their look-alikes that don't."""

import copy
import random

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module

import fxdebug
from tests import torch_passes
from tests.passes.graphs import (
    as_expit,
    blamed,
    check,
    divide_by_multiplying,
    edits,
    forget_alpha,
    node,
    replace,
    traced,
)


def test_right_passes_get_a_report_of_all_that_they_did():
    report = check(as_expit, divide_by_multiplying, backward=True)
    assert (report.failure, report.comparison.stage) == (None, None)
    assert edits(report) == {"sigmoid": "changed", "truediv": "removed", "product": "added", "last": "changed"}
    assert "Net came through 2 passes intact" in report.summary()


def test_what_compare_concludes_is_the_advice_but_no_advice_on_the_model_is_given():
    def drop_alpha(module):
        module.graph.find_nodes(op="call_function", target=torch.add)[0].kwargs = {}
        module.recompile()

    def cut_a_column(module):
        module.graph.find_nodes(op="call_method", target="narrow")[0].update_arg(3, 3)
        module.recompile()

    graph = fx.symbolic_trace(lambda x: torch.add(x.narrow(1, 0, 4), x.sin(), alpha=0.5))
    summary = fxdebug.check_passes(graph, [drop_alpha], (torch.randn(2, 4),)).summary()
    assert "where the old graph has 0.5" in summary and "make alpha 0.5" in summary
    summary = fxdebug.check_passes(graph, [cut_a_column], (torch.randn(2, 4),)).summary()
    assert "change cut_a_column, so that" in summary and "change the 3" not in summary


def test_a_node_that_takes_a_removed_ones_place_is_shown_with_its_line():
    def merge(module):
        first, second = module.graph.find_nodes(op="call_method", target="softmax")
        second.replace_all_uses_with(first)
        module.graph.erase_node(second)
        module.recompile()

    graph = fx.symbolic_trace(lambda x: x.softmax(dim=0) * x.softmax(dim=1).sin())
    summary = fxdebug.check_passes(graph, [merge], (torch.randn(2, 4),)).summary()
    assert "merge made sin use softmax in the place of softmax_1" in summary
    assert "softmax = x.softmax(dim = 0)" in summary and "softmax_1 = x.softmax(dim = 1)" in summary


def test_a_new_write_in_place_before_the_red_node_is_the_cause_and_a_later_one_is_not():
    def in_place(module):
        for relu in module.graph.find_nodes(op="call_method", target="relu"):
            relu.target = "relu_"
        module.recompile()

    def block(x):
        hidden = x.sin()
        return (hidden + hidden.relu().cos()).relu()

    summary = fxdebug.check_passes(fx.symbolic_trace(block), [in_place], (torch.randn(2, 4),)).summary()
    assert "in_place changed relu, which now overwrites an operand of add" in summary and "no later node" in summary


def test_a_node_that_is_bypassed_is_shown_with_its_line():
    def bypass(module):
        (sine,) = module.graph.find_nodes(op="call_method", target="sin")
        sine.args = sine.args[0].args[:1]
        module.recompile()

    summary = fxdebug.check_passes(fx.symbolic_trace(lambda x: x.roll(1).sin()), [bypass], (torch.randn(4),)).summary()
    assert "tighten the pass's match" in summary and "give it" not in summary
    assert "used roll = x.roll(1) " in " ".join(summary.split()) + " "


def test_a_pass_that_rewrites_a_weight_is_not_told_to_copy_the_old_one():
    def fold(module):
        module.get_submodule("0").weight.data.normal_()

    graph = fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    summary = fxdebug.check_passes(graph, [fold], (torch.randn(2, 8),)).summary()
    assert "the formula for each new weight" in summary and "load" not in summary


def test_the_summary_has_the_pass_its_line_and_the_nodes_code_before_and_after():
    report = check(as_expit, forget_alpha, divide_by_multiplying)
    assert blamed(report) == ("forget_alpha", "difference")
    lines = [" ".join(line.split()) for line in report.summary().splitlines()]
    assert "forget_alpha (pass 2 of 3)" in lines[0]
    assert "before sub = torch.sub(sigmoid, x, alpha = 3)" in lines
    assert "after difference = sigmoid - x" in lines
    assert [frame.function for frame in report.failure.frames] == ["forget_alpha", "replace"]
    assert 'return replace(module, "sub"' in report.summary() and "graph.create_node(" in report.summary()


def setting(name, **fields):
    def edit(module):
        for field, value in fields.items():
            setattr(node(module, name), field, value)
        module.recompile()

    return edit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_first_wrong_pass_is_named_though_the_next_undoes_it(dtype):
    alpha = 3.5 if dtype is torch.float32 else 3.0001  # which changes no bit in bfloat16
    report = check(
        as_expit,
        setting("sub", kwargs={"alpha": alpha}),
        setting("sub", kwargs={"alpha": 3}),
        graph=traced().to(dtype),
    )
    assert blamed(report) == ("edit", "sub") and "pass 2 of 3" in report.summary()


class Rounding(nn.Module):
    def forward(self, x):
        return torch.sub(x, x.sin(), alpha=3).bfloat16().float()


@pytest.mark.parametrize("later", [lambda module: None, lambda module: 1 / 0])
def test_a_fault_that_changes_no_bit_is_found_in_the_end_or_before_a_later_one(later):
    report = check(setting("sub", kwargs={"alpha": 3.0001}), later, graph=traced(Rounding()), x=torch.ones(2))
    assert blamed(report) == ("edit", "sub")


def test_a_weight_or_a_layers_setting_that_a_pass_changes_is_its_nodes_edit():
    def scale(module):
        module.first.bias.data.mul_(2)

    def widen(module):
        module.norm.eps = 0.1

    report = check(as_expit, scale)
    assert blamed(report) == ("scale", "first") and "# with another bias" in report.edits["first"].after
    assert report.failure.frames[-1].code == "def scale(module):"
    report = check(widen)
    assert blamed(report) == ("widen", "norm") and report.edits["norm"].after.endswith("# eps=0.1")


def test_a_scale_that_is_folded_into_a_weight_is_no_fault():
    def fold(module):
        module.last.weight.data /= 7
        node(module, "truediv").replace_all_uses_with(node(module, "sub"))
        module.graph.erase_node(node(module, "truediv"))
        module.recompile()

    assert check(fold).failure is None


def test_a_dropped_write_to_a_buffer_is_a_fault():
    def drop(module):
        module.graph.erase_node(node(module, "add_"))
        module.recompile()

    report = check(drop)
    assert blamed(report)[0] == "drop" and "add_ = calls.add_(mean)" in report.summary()


@pytest.mark.parametrize(
    ("function", "kind", "deed"),
    [
        (lambda x: x.long(), "mismatch", "changed the results"),
        (lambda x: x.repeat(1, 2), "mismatch", "changed the results"),
        (lambda x: x.view(4), "exception", "made it raise"),
        (lambda x: (x - 99).log(), "nonfinite", "made it yield NaN or inf"),
    ],
)
def test_another_dtype_or_shape_an_error_and_a_nan_are_faults(function, kind, deed, capfd):
    graph = traced(nn.Sequential(nn.Linear(6, 3), nn.Identity()))
    report = check(lambda module: replace(module, "_1", function), graph=graph)
    assert (blamed(report), report.failure.kind) == (("lambda", "new"), kind)
    assert deed in report.summary() and capfd.readouterr() == ("", "")


def test_an_error_in_the_generated_code_itself_prints_nothing(capfd):
    report = check(setting("sub", kwargs={"beta": 3}))
    assert (blamed(report), report.failure.error_type) == (("edit", "sub"), "TypeError")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_changed_gradient_is_a_fault_only_with_backward(has_weights):
    def cut(module):
        return replace(module, "sigmoid", lambda x: x.sigmoid().detach() + 0 * x)

    graph = traced() if has_weights else fx.symbolic_trace(lambda x: torch.sigmoid(x) * x)
    assert check(cut, graph=graph).failure is None
    report = check(cut, graph=graph, backward=True)
    assert (blamed(report), report.failure.phase) == (("cut", "new"), "backward")


def test_a_tolerance_is_the_limit_for_each_pass():
    nudge = setting("sub", kwargs={"alpha": 3.001})
    assert check(nudge, tolerance=0.01).failure is None
    assert blamed(check(nudge, tolerance=1e-6)) == ("edit", "sub")


def test_a_whole_number_among_the_results_counts():
    graph = fx.symbolic_trace(lambda x: (x + 1, x.size(0)))

    def other_size(module):
        node(module, "size").update_arg(1, 1)
        module.recompile()

    assert "is 6, and the old graph's is 5" in check(other_size, graph=graph).failure.message
    assert check(copy.deepcopy, graph=graph).failure is None


class Swapping(fx.Transformer):
    def call_function(self, target, args, kwargs):
        if target is torch.sigmoid:
            return super().call_function(torch.sub, (args[0], 1), {})  # which takes the name of the later sub
        return super().call_function(target, args, kwargs)


def test_a_new_graph_is_matched_with_the_old_one_whatever_its_names():
    assert edits(check(lambda module: fx.Transformer(module).transform(), copy.deepcopy)) == {}
    report = check(lambda module: Swapping(module).transform())
    assert blamed(report) == ("lambda", "sub")
    assert edits(report) == {"sigmoid": "removed", "sub": "added", "sub_1": "changed"}
    assert report.failure.frames[-1].function == "call_function"


def split(module):
    later = ("sigmoid", "sub", "truediv", "last")
    return split_module(module, module, lambda each: int(each.name in later), keep_original_order=True)


@pytest.mark.parametrize(("name", "function"), [("sigmoid", torch.tanh), ("last", torch.tanh)])
def test_the_red_node_may_lie_in_a_submodules_graph(name, function):
    def spoil(module):
        replace(module.submod_1, name, function)

    assert check(split, backward=True).failure is None
    report = check(split, spoil)
    assert blamed(report) == ("spoil", "new")
    assert next(each.module for each in report.nodes if each.name == "new") == "submod_1"


def test_the_graph_its_state_the_inputs_and_the_random_streams_are_left_as_they_were():
    def vandalise(module):
        torch.rand(3), random.random()
        module.first.weight.data.zero_()
        module.calls += 1
        module.norm.eps = 1
        node(module, "sub").meta["seen"] = True
        return forget_alpha(module)

    def state():
        tensors = [*graph.state_dict().values(), x, torch.get_rng_state()]
        nodes = [(each.name, dict(each.meta)) for each in graph.graph.nodes]
        gradients = [weight.grad for weight in graph.parameters()]
        return [tensor.tolist() for tensor in tensors], random.getstate(), graph.code, graph.norm.eps, nodes, gradients

    graph, x, methods = traced(), torch.randn(5, 6), (dict(vars(fx.Node)), dict(vars(fx.Graph)))
    before = state()
    assert blamed(check(vandalise, graph=graph, x=x, backward=True))[0] == "vandalise"
    assert state() == before and methods == (vars(fx.Node), vars(fx.Graph))


class Restless(nn.Module):
    """It draws, and writes to its input, its statistics and its embedding's weight."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.embed = nn.BatchNorm1d(6), nn.Dropout(), nn.Embedding(2, 6, max_norm=0.5)

    def forward(self, x):
        return torch.sigmoid(self.drop(self.norm(x.mul_(2)))) + self.embed((x[:, 0] > 0).long())


def test_a_graph_with_side_effects_and_random_draws_raises_no_alarm():
    def drawing(module):
        torch.rand(1)

    graph = traced(Restless())
    assert check(drawing, as_expit, graph=graph).failure is None
    assert blamed(check(drawing, setting("sigmoid", target=torch.tanh), graph=graph)) == ("edit", "sigmoid")


def test_the_copy_keeps_the_graphs_hooks_and_tied_weights():
    graph = traced(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))
    graph.get_submodule("1").weight = graph.get_submodule("0").weight
    graph.register_forward_hook(lambda module, args, result: result + 1)
    seen = []
    assert check(seen.append, graph=graph).failure is None
    x = torch.randn(6)
    assert len(list(seen[0].parameters())) == 3 and torch.equal(seen[0](x), graph(x))


@pytest.mark.parametrize("x", [torch.randn(5, 4), torch.full((5, 6), torch.nan)])
def test_a_graph_that_fails_as_it_is_blames_no_pass(x):
    ran = []
    report = check(ran.append, x=x)
    assert blamed(report)[0] is None and not ran
    assert "before any pass" in report.summary()


def test_a_graph_that_differs_from_itself_or_returns_no_tensor_is_not_checked():
    draws = iter(range(99))
    unsteady = replace(traced(), "sigmoid", lambda x: x + next(draws))
    for graph, words in ((unsteady, "two runs"), (fx.symbolic_trace(lambda x: None), "no tensor")):
        report = check(copy.deepcopy, graph=graph)
        assert blamed(report)[0] is None and words in report.summary()


def test_sparse_and_nan_buffers_and_inference_mode_raise_no_alarm():
    graph, x = traced(), torch.ones(6)
    graph.first.register_buffer("links", torch.eye(3).to_sparse())
    graph.norm.register_buffer("unset", torch.tensor(torch.nan))
    with torch.inference_mode():
        report = check(as_expit, graph=graph, x=x, backward=True)
    assert report.failure is None and edits(report) == {"sigmoid": "changed"}


def test_torchs_own_passes_are_clean_on_real_models():
    graph, args = torch_passes.graph_of("resnet", "symbolic_trace")
    passes = [torch_passes.fuse_conv_and_batch_norm, torch_passes.split_in_three]
    report = fxdebug.check_passes(graph, passes, args)
    assert report.failure is None and "removed" in edits(report).values()
    graph, args = torch_passes.graph_of("gpt2", "trace")
    report = fxdebug.check_passes(graph, [torch_passes.fold_constants], args)
    assert report.failure is None and "removed" in edits(report).values()
