import copy
import io
import pickle
import sys

import pexpect
import pytest
import torch
from torch import nn

import fxdebug
from fxdebug import Breakpoint

NAN = float("nan")


@pytest.fixture
def stops(monkeypatch):
    """What a debugger would have at hand, stop by stop."""
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(dict(sys._getframe(1).f_locals)))
    return seen


def test_it_stops_before_the_child_runs_with_the_inputs_at_hand(stops):
    child, x, y = nn.Bilinear(2, 2, 1), torch.ones(1, 2), torch.ones(1, 3)
    with pytest.raises(RuntimeError):
        Breakpoint(child)(x, input2=y)
    [stop] = stops
    assert stop["module"] is child and stop["inputs"][0] is x and stop["kwargs"]["input2"] is y


def test_backward_stops_again_at_the_gradient_even_before_an_in_place_op(stops):
    hidden = Breakpoint(nn.Linear(2, 4), backward=True)(torch.randn(2, 3, 2))
    expected = (hidden > 0).float()
    hidden.relu_().sum().backward()
    assert len(stops) == 2 and torch.equal(stops[1]["gradient"], expected)


def test_a_predicate_chooses_the_calls_both_ways(stops):
    wrapped = Breakpoint(nn.Linear(2, 2), when=lambda x: x.max() > 5, backward=True)
    wrapped(torch.ones(2)).sum().backward()
    assert not stops
    wrapped(torch.full((2,), 6.0)).sum().backward()
    assert len(stops) == 2


def test_nonfinite_stops_only_where_the_value_is(stops):
    wrapped = Breakpoint(nn.Identity(), when="nonfinite", backward=True)
    wrapped(torch.ones(2, requires_grad=True)).sqrt().sum().backward()
    assert not stops
    wrapped({"deep": [None, torch.tensor([NAN])]})
    wrapped(torch.zeros(2, requires_grad=True)).sqrt().sum().backward()
    assert ["gradient" in stop for stop in stops] == [False, True]


def test_pythonbreakpoint_applies(monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert Breakpoint(nn.ReLU())(torch.tensor(-1.0)) == 0


def test_attributes_modes_and_conversions_reach_the_child():
    child = nn.Linear(2, 3).eval()
    wrapped = Breakpoint(child)
    assert not wrapped.training and wrapped.weight is child.weight and wrapped.out_features == 3
    assert wrapped.train().training and child.training and not wrapped.eval().module.training
    assert wrapped.to(torch.float64) is wrapped and child.weight.dtype == torch.float64
    wrapped.bias = tied = nn.Parameter(torch.zeros(3))
    assert child.bias is tied and repr(child) in repr(wrapped)
    with pytest.raises(AttributeError, match="'Linear' object has no attribute 'nothing'"):
        _ = wrapped.nothing


def test_a_wrapped_container_is_still_indexed():
    layers = [nn.ReLU(), nn.Tanh()]
    wrapped = Breakpoint(nn.Sequential(*layers))
    assert len(wrapped) == 2 and list(wrapped) == layers and wrapped[1] is layers[1] and Breakpoint(layers[0])


def build(wrap):
    holder = nn.ModuleDict({"module": wrap(nn.BatchNorm1d(2)), "module2": nn.Linear(2, 2)})
    return wrap(nn.Sequential(nn.Linear(2, 2), wrap(wrap(holder)), nn.Linear(2, 2)))


@pytest.mark.parametrize("twin", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_checkpoints_load_with_and_without_it(twin):
    for source, target in [
        (build(lambda m: m), twin(build(Breakpoint))),
        (twin(build(Breakpoint)), build(lambda m: m)),
    ]:
        file = io.BytesIO()
        torch.save(source.state_dict(), file)
        state = torch.load(io.BytesIO(file.getvalue()))
        target.load_state_dict(state)
        assert list(state) == list(target.state_dict())
        assert state._metadata["1.module"]["version"] == 2
        assert all(map(torch.equal, source.parameters(), target.parameters()))


def test_missing_and_unexpected_keys_read_as_without_it():
    state = build(lambda m: m).state_dict()
    state["1.module.extra"] = state.pop("1.module.weight")
    assert tuple(build(Breakpoint).load_state_dict(state, strict=False)) == (
        ["1.module.weight"],
        ["1.module.extra"],
    )


def test_a_copy_of_a_wrapped_graph_module_is_still_wrapped(stops):
    copy.deepcopy(Breakpoint(torch.fx.symbolic_trace(nn.ReLU())))(torch.ones(1))
    assert len(stops) == 1


def test_what_is_computed_in_the_debugger_stays_out_of_the_graph(monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", lambda: sys._getframe(1).f_locals["inputs"][0].exp())
    report = fxdebug.record(Breakpoint(nn.Tanh(), when=lambda x: x.sum() > 0), (torch.ones(2),))
    assert [node.function for node in report.nodes if node.kind == "op"] == ["tanh"]


def test_bad_options_are_refused_at_once():
    with pytest.raises(TypeError, match=r"wraps an nn\.Module, not builtin"):
        Breakpoint(torch.relu)
    with pytest.raises(ValueError, match="not 'nan'"):
        Breakpoint(nn.ReLU(), when="nan")


def test_a_real_pdb_stops_both_ways_on_a_real_terminal(terminal):
    child = terminal(
        "import torch, fxdebug\n"
        "model = fxdebug.checked(fxdebug.Breakpoint(torch.nn.ReLU(), backward=True))\n"
        "x = torch.tensor([-1.0, 2.0], requires_grad=True)\n"
        "(model(x) * 7).sum().backward()\n"
        "print('done', x.grad.tolist())\n"
    )
    for stop, typed, shown in [
        ("stopped before ReLU", "p inputs[0].tolist()", "[-1.0, 2.0]"),
        ("stopped in backward at ReLU's output", "p gradient.tolist()", "[7.0, 7.0]"),
    ]:
        child.expect_exact(stop)
        child.expect_exact("(Pdb) ")
        child.sendline(typed)
        child.expect_exact(shown)
        child.expect_exact("(Pdb) ")
        child.sendline("c")
    child.expect_exact("done [0.0, 7.0]")
    child.expect(pexpect.EOF)
    assert child.wait() == 0
