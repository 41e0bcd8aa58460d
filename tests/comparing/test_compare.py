"""What `compare` promises: no mark, inputs that follow each side, and plain words when it can't compare."""

import copy
import re

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.render.picture.svg import to_svg
from fxdebug.render.terminal import summary_text
from tests.render.pictures import Picture, text_of
from tests.support import Apply, assert_identical, red

X = torch.linspace(-2, 2, 32).view(8, 4)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2))


def scaled(factor):
    candidate = model()
    candidate[3] = Apply(lambda x: x.tanh() * factor)
    return candidate


@pytest.mark.parametrize("backward", [False, True])
def test_it_leaves_no_mark(backward, reports, capsys):
    reference, candidate = model(), model()
    before = copy.deepcopy((reference.state_dict(), candidate.state_dict(), torch.get_rng_state()))
    assert fxdebug.compare(reference, candidate, (X,), backward=backward).failure is None
    assert_identical((reference.state_dict(), candidate.state_dict(), torch.get_rng_state()), before)
    assert all(weight.grad is None and not weight._backward_hooks for weight in candidate.parameters())
    assert not reports.exists()
    assert capsys.readouterr() == ("", "")


def test_a_side_that_overwrites_its_input_does_not_change_the_others():
    x = X.clone()
    assert fxdebug.compare(lambda x: x.mul_(2) + 1, lambda x: x.add_(x) + 1, (x,)).failure is None
    assert torch.equal(x, X)


def test_floating_inputs_take_each_sides_dtype_and_whole_numbers_stay():
    table = nn.Embedding(4, 4)
    report = fxdebug.compare(model().double(), model().half(), (X,))
    assert (report.failure, report.nodes[0].outputs[0].dtype) == (None, "float16")
    assert fxdebug.compare(table, copy.deepcopy(table).double(), (torch.arange(4),)).failure is None


def test_a_tolerance_overrides_the_usual_one_both_ways():
    assert red(fxdebug.compare(model(), scaled(1.001), (X,))).function == "mul"
    assert fxdebug.compare(model(), scaled(1.001), (X,), tolerance=0.01).failure is None
    strict = fxdebug.compare(model(), model().bfloat16(), (X,), tolerance=1e-4)
    assert (strict.failure.kind, strict.comparison.tolerance) == ("mismatch", 1e-4)


@pytest.mark.parametrize(("tolerance", "error"), [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)])
def test_a_bad_tolerance_is_refused(tolerance, error):
    with pytest.raises(error, match="tolerance must be"):
        fxdebug.compare(model(), model(), (X,), tolerance=tolerance)


@pytest.mark.parametrize(
    ("fault", "kind", "function"), [(torch.log, "nonfinite", "log"), (lambda x: x @ x, "exception", "matmul")]
)
def test_a_sides_own_failure_comes_first(fault, kind, function):
    report = fxdebug.compare(torch.sin, fault, (X,))
    assert (report.failure.kind, red(report).function) == (kind, function)
    report = fxdebug.compare(fault, torch.sin, (X,))
    assert (report.failure.kind, report.failure.node) == ("mismatch", None)
    assert re.search(
        f"could not be compared.*the reference itself fails.* at {function}", summary_text(report), re.DOTALL
    )


def test_outputs_are_matched_by_place_or_else_by_value():
    report = fxdebug.compare(lambda x: (x.cos(), x.sin()), lambda x: {"a": x.sin(), "b": x.cos(), "c": x.sum()}, (X,))
    assert report.failure is None
    assert "Only the candidate returns or writes the output['c']" in summary_text(report)
    assert fxdebug.compare(lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin()), (X,)).failure.kind == "mismatch"


def test_outputs_that_cannot_be_matched_are_listed():
    message = fxdebug.compare(lambda x: {"a": x.sum(0)}, lambda x: None, (X,)).failure.message
    assert "can't be matched: the reference returns [4] at ['a'], and the candidate no tensor" in message
    report = fxdebug.compare(lambda x: x.sin().sum(0), lambda x: x.sin().sum(1), (X,))
    assert (red(report).function, report.failure.message) == (
        "sum",
        "the candidate's output is [8], and the reference's is [4]",
    )


def test_notes_say_what_was_not_compared():
    def notes(reference, candidate):
        return "\n".join(fxdebug.compare(reference, candidate, (X,), backward=True).comparison.notes)

    frozen = model()
    frozen[4].bias.requires_grad_(False)
    assert "Only one side trains 4.bias" in notes(model(), frozen)
    assert notes(torch.log, torch.sqrt) == "The reference fails too."
    assert notes(model(), model()) == notes(torch.sin, torch.sqrt) == ""


@pytest.mark.parametrize("recompiles", [False, True])
def test_a_graph_module_is_judged_by_the_code_that_it_runs(recompiles):
    module = torch.fx.symbolic_trace(lambda x: torch.tanh(x))
    module.graph.find_nodes(op="call_function", target=torch.tanh)[0].target = torch.relu
    if recompiles:
        module.recompile()
    report = fxdebug.compare(torch.relu, module, (X,))
    assert (report.failure is None, "call recompile()" not in report.summary()) == (recompiles, recompiles)


def test_a_table_that_is_compared_in_pieces_has_the_error_of_the_whole():
    x = torch.ones(3, 1_000_000)
    report = fxdebug.compare(lambda x: x * torch.ones(3, 1), lambda x: x * torch.tensor([[1], [1], [0]]), (x,))
    assert report.comparison.error == pytest.approx(3**-0.5, rel=1e-3)


def test_the_summary_the_picture_and_the_saved_report_have_each_nodes_error(tmp_path):
    report = fxdebug.compare(model(), scaled(1.01), (X,))
    assert report.comparison.errors["tanh"] == 0 < report.comparison.errors["linear_1"]
    assert re.search(r"input +tanh +f32\[8,8\] +error 0 .*\n +result +error 0.0099", summary_text(report))
    picture = Picture(to_svg(report))
    assert "▲ error 0.0099" in text_of(picture.red)
    assert {text_of(box).split()[0] for box in picture.having("large")} == {"×", "4"}
    assert "▲ differs" in picture.header
    assert fxdebug.load(report.save(tmp_path / "report.json")) == report
