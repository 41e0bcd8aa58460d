"""A fault that comes after many healthy steps gets from the default mode the report that a trace gives."""

import contextlib
import random
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import fxdebug
from fxdebug.capture.context import is_replay
from fxdebug.checking import job_lifecycle
from fxdebug.guard import replay
from fxdebug.job.job import Job
from tests import models
from tests.checking.test_planted_faults import FAULTS, HEALTHY, STEPS, WIDTH
from tests.support import Apply, assert_identical, failure_of, loaded, needs_saved_tensors, program, red, related, said

pytestmark = pytest.mark.usefixtures("without_pictures")

LATE = 15


class Cache:
    def __init__(self):
        self.sums = {}


class Dropping(nn.Dropout):
    def forward(self, x, cache):
        return super().forward(x)


class Norm(nn.BatchNorm1d):
    def forward(self, x, cache):
        return super().forward(x)


class Caching(nn.Module):
    def forward(self, x, cache):
        earlier = cache.sums.get(self, torch.zeros(1, WIDTH))
        cache.sums[self] = torch.cat([earlier, x.detach().mean((0, 1))[None]])
        return x + earlier.mean(0)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(WIDTH))
        self.calls, self.recent, self.last = 0, [], None

    def forward(self, x, cache):
        result = x + self.level + self.calls / 99 + len(self.recent) / 99 + random.random()
        result = result if self.last is None else result + self.last / 9
        self.level.lerp_(x.detach().mean((0, 1)), 0.1)
        self.calls, self.last = self.calls + 1, x.detach().mean()
        self.recent.append(self.calls)
        return result


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.mix, self.function = nn.Linear(WIDTH, WIDTH), function

    def forward(self, x, cache):
        return self.function(self.mix(F.layer_norm(x, [WIDTH])))


class Stack(nn.ModuleList):
    def forward(self, x, cache):
        for layer in self:
            x = layer(x, cache)
        return x


STATEFUL = [lambda: Dropping(0.3), lambda: Norm(STEPS), Caching, Remembering]
layers = st.lists(st.sampled_from([*STATEFUL * 2, *(lambda f=f: Step(f) for f in HEALTHY)]), min_size=2, max_size=6)


def diagnosis(report):
    failure = report.failure
    hints = [re.sub(r"_\d+\b", "", hint) for hint in failure.hints]  # a guarded call's nodes take no numbers
    return red(report).module, red(report).function, failure.phase, hints, failure.notes, failure.bad_values


@contextlib.contextmanager
def checking(way, mode, model):
    with program(mode=mode, max_reports=0) if way == "run" else contextlib.nullcontext():
        yield model if way == "run" else fxdebug.checked(model, mode=mode, max_reports=0, on_nonfinite="warn")


@settings(max_examples=20)
@given(layers, st.sampled_from(FAULTS), st.integers(0, 6), st.integers(10, 24), st.sampled_from(["checked", "run"]))
def test_a_planted_fault_gets_the_red_node_and_hints_of_a_trace(plan, fault, place, steps, way):
    function, name, phase = fault
    place %= len(plan) + 1

    def train(mode):
        Job.current = job_lifecycle.new_job()  # or the earlier examples' steps could make an inspection fall due
        torch.manual_seed(steps)
        random.seed(steps)
        stack, cache, replays = [make() for make in plan], Cache(), []
        model = Stack([*stack[:place], Step(torch.tanh), *stack[place:]])
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        with pytest.MonkeyPatch.context() as patch, checking(way, mode, model), contextlib.suppress(RuntimeError):
            patch.setattr(
                replay, "replaying", lambda *a, run=replay.replaying, **k: replays.append(step) or run(*a, **k)
            )
            for step in range(steps + 1):
                model[place].function = function if step == steps else torch.tanh
                optimiser.zero_grad()
                model(torch.randn(2, STEPS, WIDTH), cache).square().mean().backward()
                optimiser.step()
        state = model.state_dict(), cache.sums, torch.get_rng_state(), torch.tensor(random.random())
        return diagnosis(fxdebug.last_report()), state, set(replays)

    (found, state, replays), (expected, traced_state, _) = train("auto"), train("trace")
    assert expected[:3] == (str(place), name, phase)
    assert (found, replays) == (expected, {steps})
    assert_identical(state, traced_state)


