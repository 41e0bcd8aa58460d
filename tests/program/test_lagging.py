"""A program's healthy step is never recorded, and one that fails gets the report that a trace gives."""

import copy
import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxdebug.capture import backlog
from fxdebug.capture.context import thread
from fxdebug.capture.recorder import Recorder
from fxdebug.job import weight_reads
from tests.jobs import mlp
from tests.late_faults import FAULTS, Loop, diagnoses
from tests.support import assert_identical, program

LATE = 17


@pytest.fixture
def recorded(monkeypatch):
    """The names of the ops that have been recorded."""
    names, begin = [], Recorder.begin
    monkeypatch.setattr(
        Recorder, "begin", lambda self, spec, *rest: names.append(spec.name) or begin(self, spec, *rest)
    )
    return names


@pytest.mark.parametrize("name", FAULTS)
def test_a_late_fault_gets_the_reports_of_a_trace(name, monkeypatch):
    expected = diagnoses(FAULTS[name], "run trace", LATE)
    monkeypatch.setattr(weight_reads, "_FIRST_STEPS", 2)
    assert len(expected) == 1 and expected[0].red
    assert diagnoses(FAULTS[name], "run auto", LATE) == expected


@pytest.mark.parametrize("name", FAULTS)
def test_its_healthy_twin_is_silent_and_identical(name, reports):
    plain, checked = Loop("cpu"), Loop("cpu")
    for _ in range(14):
        FAULTS[name](plain, False)
    torch.manual_seed(0), Loop("cpu")
    with program():
        for _ in range(14):
            FAULTS[name](checked, False)
    assert_identical(checked.model.state_dict(), plain.model.state_dict())
    assert not reports.exists()


def test_a_nan_from_outside_is_news_though_another_has_spoiled_the_weights():
    def step(loop, is_bad):
        with torch._C.DisableTorchFunction():  # as in an extension
            offset = torch.full((), torch.nan if loop.kept else 0.0, requires_grad=True) * 2
        (loop.critic(loop.batch()[1]).mean() + offset).backward()
        if not loop.kept:
            FAULTS["infinite_slope_in_the_loss"](loop, is_bad)
        loop.kept = loop.kept or is_bad

    assert [one.red for one in diagnoses(step, "run auto", LATE)] == [("", "sqrt"), ("", "tensor")]


@pytest.mark.parametrize("way", ["run auto", "run trace"])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_two_models_with_a_fault_each_get_a_report_each(way, is_interleaved):
    def step(loop, is_bad):
        loop.kept = loop.kept or (itertools.count(1), torch.optim.SGD(loop.rooted.parameters(), 1e-3))
        steps, optimiser = loop.kept
        first = (loop.loss() - (9 if next(steps) == LATE - 4 else 0)).log()
        if not is_interleaved:
            loop.update(first * first)
        second = loop.rooted(loop.batch()[0], -1 if is_bad else 1).mean()
        if is_interleaved:
            loop.update(first * first)
        optimiser.zero_grad()
        second.backward()
        optimiser.step()

    assert [(one.step, one.red[1]) for one in diagnoses(step, way, LATE)] == [(LATE - 4, "log"), (LATE, "sqrt")]


def test_a_nan_that_is_averaged_into_a_copy_is_no_news():
    def step(loop, is_bad):
        loop.kept = loop.kept or copy.deepcopy(loop.model).requires_grad_(False)
        with torch.no_grad():
            loop.kept(loop.batch()[0]).sum().item()
        loop.update((loop.loss() - (9 if is_bad else 0)).sqrt())
        with torch.no_grad():
            for average, weight in zip(loop.kept.parameters(), loop.model.parameters(), strict=True):
                average.lerp_(weight, 0.1)

    assert [one.red for one in diagnoses(step, "run auto", LATE)] == [("", "sqrt")]


def test_a_nan_that_clipping_spreads_to_another_model_is_no_news():
    def step(loop, is_bad):
        loop.kept = loop.kept or torch.optim.SGD(loop.critic.parameters(), 1e-3)
        loop.kept.zero_grad()
        loop.optimiser.zero_grad()
        loop.critic(loop.batch()[1]).mean().backward()
        (loop.loss() - (9 if is_bad else 0)).sqrt().backward()
        nn.utils.clip_grad_norm_([*loop.model.parameters(), *loop.critic.parameters()], 1.0)
        loop.optimiser.step()
        loop.kept.step()

    assert [one.red for one in diagnoses(step, "run auto", LATE)] == [("", "sqrt")]


def test_a_model_whose_nan_is_kept_and_never_used_is_freed_a_few_passes_later(reports):
    loop = Loop("cpu")
    with program():
        for step in range(12):
            with torch.no_grad():
                kept = loop.rooted(loop.batch()[0], -1 if step == 11 else 1)
            loop.update(loop.loss())
        alive = weakref.ref(loop.rooted)
        del loop.rooted
        for _ in range(6):
            loop.update(loop.loss())
        assert alive() is None and kept.isnan().all()
    assert not reports.exists()


