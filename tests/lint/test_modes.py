"""The mode is wrong."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.lint.jobs import Net, adam, batch, classify, train


def with_dropout():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))


@torch.no_grad()
def validate(model):
    for _ in range(3):
        classify(model)


@pytest.mark.parametrize(("then", "is_left_on"), [(None, True), ("train", False), ("eval", False)])
def test_an_eval_that_is_left_on_is_found_at_any_step_and_one_that_is_called_for_is_meant(expect, then, is_left_on):
    def after(step):
        if step == 70:
            validate(model.eval())
            if then is not None:
                getattr(model, then)()

    model = with_dropout()
    words = "eval() that was called at test_modes.py" if is_left_on else ""
    report = expect(lambda: train(model, steps=80, after=after), words, "step()")
    assert report is None or report.training_step < 76


@pytest.mark.parametrize("is_pretrained", [True, False])
def test_only_a_new_model_must_not_be_trained_in_eval(expect, is_pretrained):
    def job():
        model = with_dropout()
        if is_pretrained:
            model(batch()[0])
        train(model.eval(), adam(model, 1e-3))

    expect(job, "" if is_pretrained else "layer 1 (BatchNorm1d) never updates its running statistics")


def accuracy(model):
    x, y = batch()
    return (model(x).argmax(1) == y).float().mean()


def monte_carlo(model):
    x, y = batch()
    return F.cross_entropy(torch.stack([model(x) for _ in range(3)]).mean(0), y)


@pytest.mark.parametrize(
    ("use", "is_an_evaluation"),
    [
        (classify, True),
        (accuracy, True),
        (lambda model: model(next(iter(DataLoader(batch()[0], 8)))).argmax(1).tolist(), True),
        (lambda model: (model(batch()[0]).mean(0) - torch.randn(3)).abs().sum(), False),
        (monte_carlo, False),
        (lambda model: model(batch()[0]), False),
        (lambda model: model(batch()[0]).argmax(1).tolist(), False),
        (lambda model: [classify(model.eval()), model.train()], False),
    ],
)
def test_a_call_in_train_mode_is_an_evaluation_if_it_is_held_against_labels(expect, use, is_an_evaluation):
    model = with_dropout()
    after = torch.no_grad()(lambda step: step % 15 == 0 and use(model))
    expect(lambda: train(model, after=after), "running statistics and layer 3 (Dropout)" if is_an_evaluation else "")


def test_one_validation_of_several_batches_is_enough(expect):
    model = with_dropout()
    expect(lambda: [train(model), validate(model)], "without eval()")


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_model_that_was_loaded_counts_as_trained(expect, is_loaded):
    def job():
        model = with_dropout()
        if is_loaded:
            model.load_state_dict(with_dropout().state_dict())
        validate(model)

    expect(job, "without eval()" if is_loaded else "")


def test_pseudo_labels_and_a_metric_on_the_training_batch_are_no_evaluation(expect):
    def self_taught(model):
        x, y = batch()
        with torch.no_grad():
            guesses = model(x + 0.1).argmax(1)
            (guesses == y).float().mean()
        return F.cross_entropy(model(x), guesses)

    def with_a_metric(model):
        x, y = batch()
        loss = F.cross_entropy(model(x), y)
        with torch.no_grad():
            F.cross_entropy(model(x), y)
        return loss

    def on_the_hardest(model):
        x, y = batch()
        with torch.no_grad():
            losses = F.cross_entropy(model(x), y, reduction="none")
            losses.mean()
        hardest = losses.numpy().argsort()[16:]
        return F.cross_entropy(model(x[hardest]), y[hardest])

    expect(lambda: [train(with_dropout(), loss=loss) for loss in (self_taught, with_a_metric, on_the_hardest)])


def test_a_model_that_eval_does_not_change_needs_none(expect):
    model = Net()
    expect(lambda: train(model, after=lambda step: validate(model)))


@pytest.mark.parametrize(
    ("drop", "words"),
    [
        (lambda net, x: F.dropout(x, 0.1), "pass training=self.training"),
        (lambda net, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "applies its dropout_p"),
        (lambda net, x: F.dropout(x, 0.1, training=net.training), ""),
        (lambda net, x: F.dropout(x, 0.1, training=True), ""),
        (lambda net, x: F.dropout(x, 0.0), ""),
    ],
)
def test_functional_dropout_stays_on_unless_it_is_told(expect, drop, words):
    model = Net(forward=lambda net, x: drop(net, net.body(x)))
    expect(lambda: [train(model), validate(model.eval())], words, "F.")


@pytest.mark.parametrize("calls", [1, 5])
def test_dropout_that_stays_on_is_meant_if_one_input_is_drawn_for_again(expect, calls):
    model, x = Net(lambda x: F.dropout(x, 0.1)).eval(), batch()[0]
    expect(lambda: [model(x) for _ in range(calls)], "still on" if calls == 1 else "")
