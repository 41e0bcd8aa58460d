"""Why memory ran out. The host's memory is read as the bytes of the test's own tensors, which has no noise."""

import collections
import functools
import gc
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.job import memory_log
from fxdebug.job.job import Job
from fxdebug.memory import holders
from tests.support import Apply, loaded, needs_saved_tensors, program, red, said

FULL = "CUDA out of memory. Tried to allocate 2.00 MiB."


class Net(nn.Module):
    is_full = False

    def __init__(self):
        super().__init__()
        self.body, self.head, self.seen = nn.Sequential(nn.Linear(16, 256), nn.Tanh()), nn.Linear(256, 1), []

    def forward(self, x):
        hidden = self.body(x)
        if self.is_full:
            raise torch.OutOfMemoryError(FULL)
        return self.head(hidden)


@pytest.fixture
def growth(monkeypatch):
    """Add to this what a job leaks."""
    grown = [0]
    monkeypatch.setattr(memory_log, "_in_use", lambda: {"host_memory": (100 << 20) + sum(grown)})
    return grown


def train(model, steps, each=lambda step, loss: None, rows=lambda step: 256):
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(1, steps + 1):
        x = torch.randn(rows(step), 16)
        loss = (model(x) - x[:, :1]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        each(step, loss)
    return optimiser


def shortage(job):
    with pytest.raises((RuntimeError, MemoryError)), program():
        job(Net())
    return fxdebug.last_report()


def run_out(model, rows=256):
    model.is_full = True
    model(torch.randn(rows, 16))


def line(text):
    with open(__file__) as file:
        (number,) = [number for number, line in enumerate(file, 1) if line.rstrip().endswith(f"# {text}")]
    return f"test_shortage.py:{number}"


def test_a_cached_method_is_named(growth):
    class Clips:
        @functools.cache  # noqa: B019
        def load(self, index):
            growth.append(1 << 20)
            return torch.empty(1 << 18)

    def job(model):
        clips = Clips()
        train(model, 40, lambda step, loss: clips.load(step))
        run_out(model)

    assert "the cache around clips.load keeps every result, 40 tensors" in shortage(job).verdict.cause


@pytest.mark.parametrize("endless", [itertools.cycle, iter])
def test_a_loop_over_a_cycle_is_named_though_no_variable_holds_that(growth, endless):
    def job(model):
        for _ in zip(range(1), endless([0]), strict=False):  # cycles
            train(model, 40, lambda step, loss: growth.append(1 << 20))
            run_out(model)

    assert (f"the loop at {line('cycles')}" in shortage(job).verdict.cause) == (endless is itertools.cycle)


@needs_saved_tensors
def test_a_list_of_results_is_named_with_its_lines(growth):
    def job(model):
        history = {"loss": [], "preview": []}

        def each(step, loss):
            preview = model(torch.randn(1024, 16)).mean()  # makes
            history["loss"].append(loss.item())
            history["preview"].append(preview)  # keeps
            growth.append(1 << 20)
            if step == 40:
                run_out(model)

        train(model, 40, each)

    cause = shortage(job).verdict.cause
    assert cause.startswith("memory grew by 1 MiB a step, from 103 MiB to 139 MiB: history['preview'] keeps 40 tensors")
    assert "with their autograd graphs, about 4" in cause
    assert cause.endswith(f"made at {line('makes')} and put there at {line('keeps')}")


@needs_saved_tensors
def test_a_sum_in_an_evaluation_with_gradients_is_named(growth):
    def job(model):
        train(model, 3)
        total = 0
        for _ in range(30):
            total += model(torch.randn(256, 16)).mean()  # sums
        run_out(model)

    report = shortage(job)
    assert "total keeps the autograd graph" in report.verdict.cause and line("sums") in report.verdict.cause
    assert "torch.no_grad()" in report.failure.hints[0] and len(report.failure.hints) == 1


def test_an_attribute_without_graphs_is_named_if_memory_grew_by_as_much(growth):
    def job(model):
        def each(step, loss):
            model.seen.append({"image": torch.ones(1 << 18)})
            growth.append(1 << 20)

        train(model, 40, each)
        run_out(model)

    assert "self.seen keeps 40 tensors, which have no graphs, about 40 MiB" in shortage(job).verdict.cause


def test_a_model_that_only_a_library_has_a_name_for_is_searched(growth):
    library = {}
    exec(compile("def fit(model, job): job(lambda: model)", "/lib/site-packages/fitting.py", "exec"), library)

    def job(get):
        for _ in range(40):
            get()(torch.randn(8, 16))
            get().seen.append(torch.ones(1 << 18))
            growth.append(1 << 20)
        torch.empty(2**60)

    assert "model.seen keeps 40 tensors" in said(shortage(lambda _: library["fit"](Net(), job)))


def test_a_tensor_that_an_evaluation_makes_ever_longer_is_named(growth):
    @torch.no_grad()
    def job(model):
        predictions = torch.empty(0)
        for _ in range(40):
            predictions = torch.cat([predictions, model(torch.randn(8, 16)).repeat(1, 1 << 15)])
            growth.append(1 << 20)
        run_out(model, 8)

    cause = shortage(job).verdict.cause
    assert cause.startswith("memory grew with each call of the model, from 102 MiB to 140 MiB: predictions keeps one")


@needs_saved_tensors
def test_an_evaluation_that_keeps_graphs_is_not_blamed_on_its_larger_batches(growth):
    def job(model):
        train(model, 5, rows=lambda step: 64)
        model.eval()
        for _ in range(40):
            model.seen.append(model(torch.randn(256, 16)))
        run_out(model)

    assert "seen keeps 40 tensors with their autograd graphs" in shortage(job).verdict.cause


def test_growth_in_an_evaluation_is_seen_after_a_long_flat_training(growth):
    def job(model):
        train(model, 200, rows=lambda step: 8)
        with torch.no_grad():
            for _ in range(40):
                model(torch.randn(8, 16))
                growth.append(1 << 20)
            run_out(model, 8)

    assert shortage(job).verdict.cause.startswith("memory grew with each call of the model")


def test_a_far_larger_batch_outweighs_a_buffer_that_has_filled(growth):
    def job(model):
        train(model, 40, lambda step, loss: (model.seen.append(torch.ones(1 << 18)), growth.append(1 << 20)))
        run_out(model, 2560)

    report = shortage(job)
    assert "this batch is larger" in report.verdict.cause and "self.seen keeps" in report.failure.hints[1]


def test_a_second_model_has_not_fitted_because_the_first_has(growth):
    def job(model):
        train(model, 5)
        second = Net()
        second.is_full = True
        train(second, 5)

    assert "never fitted" in shortage(job).verdict.cause


def test_growth_that_no_variable_accounts_for_names_none(growth):
    def job(model):
        losses = []
        train(model, 60, lambda step, loss: (losses.append(loss), growth.append(4 << 20)))
        run_out(model)

    assert shortage(job).verdict.cause.endswith("no variable in sight accounts for that")


@pytest.mark.parametrize("is_evaluating", [False, True])
def test_a_larger_batch_is_the_cause_and_not_data_that_was_there_all_along(growth, is_evaluating):
    def job(model):
        data, losses = [torch.ones(1 << 18) for _ in range(40)], []
        train(model, 30, lambda step, loss: losses.append(loss), rows=lambda step: 200 + step)
        with torch.set_grad_enabled(not is_evaluating):
            run_out(model, 100 * len(data))

    verdict = shortage(job).verdict
    assert verdict.cause == "this batch is larger than any before it: [4000,16], where the largest was [230,16]"
    assert "smaller batches" in verdict.advice


def test_a_job_that_never_fitted_lists_its_modules_and_draws_their_shares(growth):
    report = shortage(run_out)
    assert report.verdict.cause.startswith("the job has never fitted") and "smaller batch" in report.failure.hints[0]
    assert report.verdict.evidence[0] == ("memory", "activations 512 KiB, weights 18 KiB")
    assert ("in", "body.0: activations 256 KiB, weights 17 KiB") in report.verdict.evidence
    assert next(info for info in report.modules if info.path == "body").description == "holds 529 KiB, 100%"


@pytest.mark.parametrize("steps", [3, 40])
@pytest.mark.parametrize("phase", ["forward", "backward", "update"])
def test_the_sizes_are_there_in_each_phase_and_late_in_a_run(growth, steps, phase):
    def full(*unused):
        raise torch.OutOfMemoryError(FULL)

    def job(model):
        optimiser = train(model, steps)
        model.is_full = phase == "forward"
        if phase == "backward":
            model.body[0].weight.register_hook(full)
        model(torch.randn(256, 16)).sum().backward()
        optimiser.register_step_pre_hook(full)
        optimiser.step()

    report = shortage(job)
    assert report.failure.phase == phase and "it has fitted before" in report.verdict.cause
    totals = report.verdict.evidence[0][1]
    assert totals.startswith("activations 51") and "weights 18 KiB" in totals and "optimiser state 36 KiB" in totals


@pytest.mark.parametrize("library", [torch, np])
def test_one_huge_request_is_the_cause_whatever_else_has_grown(growth, library):
    def job(model):
        train(model, 60, lambda step, loss: growth.append(1 << 20))
        library.empty(2**45, dtype=library.float32)

    report = shortage(job)
    assert report.verdict.cause.startswith("this one op asks for 128 TiB")
    assert report.failure.hints[1].startswith("also, memory grew by 1 MiB a step")


@pytest.mark.parametrize(
    ("text", "is_of_memory"),
    [
        ("[enforce fail at alloc_cpu.cpp:121] data. DefaultCPUAllocator: not enough memory: you tried to", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("Invalid buffer size: 20.00 GB", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", True),
        ("bad allocation", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False),
        ("the sampler got a bad allocation of classes", False),
        ("the replay buffer size is invalid", False),
    ],
)
def test_other_words_for_a_lack_of_memory_are_known(text, is_of_memory):
    def fail(x):
        raise RuntimeError(text)

    with pytest.raises(RuntimeError):
        fxdebug.checked(nn.Sequential(nn.Linear(2, 2), Apply(fail)))(torch.ones(2))
    assert (fxdebug.last_report().verdict is not None) == is_of_memory


def test_the_search_runs_none_of_the_users_code():
    class Lazy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

        __iter__ = __len__ = None

    (pile,) = holders.piles_in([("lazy", Lazy(inner=[torch.ones(4) for _ in range(9)]))], 0, 0, on_the_host=True)
    assert (pile.name, pile.count, pile.size) == ("lazy['inner']", 9, 144)


def test_a_deep_graph_that_was_searched_can_be_freed(growth):
    def job(model):
        chain = torch.ones(1, requires_grad=True)
        for step in range(12):
            model(torch.randn(2, 16))
            with torch._C.DisableTorchFunction():
                for _ in range(5000):
                    chain = chain + step
        run_out(model)

    assert shortage(job).verdict is not None
    gc.collect()  # a deep graph that Python has looked at must not be freed by recursion


def mistake(growth, reports, keep, leak=4 << 20):
    model = Net()
    with program():
        train(model, 40, lambda step, loss: (keep(model), growth.append(leak)))
    Job.current.end()
    return loaded(reports)


@needs_saved_tensors
def test_kept_graphs_are_reported_before_memory_runs_out(growth, reports):
    def keep(model):
        model.seen.append(model(torch.randn(4096, 16)).mean())

    (report,) = mistake(growth, reports, keep)
    assert (report.mistake.rule, report.training_step < 25) == ("kept-graphs", True)
    assert "model.seen keeps" in said(report) and red(report).function in ("mean", "python")


@pytest.mark.parametrize("kind", ["detached", "window", "rollout", "small"])
def test_memory_that_grows_in_other_ways_is_no_mistake(growth, reports, kind):
    def keep(model):
        if kind == "window" and not model.seen:
            model.seen = collections.deque(maxlen=30)
        if kind == "rollout":
            model.seen = [model(torch.randn(2048, 16)).mean() for _ in range(8)]
        else:
            result = model(torch.randn(8 if kind == "small" else 4096, 16))
            model.seen.append(result.detach().repeat(1, 256) if kind == "detached" else result)

    assert mistake(growth, reports, keep) == []