def classify(mode, reports, spoil, model=None):
    """A job whose last batch, model or loss is spoiled, as under `fxdebug run`."""
    torch.manual_seed(0)
    data = [(torch.randn(4), torch.tensor(index % 3)) for index in range(2 * LATE + 2)]
    model = model or nn.Sequential(nn.Linear(4, 8), Apply(torch.tanh), nn.Linear(8, 3), Apply(lambda x: x))
    optimiser, parts = torch.optim.SGD(model.parameters(), 0.1), {"loss": F.cross_entropy}
    spoil(data[-1], None, None)
    with contextlib.suppress(RuntimeError, IndexError, ValueError), program(mode=mode, out_dir=reports / mode):
        for step, (x, labels) in enumerate(DataLoader(data, batch_size=2)):
            if step == LATE:
                spoil(None, model, parts)
            loss = parts["loss"](model(x * 2), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    (report,) = loaded(reports / mode)
    return report


def in_the_data(change):
    return lambda sample, model, parts: sample and change(*sample)


def in_the_code(last=None, loss=None, middle=None):
    def spoil(sample, model, parts):
        if model is not None:
            model[3].function, model[1].function = last or model[3].function, middle or model[1].function
            parts["loss"] = loss or parts["loss"]

    return spoil


def entropy(scores, labels):
    return (scores.softmax(-1) * scores.log_softmax(-1)).sum()


def masked(x):
    return x.masked_fill(torch.tensor([True, False, False]), -torch.inf)


SPOILS = {
    "a NaN in a sample": in_the_data(lambda x, label: x[1:2].fill_(torch.nan)),
    "a label out of range": in_the_data(lambda x, label: label.fill_(7)),
    "a NaN in the model": in_the_code(middle=lambda x: (x - 9).log()),
    "an error in the model": in_the_code(middle=lambda x: x[:, :5]),
    "an overflow in the model": in_the_code(last=lambda x: x + torch.tensor([99.0, 0, 0]).exp()),
    "a NaN in the loss": in_the_code(loss=lambda scores, labels: (scores - 9).sqrt().sum()),
    "a loss of the model's softmax": in_the_code(lambda x: (x * 999).softmax(-1), lambda p, labels: p.log().mean() * 0),
    "a loss of the model's mask": in_the_code(masked, entropy),
    "a slope in the loss": in_the_code(loss=lambda scores, labels: (scores * 0).sqrt().sum()),
    "a slope in the model": in_the_code(middle=lambda x: (x * 0).sqrt()),
    "a sampler": in_the_code(lambda x: (x - 9).log(), lambda scores, labels: scores.softmax(-1).multinomial(1)),
    "a size in the loss": in_the_code(loss=lambda scores, labels: scores @ torch.ones(5, 2)),
    "a bad weight": lambda sample, model, parts: model and model[2].bias.data.fill_(torch.nan),
}


@pytest.mark.parametrize("name", SPOILS)
def test_under_run_the_replay_takes_the_nodes_place(reports, name):
    found, expected = (classify(mode, reports, SPOILS[name]) for mode in ("auto", "trace"))
    assert diagnosis(found) == diagnosis(expected)
    assert (found.failure.message, found.training_step) == (expected.failure.message, LATE + 1)
    if found.failure.phase == "forward":
        assert [(node.name, node.module) for node in related(found)] == [(n.name, n.module) for n in related(expected)]
        assert [(n.name, n.inputs, n.stack) for n in found.nodes] == [
            (n.name, n.inputs, n.stack) for n in expected.nodes
        ]


@pytest.mark.parametrize("way", ["checked", "run"])
def test_a_late_nan_in_generate_is_traced_to_its_layer(way):
    model = models.build("llama")[0].eval()

    def spoil(ids, scores):
        if ids.size(1) == LATE + 3:
            model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.nan
        return scores

    with pytest.raises(RuntimeError, match="probability"), checking(way, "auto", model):
        model.generate(
            torch.tensor([[3, 4]]), do_sample=True, min_new_tokens=30, max_new_tokens=30, logits_processor=[spoil]
        )
    report = fxdebug.last_report()
    assert "model.layers.1.mlp.up_proj.weight" in [node.target for node in (red(report), *related(report))]


def trained(function=torch.tanh, **options):
    model = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), Apply(function), nn.Linear(4, 4), nn.Sigmoid()), **options)
    for _ in range(LATE):
        model(torch.ones(2, 4)).sum().backward()
    return model


