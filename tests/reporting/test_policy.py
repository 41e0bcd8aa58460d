"""The end of a backward pass: what is reported, and whether it is raised now, later or not at all."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.calls import ranks
from tests.support import failure_of, red, saved

X = torch.ones(2, 4)
HEALTHY, BAD_GRADIENT, BAD_OUTPUT = 1.0, 0.0, -1.0


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, shift):
        hidden = super().forward(x)
        return hidden + (hidden * 0 + shift).sqrt()


@pytest.fixture(params=["trace", "guard"])
def mode(request):
    return request.param


@pytest.fixture
def no_sync(monkeypatch):
    """Pretend to be one of two ranks. Gives the context in which gradients aren't reduced."""
    monkeypatch.setattr(ranks, "has_peers", lambda: True)
    monkeypatch.setattr(ranks, "place", lambda: (0, 2))
    monkeypatch.setattr(ranks, "is_replicated", lambda modules: True)
    monkeypatch.setattr(ranks, "will_all_raise", lambda modules: not modules[0].weight.grad.isfinite().all())

    @contextlib.contextmanager
    def unreduced():
        with monkeypatch.context() as patch:
            patch.setattr(ranks, "syncs_gradients", lambda module: False)
            yield

    return unreduced


def step(model, shift, scaler=None):
    loss = model(X, shift).sum()
    (scaler.scale(loss) if scaler else loss).backward()


def receive_nan(model):
    """As a reduction does when another rank has failed."""

    def spoil(weight):
        weight.grad = weight.grad * torch.nan

    model.weight.register_post_accumulate_grad_hook(spoil)


def test_a_failed_forward_gets_no_second_report_from_its_backward(mode, reports):
    step(fxdebug.checked(Shifted(), mode=mode, on_nonfinite="warn"), BAD_OUTPUT)
    assert (len(saved(reports)), fxdebug.last_report().failure.phase) == (1, "forward")


def test_what_an_earlier_backward_left_in_grad_is_not_reported_again(mode, reports):
    model = fxdebug.checked(Shifted(), mode=mode, on_nonfinite="warn")
    step(model, BAD_GRADIENT)
    step(model, HEALTHY)
    assert len(saved(reports)) == 1


@pytest.mark.parametrize(("scale", "vouches"), [(2.0**4, True), (2.0**20, False)])
def test_a_scaled_pass_is_silent_and_vouches_only_for_finite_gradients(mode, scale, vouches, reports):
    model = fxdebug.checked(Shifted(), mode=mode)
    torch.amp.GradScaler("cpu", scale).scale(model(X, HEALTHY).half().float().sum()).backward()
    assert not reports.exists()
    nn.init.constant_(model.bias, torch.nan)
    assert any("were finite" in hint for hint in failure_of(model, X, HEALTHY).failure.hints) == vouches


def test_grad_raises_at_once_in_a_process_that_is_alone(mode):
    model = fxdebug.checked(Shifted(), mode=mode)
    assert red(failure_of(torch.autograd.grad, model(X, BAD_GRADIENT).sum(), model.weight)).function == "sqrt"


def test_with_peers_grad_is_reported_but_waits(mode, no_sync, reports):
    model = fxdebug.checked(Shifted(), mode=mode)
    torch.autograd.grad(model(X, BAD_GRADIENT).sum(), model.weight)
    assert (len(saved(reports)), red().function) == (1, "sqrt")


@pytest.mark.parametrize("shift", [BAD_OUTPUT, BAD_GRADIENT])
def test_with_peers_a_failure_is_reported_at_once_and_raised_after_the_reduction(mode, shift, no_sync, reports):
    model = fxdebug.checked(Shifted(), mode=mode)
    with no_sync():
        step(model, shift)
    assert len(saved(reports)) == 1
    assert red(failure_of(step, model, HEALTHY)).function == "sqrt"
    assert len(saved(reports)) == 1


def test_with_peers_a_failure_whose_gradients_were_dropped_is_never_raised(mode, no_sync, reports):
    model = fxdebug.checked(Shifted(), mode=mode)
    with no_sync():
        step(model, BAD_GRADIENT)
    model.zero_grad()
    step(model, HEALTHY)
    assert len(saved(reports)) == 1


def test_a_second_failure_before_the_reduction_gets_no_second_report(mode, no_sync, reports):
    model = fxdebug.checked(Shifted(), mode=mode)
    with no_sync():
        step(model, BAD_GRADIENT)
        step(model, BAD_GRADIENT)
    assert len(saved(reports)) == 1


def test_a_gradient_that_the_reduction_spoiled_is_reported_as_received(mode, no_sync):
    model = fxdebug.checked(Shifted(), mode=mode)
    receive_nan(model)
    failure = failure_of(step, model, HEALTHY).failure
    assert (failure.received, failure.message) == (
        True,
        "the gradient of weight holds NaN after the reduction across ranks",
    )


def test_an_overflow_that_is_received_under_a_loss_scale_is_routine(mode, no_sync, reports):
    model = fxdebug.checked(Shifted(), mode=mode)
    receive_nan(model)
    step(model, HEALTHY, torch.amp.GradScaler("cpu"))
    assert not reports.exists()


def test_a_processs_first_report_leaves_pythons_random_stream_alone(reports):
    script = """
import random, torch, fxdebug
model, state = fxdebug.checked(torch.nn.Linear(1, 1), on_nonfinite="warn"), random.getstate()
model(torch.tensor([torch.nan]))
assert random.getstate() == state
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert reports.exists()
