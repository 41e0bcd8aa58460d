import copy

import torch
from torch import nn

import fxdebug
from tests.support import Apply, Net, around, assert_identical, node_named, red

X = torch.linspace(-1, 1, 12).view(3, 4)


def test_a_healthy_run_lists_every_node_with_its_facts():
    report = fxdebug.record(Net(), (X,))
    assert report.failure is None
    assert [(node.name, node.op, node.module) for node in report.nodes] == [
        ("x", "placeholder", ""),
        ("fc1_weight", "get_attr", "fc1"),
        ("fc1_bias", "get_attr", "fc1"),
        ("linear", "call_function", "fc1"),
        ("hidden", "call_function", ""),
        ("fc2_weight", "get_attr", "fc2"),
        ("fc2_bias", "get_attr", "fc2"),
        ("linear_1", "call_function", "fc2"),
        ("output", "output", ""),
    ]
    (tensor,) = node_named(report, "hidden").outputs
    assert (tensor.shape, tensor.dtype, tensor.device, tensor.flag) == ((3, 8), "float32", "cpu", None)
    assert all(node.stack[-1].file == "tests/support.py" for node in report.nodes)


def test_a_failure_is_in_the_report_and_nowhere_else(reports, capsys):
    assert red(fxdebug.record(fxdebug.checked(Net(hidden=7)), (X,))).module == "fc2"
    assert red(fxdebug.record(around(lambda x: (x * 0).sqrt()), (X,), backward=True)).function == "sqrt"
    assert not reports.exists()
    assert capsys.readouterr() == ("", "")


def test_buffers_gradients_inputs_and_the_random_stream_are_left_as_found():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(), Net()), X.clone()
    model(X.clone()).sum().backward()

    def state():
        return x, model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()

    before = copy.deepcopy(state())
    assert node_named(fxdebug.record(model, (x,), backward=True), "3_fc1_weight").gradients
    assert_identical(state(), before)


def test_backward_differentiates_the_loss_where_there_is_one():
    x = X.clone().requires_grad_()
    assert fxdebug.record(lambda x: {"loss": x.sum(), "other": (x * 0).sqrt()}, (x,), backward=True).failure is None
    assert fxdebug.record(lambda x: {"sum": x.sum(), "other": (x * 0).sqrt()}, (x,), backward=True).failure


def test_a_reader_depends_on_a_write_through_a_view():
    def function(x):
        base = x.clone()
        base[0].zero_()
        return base + 1

    report = fxdebug.record(function, (X,))
    rewritten = node_named(report, node_named(report, "add").inputs[0])
    assert rewritten.inputs == ("base", "zero")


def test_a_shared_module_appears_at_each_call_and_its_weight_once():
    layer = nn.Linear(4, 4, bias=False)
    report = fxdebug.record(nn.Sequential(layer, layer), (X,))
    assert [node.inputs[1] for node in report.nodes if node.function == "linear"] == ["0_weight", "0_weight"]


def test_nested_inputs_are_named_by_their_path():
    report = fxdebug.record(lambda batch, *, more: batch["image"] + more[0], ({"image": X},), {"more": [X + 1]})
    assert [node.target for node in report.nodes if node.op == "placeholder"] == ["batch['image']", "more[0]"]


def test_flags_have_their_priority():
    def flags(*values):
        return fxdebug.record(torch.clone, (torch.tensor(values),)).nodes[1].outputs[0].flag

    inf, nan = torch.inf, torch.nan
    assert [flags(nan, inf), flags(-inf, inf), flags(-inf, 0), flags(0.0), flags()] == [
        "nan",
        "inf",
        "-inf",
        None,
        None,
    ]


def test_a_module_added_after_the_first_call_gets_its_path():
    model = nn.Sequential(nn.ReLU())
    fxdebug.record(model, (X,))
    model.insert(0, Apply(torch.sin))
    assert [node.module for node in fxdebug.record(model, (X,)).nodes if node.kind == "op"] == ["0", "1"]


def test_a_whole_training_step_leaves_no_mark_either():
    model, outer = nn.Sequential(nn.BatchNorm1d(4), Net()), torch.ones(2, requires_grad=True)
    optimiser, generator = torch.optim.SGD(model.parameters(), lr=1), torch.Generator()
    model(X).sum().backward()

    def step(x):
        optimiser.zero_grad()
        hidden = model[0].forward(x) + torch.rand(4, generator=generator)
        (model[1](hidden) * outer).sum().backward()
        optimiser.step()

    def state():
        return model.state_dict(), [p.grad for p in model.parameters()], generator.get_state()

    before = copy.deepcopy(state())
    assert fxdebug.record(step, (X,)).failure is None
    assert_identical(state(), before)
    assert outer.grad is None


def test_the_callers_own_graph_survives_a_recorded_backward():
    leaf = torch.ones(4, requires_grad=True)
    held = leaf.exp()
    fxdebug.record(lambda x: x * held, (X,), backward=True)
    held.sum().backward()
    assert_identical(leaf.grad, held.detach())


@torch.inference_mode()
def test_a_backward_is_recorded_whatever_the_callers_mode():
    with torch.inference_mode(False):
        model = around(lambda x: (x * 0).sqrt())
    assert fxdebug.record(model, (X,), backward=True).failure.phase == "backward"


def test_a_fault_in_the_history_of_a_checked_call_is_not_recorded_or_reported(reports):
    weight = torch.ones(4, requires_grad=True)
    steep = fxdebug.checked(lambda w: (w * 0).sqrt())(weight)
    report = fxdebug.record(lambda x: x * steep, (torch.ones(4),), backward=True)
    assert (report.failure, reports.exists()) == (None, False)
    assert any(node.gradients for node in report.nodes)
