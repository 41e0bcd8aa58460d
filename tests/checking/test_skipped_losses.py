"""A non-finite loss that the loop tests and passes over."""

import math

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.job.job import Job
from tests.jobs import checking
from tests.support import around, assert_identical, loaded, program, red

pytestmark = pytest.mark.usefixtures("without_pictures")


def by_a_number(loss):
    number = loss.item()
    is_bad = number != number
    return is_bad


def on_one_line(loss):
    if math.isnan(loss.item()): return True  # fmt: skip  # noqa: E701


def by_a_shared_flag(loss):
    flag = (~loss.detach().isfinite()).float()
    return flag.item() > 0


TESTS = {
    "isfinite": lambda loss: not torch.isfinite(loss),
    "any": lambda loss: torch.isnan(loss).any(),
    "unequal": lambda loss: loss != loss,
    "number": by_a_number,
    "one line": on_one_line,
    "lambda": lambda loss: math.isnan(float(loss.data)),
    "flag": by_a_shared_flag,
}


def train(way, is_bad, born_in, bad_steps, steps, stops=False):
    model = around(lambda x: (x.square() + (shift if born_in == "model" else 1)).log())
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    with checking(way, model) if way else torch.enable_grad():
        for step in range(1, steps + 1):
            shift = -99 if step in bad_steps else 1
            loss = (model(torch.ones(2, 4)).square() + (shift if born_in == "loss" else 1)).sqrt().mean()
            if is_bad(loss):
                if stops:
                    break
                continue
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    return model.state_dict()


@pytest.mark.parametrize(("born_in", "culprit"), [("model", "log"), ("loss", "sqrt")])
@pytest.mark.parametrize(
    ("way", "first", "test"), [*(("run auto", 12, test) for test in TESTS), ("run", 3, "any"), ("watch", 3, "number")]
)
def test_skipped_steps_get_one_report_and_are_counted(test, born_in, culprit, way, first, reports, capsys):
    job = TESTS[test], born_in, {first, first + 1, first + 4}, first + 6
    assert_identical(train(way, *job), train(None, *job))
    (report,) = loaded(reports)
    assert (red(report).function, report.training_step) == (culprit, first)
    Job.current.end()
    assert f"training step {first}, and 2 more up to {first + 2}:" in capsys.readouterr().err


@pytest.mark.parametrize(("born_in", "culprit"), [("model", "log"), ("loss", "sqrt")])
@pytest.mark.parametrize(("way", "step"), [("run auto", 1), ("run auto", 14), ("watch", 3)])
def test_so_does_a_loop_that_stops(born_in, culprit, way, step, reports):
    train(way, TESTS["isfinite"], born_in, {step}, 20, stops=True)
    assert [red(report).function for report in loaded(reports)] == [culprit]


def test_a_job_that_skips_every_step_gets_one_report(reports, capsys):
    train("run auto", TESTS["isfinite"], "loss", range(99), 5)
    Job.current.end()
    assert len(loaded(reports)) == 1 and "training step 1, and 4 more:" in capsys.readouterr().err


def test_each_step_that_spoiled_weights_have_skipped_is_counted(reports, capsys):
    nn.init.constant_((model := nn.Linear(4, 1)).bias, math.nan)
    with program():
        for _ in range(20):
            assert model(torch.ones(4)).sum().isnan()
    Job.current.end()
    assert len(loaded(reports)) == 1 and "and 19 more" in capsys.readouterr().err


def test_a_closure_that_skips_its_loss_is_reported_in_its_own_step(reports, capsys):
    def closure():
        model.zero_grad()
        loss = model(torch.full((4,), 1.0 if step != 3 else math.nan)).sum()
        if loss.isfinite():
            loss.backward()

    optimiser = torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), 0.01)
    with program():
        for step in range(1, 6):  # noqa: B007 - the closure reads it
            optimiser.step(closure)
    Job.current.end()
    assert [report.training_step for report in loaded(reports)] == [3] and "more" not in capsys.readouterr().err


@pytest.mark.parametrize("block", [program, fxdebug.watch])
def test_a_skipped_loss_neither_raises_nor_hides_the_next_steps_failure(block, reports):
    model = nn.Linear(4, 1)
    with block():
        if math.isnan((model(torch.ones(4)) - 9).log().sum().item()):
            model(torch.ones(4)).sum().backward()
    assert [red(report).function for report in loaded(reports)] == ["log"]
    with program():
        if (model(torch.ones(4)) - 9).acos().isnan():
            (model(torch.ones(4)) * 0).sqrt().sum().backward()
    assert [red(report).function for report in loaded(reports)][1:] == ["acos", "sqrt"]


def masks_the_loss(model, x):
    loss = model(x).sum() + torch.tensor(math.nan)
    if loss.isnan():
        loss = loss.nan_to_num()
    loss.backward()


def drops_a_term(model, x):
    output = model(x)
    loss, extra = output.sum(), output[:0].mean()
    if extra.isfinite():
        loss = loss + extra
    loss.backward()


def checks_a_metric_between_two_calls(model, x):
    output = model(x)
    if not math.isnan(output[:0].mean().item()):
        pytest.fail("the metric is NaN")
    (output + model(x)).sum().backward()


def checks_a_metric_after_the_backward(model, x):
    output = model(x)
    output.sum().backward()
    assert output[:0].mean().isnan()


def logs_a_metric(model, x):
    metric = model(x)[:0].mean().item()
    print(metric)


def evaluates(model, x):
    with torch.no_grad():
        assert model(x)[:0].mean().isnan()


def evaluates_without_no_grad(model, x):
    assert model.eval()(x)[:0].mean().isnan()


def skips_a_bad_batch(model, x):
    assert (x * 0 / 0).isnan().any()


@pytest.mark.parametrize(
    "step",
    [
        masks_the_loss,
        drops_a_term,
        checks_a_metric_between_two_calls,
        checks_a_metric_after_the_backward,
        logs_a_metric,
        evaluates,
        evaluates_without_no_grad,
        skips_a_bad_batch,
    ],
)
def test_a_healthy_look_alike_is_silent(step, reports):
    model = nn.Linear(4, 2)
    with program():
        for _ in range(13):
            step(model, torch.ones(3, 4))
    assert not reports.exists()
