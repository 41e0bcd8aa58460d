import copy
import gc
import logging
import math
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.capture.nonfinite.taint import Tracker
from fxdebug.guard import replay
from fxdebug.job.job import Job
from tests.jobs import checking, every_way, mlp
from tests.support import Apply, failure_of, loaded, program, red, said, saved

pytestmark = pytest.mark.usefixtures("without_pictures")


def train(model, bad_steps, steps, updates_then=True):
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        model(torch.full((2, 4), math.nan if step in bad_steps else 1.0)).sum().backward()
        if step in bad_steps and not updates_then:
            optimiser.zero_grad()
        optimiser.step()


def last_words(capsys):
    capsys.readouterr()
    Job.current.end()
    return capsys.readouterr().err.splitlines()


@every_way
def test_what_follows_from_spoiled_weights_is_counted(way, reports, capsys):
    with checking(way, model := mlp()):
        train(model, {3}, 40)
    (report,) = loaded(reports)
    assert capsys.readouterr().err.count("the update of training step 3 spread this to the weights") == 1
    first, incident, weights = last_words(capsys)
    assert first == "fxdebug: this job had 1 report"
    assert incident.startswith(f"  training step 3, and 37 more up to 40: {report.name} failed with NaN")
    assert incident.endswith(f"; see {reports / report.name}.svg")
    assert weights == "  the trained weights held NaN or inf after the last update"
    assert not last_words(capsys)


@every_way
def test_repeats_are_counted(way, reports, capsys):
    with checking(way, model := mlp()):
        train(model, {3, 9, 10, 11, 12, 13, 20}, 25, updates_then=False)
    lines = last_words(capsys)
    assert len(saved(reports)) == 1 and "training step 3, and 6 more up to 20" in lines[1]
    assert lines[-1] == "  the trained weights were finite after the last update"


@every_way
def test_a_healthy_job_ends_without_a_word(way, capsys):
    with checking(way, model := mlp()):
        train(model, (), 3)
    assert not last_words(capsys)


@pytest.mark.parametrize("way", ["trace", "guard", "run"])
def test_another_cause_gets_its_own_report_even_amid_repeats(way, reports):
    model = Apply(lambda a, b: a.log() + b.sqrt())
    good, bad = torch.ones(2), -torch.ones(2)
    with checking(way, model):
        for call in range(72):
            model(*((good, bad) if call == 70 else (bad, good))).tolist()
    assert [red(report).function for report in loaded(reports)] == ["log", "sqrt"]


@every_way
def test_a_failure_in_every_step_is_seldom_traced_to_its_origin(way):
    def count(steps):
        with (
            mock.patch.object(Tracker, "_examine", autospec=True, side_effect=Tracker._examine) as examined,
            mock.patch.object(replay, "replaying", side_effect=replay.replaying) as replayed,
            checking(way, model := mlp()),
        ):
            train(model, {1}, steps)
        return examined.call_count + replayed.call_count

    assert 0 < count(128) < 2 * count(16)


@every_way
def test_a_single_nan_of_another_cause_is_not_lost_among_repeats(way, reports):
    model = nn.Sequential(nn.Linear(4, 1), Apply(lambda x: (x.square() + shift).sqrt() + harmless.log()))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    with checking(way, model):
        for step in range(30):
            harmless, shift = (torch.tensor(1.0), -99) if step == 21 else (torch.tensor(-1.0), 1)
            model(torch.ones(4)).sum().backward()
            optimiser.step()
    assert [red(report).function for report in loaded(reports)] == ["log", "sqrt"]


@every_way
def test_a_failure_after_a_rollback_is_a_new_one(way, reports):
    model = nn.Sequential(nn.Linear(4, 1), Apply(lambda x: (x.square() + shift).sqrt()))
    saved_weights, shift = copy.deepcopy(model.state_dict()), 1
    with checking(way, model):
        train(model, {2}, 12)
        model.load_state_dict(saved_weights)
        shift = -99
        model(torch.ones(4)).sum().backward()
    assert [red(report).function for report in loaded(reports)][1:] == ["sqrt"]


def test_one_cause_in_each_model_of_a_sweep_is_one_incident(reports, capsys):
    with program():
        for bad_steps in ({3}, {3}, {3}, ()):
            train(mlp(), bad_steps, 6)
    lines = last_words(capsys)
    assert len(saved(reports)) == 1 and "held NaN or inf" in lines[-1]


def test_a_loop_with_no_module_and_no_optimiser_gets_one_report(reports):
    with program():
        weight = torch.ones(4, requires_grad=True)
        for _ in range(60):
            (weight.square().sum() * 50).backward()
            with torch.no_grad():
                weight -= weight.grad
                weight.grad = None
    assert [report.name for report in loaded(reports)] == ["test_incidents"]


