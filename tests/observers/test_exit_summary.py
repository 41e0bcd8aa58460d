"""Whose weights the closing line speaks of."""

import copy
import math

import pytest
import torch

import fxdebug
from fxdebug.checking import job_lifecycle
from fxdebug.job.job import Job
from tests.jobs import checking, every_way, mlp
from tests.support import program

pytestmark = pytest.mark.usefixtures("without_pictures")

FINITE = "  the trained weights were finite after the last update"
SPOILED_EARLIER = (
    "  the weights that failed in training step {} held NaN or inf after their last update,"
    " and the job went on to train others"
)


def train(model, bad_step=None, skips=False):
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, 6):
        x = torch.full((2, 4), math.nan if step == bad_step else 1.0)
        model(x).square().mean().backward()
        if skips and step == bad_step:
            optimiser.zero_grad()
        optimiser.step()
        optimiser.zero_grad()


def last_line(capsys):
    capsys.readouterr()
    Job.current.end()
    return capsys.readouterr().err.splitlines()[-1]


@every_way
@pytest.mark.parametrize("bad_step", [1, 3])
@pytest.mark.parametrize(("skips", "state"), [(False, SPOILED_EARLIER), (True, FINITE)])
def test_a_model_that_trains_well_afterwards_is_not_the_one_spoken_of(way, bad_step, skips, state, capsys):
    first, second = mlp(), mlp()
    with checking(way, first):
        train(first, bad_step, skips)
    with checking(way, second):
        train(second)
    assert last_line(capsys) == state.format(bad_step)


def test_a_return_to_a_checkpoint_with_a_new_optimiser_leaves_the_weights_finite(capsys):
    model = mlp()
    checkpoint = copy.deepcopy(model.state_dict())
    with program():
        train(model, bad_step=3)
        model.load_state_dict(checkpoint)
        train(model)
    assert "were finite" in last_line(capsys)


def test_a_tests_return_to_a_checkpoint_is_known_at_exit(capsys, tmp_path):
    model = fxdebug.checked(mlp(), on_nonfinite="warn", out_dir=tmp_path)
    checkpoint = copy.deepcopy(model.state_dict())
    with job_lifecycle.separate_job([]):
        train(model, bad_step=3)
        model.load_state_dict(checkpoint)
        train(model)
    assert last_line(capsys) == FINITE


def test_the_summary_is_printed_once(capsys):
    with program():
        train(mlp(), bad_step=3)
    assert "held NaN or inf" in last_line(capsys)
    Job.current.end()
    assert capsys.readouterr().err == ""


def fail_in_other_ways(model):
    for x in (torch.ones(2, 5), torch.ones(2, 4).double()):
        with pytest.raises(RuntimeError):
            model(x)


@pytest.mark.parametrize(("max_reports", "share"), [(5, ""), (2, " (2 saved)")])
def test_every_report_that_was_seen_is_counted_and_has_one_line(max_reports, share, capsys):
    model = fxdebug.checked(mlp(), on_nonfinite="warn", max_reports=max_reports)
    fail_in_other_ways(model)
    train(model, bad_step=3, skips=True)
    seen = [line for line in capsys.readouterr().err.splitlines() if line.startswith("fxdebug: Sequential failed")]
    Job.current.end()
    first, *listed, weights = capsys.readouterr().err.splitlines()
    assert len(seen) == len(listed) == 3 and (first, weights) == (f"fxdebug: this job had 3 reports{share}", FINITE)


def test_errors_that_the_caller_got_once_each_need_no_closing_words(capsys):
    fail_in_other_ways(fxdebug.checked(mlp()))
    capsys.readouterr()
    Job.current.end()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("bad_step", "closing"), [(3, ["fxdebug: this job had 2 reports"]), (None, [])])
def test_a_mistake_that_the_end_proves_is_counted_but_is_not_repeated_alone(bad_step, closing, capsys):
    model, never_stepped = fxdebug.checked(mlp(), on_nonfinite="warn"), fxdebug.checked(mlp(), lint=True)
    train(model, bad_step, skips=True)
    _optimiser = torch.optim.SGD(never_stepped.parameters(), 0.01)
    for _ in range(40):
        never_stepped(torch.ones(2, 4)).square().mean().backward()
    capsys.readouterr()
    Job.current.end()
    Job.current.end()
    lines = capsys.readouterr().err.splitlines()
    assert "is not learning" in lines[0] and [line for line in lines if "this job had" in line] == closing
