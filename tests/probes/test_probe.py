import copy
import dataclasses
import functools
import math
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import fxdebug
from fxdebug import Breakpoint, Probe

NAN, INF = float("nan"), float("inf")


def test_a_line_for_each_forward_and_each_backward(capsys):
    x = torch.tensor([[0.0, 4.0]], requires_grad=True)
    hidden = x * 1
    assert Probe("enc")(hidden) is hidden
    hidden.sqrt().sum().backward()
    assert capsys.readouterr().out == "enc FW f32[1,2] finite, step 1\nenc BW f32[1,2] inf, step 1\n"


@pytest.mark.parametrize(("values", "flag"), [([NAN, INF], "nan"), ([-INF, INF], "inf"), ([-INF, 0], "-inf")])
def test_the_flag_is_the_worst_value(values, flag, capsys):
    Probe("p")(torch.tensor(values, dtype=torch.bfloat16))
    assert capsys.readouterr().out == f"p FW bf16[2] {flag}, step 1\n"


def test_containers_are_opened_and_anything_else_shows_its_type(capsys):
    state = dataclasses.make_dataclass("State", ["h"])(torch.ones(1, requires_grad=True))
    value = [{"ids": torch.arange(3)}, (None, "text"), state, []]
    value.append(value)
    assert Probe("p\x1b")(value) is value
    state.h.backward()
    assert [line.removesuffix(", step 1") for line in capsys.readouterr().out.splitlines()] == [
        r"p\x1b[0]['ids'] FW i64[3] finite",
        r"p\x1b[1][0] FW NoneType",
        r"p\x1b[1][1] FW str",
        r"p\x1b[2].h FW f32[1] finite",
        r"p\x1b[3] FW list",
        r"p\x1b[4] FW list",
        r"p\x1b[2].h BW f32[1] finite",
    ]


def test_print_adds_the_values_both_ways(capsys):
    (Probe("p", print=True)(torch.tensor([1.5, 2.5], requires_grad=True)) * 3).sum().backward()
    assert capsys.readouterr().out.splitlines()[1::2] == ["[1.5, 2.5]", "[3.0, 3.0]"]


def test_probes_share_a_logger_and_choose_their_number():
    log = []
    x = torch.tensor([1.0, 3.0, NAN, INF, -INF], requires_grad=True)
    model = nn.Sequential(Probe("a", log=log.append), Probe("b", log=log.append, reduce=lambda t: t[1]))
    model(x)
    (model(x) * 2).sum().backward()
    assert [(s["name"], s["direction"], s["step"], s.get("value")) for s in log] == [
        *[("a", "FW", 1, None), ("b", "FW", 1, 3.0), ("a", "FW", 2, None), ("b", "FW", 2, 3.0)],
        *[("a", "BW", 2, None), ("b", "BW", 2, 2.0)],
    ]
    expected = {"min": 1, "max": 3, "mean": 2, "std": math.sqrt(2), "nan": 1, "inf": 2}
    assert log[0] == {"name": "a", "direction": "FW", "step": 1} | expected


def test_a_sparse_summary_counts_the_zeros_and_an_empty_one_has_no_mean():
    log, dense = [], torch.tensor([[0.0, 2.0], [0.0, 5.0]])
    Probe("p", log=log.append)([dense.to_sparse(), torch.empty(0), torch.empty(2, device="meta")])
    assert (log[0]["min"], log[0]["mean"], log[0]["std"]) == pytest.approx((0, 1.75, dense.std().item()))
    assert math.isnan(log[1]["mean"]) and math.isnan(log[2]["max"])


def test_a_hook_on_a_leaf_is_gone_after_its_backward(capsys):
    weight = torch.ones(2, requires_grad=True)
    Probe("p")(weight).sum().backward()
    capsys.readouterr()
    weight.sum().backward()
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    "make",
    [lambda h: h, lambda h: h.view(3, 2), lambda h: h.T[1:]],
    ids=["whole", "view", "transposed slice"],
)
@pytest.mark.parametrize("relu", [torch.relu, torch.relu_])
def test_before_an_in_place_op_the_gradient_is_that_of_the_old_value(make, relu):
    seen = []
    x = torch.tensor([[1.0, -2.0, 3.0], [-4.0, 5.0, -6.0]], requires_grad=True)
    hidden = make(x * 1)
    expected = (hidden > 0) * 7.0
    loss = (relu(Probe("p", reduce=seen.append)(hidden)) * 7).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert len(seen) == 3 and torch.equal(seen[1], expected) and torch.equal(seen[2], expected)


def keep_matmuls(context, op, *args, **kwargs):
    policy = checkpoint.CheckpointPolicy
    return policy.MUST_SAVE if "mm" in str(op) or "sum" in str(op) else policy.PREFER_RECOMPUTE


SELECTIVE = functools.partial(checkpoint.create_selective_checkpoint_contexts, keep_matmuls)
RUNNERS = {
    "plain": lambda block, x: block(x),
    "checked": lambda block, x: fxdebug.checked(block)(x),
    "reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint.checkpoint, use_reentrant=False, context_fn=SELECTIVE),
}


def train_once(runner, probe, wrap):
    torch.manual_seed(0)
    first = nn.Linear(4, 4)
    layers = [probe("in"), wrap(nn.Linear(4, 4)), probe("mid"), nn.Tanh(), nn.Dropout(), nn.Linear(4, 4)]
    block = nn.Sequential(*layers, probe("out"))
    hidden = first(torch.randn(2, 3, 4))
    output = hidden + runner(block, hidden) * hidden
    output.square().sum().backward()
    return [output, *(p.grad for p in (*first.parameters(), *block.parameters())), torch.get_rng_state()]


@pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)
def test_no_result_changes_and_each_visit_is_told_once(runner, monkeypatch):
    log, stops = [], []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(torch.ones(2, 2) @ torch.ones(2)))
    probe = functools.partial(Probe, print=True, log=log.append, reduce=lambda t: (t @ t.mT).sum())
    probed = train_once(runner, probe, functools.partial(Breakpoint, backward=True))
    plain = train_once(runner, nn.Identity, lambda module: module)
    assert all(map(torch.equal, probed, plain))
    told = [f"{s['name']} {s['direction']} {s['step']}" for s in log]
    assert told == ["in FW 1", "mid FW 1", "out FW 1", "out BW 1", "mid BW 1", "in BW 1"]
    assert len(stops) == 2


def test_copies_work_on_their_own_and_a_deep_copy_keeps_the_logger(tmp_path, capsys):
    weight, probe = torch.ones(1, requires_grad=True), Probe("p", print=True)
    probe(weight)
    pickle.loads(pickle.dumps(probe))(weight)
    assert "step 2\n[1.0]" in capsys.readouterr().out
    with open(tmp_path / "log.txt", "w") as file:
        copy.deepcopy(Probe("q", log=functools.partial(print, file=file)))(weight)
    assert "'name': 'q'" in (tmp_path / "log.txt").read_text()
    assert not probe.state_dict() and repr(probe) == "Probe('p')"


def test_under_torch_func_the_whole_batch_is_shown(capsys):
    probe = Probe("p")
    gradient = torch.func.vmap(torch.func.grad(lambda x: probe(x * 2).square().sum()))(torch.ones(3, 2))
    assert gradient.eq(8).all()
    assert capsys.readouterr().out == "p FW f32[3,2] finite, step 1\np BW f32[3,2] finite, step 1\n"


def test_a_compiled_model_still_reports(capsys):
    model = nn.Sequential(Breakpoint(nn.Linear(2, 2), when="nonfinite"), Probe("p"), nn.Tanh())
    torch.compile(model, backend="eager")(torch.ones(2)).sum().backward()
    assert capsys.readouterr().out == "p FW f32[2] finite, step 1\np BW f32[2] finite, step 1\n"


def test_symbolic_tracing_keeps_the_probe_and_export_drops_it(capsys):
    model = nn.Sequential(nn.Tanh(), Probe("p"))
    torch.export.export(model, (torch.ones(2),))
    torch.fx.symbolic_trace(model)(torch.ones(3))
    assert capsys.readouterr().out == "p FW f32[3] finite, step 1\n"


@pytest.mark.parametrize(("name", "node"), [("hidden", "hidden"), ("after tanh", "after_tanh"), ("self", "_1")])
def test_a_symbolic_traces_node_is_named_after_the_probe(name, node):
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Tanh(), Probe(name), nn.ReLU()))
    assert [each.name for each in traced.graph.nodes if each.target == "1"] == [node]
    assert traced(torch.zeros(2)).tolist() == [0, 0]


def test_in_a_graph_a_probe_is_one_node_with_its_name():
    model = nn.Sequential(nn.Tanh(), Probe("after tanh", print=True, reduce=torch.norm), nn.Sigmoid())
    nodes = fxdebug.record(model, (torch.ones(2, requires_grad=True),)).nodes
    assert [node.kind for node in nodes] == ["input", "op", "probe", "op", "output"]
    assert nodes[2].label == "after tanh" and nodes[3].inputs == (nodes[2].name,)


def test_a_guard_mode_replay_is_silent_and_counts_nothing(monkeypatch, capsys, tmp_path):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(1))
    model = nn.Sequential(Probe("p"), Breakpoint(nn.Linear(2, 2)))
    model[0].register_forward_hook(lambda _, x, y: fxdebug.TensorInspector(y).dump_to_file("y") and None)
    fxdebug.checked(model, mode="guard")
    with pytest.raises(RuntimeError):
        model(torch.ones(1, 3))
    model(torch.ones(1, 2))
    lines = [line for line in capsys.readouterr().out.splitlines() if "FW" in line]
    assert lines == ["p FW f32[1,3] finite, step 1", "p FW f32[1,2] finite, step 2"]
    assert len(stops) == 2 and len(list(tmp_path.glob("y_*.npy"))) == 2


@pytest.mark.parametrize("options", [{"name": nn.ReLU()}, {"name": "p", "log": []}, {"name": "p", "reduce": "max"}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(TypeError, match="must be a"):
        Probe(**options)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(("layout", "text"), [(torch.strided, "f32[2,?,?]"), (torch.jagged, "f32[2,?,3]")])
def test_a_ragged_tensor_reads_the_same_in_a_probe_a_hint_and_a_picture(layout, text, capsys):
    rows = torch.nested.nested_tensor([torch.ones(4, 3), torch.ones(1, 3)], layout=layout)
    report = fxdebug.record(Probe("rows"), (rows,))
    assert capsys.readouterr().out == f"rows FW {text} finite, step 1\n"
    assert str(report.nodes[0].outputs[0]) == text
    assert text in report.to_pydot().to_string().replace("&#93;", "]")


def test_each_tensor_in_an_object_gets_a_line_as_it_gets_a_node(capsys):
    cache = types.SimpleNamespace(length=3, layers=[types.SimpleNamespace(keys=torch.ones(2))])
    report = fxdebug.record(Probe("p"), ((cache, types.SimpleNamespace(length=3)),))
    assert capsys.readouterr().out.splitlines() == [
        "p[0].layers[0].keys FW f32[2] finite, step 1",
        "p[1] FW SimpleNamespace, step 1",
    ]
    assert [node.kind for node in report.nodes].count("probe") == 1
