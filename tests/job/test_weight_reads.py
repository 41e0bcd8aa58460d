"""The weights are read after each step that may have spoiled them or moved them far, and seldom otherwise."""

import math

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.job.job import Job
from tests.jobs import mlp, regress, set_rate
from tests.late_faults import FAULTS, diagnoses
from tests.support import failure_of, red, said

LATE = 70


def steps_read(optimiser, since=LATE - 16):
    rows = Job.current.optimisers.track(optimiser).log.rows.entries()
    return [row.step for row in rows if row.has_read_weights and row.step > since]


@pytest.mark.parametrize("clip", [None, 0.01])
def test_calm_weights_are_seldom_read_and_the_gradients_norms_are_still_right(clip):
    model = fxdebug.checked(mlp())
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)
    regress(model, optimiser, LATE, clip=clip)
    assert 1 <= len(steps_read(optimiser)) <= 2
    row = Job.current.optimisers.track(optimiser).log.rows.entries()[-1]
    assert list(row.grad_norms) == pytest.approx([weight.grad.norm().item() for weight in model.parameters()], rel=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda model: torch.optim.Adam(model.parameters(), 0.1, maximize=True),
        lambda model: torch.optim.RMSprop(model.parameters(), 1e-5, centered=True),
        lambda model: type("Own", (torch.optim.SGD,), {})(model.parameters(), 1e-4),
        lambda model: torch.optim.SGD(model.half().parameters(), 1e-4),
    ],
)
def test_weights_that_move_fast_or_that_any_step_may_spoil_are_always_read(make):
    model = fxdebug.checked(mlp())
    optimiser = make(model)
    regress(model, optimiser, 40)
    assert steps_read(optimiser, since=34) == [35, 36, 37, 38, 39, 40]


def test_a_jump_of_the_rate_is_read_at_once():
    model = fxdebug.checked(mlp())
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)
    regress(model, optimiser, LATE, lambda step: step == LATE and set_rate(optimiser, 1e-3))
    assert steps_read(optimiser)[-1] == LATE


def test_a_weight_that_is_written_after_an_unread_update_is_not_that_updates_doing():
    model = fxdebug.checked(mlp())
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)
    report = failure_of(
        regress, model, optimiser, LATE, lambda step: step == LATE and nn.init.constant_(model[2].bias.data, math.nan)
    )
    assert LATE - 1 not in steps_read(optimiser)
    assert red(report).target == "2.bias" and f"between steps {LATE - 1} and {LATE}" in said(report)
    assert None in report.history.weight_norms["2.bias"]  # no norm is made up


@pytest.mark.parametrize("name", ["state_is_written_in_place", "one_gradient_is_written_through_data"])
def test_an_update_that_the_job_has_tampered_with_is_read(name):
    (first, *_) = diagnoses(FAULTS[name], "auto", LATE)
    assert (first.phase, first.step, first.red) == ("update", LATE, ("", "Adam.step"))


def divide(weight, divisor):
    if divisor != 1:
        weight.grad.data.div_(divisor)


@torch.no_grad()
def divide_first(model, divisor):
    [divide(weight, divisor) for weight in list(model.parameters())[:1]]


class Trainer:
    def __init__(self):
        self.model = fxdebug.checked(mlp())
        self.optimiser = torch.optim.SGD(self.model.parameters(), 1e-4)

    def step(self, divisor):
        self.optimiser.zero_grad()
        self.model(torch.randn(16, 4)).square().mean().backward()
        self.mend(divisor)
        self.optimiser.step()

    def mend(self, divisor):
        divide_first(self.model, divisor)


@pytest.mark.parametrize(("divisor", "expected"), [(0, [("update", LATE)]), (2, [])])
def test_a_helper_that_first_writes_through_data_in_the_last_step_is_seen(divisor, expected):
    Job.current.held_back = held = []
    trainer = Trainer()
    for step in range(1, LATE + 1):
        trainer.step(divisor if step == LATE else 1)
    assert [(one.report.failure.phase, one.report.training_step) for one in held] == expected
