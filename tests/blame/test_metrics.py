"""A 0/0 metric beside a finite loss stops no job, and hides no fault."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fxdebug
from fxdebug.capture.context import is_replay
from fxdebug.guard import forward
from tests.jobs import checking, every_way
from tests.support import failure_of, loaded, red

X = torch.linspace(-1, 1, 16).view(4, 4)
Y = torch.tensor([0, 1, 0, 1])  # without class 2
both_modes = pytest.mark.parametrize("mode", ["trace", "guard"])


def precision(model, logits, y):
    chosen = (logits[:, 2] > 99).float()
    return (chosen * (y == 2)).sum() / chosen.sum()


def running_recall(model, logits, y):
    model.seen += torch.bincount(y, minlength=3)
    model.hits = model.hits + torch.bincount(y[logits.argmax(1) == y], minlength=3)
    return (model.hits / model.seen).mean()


def class_loss(model, logits, y):
    return cross_entropy(logits.detach(), y, reduction="none")[y == 2].mean()


@torch.no_grad()
def class_loss_without_grad(model, logits, y):
    return 100 * cross_entropy(logits[y == 2], y[y == 2])


@torch.no_grad()
def log_margin(model, logits, y):
    """It is no 0/0, so in evaluation only the model's training shows that it is a metric."""
    return (logits.min() - logits.max()).log()


RATIOS = [precision, running_recall, class_loss, class_loss_without_grad]


class Classifier(nn.Module):
    def __init__(self, metric, pack=lambda loss, metric, logits: (loss, metric)):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.register_buffer("seen", torch.zeros(3))
        self.hits = torch.zeros(3)
        self.metric, self.pack = metric, pack

    def forward(self, x, y):
        if is_replay():
            REPLAYS.append(self)
        logits = self.fc(x)
        metric = self.metric(self, logits, y)
        return self.pack(cross_entropy(logits, y), metric, logits)


REPLAYS = []


@pytest.fixture(autouse=True)
def forget_replays():
    yield
    REPLAYS.clear()


def train(model, steps):
    for _ in range(steps):
        loss, metric = model(X, Y)
        assert math.isnan(metric.item())
        loss.backward()


def validate(model, without_grad=torch.no_grad):
    with without_grad():
        for _ in range(2):
            loss, metric = model(X, Y)
            assert math.isfinite(loss.item())
            assert math.isnan(metric.item())


@pytest.mark.parametrize("way", ["auto", "trace", "guard", "watch", "run", "run auto", "run guard"])
@pytest.mark.parametrize("metric", [*RATIOS, log_margin])
def test_training_is_neither_stopped_nor_replayed(way, metric, reports):
    model = Classifier(metric)
    with checking(way, model, on_nonfinite="raise"):
        train(model, 13 if "auto" in way else 2)
    assert not reports.exists()
    assert not REPLAYS


@pytest.mark.parametrize("way", ["auto", "trace", "guard", "watch", "run", "run auto", "run guard"])
@pytest.mark.parametrize("metric", RATIOS)
def test_nor_is_validation_stopped_before_or_after_it(way, metric, reports):
    model = Classifier(metric)
    with checking(way, model, on_nonfinite="raise"):
        validate(model)
        train(model, 11 if "auto" in way else 1)
        validate(model)
        validate(model, torch.inference_mode)
    assert not reports.exists()


def test_training_shows_which_results_are_metrics():
    model = fxdebug.checked(Classifier(log_margin), max_reports=0)
    assert red(failure_of(validate, model)).function == "log"
    train(model, 1)
    validate(model)


@pytest.mark.parametrize("way", ["auto", "guard", "run", "run auto", "run guard"])
def test_validation_after_training_needs_no_replay(way, reports):
    model = Classifier(log_margin)
    with checking(way, model, on_nonfinite="raise"):
        train(model, 11)
        validate(model)
    assert not reports.exists()
    assert not REPLAYS


@pytest.mark.parametrize("way", ["auto", "run auto"])
def test_a_metric_does_not_keep_its_model_traced(way, monkeypatch):
    model, guarded, run = Classifier(precision), [], forward.run
    monkeypatch.setattr(forward, "run", lambda check, *args: guarded.append(check.number) or run(check, *args))
    with checking(way, model):
        train(model, 13)
    assert 13 in guarded


