"""Which calls the default mode traces, and which models it never guards."""

import collections
import contextlib
import itertools
import logging
import pickle
import queue
import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from fxdebug.guard import forward, replay
from tests import models
from tests.support import Apply, Net, failure_of, needs_torchscript, program, red

X = torch.ones(2, 4)


@pytest.fixture
def guarded(monkeypatch):
    """The numbers of the calls that were guarded, each with whether it was a sample."""
    calls, run = {}, forward.run

    def note(check, *args):
        calls[check.number] = check.plan.checks_replay
        return run(check, *args)

    monkeypatch.setattr(forward, "run", note)
    return calls


class Doing(nn.Module):
    """A layer, and then `action(self, x)`."""

    count = 0

    def __init__(self, action, **attributes):
        super().__init__()
        self.fc, self.action = nn.Linear(4, 4), action
        self.register_buffer("small", torch.zeros(4))
        self.register_buffer("large", torch.zeros(20_000))
        vars(self).update(attributes)

    def forward(self, x):
        self.action(self, x)
        return self.fc(x)


class Helper:
    count = 0

    def __init__(self):
        self.seen = 0


def counting_in_a_closure():
    count = 0

    def action(self, x):
        nonlocal count
        count += 1

    return Doing(action)


def hooked(register):
    model = Net()
    register(model)
    return model


def train(model, steps=14):
    for _ in range(steps):
        model(X.clone()).sum().backward()


OUTSIDE, LEAF, SHARED, TABLE = [], torch.ones(4, requires_grad=True), nn.Linear(4, 4), {"a": 1}
STAY_TRACED = {
    "writes its input": lambda: Doing(lambda self, x: x[0].mul_(2)),
    "writes a weight": lambda: Doing(lambda self, x: self.fc.weight.data.clamp_(-1, 1)),
    "writes a large buffer": lambda: Doing(lambda self, x: self.large.data[:4].add_(1)),
    "renorms a table": lambda: Doing(lambda self, x: F.embedding(torch.tensor([0]), self.fc.weight, max_norm=9)),
    "counts in a closure": counting_in_a_closure,
    "counts in its class": lambda: Doing(lambda self, x: setattr(Doing, "count", Doing.count + 1)),
    "counts in a helper": lambda: Doing(lambda self, x: setattr(self.h, "seen", self.h.seen + 1), h=Helper()),
    "appends to a global": lambda: Doing(lambda self, x: OUTSIDE.append(1)),
    "changes a large attribute": lambda: Doing(lambda self, x: self.log.append(1), log=[0] * 999),
    "has a NumPy generator": lambda: Doing(lambda self, x: self.rng.random(), rng=np.random.default_rng(0)),
    "has a Python generator": lambda: Doing(lambda self, x: self.rng.random(), rng=random.Random(0)),
    "draws fresh entropy": lambda: Doing(lambda self, x: np.random.default_rng().random()),
    "steps an iterator": lambda: Doing(lambda self, x: next(self.numbers), numbers=itertools.count()),
    "keeps an auxiliary loss": lambda: Doing(lambda self, x: setattr(self, "kl", self.fc(x).square().mean())),
    "may write a file": lambda: Doing(lambda self, x: len(x) > 9 and open("never").close()),
    "may use a queue": lambda: Doing(lambda self, x: len(x) > 9 and self.queue.put(x), queue=queue.Queue()),
    "may save a tensor": lambda: Doing(lambda self, x: len(x) > 9 and torch.save(x, "never")),
    "refers to a data set": lambda: Doing(lambda self, x: self.rows[0], rows=[0] * 500_000),
    "reads the clock": lambda: Doing(lambda self, x: time.time()),
    "may use an outside leaf": lambda: Doing(lambda self, x: x * LEAF if len(x) > 9 else x),
    "calls an outside module": lambda: Doing(lambda self, x: SHARED(x)),
    "runs a backward": lambda: Doing(lambda self, x: self.fc(x).sum().backward()),
    "returns a written +inf": lambda: nn.Sequential(Net(), Apply(lambda x: F.pad(x, (0, 1), value=torch.inf))),
}
GET_GUARDED = {
    "writes a copy of its input": lambda: Doing(lambda self, x: (x + 0)[0].mul_(2)),
    "writes a small buffer": lambda: Doing(lambda self, x: self.small.data[:2].add_(1)),
    "reads a large buffer": lambda: Doing(lambda self, x: self.large[:4] + x),
    "counts in an attribute": lambda: Doing(lambda self, x: setattr(self, "count", self.count + 1)),
    "keeps its latest inputs": lambda: Doing(lambda self, x: self.log.append(x), log=collections.deque(maxlen=3)),
    "keeps a metric": lambda: Doing(lambda self, x: setattr(self, "kl", self.fc(x).detach().mean())),
    "sets a helper up once": lambda: Doing(lambda self, x: setattr(self.h, "seen", 1), h=Helper()),
    "reads a global": lambda: Doing(lambda self, x: TABLE["a"]),
    "reads a large attribute": lambda: Doing(lambda self, x: self.log[0], log=[0] * 999),
    "has an idle generator": lambda: Doing(lambda self, x: None, rng=np.random.default_rng(0)),
    "draws from the global streams": lambda: Doing(lambda self, x: (random.random(), np.random.rand(), torch.rand(1))),
    "prints": lambda: Doing(lambda self, x: print(end="")),
    "logs": lambda: Doing(lambda self, x: logging.getLogger("job").debug("forward")),
    "has a queue for other uses": lambda: Doing(lambda self, x: None, queue=queue.Queue()),
    "has a layer named time": lambda: Doing(lambda self, x: self.time(x), time=nn.Tanh()),
    "casts to what it is": lambda: Doing(lambda self, x: self.fc.to(torch.float32)),
    "has a batch norm": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(inplace=True)),
    "has a forward hook": lambda: hooked(lambda model: model.fc1.register_forward_hook(lambda *_: None)),
    "has a backward hook": lambda: hooked(lambda model: model.fc2.register_full_backward_hook(lambda *_: None)),
    "has a weight's hook": lambda: hooked(lambda m: m.fc1.bias.register_post_accumulate_grad_hook(lambda _: None)),
    "has torch's own hook": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "is lazy": lambda: nn.LazyLinear(4),
    "returns a mask": lambda: nn.Sequential(Net(), Apply(lambda x: F.pad(x, (0, 1), value=-torch.inf))),
}


