"""When steps are inspected, when a finding is reported, and that neither changes the job."""

import contextlib
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.job.job import Job
from fxdebug.lint import cases, inspection
from tests.lint.jobs import Net, adam, classify, train
from tests.support import assert_identical, loaded, program, red, said


def cut():
    return Net(torch.Tensor.detach)


@pytest.mark.parametrize(("make", "second"), [(Net, []), (cut, [33, 34, 35])])
def test_only_a_few_steps_are_inspected_and_they_grow_rarer(run, monkeypatch, make, second):
    inspected = []
    monkeypatch.setattr(inspection, "PASS_RULES", [lambda one, backward: inspected.append(one.number + 1) or ()])
    run(lambda: train(make(), steps=200))
    assert inspected == [*range(1, 11), *second, 161, 162, 163]


@pytest.mark.parametrize(("make", "first"), [(Net, [1, 2]), (cut, [1, 2, 3, 4])])
def test_an_inspection_of_long_steps_goes_on_only_if_it_finds_something(monkeypatch, make, first):
    inspected = []
    monkeypatch.setattr(inspection, "_TRACED_CALLS", 2)
    monkeypatch.setattr(inspection, "PASS_RULES", [lambda one, backward: inspected.append(one.number + 1) or ()])
    model = make()
    optimiser = adam(model)
    with program():
        for _ in range(4):
            optimiser.zero_grad()
            sum(classify(model) for _ in range(3)).backward()
            optimiser.step()
    assert inspected == first


def test_calls_that_no_backward_pass_follows_are_not_traced_for_ever(without_pictures):
    def job():
        model = Net()
        for _ in range(50):
            classify(model)
        assert Job.current.op_listener is None
        with pytest.raises(RuntimeError):
            model(torch.ones(2, 4).double())

    with program():
        job()
    assert fxdebug.last_report().plan.startswith("guarded")


def test_a_job_is_bit_identical_with_its_mistake_reported(run):
    def job():
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), Net(), nn.Softmax(1))
        train(model)
        results.append((model.state_dict(), [weight.grad for weight in model.parameters()], torch.get_rng_state()))

    results = []
    job()
    assert run(job).training_step == 10
    assert_identical(results[1], results[0])


def test_a_suspect_is_reported_while_the_job_runs_once_it_has_lasted(run, monkeypatch):
    monkeypatch.setattr(cases, "_PATIENCE", 30)
    monkeypatch.setattr(cases, "_LONG_PATIENCE", 30)
    assert run(lambda: train(cut(), steps=200)).training_step == 35


@pytest.mark.parametrize("is_scheduled", [True, False])
def test_a_flat_loss_brings_the_report_sooner_unless_it_may_be_a_warm_up(run, monkeypatch, is_scheduled):
    def job():
        model = Net()
        optimiser = adam(model, 0.01 if is_scheduled else 0)
        if is_scheduled:
            torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 0)
        train(model, optimiser)

    monkeypatch.setattr(cases, "_PATIENCE", 30)
    assert run(job).training_step == (45 if is_scheduled else 35)


def test_a_short_job_has_no_symptom(run):
    assert run(lambda: train(cut(), steps=20)) is None


def test_a_model_that_is_gone_is_not_kept_and_still_gets_its_report(run):
    def job():
        model = cut()
        weight = weakref.ref(model.body[0].weight)
        train(model)
        del model
        gc.collect()
        assert weight() is None

    report = run(job)
    assert report.name == "Net" and "body.0.weight" in said(report)


def test_a_failure_explains_the_symptom(reports, without_pictures):
    with program():
        model = cut()
        train(model)
        with pytest.raises(RuntimeError):
            model(torch.ones(2, 5))
    Job.current.end()
    assert [report.failure.kind for report in loaded(reports)] == ["exception"]


def test_two_mistakes_share_a_report(run):
    def job():
        model = nn.Sequential(Net(), nn.Softmax(1))
        optimiser = adam(model)
        for _ in range(45):
            classify(model).backward()
            optimiser.step()

    report = run(job)
    assert report.mistake.rule == "softmax-twice"
    assert report.failure.hints[1].startswith("also, Adam.step()")


@pytest.mark.parametrize("lint", [True, False])
@pytest.mark.parametrize("way", ["checked", "watch", "set_debug"])
def test_outside_run_it_takes_lint(reports, without_pictures, way, lint):
    model = fxdebug.checked(cut(), lint=lint) if way == "checked" else cut()
    fxdebug.set_debug(way == "set_debug", lint=lint)
    with fxdebug.watch(lint=lint) if way == "watch" else contextlib.nullcontext():
        train(model)
    fxdebug.set_debug(False)
    Job.current.end()
    assert [red(report).function for report in loaded(reports)] == (["detach"] if lint else [])


@pytest.mark.parametrize("way", ["guard", "compiled"])
def test_what_needs_no_trace_is_found_in_a_model_that_gets_none(run, way):
    def job():
        model = Net()
        optimiser = adam(model)
        model.head = nn.Linear(3, 3)
        train(torch.compile(model, backend="eager") if way == "compiled" else model, optimiser)

    assert "never updates head.weight" in said(run(job, mode="guard" if way == "guard" else "auto"))


def test_threads_that_share_a_model_get_no_word(run):
    def job():
        model = Net()
        optimiser = adam(model)
        for _ in range(20):
            classify(model).backward()
            other = threading.Thread(target=train, args=(model, optimiser, classify, 1))
            other.start()
            other.join()

    assert run(job) is None


def test_a_weight_whose_memory_is_freed_between_passes_is_not_read(run):
    def job():
        layer = torch.nn.Linear(4, 3)
        storage = layer.weight.untyped_storage()
        kept = layer.weight.detach().clone()
        for _ in range(20):
            storage.resize_(kept.nbytes)
            layer.weight.data.copy_(kept)
            layer.weight.grad = None
            layer(torch.randn(8, 4)).sum().backward()
            storage.resize_(0)

    assert run(job) is None