@dataclasses.dataclass
class Output:
    metric: torch.Tensor
    loss: torch.Tensor


PACKS = {
    "dict": lambda loss, metric, logits: {"metrics": {"rare": metric}, "loss": loss},
    "dataclass": lambda loss, metric, logits: Output(metric, loss),
    "with logits": lambda loss, metric, logits: [logits, metric, loss],
    "detached": lambda loss, metric, logits: (loss.detach(), metric),
}


@both_modes
@pytest.mark.parametrize("pack", PACKS.values(), ids=PACKS)
def test_the_results_may_come_in_any_container(mode, pack, reports):
    model = fxdebug.checked(Classifier(class_loss, pack), mode=mode)
    with torch.no_grad():
        model(X, Y)
    model(X, Y)
    assert not reports.exists()


@both_modes
def test_a_checked_step_may_return_its_metric(mode, reports):
    model = Classifier(class_loss)

    def step():
        loss, metric = model(X, Y)
        loss.backward()
        return loss.detach(), metric

    def steps():
        yield model(X, Y)
        yield step()[1]

    assert fxdebug.checked(step, mode=mode)()[1].isnan()
    assert fxdebug.checked(lambda: step()[1], mode=mode)().isnan()
    assert len(list(fxdebug.checked(steps, mode=mode)())) == 2
    assert not reports.exists()


def test_a_watched_block_may_compute_the_metric_itself():
    layer = nn.Linear(4, 3)
    with fxdebug.watch(), torch.no_grad():
        losses = cross_entropy(layer(X), Y, reduction="none")
        assert losses.mean().item() > 0
        assert math.isnan(losses[Y == 2].mean().item())
    with pytest.raises(fxdebug.NonFiniteError), fxdebug.watch(max_reports=0), torch.no_grad():
        spoiled(cross_entropy(layer(X), Y)).item()


def spoiled(logits):
    return (logits - 99).sqrt()


FAULTS = {  # with the red node's function
    "a NaN loss beside a finite metric": (lambda loss, metric, logits: (spoiled(loss), logits.detach().mean()), "sqrt"),
    "a NaN loss beside a NaN metric": (lambda loss, metric, logits: (metric, spoiled(loss)), "sqrt"),
    "a loss over nothing": (lambda loss, metric, logits: (logits[:0].mean(), (logits > 0).float().mean()), "mean"),
    "the only output": (lambda loss, metric, logits: metric, "mean"),
    "NaN logits beside a count": (lambda loss, metric, logits: ((logits > 0).float().sum(), spoiled(logits)), "sqrt"),
    "NaN logits beside a cache": (lambda loss, metric, logits: (spoiled(logits), [logits * 2]), "sqrt"),
    "NaN logits beside a loss": (lambda loss, metric, logits: (loss, logits * 0 / 0), "div"),
    "a metric added to the loss": (lambda loss, metric, logits: (loss + metric, loss, metric), "mean"),
}


@both_modes
@pytest.mark.parametrize("has_grad", [True, False])
@pytest.mark.parametrize(("pack", "function"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_still_found(pack, function, has_grad, mode):
    model = fxdebug.checked(Classifier(class_loss, pack), mode=mode, max_reports=0)
    with torch.set_grad_enabled(has_grad):
        assert red(failure_of(model, X, Y)).function == function


@both_modes
def test_a_returned_weight_is_no_loss(mode):
    model = Classifier(class_loss, lambda loss, metric, logits: (spoiled(logits), model.fc.bias[0], model.fc.bias))
    with torch.no_grad():
        assert red(failure_of(fxdebug.checked(model, mode=mode, max_reports=0), X, Y)).function == "sqrt"


@every_way
def test_a_bad_loss_in_validation_is_found_after_training(way, reports):
    model = Classifier(class_loss_without_grad)
    with checking(way, model):
        train(model, 12)
        with torch.no_grad():
            model(X, torch.full_like(Y, -100))[0].item()
    (report,) = loaded(reports)
    assert red(report).function == "cross_entropy"


@every_way
def test_a_metric_that_the_caller_adds_to_the_loss_is_reported(way, reports):
    model = Classifier(class_loss)
    with checking(way, model):
        loss, metric = model(X, Y)
        (loss + metric).backward()
    (report,) = loaded(reports)
    assert "the loss" in report.failure.message