@pytest.mark.parametrize("way", ["checked", "run"])
@pytest.mark.parametrize("name", [*STAY_TRACED, *GET_GUARDED])
def test_a_model_is_guarded_from_its_eleventh_call_if_a_replay_would_go_unnoticed(guarded, name, way, reports):
    model = (STAY_TRACED | GET_GUARDED)[name]()
    with program() if way == "run" else contextlib.nullcontext(fxdebug.checked(model)):
        for _ in range(14):
            model(X.clone())[:, :2].sum().backward()
    assert list(guarded) == ([11, 12, 13, 14] if name in GET_GUARDED else [])
    assert not reports.exists()


@pytest.mark.parametrize("name", models.NAMES)
def test_real_architectures_are_guarded(guarded, name):
    model, args, kwargs = models.build(name, layers=1)
    fxdebug.checked(model)
    for _ in range(12):
        model(*args, **kwargs)
    assert list(guarded) == [11, 12]


def test_a_healthy_call_is_never_run_twice_and_one_in_193_is_a_sample(guarded, monkeypatch):
    monkeypatch.setattr(replay, "replaying", None)
    train(fxdebug.checked(Net()), 220)
    assert list(guarded) == list(range(11, 221))
    assert [step for step, is_a_sample in guarded.items() if is_a_sample] == [11, 204]


def test_samples_come_more_often_while_the_gradients_grow(guarded):
    model = fxdebug.checked(nn.Linear(4, 1))
    optimiser = torch.optim.SGD(model.parameters(), 0)
    for scale in [1] * 30 + [3**n for n in range(1, 16)]:
        optimiser.zero_grad()
        (model(X).sum() * scale).backward()
        optimiser.step()
    assert [step for step, is_a_sample in guarded.items() if is_a_sample] == [11, 34, 38, 42]


def test_what_only_an_evaluation_does_is_learnt_from_the_first(guarded):
    model = fxdebug.checked(Doing(lambda self, x: self.training or OUTSIDE.append(1)))
    train(model)
    train(model.eval())
    assert list(guarded) == [11, 12, 13, 14, 15]


def test_a_model_that_changes_its_ways_is_traced_from_the_next_call(guarded):
    model = fxdebug.checked(Doing(lambda self, x: None))
    train(model)
    model.action = lambda self, x: x.mul_(2)
    train(model)
    assert max(guarded) == 15


def test_a_model_that_returns_its_result_in_its_argument_stays_traced(guarded):
    model = fxdebug.checked(nn.Sequential(Apply(lambda batch: batch.update(out=batch["x"] * 2))))
    for _ in range(14):
        model({"x": X.clone().requires_grad_()})
    assert not guarded


def test_an_input_that_is_refilled_before_the_backward_keeps_it_traced(guarded):
    model, x = fxdebug.checked(nn.Sequential(nn.Tanh(), Net())), X.clone()
    for _ in range(14):
        loss = model(x).sum()
        x.fill_(1)
        loss.backward()
    assert list(guarded) == [11]


def test_a_second_thread_keeps_it_traced(guarded):
    model = fxdebug.checked(Net())
    train(model)
    worker = threading.Thread(target=train, args=(model, 1))
    worker.start()
    worker.join()
    train(model)
    assert max(guarded) == 14


@needs_torchscript
def test_torchscript_stays_traced(guarded):
    train(fxdebug.checked(nn.Sequential(torch.jit.trace(Net(), X))))
    assert not guarded


def test_a_verbose_model_stays_traced(guarded):
    train(fxdebug.checked(Net(), verbose=True))
    assert not guarded


def test_a_new_largest_batch_is_traced(guarded):
    model = fxdebug.checked(Net())
    for rows in [2] * 12 + [3, 3, 1, 3]:
        model(torch.ones(rows, 4))
    assert list(guarded) == [11, 12, 14, 15, 16]


def test_no_call_of_a_long_unrolling_is_lost(monkeypatch):
    for module in ("calls", "replay_check"):
        monkeypatch.setattr(f"fxdebug.guard.{module}.MAX_AWAITING", 16)
    cell, state = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), Apply(torch.tanh))), X
    for step in range(60):
        cell[1].function = (lambda x: x + (x * 0).sqrt()) if step == 20 else torch.tanh
        state = cell(state)
        cell[1].function = torch.tanh
    assert red(failure_of(state.sum().backward)).function == "sqrt"


def test_a_checked_function_is_guarded_unless_it_trains(guarded):
    model = Net()
    train(fxdebug.checked(lambda x: model(x).tanh()))
    assert list(guarded) == [11, 12, 13, 14]
    guarded.clear()
    step = fxdebug.checked(lambda x: model(x).sum().backward())
    for _ in range(14):
        step(X)
    assert not guarded


@pytest.mark.parametrize("mode", ["auto", "trace", "guard"])
def test_a_pickled_model_keeps_its_mode(guarded, mode):
    train(pickle.loads(pickle.dumps(fxdebug.checked(Net(), mode=mode))))
    assert len(guarded) == {"auto": 4, "trace": 0, "guard": 14}[mode]
