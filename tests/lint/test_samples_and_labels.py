"""Samples are mixed, or the loss is not what was meant."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.lint.jobs import Net, adam, batch, train
from tests.support import red

BATCH, TIME = 16, 5


def sequences(model):
    """The labels are random, so that the loss of a healthy twin stays as flat as that of the mistake."""
    return F.cross_entropy(model(torch.randn(BATCH, TIME, 4)), torch.randint(0, 3, (BATCH,)))


def reader(read, **parts):
    return Net(forward=lambda net, x: net.out(read(net, x)), out=nn.LazyLinear(3), **parts)


def gru(**options):
    return {"rnn": nn.GRU(4, 6, **options)}


def attention(**options):
    return {"layer": nn.TransformerEncoderLayer(4, 2, 8, 0.0, **options)}


BOTH_WAYS = {"batch_first": True, "bidirectional": True}


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    ("read", "parts", "mixer"),
    [
        (lambda net, x: net.rnn(x)[1].view(BATCH, -1), gru(**BOTH_WAYS), "view"),
        (lambda net, x: torch.cat(list(net.rnn(x)[1])).view(BATCH, -1), gru(**BOTH_WAYS), "view"),
        (lambda net, x: net.rnn(x)[1].transpose(0, 1).reshape(BATCH, -1), gru(**BOTH_WAYS), ""),
        (lambda net, x: net.rnn(x.reshape(TIME, BATCH, 4))[0][-1], gru(), "reshape"),
        (lambda net, x: net.rnn(x.permute(1, 0, 2))[0][-1], gru(), ""),
        (lambda net, x: net.rnn(x)[0][:, -1], gru(), "gru"),
        (lambda net, x: net.rnn(x)[0][:, -1], gru(batch_first=True), ""),
        (lambda net, x: net.layer(x).mean(1), attention(), "multi_head_attention_forward"),
        (lambda net, x: net.layer(x).mean(1), attention(batch_first=True), ""),
        (lambda net, x: net.layer(x.transpose(0, 1)).mean(0), attention(), ""),
        (lambda net, x: (net.body(x).softmax(0) * x[..., :3]).sum(1), {}, "softmax"),
        (lambda net, x: (net.body(x).softmax(1) * x[..., :3]).sum(1), {}, ""),
        (lambda net, x: net.body(x).view(BATCH, 3, TIME).mean(2), {}, "view"),
        (lambda net, x: net.body(x).view(BATCH, 3, TIME).flatten(1), {}, ""),
        (lambda net, x: (F.softmax(net.body(x)) * x[..., :3]).sum(1), {}, "softmax"),
        (lambda net, x: net.body(x.view(-1, 4)).view(BATCH, -1), {}, ""),
        (lambda net, x: net.norm(net.body(x).mean(1)), {"norm": nn.BatchNorm1d(3)}, ""),
    ],
)
def test_red_is_the_first_op_that_mixes_the_samples(run, read, parts, mixer):
    report = run(lambda: train(reader(read, **parts), loss=sequences))
    assert (report and report.mistake.rule, report and red(report).function) == (
        ("mixed-samples", mixer) if mixer else (None, None)
    )


@pytest.mark.parametrize(
    ("sign", "is_mixed"), [("", False), ("in order", False), ("loader", True), ("positions", True)]
)
def test_with_a_label_for_each_token_only_a_loader_or_a_table_of_positions_tells_the_axes(expect, sign, is_mixed):
    def forward(net, x):
        return net.body(net.layer(x + net.positions if sign == "positions" else x))

    def loss(model):
        x = torch.randn(BATCH, TIME, 4)
        if sign in ("loader", "in order"):
            [x] = next(iter(DataLoader(TensorDataset(x), BATCH, shuffle=sign == "loader")))
        return F.cross_entropy(model(x).flatten(0, 1), torch.randint(0, 3, (BATCH * TIME,)))

    model = Net(forward=forward, positions=nn.Parameter(torch.randn(TIME, 4)), **attention())
    expect(lambda: train(model, loss=loss), "batch_first" if is_mixed else "")


@pytest.mark.parametrize("is_permuted", [True, False])
def test_the_classes_are_moved_last_before_the_pixels_are_flattened(expect, is_permuted):
    def loss(model):
        scores = model(torch.randn(4, 1, 5, 5))
        scores = scores.permute(0, 2, 3, 1) if is_permuted else scores
        return F.cross_entropy(scores.reshape(-1, 3), torch.randint(0, 3, (100,)))

    expect(lambda: train(nn.Conv2d(1, 3, 1), loss=loss), "" if is_permuted else "swaps no axes", "reshape")


def test_mixing_is_meant_in_a_contrastive_loss_and_where_the_job_learns(expect):
    def contrast(model):
        return -(model(batch()[0]) @ model(batch()[0]).T).log_softmax(0).diagonal().mean()

    def job():
        train(Net(), loss=contrast)
        model = Net(forward=lambda net, x: net.body(x) + net.body(x).softmax(0))
        train(model, steps=60)

    expect(job)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda out, y: F.cross_entropy(out.softmax(1), y), "takes logits, and gets probabilities from softmax"),
        (lambda out, y: (out[:, :1] - y).square().mean(), "broadcasts [32,1] against [32]"),
        (lambda out, y: (out[:, 0] - y).square().mean(), ""),
        (lambda out, y: F.cross_entropy(out.log_softmax(1), y), ""),
    ],
)
def test_a_wrong_loss_is_reported_though_it_falls(expect, loss, words):
    def of(model):
        x, y = batch()
        return loss(model(x), y)

    expect(lambda: train(Net(), loss=of), words)


class Speaker(nn.Module):
    """A causal model that shifts its labels itself, by the given distances."""

    def __init__(self, *shifts):
        super().__init__()
        self.embed, self.head, self.shifts = nn.Embedding(20, 8), nn.Linear(8, 20), shifts

    def forward(self, ids, labels):
        h = self.embed(ids)
        logits = self.head(h + F.scaled_dot_product_attention(h, h, h, is_causal=True))
        pairs = [(logits[:, : logits.shape[1] - shift], labels[:, shift:]) for shift in self.shifts]
        return sum(F.cross_entropy(scores.flatten(0, 1), targets.flatten()) for scores, targets in pairs)


@pytest.mark.parametrize(
    ("shifts", "by_the_caller", "words"),
    [
        ((1,), 1, "two tokens ahead"),
        ((0,), 0, "are not shifted"),
        ((1,), 0, ""),
        ((0,), 1, ""),
        ((0, 1), 1, ""),
        ((2,), 0, ""),
    ],
)
def test_a_causal_models_labels_are_shifted_once(expect, shifts, by_the_caller, words):
    def loss(model):
        ids = torch.randint(0, 20, (4, 12))
        return model(ids[:, :-1], ids[:, 1:] if by_the_caller else ids[:, :-1])

    expect(lambda: train(Speaker(*shifts), loss=loss), words)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda out, y: F.cross_entropy(out, (y / 255).long()), "only one class left after long"),
        (lambda out, y: F.cross_entropy(out, y // 255), "has been given is 0"),
        (lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], (y > 0) / 255), "above 1/255"),
        (lambda out, y: F.cross_entropy(out, torch.zeros_like(y)), ""),
        (lambda out, y: F.binary_cross_entropy_with_logits(out, torch.ones(32, 3)), ""),
        (lambda out, y: F.cross_entropy(out, y), ""),
        (lambda out, y: F.cross_entropy(out, y // 255) + F.cross_entropy(-out, torch.ones_like(y)), ""),
    ],
)
def test_labels_from_the_data_have_several_classes(expect, loss, words):
    def of(model):
        x, y = batch()
        return loss(model(x), y)

    expect(lambda: train(Net(), loss=of), words)


def test_each_client_may_have_a_class_of_its_own(expect):
    def job():
        for client in range(2):
            train(Net(), loss=lambda model, own=client: F.cross_entropy(model((b := batch())[0]), b[1] // 255 + own))

    expect(job)


def test_a_rare_class_may_miss_every_inspected_step(expect):
    steps = iter(range(1, 61))

    def loss(model):
        x, y = batch()
        return F.cross_entropy(model(x), y if next(steps) == 55 else y // 255)

    model = Net()
    expect(lambda: train(model, adam(model), loss, steps=60))
