"""Jobs that diverge, each for one cause. Each piece of advice is followed, and must cure its job."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from fxdebug.job.input_ranges import InputRanges
from fxdebug.render.view.magnitudes import Magnitudes
from fxdebug.render.wording import advice
from fxdebug.tensors import screen
from tests.support import said

pytestmark = pytest.mark.usefixtures("without_pictures")


def after(step, before, then):
    return lambda now: before if now < step else then


def only_at(step, value):
    return lambda now: value if now == step else 1


def always(value):
    return lambda _: value


def restarts(first, later):
    return lambda step: (first if step < 30 else later) * (1.001 + math.cos(math.pi * (step % 30) / 30)) / 2


@dataclasses.dataclass
class Regression:
    rate: Callable = lambda _: 0.05
    inputs: Callable = lambda _: 1
    targets: Callable = lambda _: 1
    batch: Callable = lambda _: 64
    loss: Callable = F.mse_loss
    optimiser: Callable = torch.optim.SGD
    clears: bool = True
    clips: bool = False
    steps: int = 60

    def run(self, *, is_checked):
        """The losses, up to the first report."""
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
        optimiser, losses, earlier = self.optimiser(model.parameters(), 0.1), [], fxdebug.last_report()
        if is_checked:
            fxdebug.checked(model, on_nonfinite="warn", max_reports=0)
        for step in range(1, self.steps + 1):
            optimiser.param_groups[0]["lr"] = self.rate(step)
            x = torch.randn(self.batch(step), 8)
            loss = self.loss(model(x * self.inputs(step)), 3 * x[:, :1] * self.targets(step))
            if self.clears:
                optimiser.zero_grad()
            loss.backward()
            if self.clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            losses.append(loss.item())
            if fxdebug.last_report() is not earlier:
                break
        return losses

    def report(self):
        earlier = fxdebug.last_report()
        self.run(is_checked=True)
        return None if fxdebug.last_report() is earlier else fxdebug.last_report()

    def learns(self, **changes):
        losses = dataclasses.replace(self, **changes).run(is_checked=False)
        return 0 <= max(losses[-5:]) < losses[0]


def sgd(**settings):
    return functools.partial(torch.optim.SGD, **settings)


CLIP = {"clip_grad_norm_": {"clips": True}}
# Each job, how its cause begins, and for each piece of advice what following it changes
CASES = {
    "jump": (
        Regression(rate=after(30, 0.05, 0.6)),
        "the learning rate jumped from 0.05 to 0.6 at step 30",
        {"keep it at 0.05": {"rate": always(0.05)}},
    ),
    "jump too sudden for an onset": (
        Regression(rate=after(30, 0.05, 1e12)),
        "the learning rate jumped from 0.05 to 1e+12 at step 30",
        {"keep it at 0.05": {"rate": always(0.05)}},
    ),
    "restart": (
        Regression(rate=restarts(0.3, 0.55)),
        "the learning rate jumped from",
        {"a lower peak": {"rate": restarts(0.3, 0.1)}} | CLIP,
    ),
    "warm-up": (
        Regression(rate=lambda step: min(step / 80, 0.6)),
        "the learning rate was rising",
        {"a peak well below": {"rate": lambda step: min(step / 80, 0.1)}} | CLIP,
    ),
    "past the schedule's end": (
        Regression(rate=lambda step: 0.05 * (1 - step / 15)),
        "the learning rate turned negative at step 16",
        {"stop the schedule at 0": {"rate": lambda step: max(0.05 * (1 - step / 15), 0)}},
    ),
    "raw inputs": (Regression(inputs=always(255)), "the inputs reach", {"normalise": {"inputs": always(1)}}),
    "new inputs": (
        Regression(inputs=after(30, 1, 20)),
        "the inputs changed at step 30",
        {"scale them": {"inputs": always(1)}},
    ),
    "bad batch": (
        Regression(inputs=only_at(30, 300)),
        "the batch of step 30 held",
        {"leave out": {"inputs": always(1)}} | CLIP,
    ),
    "bad targets": (
        Regression(targets=only_at(30, 1e4)),
        "the loss leapt",
        {"mend that step's targets": {"targets": always(1)}} | CLIP,
    ),
    "larger batches": (
        Regression(rate=always(0.005), batch=after(30, 8, 256), loss=lambda y, to: (y - to).square().sum()),
        "the inputs changed at step 30: they went from 64 elements to 2,048",
        {"take the mean": {"loss": F.mse_loss}, "lower the learning rate": {"rate": after(30, 0.005, 1e-4)}},
    ),
    "no zero_grad": (
        Regression(rate=always(0.01), optimiser=sgd(momentum=0.9), clears=False),
        "the gradients pile up",
        {"zero_grad()": {"clears": True}},
    ),
    "huge targets": (Regression(targets=always(1e5)), "the first loss is", {"scale the": {"targets": always(1)}}),
    "momentum": (
        Regression(optimiser=sgd(momentum=1.2)),
        "the momentum is 1.2",
        {"such as 0.9": {"optimiser": sgd(momentum=0.9)}},
    ),
    "maximize": (
        Regression(optimiser=sgd(maximize=True)),
        "the optimiser has maximize=True",
        {"leave out": {"optimiser": sgd()}},
    ),
    "decay": (
        Regression(optimiser=sgd(weight_decay=60)),
        "the weight_decay of 60 overshoots",
        {"such as 0.01": {"optimiser": sgd(weight_decay=0.01)}},
    ),
    "wrong sign": (
        Regression(loss=lambda y, to: -F.mse_loss(y, to)),
        "the loss falls without bound",
        {"check the sign": {"loss": F.mse_loss}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_cause_is_given_alone_with_advice_that_cures_it(case):
    job, cause, cures = CASES[case]
    (first, stated), (second, to_try) = advice(job.report())
    assert (first, second) == ("cause", "try") and stated.startswith(cause)
    assert ("clip_grad_norm_" in to_try) == ("clip_grad_norm_" in cures)
    for words, changes in cures.items():
        assert words in to_try and job.learns(**changes), words


@pytest.mark.parametrize("rate", [0.7, 10, 1e12])
def test_a_rate_that_is_too_high_from_the_start_gets_one_that_is_not(rate):
    job = Regression(rate=always(rate))
    rows = dict(advice(job.report()))
    assert rows["cause"].startswith(f"the learning rate of {rate:g} is too high")
    assert job.learns(rate=always(float(rows["try"].rpartition("such as ")[2])))


def test_a_rate_that_becomes_too_high_gets_a_lower_one_or_clipping():
    job = Regression(rate=always(0.1), targets=lambda step: min(1 + step / 8, 6), steps=90)
    rows = dict(advice(job.report()))
    assert rows["cause"].startswith("the training became unstable at a learning rate of 0.1")
    assert "such as 0.01, or clip_grad_norm_" in rows["try"]
    assert job.learns(rate=always(0.01)) and job.learns(clips=True)


@pytest.mark.parametrize("clear", ["to none", "to zero", "through data", "after the step"])
def test_gradients_that_are_cleared_in_any_way_do_not_pile_up(clear):
    model = fxdebug.checked(nn.Linear(2, 1), on_nonfinite="warn", max_reports=0)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        if clear.startswith("to"):
            optimiser.zero_grad(set_to_none=clear == "to none")
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
        optimiser.step()
        if clear == "after the step":
            optimiser.zero_grad()
        elif clear == "through data":
            for weight in model.parameters():
                weight.grad.data.zero_()
    model(torch.full((2,), math.nan))
    assert "piled_up" not in fxdebug.last_report().history.series


def classify(rate, steps=70):
    """Train a classifier whose loss a norm and clipping keep finite. Returns its first norms and its report."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 32))
    first = {name: weight.norm().item() for name, weight in model.named_parameters()}
    optimiser, earlier = torch.optim.AdamW(model.parameters(), weight_decay=0.1), fxdebug.last_report()
    fxdebug.checked(model, max_reports=0)
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = rate(step)
        x = torch.randint(32, (128,))
        optimiser.zero_grad()
        F.cross_entropy(model(x), (x + 1) % 32).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    return first, None if fxdebug.last_report() is earlier else fxdebug.last_report()


