"""The data doesn't change, or a checkpoint wasn't loaded."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from tests.lint.jobs import Net, batch, train

X = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))  # the same in a worker that imports it anew
Y = X[:, :3].argmax(1)
DATA = TensorDataset(X, Y)


def train_on(fetch, steps=45):
    def loss(model):
        x, y, *_ = fetch()
        return F.cross_entropy(model(x), y)

    return lambda: train(Net(), loss=loss, steps=steps)


def reseeded():
    torch.manual_seed(0)
    return batch()


def reseeded_afterwards():
    drawn = batch()
    torch.manual_seed(7)
    return drawn


def at(start):
    return X[start : start + 16], Y[start : start + 16]


def fetched_for_nothing():
    batches = iter(DataLoader(DATA, 4))
    first, kept = next(batches), []
    return lambda: [kept.append(next(batches)), first][1]


def each_twice():
    return itertools.chain.from_iterable((one, one) for one in DataLoader(DATA, 8)).__next__


class Stubborn(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[0], Y[0]


@pytest.mark.parametrize(
    ("make_fetch", "words"),
    [
        (lambda: lambda: next(iter(DataLoader(DATA, 16))), "the same 16 of the data set's 256 samples"),
        (fetched_for_nothing, "new batches, which nothing uses"),
        (lambda: iter(DataLoader(Stubborn(), 4)).__next__, "uses its index"),
        (lambda: reseeded, "randn at"),
        (lambda: reseeded_afterwards, "set the seed once"),
        (lambda: lambda: at(0), "the same 16 of 256 rows"),
        (lambda: lambda: next(iter(DataLoader(DATA, 16, shuffle=True))), ""),
        (lambda: lambda: next(iter(DataLoader(DATA, 256))), ""),
        (lambda: itertools.repeat(next(iter(DataLoader(DATA, 16)))).__next__, ""),
        (lambda: lambda: (X, Y), ""),
        (lambda: lambda: (X[0:16], Y[0:16]), ""),
        (lambda: lambda: (torch.randn(256, 4, generator=torch.Generator().manual_seed(0)), Y), ""),
        (each_twice, ""),
    ],
)
def test_one_batch_is_a_mistake_only_if_the_loop_takes_a_new_one_each_time(expect, make_fetch, words):
    expect(lambda: train_on(make_fetch())(), words)


def test_a_refit_on_one_window_after_another_is_meant(expect):
    expect(lambda: [train_on(lambda start=start: at(start))() for start in (0, 16)])


class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.rng.normal(), Y[index]


class Clean(Noisy):
    augments = False

    def __getitem__(self, index):
        return X[index] + self.rng.normal() if self.augments else X[index], Y[index]


class Bucketed(Clean):
    def __getitem__(self, index):
        return X[index], Y[index], torch.arange(3.0 + index // 16)


class Drawn(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return torch.randn(4), Y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def seed_apart(worker):
    torch.utils.data.get_worker_info().dataset.rng = np.random.default_rng(worker)


def seed_alike(worker):
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize(
    ("data", "set_up", "words"),
    [
        (Noisy(), None, "has a copy of Noisy's generator rng"),
        (Noisy(), seed_apart, ""),
        (Clean(), None, ""),
        (Bucketed(), None, ""),
        (Drawn(), seed_alike, "draw the same random numbers"),
        (Drawn(), None, ""),
        (Stream(), None, "runs the same copy of Stream"),
    ],
)
def test_each_worker_needs_draws_of_its_own(expect, data, set_up, words):
    expect(lambda: train_on(iter(DataLoader(data, 8, num_workers=2, worker_init_fn=set_up)).__next__, 12)(), words)


def renamed(state, old, new):
    return {new + key.removeprefix(old): value for key, value in state.items()}


@pytest.mark.parametrize(
    ("loads", "words"),
    [
        (lambda state: [renamed(state, "", "module.")], 'remove "module." from each key, so that 6 match'),
        (lambda state: [Net().body.state_dict()], 'lack the prefix "body."'),
        (lambda state: [renamed(Net().body.state_dict(), "", "encoder.")], 'replace "encoder." with "body."'),
        (lambda state: [{"model": state, "epoch": 3}], 'load checkpoint["model"]'),
        (lambda state: [nn.Linear(7, 7).state_dict()], "matched none of the checkpoint's 2 keys"),
        (lambda state: [renamed(state, "", "module."), state], ""),
        (lambda state: [{"head.bias": state["head.bias"]}], ""),
        (lambda state: [renamed(Net().body.state_dict(), "", "decoder.") | {"head.bias": state["head.bias"]}], ""),
        (lambda state: [{}], ""),
    ],
)
def test_a_load_that_matched_nothing_is_reported_when_its_model_is_used(expect, loads, words):
    def job():
        model = Net()
        for state in loads(Net().state_dict()):
            model.load_state_dict(state, strict=False)
        model(X)

    expect(job, words, "load_state_dict")


def test_one_checkpoint_may_be_offered_to_each_part(expect):
    def job():
        model, state = Net(), Net().body.state_dict()
        for part in (model.head, model.body):
            part.load_state_dict(state, strict=False)
        model(X)

    expect(job)


@pytest.mark.parametrize("then", ["copied by hand", "never used"])
def test_a_load_that_matched_nothing_may_do_no_harm(expect, then):
    def job():
        model, other = Net(), Net()
        model.load_state_dict(renamed(other.state_dict(), "", "module."), strict=False)
        if then == "copied by hand":
            for weight, source in zip(model.parameters(), other.parameters(), strict=True):
                weight.data.copy_(source)
            model(X)
        other(X)

    expect(job)
