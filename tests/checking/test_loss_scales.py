"""An overflow is routine under any loss scale. A gradient that no scale cures, or that reaches the weights, is not."""

from unittest import mock

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.capture.backward.scale import has_a_bad_slope
from fxdebug.capture.nonfinite import positions
from fxdebug.guard import replay
from tests.jobs import checking
from tests.support import around, loaded, needs_saved_tensors, red, said

pytestmark = pytest.mark.usefixtures("without_pictures")

X = torch.linspace(-1, 1, 12).view(3, 4)
LATE = 12
every_way = pytest.mark.parametrize("way", ["auto", "trace", "guard", "watch", "run auto"])


class OwnScale(torch.amp.GradScaler):
    """As FSDP's ShardedGradScaler does, it scales without its base class."""

    def scale(self, outputs):
        if self._scale is None:
            self._lazy_init_scale_growth_tracker(outputs.device)
        return outputs * self._scale


def by_the_scaler(model, loss, scaler):
    scaler.scale(loss).backward()


def as_a_number(model, loss, scaler):
    (loss * scaler.get_scale() / 2).backward()


def in_float16(model, loss, scaler):
    (loss.half() * scaler.get_scale()).backward()


def as_the_gradient(model, loss, scaler):
    loss.backward(scaler.scale(torch.ones(())))


def before_the_mean(model, loss, scaler):
    (loss.expand(2) * scaler.get_scale()).mean().backward()


def as_a_divisor(model, loss, scaler):
    (loss / (1 / scaler.get_scale())).backward()


def as_a_whole_gradient(model, loss, scaler):
    loss.expand(2).backward(scaler.scale(torch.ones(2)))


def with_a_penalty(model, loss, scaler):
    scaled = torch.autograd.grad(scaler.scale(loss), list(model.parameters()), create_graph=True)
    penalty = sum((gradient / scaler.get_scale()).pow(2).sum() for gradient in scaled).sqrt()
    scaler.scale(loss).backward(retain_graph=True)
    scaler.scale(loss + penalty).backward()


def loss_of(model):
    with torch.autocast("cpu", torch.float16):
        return model(X).float().square().sum()


def train(model, scaler, steps, backward=by_the_scaler, before_step=lambda step: None):
    """Returns how many steps were skipped."""
    optimiser, skipped = torch.optim.SGD(model.parameters(), lr=1e-3), 0
    scaler.scale(torch.ones(()))
    for step in range(steps):
        before_step(step)
        optimiser.zero_grad()
        backward(model, loss_of(model), scaler)
        scaler.step(optimiser)
        before = scaler.get_scale()
        scaler.update()
        skipped += scaler.get_scale() < before
    return skipped


@every_way
@pytest.mark.parametrize(
    "backward",
    [
        by_the_scaler,
        as_a_number,
        in_float16,
        before_the_mean,
        as_a_divisor,
        as_the_gradient,
        as_a_whole_gradient,
        with_a_penalty,
    ],
)
def test_routine_overflows_are_silent(way, backward, reports):
    model, scaler = around(torch.tanh), torch.amp.GradScaler("cpu", 2.0**20, growth_interval=3)
    with checking(way, model, on_nonfinite="raise"):
        skipped = train(model, scaler, 24, backward)
    assert skipped > 5
    assert not reports.exists()


@every_way
def test_so_are_those_of_a_subclass_with_its_own_scale_even_in_float32(way, reports):
    model, scaler = around(torch.tanh), OwnScale("cpu", 2.0**127)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
    with checking(way, model, on_nonfinite="raise"):
        scaler.scale(model(X).sum() * 64).backward()
        scaler.step(optimiser)
        scaler.update()
    assert scaler.get_scale() == 2.0**126
    assert not reports.exists()


@every_way
@needs_saved_tensors
def test_a_scale_may_settle_below_1(way, reports):
    model, scaler = around(torch.tanh), torch.amp.GradScaler("cpu", 4.0)
    with checking(way, model, on_nonfinite="raise"):
        train(model, scaler, 8, lambda model, loss, scaler: scaler.scale(loss * 2e5).backward(), lambda step: None)
    assert scaler.get_scale() < 1
    assert not reports.exists()


@pytest.mark.parametrize("way", ["auto", "run auto"])
def test_a_late_overflow_is_not_replayed(way, monkeypatch, reports):
    model, scaler = around(torch.tanh), torch.amp.GradScaler("cpu", 2.0**6, growth_interval=2)
    monkeypatch.setattr(replay, "replaying", None)
    with checking(way, model):
        assert train(model, scaler, 40)
    assert not reports.exists()