@pytest.mark.parametrize("rate", [always(10), lambda step: min(step / 3, 10)], ids=["constant", "warm-up"])
def test_a_bounded_loss_diverges_too_and_the_usual_norms_are_from_before(rate):
    first, report = classify(rate)
    assert report.failure.kind == "divergence" and "clip" not in said(report)
    name, began = re.search(r"(\S+) grew first: its norm went from (\S+)", said(report)).groups()
    assert float(began) == pytest.approx(first[name], rel=0.01)
    weights = [node for node in report.nodes if node.kind == "parameter"]
    assert {node.target: Magnitudes(report).norms_of(node).usual for node in weights} == pytest.approx(first, rel=1e-4)


def test_the_rate_that_is_advised_for_adam_learns():
    lower = float(dict(advice(classify(always(10))[1]))["try"].rpartition("such as ")[2])
    assert lower < 0.1 and classify(always(lower))[1] is None


@pytest.mark.parametrize(
    "targets",
    [lambda step: 1 + step, after(20, 1, 10), after(35, 1, 50), lambda step: 2 ** (step // 15)],
    ids=["returns", "a new task", "a far task", "stages"],
)
def test_a_loss_that_rises_with_its_targets_is_no_divergence_even_at_a_high_rate(targets):
    def noisy(y, to):
        return F.mse_loss(y, to * (1 + torch.randn_like(to)))

    assert Regression(always(0.05), targets=targets, loss=noisy, optimiser=torch.optim.Adam, steps=90).report() is None


@pytest.mark.parametrize(("since", "usual", "rising_for"), [(0, 3, 2), (30, 900, None)])
def test_an_inputs_usual_range_is_from_before_a_rise_unless_that_has_settled(since, usual, rising_for):
    ranges = InputRanges()
    for size in (*[3.0] * 5, 40.0, *[900.0] * (1 + since), 1e9):
        x = torch.tensor([0.0, size])
        outlier = ranges.take_in(0, "x", screen.read(x).largest, x)
    assert (outlier.facts["usual"], outlier.facts.get("rising_for")) == (usual, rising_for)


def test_a_weight_of_the_loss_that_is_ramped_in_is_no_divergence():
    weights = iter([1e4 ** min(max(step - 30, 0) / 10, 1) for step in range(65)])
    job = Regression(always(0.01), loss=lambda y, to: next(weights) * (1 + F.mse_loss(y, to)), steps=65)
    assert dataclasses.replace(job, optimiser=torch.optim.Adam).report() is None


def test_a_new_task_with_larger_inputs_is_no_divergence():
    larger = after(32, 1, 40)
    job = Regression(always(0.001), inputs=larger, targets=larger, optimiser=torch.optim.Adam, steps=60)
    assert job.report() is None


def test_a_new_weight_of_the_loss_is_no_divergence_but_a_later_jump_of_the_rate_is():
    def job(rate):
        weights = iter([1] * 35 + [1e4] * 75)
        return Regression(
            rate, loss=lambda y, to: next(weights) * (1 + F.mse_loss(y, to)), optimiser=torch.optim.Adam, steps=110
        )

    assert job(always(0.01)).report() is None
    assert "jumped from 0.01 to 100 at step 70" in said(
        job(lambda step: 0.01 if step < 70 else 100 * (step - 69)).report()
    )