def episode(loop):
    odds = [torch.distributions.Normal(loop.model(loop.batch()[0]), loop.scale.exp()) for _ in range(20)]
    loop.update(-torch.stack([one.log_prob(one.sample()).sum() for one in odds]).mean())


def with_loss_modules(loop):
    x, y = loop.batch()
    loop.update(loop.criterion(loop.model(x), y) + loop.own_criterion(loop.model(x), y))


def with_a_metric(loop):
    x, y = loop.batch()
    scores = loop.model(x) * loop.scale
    (scores - y).abs().mean().item()
    loop.update(F.mse_loss(scores, y))
    scores.max(1)


def discrete_episode(loop):
    odds = [torch.distributions.Categorical(logits=loop.model(loop.batch()[0])) for _ in range(20)]
    loop.update(-torch.stack([one.log_prob(one.sample()).sum() for one in odds]).mean())


def decoding(loop):
    with torch.no_grad():
        scores = loop.model(loop.batch()[0]).masked_fill(torch.tensor([True, False, False]), -torch.inf)
        scores.softmax(-1).argmax(-1).tolist()


@pytest.mark.parametrize(
    "step",
    [lambda loop: loop.update(loop.loss()), with_loss_modules, episode, discrete_episode, with_a_metric, decoding],
)
def test_a_healthy_step_records_nothing(step, recorded):
    loop = Loop("cpu")
    with program():
        for _ in range(12):
            step(loop)
        recorded.clear()
        for _ in range(3):
            step(loop)
        assert recorded == []


def test_a_write_in_place_is_recorded_without_the_steps_around_it(recorded):
    loop, total = Loop("cpu"), torch.zeros(())
    with program():
        for step in range(15):
            loss = loop.loss()
            loop.update(loss)
            total += loss.detach()
            if step == 12:
                recorded.clear()
        assert recorded.count("add") == 2 and "mse_loss" not in recorded


def test_a_large_tensor_is_not_held():
    loop = Loop("cpu")
    with program():
        for _ in range(13):
            loop.update(loop.loss())
        large = weakref.ref(torch.zeros(5 << 20))
        assert large() is None


def test_the_graph_of_a_large_model_is_not_held():
    model = nn.Linear(2100, 2100)
    with program():
        for _ in range(13):
            output = weakref.ref(model(torch.ones(2100)))
        assert output() is None


def test_neither_a_model_nor_a_cache_is_held():
    class Cache:
        pass

    class Decoder(nn.Linear):
        def forward(self, x, cache):
            return super().forward(x)

    model, cache = Decoder(4, 4), Cache()
    refs = weakref.ref(model), weakref.ref(cache)
    with program(), torch.no_grad():
        for _ in range(14):
            model(torch.ones(4), cache=cache).sum()
        del model, cache
        gc.collect()
        assert [ref() for ref in refs] == [None, None]
        torch.ones(2).add_(1)  # the call of a model that is gone can't be recorded, and that is no fault


def test_a_small_piece_does_not_keep_each_large_array_alive():
    model, arrays = mlp(), []
    with program(), torch.no_grad():
        for _ in range(40):
            recording = np.ones(100_000, dtype=np.float32)
            arrays.append(weakref.ref(recording))
            model(torch.from_numpy(recording[:4]) * 2)
        assert sum(array() is not None for array in arrays) <= 2


def test_a_nan_that_numpy_writes_into_an_output_is_not_the_models(reports):
    model = mlp()
    with program(), torch.no_grad():
        for _ in range(20):
            model(torch.ones(4, 4)).numpy()[0] = np.nan
    assert not reports.exists()


@pytest.mark.parametrize("has_grad", [False, True])
def test_few_tensors_in_shared_memory_are_held_since_each_keeps_a_file_open(has_grad):
    model, batches = mlp(), []
    with program(), torch.set_grad_enabled(has_grad):
        for _ in range(120):
            with torch._C.DisableTorchFunction():  # as in a DataLoader
                batch = torch.ones(4).share_memory_()
            batches.append(weakref.ref(batch))
            model(batch).sum().item()
            assert sum(one() is not None for one in batches) <= (50 if has_grad else 3)


def test_a_long_evaluation_holds_a_bounded_number_of_results():
    model, results = mlp(), []
    with program(), torch.no_grad():
        for _ in range(1500):
            results.append(weakref.ref(F.relu(model(torch.ones(4)))))
        assert sum(result() is not None for result in results) < 140


def test_a_loop_that_only_reads_one_result_does_not_grow_the_backlog_for_ever(monkeypatch):
    monkeypatch.setattr(backlog, "_ROOM", 1 << 18)
    model = mlp()
    with program(), torch.no_grad():
        for _ in range(13):
            total = model(torch.ones(4)).sum()
        assert thread.recorder.backlog is not None
        for _ in range(300):
            total.item()
        assert thread.recorder.backlog is None
