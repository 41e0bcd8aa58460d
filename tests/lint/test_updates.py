"""The update doesn't happen, or goes to the wrong weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from tests.lint.jobs import Net, adam, batch, classify, states, train


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ("zero backward", "is never called"),
        ("backward", "is never called"),
        ("backward zero step", "are cleared before Adam.step()"),
        ("backward wipe step", "are cleared before"),
        ("zero backward clip step", "max_norm of 0"),
        ("backward step", "uses the gradients of its last step again"),
        ("zero backward zero backward zero backward step", "runs 3 times for each Adam.step()"),
        ("zero backward rebind", "is never called"),
        ("zero backward step", ""),
        ("backward backward step wipe", ""),
        ("zero attack zero backward step", ""),
        ("zero backward zero backward limit step", "runs 2 times"),
        ("zero backward " * 20 + "step", "runs 20 times"),
        ("zero backward limit zero backward limit add_earlier step", ""),
        ("zero backward by_hand", ""),
    ],
)
def test_the_order_of_a_loop(expect, order, words):
    def job():
        model = Net()
        optimiser = adam(model, 1e-3)
        actions = {
            "backward": lambda: classify(model).backward(),
            "attack": lambda: model(batch()[0].requires_grad_()).sum().backward(),
            "step": optimiser.step,
            "zero": optimiser.zero_grad,
            "wipe": lambda: optimiser.zero_grad(set_to_none=False),
            "clip": lambda: nn.utils.clip_grad_norm_(model.parameters(), 0),
            "add_earlier": lambda: [weight.grad.data.add_(0.1) for weight in model.parameters()],
            "limit": lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
            "rebind": lambda: [weight - weight.grad for weight in model.parameters()],
            "by_hand": lambda: [weight.data.sub_(0.1 * weight.grad) for weight in model.parameters()],
        }
        for action in order.split() * (45 if len(order) < 100 else 11):
            actions[action]()

    expect(job, words)


@pytest.mark.parametrize("rebinds", [True, False])
def test_without_an_optimiser_only_an_update_that_is_not_in_place_counts(expect, rebinds):
    def job():
        model = Net()
        for _ in range(45):
            classify(model).backward()
            for weight in model.parameters() if rebinds else ():
                weight = weight - 0.1 * weight.grad

    expect(job, "makes a new tensor from a weight" if rebinds else "", "weight - 0.1")


def test_passes_without_a_step_before_or_after_the_training_are_meant(expect):
    def job():
        model = Net()
        optimiser = adam(model)
        for _ in range(2):
            for _ in range(50):
                classify(model).backward()
            train(model, optimiser, steps=5)
        for _ in range(50):
            classify(model).backward()

    expect(job)


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (lambda optimiser: lr_scheduler.StepLR(optimiser, 1, 0.1), "had decayed from 0.005 to nearly zero by step 4"),
        (lambda optimiser: lr_scheduler.ExponentialLR(optimiser, 0.7), "had decayed"),
        (lambda optimiser: lr_scheduler.LambdaLR(optimiser, lambda step: step // 100), "zero in all of its steps"),
        (lambda optimiser: lr_scheduler.LambdaLR(optimiser, lambda step: min(step / 10, max(50 - step, 0) / 40)), ""),
        (lambda optimiser: lr_scheduler.LambdaLR(optimiser, lambda step: step > 40), ""),
        (lambda optimiser: lr_scheduler.ReduceLROnPlateau(optimiser, patience=0), ""),
    ],
)
def test_a_rate_that_is_gone_for_most_of_the_run(expect, schedule, words):
    def job():
        model = Net()
        optimiser = adam(model, 0.005)
        scheduler = schedule(optimiser)
        metric = [1.0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []
        train(model, optimiser, steps=60, after=lambda step: scheduler.step(*metric))

    expect(job, words, "step()")


@pytest.mark.parametrize(
    ("dtype", "lr", "words"),
    [
        (torch.bfloat16, 1e-6, "too small for the precision of bfloat16"),
        (torch.bfloat16, 1e-2, ""),
        (torch.float32, 1e-6, ""),
        (torch.float32, 1e-14, "too small for float32"),
    ],
)
def test_updates_that_round_away(expect, dtype, lr, words):
    def loss(model):
        x, y = batch(256)
        return F.cross_entropy(model(x.to(dtype)).float(), y)

    model = Net().to(dtype)
    report = expect(lambda: train(model, adam(model, lr), loss), words)
    assert report is None or states(report)["body.0.weight"] == "stuck"


def holding(extra):
    """A model that uses what it holds as `extra`."""

    def forward(net, x):
        scores = net.head(net.body(x))
        return scores * net.extra if isinstance(net.extra, torch.Tensor) else net.extra[0](scores)

    return Net(forward=forward, extra=extra)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (lambda: [nn.Linear(3, 3)], "extra is a plain list"),
        (lambda: {0: nn.Linear(3, 3)}, "never got extra[0].weight and 1 more weight"),
        (lambda: nn.Parameter(torch.ones(3, dtype=torch.float64)).to(torch.float32), "the result of .to()"),
        (lambda: torch.ones(3, requires_grad=True), "extra is a plain tensor"),
        (lambda: nn.ModuleList([nn.Linear(3, 3)]), ""),
        (lambda: [nn.Linear(3, 3).requires_grad_(False)], ""),
        (lambda: [nn.Linear(3, 3).eval()], ""),
    ],
)
def test_weights_that_a_model_has_not_registered(expect, extra, words):
    report = expect(lambda: train(holding(extra())), words, "net.extra")
    assert report is None or "outside" in states(report).values()


def test_a_fixed_network_for_the_loss_may_be_hidden_in_a_list(expect):
    def forward(net, x):
        return F.mse_loss(net.judge[0](net.body(x)), net.judge[0](x[:, :3]))

    expect(lambda: train(Net(forward=forward, judge=[nn.Linear(3, 8)]), loss=lambda model: model(batch()[0])))


def test_a_hidden_layer_may_be_handed_to_the_optimiser(expect):
    model = holding([nn.Linear(3, 3)])
    expect(lambda: train(model, torch.optim.Adam([*model.parameters(), *model.extra[0].parameters()])))


@pytest.mark.parametrize("is_lazy", [True, False])
def test_only_a_lazy_layer_may_draw_its_weights_in_forward(expect, is_lazy):
    def forward(net, x):
        return (net.lazy if is_lazy else nn.Linear(3, 3))(net.body(x))

    model = Net(forward=forward, lazy=nn.LazyLinear(3) if is_lazy else None)
    expect(lambda: train(model), "" if is_lazy else "created inside forward", "nn.Linear")


@pytest.mark.parametrize(("at", "is_renewed"), [(0, False), (50, False), (50, True)])
def test_a_head_that_is_replaced_needs_a_new_optimiser(expect, at, is_renewed):
    def job():
        model = Net()
        optimiser = adam(model)
        train(model, optimiser, steps=at)
        model.head = nn.Linear(3, 3)
        train(model, adam(model) if is_renewed else optimiser)

    expect(job, "" if is_renewed else "still holds the old parameters and never updates head.weight")


@pytest.mark.parametrize("is_held", [True, False])
def test_a_part_that_is_unfrozen_has_to_be_in_the_optimiser(expect, is_held):
    model = Net()
    model.body.requires_grad_(False)
    optimiser = adam(model if is_held else model.head, 1e-3)
    thaw = lambda step: step == 5 and model.requires_grad_()  # noqa: E731
    expect(lambda: train(model, optimiser, after=thaw), "" if is_held else "now that it is unfrozen")


def test_an_optimiser_of_another_copy_is_reported_after_the_first_steps(expect):
    model = Net()
    report = expect(lambda: train(copy.deepcopy(model), adam(model)), "none of the parameters that Adam.step()")
    assert (report.training_step, len(report.history.steps)) == (10, 10)


@pytest.mark.parametrize("learns", [True, False])
def test_a_part_may_be_frozen_by_leaving_it_out_as_long_as_the_loss_falls(expect, learns):
    model = Net()
    optimiser = torch.optim.Adam(model.body.parameters() if learns else [model.head.bias], 0.05 if learns else 1e-4)
    expect(lambda: train(model, optimiser), "" if learns else "which no optimiser holds")
