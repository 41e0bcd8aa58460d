import math

import pytest
import torch
from torch import nn

import fxdebug
from tests.jobs import checking, every_way, mlp, regress, set_rate
from tests.support import READS_SAVED_TENSORS, Apply, assert_identical, failure_of, line_of, loaded, program, red, said

pytestmark = pytest.mark.usefixtures("without_pictures")


class Normalised(torch.optim.Optimizer):
    """A user's own optimiser."""

    def __init__(self, parameters, floor):
        super().__init__(parameters, {"floor": floor})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= 0.01 * weight.grad / (weight.grad.norm() + group["floor"])


class Wrapping(torch.optim.SGD):
    def step(self):
        super().step()


@every_way
def test_an_epsilon_that_float16_loses_is_reported_at_its_step(way, reports):
    model = mlp().half()
    with checking(way, model, on_nonfinite="raise"):
        regress(model, torch.optim.AdamW(model.parameters()), 1)
    (report,) = loaded(reports)
    assert (report.failure.kind, report.failure.phase, report.training_step) == ("nonfinite", "update", 1)
    assert (red(report).target, line_of(red(report))) == ("AdamW.step", "optimiser.step()")
    assert "eps=1e-08 rounds to 0 in float16" in said(report) and "0.weight" in report.failure.message


@every_way
@pytest.mark.parametrize(("dtype", "eps"), [(torch.float16, 1e-3), (torch.bfloat16, 1e-8), (torch.float32, 1e-8)])
def test_a_healthy_job_is_silent_and_identical(way, dtype, eps, reports, capsys):
    def train(model):
        regress(model, torch.optim.AdamW(model.parameters(), eps=eps), 20, clip=1.0)
        return model.state_dict(), torch.rand(1)

    plain, model = train(mlp().to(dtype)), mlp().to(dtype)
    with checking(way, model):
        assert_identical(train(model), plain)
    assert not reports.exists() and not capsys.readouterr().err


def test_the_call_that_spoiled_weights_reach_raises_and_names_the_update():
    model = fxdebug.checked(mlp().half())
    report = failure_of(regress, model, torch.optim.Adam(model.parameters()), 2)
    assert (red(report).target, report.training_step) == ("0.weight", 2)
    assert "follows from the failure in training step 1: Sequential failed in Adam.step" in said(report)


@pytest.mark.parametrize(("eps", "fails"), [(0.0, True), (1e-8, False)])
def test_an_epsilon_of_zero(eps, fails, reports):
    model = fxdebug.checked(nn.Embedding(5, 2))
    model(torch.tensor([1])).sum().backward()
    torch.optim.Adam(model.parameters(), eps=eps).step()
    assert ["eps is 0, so Adam divided by 0" in said(report) for report in loaded(reports)] == [True] * fails


@pytest.mark.parametrize(("floor", "fails"), [(0.0, True), (1e-8, False)])
def test_a_zero_gradient_under_the_users_own_optimiser(floor, fails, reports):
    model = fxdebug.checked(nn.Linear(2, 1))
    model(torch.zeros(2)).sum().backward()
    Normalised(model.parameters(), floor).step()
    texts = [said(report) for report in loaded(reports)]
    assert ["Normalised.step" in text and "is 0 throughout" in text for text in texts] == [True] * fails
    assert not any("eps" in text or "learning rate" in text for text in texts)


@every_way
def test_a_learning_rate_that_is_nan(way, reports):
    model = mlp()
    optimiser = Wrapping(model.parameters(), 0.1)
    with checking(way, model):
        regress(model, optimiser, 12, lambda step: set_rate(optimiser, math.nan if step >= 7 else 0.1))
    (report,) = loaded(reports)
    assert (report.training_step, report.history.onset) == (7, None)
    assert "the learning rate was nan" in said(report)