@pytest.mark.parametrize(
    ("write", "module"), [(lambda model, out: model[2].weight.mul_(2), "2"), (lambda model, out: out.add_(1), "3")]
)
@needs_saved_tensors
def test_a_write_between_the_forward_and_the_backward_is_placed(write, module):
    def report(mode):
        model = trained(mode=mode)
        out = model(torch.ones(2, 4))
        loss = out.sum()
        with torch.no_grad():
            write(model, out)
        return diagnosis(failure_of(loss.backward, error=RuntimeError))

    assert report("auto") == report("trace")
    assert red().module == module


@pytest.mark.parametrize("end", [torch.sum, lambda out: out.exp().sum()], ids=["in the model", "in the loss"])
@needs_saved_tensors
def test_a_second_backward_is_placed(end):
    def report(mode):
        model = trained(mode=mode)
        loss, earlier = end(model(torch.ones(2, 4))), fxdebug.last_report()
        loss.backward()
        assert failure_of(loss.backward, error=RuntimeError) is not earlier
        return diagnosis(fxdebug.last_report())[:4]

    assert report("auto") == report("trace")


def test_an_evaluation_before_the_backward_does_not_spoil_the_replay():
    model = trained()
    model[1] = nn.Sequential(nn.Dropout(0.9), Apply(lambda x: x.abs().sqrt()))
    loss = model(torch.ones(2, 4)).sum()
    model.eval()
    assert (red(failure_of(loss.backward)).function, model[1][0].training) == ("sqrt", False)


def test_a_call_that_can_not_be_replayed_does_not_pass_the_blame_to_the_one_before():
    first, second = trained(name="first"), trained(name="second")
    second[0], second[1].function = nn.Identity(), lambda x: (x * 0).sqrt()
    hidden = first(torch.ones(2, 4)) + 0
    hidden += second(hidden)
    report = failure_of(hidden.sum().backward)
    assert (report.name, "overwritten" in said(report)) == ("second", True)


def test_the_first_of_many_calls_before_one_backward_is_found():
    model, outputs = trained(), []
    for call in range(80):
        model[1].function = torch.tanh if call else lambda x: (x * 0).sqrt()
        outputs.append(model(torch.ones(2, 4)))
    assert red(failure_of(torch.stack(outputs).sum().backward)).function == "sqrt"


def test_a_penalty_on_the_weights_is_not_put_down_to_the_hardware():
    model = trained()
    report = failure_of((model(torch.ones(2, 4)).sum() + (model[0].bias * 0).sqrt().sum()).backward)
    assert ("SqrtBackward0" in said(report), "hardware" in said(report)) == (True, False)


@pytest.mark.parametrize("mode", ["auto", "trace"])
@pytest.mark.parametrize("faulty", [0, 1])
def test_the_update_after_a_failure_in_either_of_two_calls_is_no_news(reports, mode, faulty):
    model, outputs = trained(mode=mode, on_nonfinite="warn"), []
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for call in range(2):
        model[1].function = (lambda x: (x * 0).sqrt()) if call == faulty else torch.tanh
        outputs.append(model(torch.ones(2, 4)))
    (outputs[0] - outputs[1] * 2).sum().backward()
    optimiser.step()
    assert [red(report).function for report in loaded(reports)] == ["sqrt"]


@needs_saved_tensors
def test_a_state_from_a_freed_graph_is_red():
    def report(mode):
        state = nn.Linear(4, 4)(torch.ones(2, 4)).exp()
        state.sum().backward()
        return diagnosis(failure_of(trained(mode=mode)(state).sum().backward, error=RuntimeError))

    assert report("auto") == report("trace")
    assert red().op == "placeholder"