@needs_saved_tensors
@pytest.mark.parametrize("way", ["auto", "run auto"])
@pytest.mark.parametrize("period", [1, 10, 25])
def test_a_late_fault_that_comes_again_is_found_in_a_traced_call(way, period, reports):
    model = around(torch.tanh)

    def plant(step):
        is_due = step >= LATE and (step - LATE) % period == 0
        model[1].function = (lambda x: (x * 0).sqrt()) if is_due else torch.tanh

    with checking(way, model, on_nonfinite="raise"):
        train(model, torch.amp.GradScaler("cpu", 64.0), LATE + 2 * period + 1, before_step=plant)
    (report,) = loaded(reports)
    assert (red(report).function, "no loss scale cures" in said(report)) == ("sqrt", True)


class NanSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.nan


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize(
    ("function", "name"), [(lambda x: (x * 0).sqrt(), "sqrt"), (lambda x: NanSlope.apply(x), "NanSlope")]
)
def test_a_nan_that_no_scale_cures_is_reported_once_and_never_raised(mode, function, name, reports):
    model = fxdebug.checked(around(function), mode=mode)
    assert train(model, torch.amp.GradScaler("cpu", 16.0), 8) == 8
    assert [red(report).function for report in loaded(reports)] == [name]


@pytest.mark.parametrize("backward", [by_the_scaler, as_a_number, in_float16])
def test_under_a_scale_the_forward_is_judged_as_always(backward):
    with pytest.raises(fxdebug.NonFiniteError), fxdebug.watch():
        train(around(lambda x: (x - 9).log()), torch.amp.GradScaler("cpu", 8.0), 1, backward)
    assert red().function == "log"


@pytest.mark.parametrize("way", ["auto", "trace", "run auto"])
def test_an_overflow_under_a_multiplier_is_reported_if_the_step_is_not_skipped(way, reports):
    model = around(torch.tanh)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)
    with checking(way, model):
        for step in range(LATE + 1):
            model[1].function = (lambda x: (x / 999) * 999 * 999 / 999) if step == LATE else torch.tanh
            optimiser.zero_grad()
            (loss_of(model) * 1000).backward()
            optimiser.step()
    (report,) = loaded(reports)
    assert (red(report).module, report.failure.phase) == ("1", "backward")


@needs_saved_tensors
@pytest.mark.parametrize("way", ["auto", "run auto"])
def test_one_late_fault_under_a_weight_of_the_loss_is_found(way, reports):
    model = around(torch.tanh)
    with checking(way, model):
        for step in range(LATE + 1):
            model[1].function = (lambda x: (x * 0).sqrt()) if step == LATE else torch.tanh
            (2 * loss_of(model)).backward()
    assert [red(report).function for report in loaded(reports)] == ["sqrt"]


def test_in_float32_a_multiplier_is_no_scale():
    model = fxdebug.checked(around(lambda x: (x * 0).sqrt()))
    with pytest.raises(fxdebug.NonFiniteError):
        (model(X).sum() * 1024).backward()


@pytest.mark.parametrize(("multiplier", "in_the_history"), [(1024, 1), (100, 100), (2, 2)])
def test_the_history_has_the_loss_without_a_scale_by_hand(multiplier, in_the_history):
    model = fxdebug.checked(nn.Linear(4, 1))
    optimiser, loss = torch.optim.SGD(model.parameters(), lr=0), model(X).sum()
    (loss * multiplier).backward()
    optimiser.step()
    with pytest.raises(RuntimeError):
        model(X[:, :3])
    assert fxdebug.last_report().history.series["loss"][0] == pytest.approx(loss.item() * in_the_history, rel=1e-3)


@needs_saved_tensors
def test_a_formula_is_tried_again_only_on_plain_tensors():
    class Shard(torch.Tensor):
        """As a DTensor's might, any op on it could start a collective."""

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            pytest.fail(f"{func} ran again")

    root = torch.zeros(2, requires_grad=True).sqrt()
    assert has_a_bad_slope(root.grad_fn, [torch.ones(2)]) is True
    assert has_a_bad_slope(root.exp().grad_fn, [torch.ones(2)]) is False
    assert has_a_bad_slope(root.grad_fn, [torch.Tensor._make_wrapper_subclass(Shard, (2,))]) is None


def test_unscaling_many_overflowed_gradients_is_not_run_again_for_each(reports):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
    optimiser, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 2.0**127)
    with mock.patch.object(positions, "split", wraps=positions.split) as split, checking("run", model):
        scaler.scale(model(X).sum() * 64).backward()
        scaler.unscale_(optimiser)
    assert not any(weight.grad.isfinite().any() for weight in model.parameters())
    assert split.call_count == 0 and not reports.exists()