@pytest.mark.parametrize(("size", "fails"), [(1e21, True), (1e15, False)])
def test_a_state_that_overflows_under_finite_weights(size, fails, reports):
    model = fxdebug.checked(nn.Linear(2, 1))
    optimiser = torch.optim.Adam(model.parameters())
    for factor in (1, 1, size, size):
        optimiser.zero_grad()
        (model(torch.ones(2)) * factor).sum().backward()
        optimiser.step()
    found = [(r.training_step, "exp_avg_sq overflowed float32" in said(r)) for r in loaded(reports)]
    assert found == [(3, True)] * fails


@every_way
@pytest.mark.parametrize(("size", "fails"), [(2000, True), (20, False)])
def test_a_clipping_whose_norm_overflows(way, size, fails, reports):
    model = nn.Linear(256, 64).half()
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    with checking(way, model, on_nonfinite="raise"):
        for _ in range(3):
            optimiser.zero_grad()
            (model(torch.ones(1, 256).half()).float() * size).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
    found = [(r.failure.phase, r.training_step, line_of(red(r))) for r in loaded(reports)]
    assert found == [("update", 1, "nn.utils.clip_grad_norm_(model.parameters(), 1.0)")] * fails


@every_way
@pytest.mark.parametrize(("floor", "fails"), [(0.0, True), (1e-2, False)])
def test_a_gradient_that_no_scale_cures_is_reported_and_never_raised(way, floor, fails, reports):
    if fails and "guard" not in way and not READS_SAVED_TENSORS:
        pytest.skip("on this torch only a replay can tell")
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Apply(lambda x: (x.float().square().sum() + floor).sqrt()))
    optimiser, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 2.0**20)
    with checking(way, model, on_nonfinite="raise"):
        for step in range(1, 41):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(4) * (step < 12 or step % 4 > 0))
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
    assert scaler.get_scale() < 2**20  # so the healthy job overflowed too
    found = [(red(r).function, r.training_step % 4, "no loss scale cures" in said(r)) for r in loaded(reports)]
    assert found == [("sqrt", 0, True)] * fails


@pytest.mark.parametrize("when", [1, 3])
def test_minus_infinity_that_is_stored_on_purpose_is_not_the_updates_doing(when, reports):
    model = fxdebug.checked(nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1), nn.Linear(3, 1)))

    def store(step):
        if step == when:
            model[0].bias.data[0] = -math.inf

    regress(model, torch.optim.Adam(model.parameters()), 5, store)
    assert not reports.exists()


def test_minus_infinity_that_the_update_makes_is(reports):
    model = fxdebug.checked(nn.Linear(1, 1, bias=False).half())
    model(torch.full((1,), 1e-3).half()).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    assert model.weight.item() == -math.inf and "rounds to 0" in said(loaded(reports)[0])


def test_a_weight_changed_by_hand_is_placed_between_two_steps():
    model = fxdebug.checked(mlp())

    def spoil(step):
        if step == 5:
            nn.init.constant_(model[2].bias, math.nan)

    report = failure_of(regress, model, torch.optim.Adam(model.parameters()), 9, spoil)
    assert (red(report).target, report.failure.phase) == ("2.bias", "forward")
    assert "between steps 4 and 5; look at code that changes it by hand" in said(report)


def test_the_optimiser_of_a_model_that_is_not_checked_is_left_alone(reports):
    checked, other = fxdebug.checked(mlp()), mlp().half()
    checked(torch.ones(4)).sum().backward()
    regress(other, torch.optim.Adam(other.parameters()), 2)
    assert not other[0].weight.isfinite().all() and not reports.exists()


def test_an_optimiser_with_a_closure_has_its_loss_recorded_and_counts_once_a_step(reports):
    model = mlp()
    optimiser, x = torch.optim.LBFGS(model.parameters(), max_iter=3), torch.randn(8, 4)

    def closure():
        optimiser.zero_grad()
        loss = (model(x).square().mean() + shift).log()
        loss.backward()
        return loss

    with program():
        for shift in (1, 1, -9):  # noqa: B007 - the closure reads it
            optimiser.step(closure)
    (report,) = loaded(reports)
    assert (red(report).function, report.training_step) == ("log", 3)