def test_a_late_loss_that_outlives_its_model_keeps_no_frozen_weight():
    model = trained()
    alive = weakref.ref(model[0].requires_grad_(False).weight)
    loss = model(torch.ones(2, 4)).sum()
    loss.backward()
    del model
    assert alive() is None


def test_a_sum_of_float16_gradients_that_overflows_at_a_weight_is_placed():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, dtype=torch.float16))

        def forward(self, slope):
            return (self.weight * slope + (self.weight - 1) * slope).float()

    def report(mode):
        model = fxdebug.checked(Tied(), mode=mode)
        for _ in range(LATE):
            model(1).sum().backward()
        return diagnosis(failure_of(model(4e4).sum().backward))

    assert report("auto") == report("trace")


@pytest.mark.parametrize("way", ["checked", "run"])
def test_a_gradient_penalty_keeps_its_model_traced(way):
    model = nn.Sequential(nn.Linear(4, 4), Apply(torch.tanh))
    with checking(way, "auto", model):
        for step in range(LATE + 1):
            model[1].function = (lambda x: (x * 0).pow(1.5)) if step == LATE else torch.tanh
            x = torch.ones(2, 4, requires_grad=True)
            torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].sum().backward()
    assert (red().function, fxdebug.last_report().failure.phase) == ("pow", "backward")


@pytest.mark.parametrize("way", ["checked", "run"])
def test_a_failure_that_a_replay_does_not_repeat_says_so_and_the_next_is_traced(way):
    model, x = nn.Sequential(nn.Linear(4, 4), Apply(torch.tanh)), torch.ones(2, 4)
    with checking(way, "auto", model):
        for _ in range(LATE):
            model(x).sum().backward()
        model[1].function = lambda x: x if is_replay() else (x - 9).log()
        model(x).sum().backward()
        assert "hardware" in said(fxdebug.last_report())
        model[1].function = torch.tanh
        for _ in range(3 * LATE):
            model.zero_grad()
            model(x).sum().backward()
        model[1].function = lambda x: x if is_replay() else (x - 9).sqrt()
        model(x).sum().backward()
    assert (red().function, "hardware" in said(fxdebug.last_report())) == ("sqrt", False)


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize("function", [lambda x: (x * 0).sqrt(), lambda x: (x - 9).sqrt()])
def test_one_pass_through_a_traced_and_a_guarded_model_gives_one_report(reports, faulty, function):
    first, second = (nn.Sequential(nn.Linear(4, 4), Apply(torch.tanh)) for _ in range(2))
    fxdebug.checked(first, mode="trace", on_nonfinite="warn", name="0")
    fxdebug.checked(second, on_nonfinite="warn", name="1")
    for step in range(LATE + 1):
        (first, second)[faulty][1].function = function if step == LATE else torch.tanh
        hidden = first(torch.ones(2, 4))
        second(hidden.nan_to_num()).sum().backward()
    (report,) = loaded(reports)
    assert (report.name, red(report).function) == (str(faulty), "sqrt")


@pytest.mark.parametrize("way", ["checked", "run"])
def test_a_late_update_still_shows_the_models_graph(way):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with checking(way, "auto", model):
        for rate in [0.1] * LATE + [torch.nan]:
            optimiser.param_groups[0]["lr"] = rate
            model(torch.ones(2, 4)).sum().backward()
            optimiser.step()
    report = fxdebug.last_report()
    assert {"tanh", "step"} <= {node.function for node in report.nodes}
    assert "tanh" in report.history.peaks


@pytest.mark.parametrize("last", [lambda x: (x * 0).sqrt(), lambda x: (x - 9).sqrt()])
def test_a_fault_is_one_incident_whether_its_call_was_traced_or_guarded(reports, last):
    model = nn.Sequential(nn.Linear(4, 4), Apply(torch.tanh))
    with program():
        for step in range(90):
            model[1].function = last if step % 30 == 2 else torch.tanh
            model.zero_grad()
            model(torch.ones(2, 4)).sum().backward()
    assert len(loaded(reports)) == 1
