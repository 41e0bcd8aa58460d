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
