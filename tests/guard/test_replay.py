import collections
import copy
import dataclasses
import gc
import random
import sys
import weakref

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.capture.context import is_replay
from fxdebug.guard import replay
from tests import models
from tests.support import Apply, Net, around, assert_identical, failure_of, line_of, red

X = torch.linspace(-1, 1, 12).view(3, 4)


class Stateful(nn.Module):
    """Fails in a way that depends on a buffer, an attribute and two random streams, and changes them all."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("level", torch.zeros(()))
        self.history = []

    def forward(self, x):
        x = nn.functional.dropout(self.norm(x), 0.5) + self.level + len(self.history) + random.random() / 9
        self.history.append(1)
        result = x.log()
        self.level += result.sum().detach()
        return result


class Keeper(Net):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


def test_a_healthy_call_runs_with_no_mode_on():
    seen = fxdebug.checked(lambda x: torch.overrides.has_torch_function((x,)), mode="guard")(X)
    assert seen is False


def test_the_replay_gives_the_same_report_as_a_trace():
    def report(mode):
        torch.manual_seed(0)
        random.seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            model = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), Stateful()), mode=mode)
            found = failure_of(model, X)
        return found.failure, [dataclasses.replace(node, kept=False) for node in found.nodes]

    assert report("guard") == report("trace")


@pytest.mark.parametrize("last", [lambda x: x, lambda x: (x.nan_to_num() * 0).sqrt()])
def test_the_replay_leaves_no_mark(last, reports):
    def run(check):
        torch.manual_seed(0)
        random.seed(0)
        model = check(nn.Sequential(Stateful(), Apply(last)))
        model(X).sum().backward()
        state = model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()
        return state, (model[0].history, random.random())

    guarded, plain = run(lambda m: fxdebug.checked(m, mode="guard", on_nonfinite="warn")), run(lambda m: m)
    assert reports.exists()
    assert red().kind == "op"
    assert_identical(guarded[0], plain[0])
    assert guarded[1] == plain[1]


@torch.no_grad()
def test_a_cache_is_rewound_for_the_replay_and_left_as_the_call_left_it():
    model = models.build("llama")[0].eval()
    cache = model(torch.tensor([[3, 4, 5]])).past_key_values
    model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.nan
    plain = copy.deepcopy(cache)
    inputs = {"input_ids": torch.tensor([[6]]), "attention_mask": torch.tensor([[0, 1, 1, 1]])}
    model(**inputs, past_key_values=plain)
    report = failure_of(fxdebug.checked(model, mode="guard"), **inputs, past_key_values=cache)
    assert red(report).target == "model.layers.1.mlp.up_proj.weight"
    assert_identical(cache, plain)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_overwritten_input_is_not_replayed(context):
    with context():
        report = failure_of(fxdebug.checked(lambda x: x.log_(), mode="guard"), X.clone())
    assert report.failure.node is None
    assert "could not be replayed" in report.failure.notes[0]


def test_a_failure_that_does_not_repeat_blames_only_the_traceback():
    def flaky(x):
        assert is_replay(), "first time unlucky"
        return x

    report = failure_of(fxdebug.checked(around(flaky), mode="guard"), X, error=AssertionError)
    assert "did not fail in the same way" in report.failure.notes[0]
    assert (red(report).kind, red(report).module) == ("marker", "1")
    assert line_of(red(report)).startswith("assert is_replay()")


def test_a_written_infinity_is_cleared_by_the_replay_and_a_computed_one_is_not(reports):
    fxdebug.checked(lambda x: x.masked_fill(x > 0, torch.inf), mode="guard")(X)
    assert not reports.exists()
    assert red(failure_of(fxdebug.checked(lambda x: (x * 99).exp(), mode="guard"), X)).function == "exp"


def test_an_input_with_a_history_is_replayed_without_touching_that_history():
    encoder, model = Net(), fxdebug.checked(around(lambda x: (x * 0).sqrt(), width=2), mode="guard")
    assert red(failure_of(model(encoder(X)).sum().backward)).function == "sqrt"


def test_a_model_that_writes_infinities_is_replayed_once_and_unchanged(monkeypatch):
    class Distances(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator, self.recent = torch.Generator(), collections.deque()

        def forward(self, x):
            self.recent.append(1)
            return (x + torch.rand(4, generator=self.generator)).masked_fill(x > 0, torch.inf)

    replays, plain, guarded = [], Distances(), fxdebug.checked(Distances(), mode="guard")
    monkeypatch.setattr(replay, "replaying", lambda *a, real=replay.replaying, **k: replays.append(1) or real(*a, **k))
    assert_identical([guarded(X) for _ in range(4)], [plain(X) for _ in range(4)])
    assert (len(guarded.recent), len(replays)) == (4, 1)


def test_a_guarded_steps_loss_is_judged_before_the_weights_move():
    model = Net()
    optimiser, weights = torch.optim.SGD(model.parameters(), lr=1), copy.deepcopy(model.state_dict())

    @fxdebug.checked(mode="guard")
    def step(x):
        (model(x).sum() + (x - 9).log().sum()).backward()
        optimiser.step()

    assert red(failure_of(step, X)).function == "log"
    assert_identical(model.state_dict(), weights)


def test_a_call_that_writes_its_own_parameters_is_not_replayed():
    model = Net()

    def drifting(x):
        model.fc1.bias.data.add_(1)
        return model(x) * torch.nan

    report = failure_of(fxdebug.checked(drifting, mode="guard"), X)
    assert (report.failure.node, "its own parameters" in report.failure.notes[0]) == (None, True)


def test_a_cast_that_changes_nothing_is_no_write():
    model = Net()
    assert (
        red(failure_of(fxdebug.checked(lambda x: model.to(torch.float32)(x.log()), mode="guard"), X)).function == "log"
    )


class Wordy(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.index, self.pairs, self.log = {str(n): n for n in range(words)}, [[0] * words] * 9, [0] * words

    def forward(self, x, limit):
        self.log.append(1)
        return (x * 0 + limit - len(self.log)).sqrt()


def test_a_call_does_no_more_work_for_a_larger_attribute():
    def calls(words):
        model, count = fxdebug.checked(Wordy(words), mode="guard"), []
        model(X, 1e9)
        sys.setprofile(lambda *event: count.append(event[1]))
        try:
            model(X, 1e9)
        finally:
            sys.setprofile(None)
        return len(count)

    assert calls(100_000) <= calls(100) + 9


def test_a_large_list_that_the_call_appended_to_is_cut_back_for_the_replay():
    model = fxdebug.checked(Wordy(999), mode="guard")
    assert failure_of(model, X, 999).failure.bad_values.example == "sqrt(-1) = nan"
    assert len(model.log) == 1000


def test_a_forward_that_takes_a_gradient_is_replayed_with_its_saved_tensors():
    def forces(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0].sub(2).log() + torch.func.grad(lambda y: y.cos().sum())(x)

    assert red(failure_of(fxdebug.checked(forces, mode="guard"), X)).function == "log"


def test_a_fault_before_the_guarded_model_is_not_its_own(reports):
    x = X.clone().requires_grad_()
    fxdebug.checked(Net(), mode="guard")((x * 0).sqrt()).sum().backward()
    assert not reports.exists()


def test_a_kept_activation_does_not_chain_the_calls_together():
    model = fxdebug.checked(Keeper(), mode="guard")
    outputs = [weakref.ref(model(X)) for _ in range(9)]
    assert sum(output() is not None for output in outputs) == 1


def test_a_guarded_function_that_is_dropped_before_its_backward_frees_its_model():
    model = Keeper()
    fxdebug.checked(model.forward, mode="guard")(X)
    alive = weakref.ref(model)
    del model
    for _ in range(2):  # the wrapper goes first, and what is known of it only then
        gc.collect()
    assert alive() is None