def test_the_exception_that_ends_a_program_is_saved_past_max_reports(reports):
    model = mlp()
    with pytest.raises(RuntimeError) as caught, program(max_reports=1):
        failure_of(model, torch.ones(5), error=RuntimeError)
        try:
            model(torch.ones(4).double())
        finally:
            failure_of(model, torch.ones(5), error=RuntimeError)
    assert ["dtype" in report.failure.message for report in loaded(reports)] == [False, True]
    assert caught.value.__notes__ == [f"fxdebug: see {reports / 'Sequential-2.svg'}"]


@pytest.mark.parametrize("way", ["trace", "guard", "run auto"])
def test_caught_repeats_of_an_error_are_one_incident(way, reports, capsys):
    with checking(way, model := mlp(), max_reports=2):
        for width in range(5, 20):
            with pytest.raises(RuntimeError) as caught:
                model(torch.ones(width))
            assert caught.value.__notes__[0].endswith(f"see {reports / 'Sequential.svg'}")
            assert f"1x{width}" in fxdebug.last_report().failure.message
        failure_of(model, torch.ones(4).double(), error=RuntimeError)
    assert len(saved(reports)) == 2 and capsys.readouterr().err.count("fxdebug: ") == 2
    assert "call 1, and 14 more up to 15" in last_words(capsys)[1]


def test_an_error_that_is_left_unsaved_keeps_no_model_alive():
    model = fxdebug.checked(mlp())
    for _ in range(2):
        failure_of(model, torch.ones(5), error=RuntimeError)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_the_error_that_ends_a_job_is_saved_though_it_is_a_repeat_and_there_is_no_fork(reports):
    script = """
import contextlib, os, torch
del os.register_at_fork
import fxdebug
model = fxdebug.checked(torch.nn.Linear(4, 1), max_reports=1)
with contextlib.suppress(RuntimeError):
    model(torch.ones(5))
model(torch.ones(6))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ["1x6" in report.failure.message for report in loaded(reports)] == [False, True]
    assert done.returncode == 1 and f"fxdebug: see {reports / 'Linear-2.svg'}" in done.stderr


def test_so_is_the_error_that_ends_a_cell(reports, monkeypatch):
    shell = mock.Mock(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", mock.Mock(get_ipython=lambda: shell))
    model = fxdebug.checked(mlp())
    for _ in range(2):
        with pytest.raises(RuntimeError) as caught:
            model(torch.ones(5))
    event, after_cell = shell.events.register.call_args.args
    after_cell(mock.Mock(error_in_exec=None))
    assert (event, len(saved(reports))) == ("post_run_cell", 1)
    after_cell(mock.Mock(error_in_exec=caught.value))
    assert len(saved(reports)) == 2


def shared_log(x):
    return x.log()


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Apply(torch.log), Apply(torch.log)

    def forward(self, a, b):
        return sum(tower(x) for tower, x in [(self.left, a + 0), (self.right, b + 0)])


@pytest.mark.parametrize("way", ["trace", "guard", "run auto"])
@pytest.mark.parametrize(
    "build", [Towers, lambda: Apply(lambda a, b: shared_log(a + 0) + shared_log(b + 0))], ids=["module", "caller"]
)
def test_the_same_op_in_another_place_is_another_incident(way, build, reports):
    good, bad = torch.ones(2), -torch.ones(2)
    with checking(way, model := build()):
        for call in range(30):
            model(bad if call % 10 == 3 else good, bad if call % 10 == 7 else good).tolist()
    assert len(saved(reports)) == 2


def test_a_loss_module_that_is_made_for_each_step_is_one_place(reports):
    model, kept = mlp(3), []
    with program():
        for _ in range(3):
            kept.append(nn.CrossEntropyLoss())
            kept[-1](model(torch.ones(2, 4)), torch.full((2,), -100)).backward()
    assert len(saved(reports)) == 1


@pytest.mark.parametrize("is_of_the_nan", [True, False])
def test_an_exception_names_the_incident_only_if_it_follows_from_it(is_of_the_nan, reports):
    model = mlp(3)
    with pytest.raises(RuntimeError), program():
        train(model, {2}, 30)
        torch.multinomial(model(torch.ones(4 if is_of_the_nan else 5)).softmax(0), 1)
    assert len(loaded(reports)) == 2
    assert ("follows from the failure in training step 2" in said(loaded(reports)[1])) == is_of_the_nan


def test_each_report_is_one_record_and_is_not_printed_twice(caplog, capsys):
    handler = logging.StreamHandler(sys.stderr)
    logging.root.addHandler(handler)
    try:
        train(fxdebug.checked(nn.Linear(4, 1), on_nonfinite="warn"), {2}, 5)
    finally:
        logging.root.removeHandler(handler)
    (record,) = caplog.records
    assert (record.name, record.report) == ("fxdebug", fxdebug.last_report())
    assert capsys.readouterr().err.count("Linear failed") == 1
