"""Users' pickles name our classes by module path, so these samples from format 1 must always open."""

import pickle
import sys

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.schema.data import Comparison
from tests.support import STORED, saved


def unpickle(name):
    return pickle.loads((STORED / f"{name}-v1.pickle").read_bytes())


def test_a_checked_models_options_still_apply(reports):
    fxdebug.checked(nn.Identity())
    model = unpickle("checked-model")
    assert model(torch.tensor([torch.nan])).isnan().all()  # it was stored with on_nonfinite="warn"
    assert saved(reports) == ["Stored.json"]


def test_a_probe_goes_on_from_its_last_step(capsys):
    unpickle("probe")(torch.tensor([2.0]))
    assert capsys.readouterr().out == "mid FW f32[1] finite, step 2\n[2.0]\n"


def test_a_breakpoint_keeps_its_condition_and_its_childs_keys(monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(1))
    layer = unpickle("breakpoint")
    layer(torch.ones(2)).backward()
    assert not stops
    layer(torch.ones(2) * torch.nan).backward(torch.tensor([torch.inf]))
    assert len(stops) == 2
    nn.Linear(2, 1).load_state_dict(layer.state_dict())


def test_a_report_is_the_same_as_its_json():
    assert unpickle("report") == fxdebug.load(STORED / "report-v1.json")


def test_a_report_with_a_history(tmp_path):
    report = unpickle("report-with-history")
    assert len(report.history.steps) == 15 and report.history.calm_until is None
    assert fxdebug.load(report.save(tmp_path / "report.json")) == report
    assert "expects 2 features" in report.summary() and report.save(tmp_path / "report.svg").exists()


def test_a_comparison_from_before_own_errors_has_their_defaults():
    comparison = Comparison.__new__(Comparison)
    comparison.__setstate__(["Net", 0.1, 0.01, {"add": 0.1}, {}, None, ()])  # as `pickle` does
    assert comparison == Comparison("Net", 0.1, 0.01, {"add": 0.1})


def test_a_traced_graph_runs_updates_its_argument_and_guards():
    graph, x, cache = unpickle("traced-graph"), torch.rand(2, 2), {}
    expected = (x.exp() * 3 + 1) * torch.tensor([[2], [1]])
    assert torch.equal(graph(x, cache, 3)["y"], expected)
    assert torch.equal(cache["last"], expected)
    with pytest.raises(RuntimeError, match=r"the condition at model\.py:4"):
        graph(-x, {}, 3)


def test_a_checked_method_is_still_checked_and_bound_to_its_own_layer(reports):
    layer = unpickle("checked-method")
    assert layer.forward.__wrapped__.__self__ is layer
    assert layer(torch.tensor([torch.nan])).isnan().all()
    assert saved(reports) == ["Stored.json"]
