"""An exception inside an optimiser's step."""

import traceback

import pytest
import torch
from torch import nn

import fxdebug
from tests.jobs import checking, every_way, mlp, regress, set_rate
from tests.support import Apply, line_of, loaded, needs_torchscript, program, red, said

pytestmark = pytest.mark.usefixtures("without_pictures")


@every_way
def test_a_rate_that_turns_complex_is_reported_at_its_step(way, reports):
    optimiser = torch.optim.Adam((model := mlp()).parameters())
    torch.optim.lr_scheduler.StepLR(optimiser, 1)  # which takes hold of `step` before anything is checked
    with pytest.raises(RuntimeError) as caught, checking(way, model):
        regress(model, optimiser, 20, lambda step: set_rate(optimiser, (1 - step / 12.5) ** 0.9 / 100))
    (report,) = loaded(reports)
    assert (report.failure.kind, report.failure.phase, report.training_step) == ("exception", "update", 13)
    assert (red(report).target, line_of(red(report))) == ("Adam.step", "optimiser.step()")
    assert "the learning rate is complex" in said(report)
    assert caught.value.__notes__ == [f"fxdebug: see {reports / report.name}.svg"]


@pytest.mark.parametrize("way", ["trace", "watch", "run auto"])
def test_after_caught_ones_the_steps_are_counted_and_recorded_as_before(way, reports):
    optimiser = torch.optim.SGD((model := mlp()).parameters(), 0.01)
    with checking(way, model):
        set_rate(optimiser, "1e-3")
        for _ in range(3):
            with pytest.raises(TypeError):
                regress(model, optimiser, 1)
        batch = torch.zeros(4) / 0
        model(batch).sum().backward()
    first, second = loaded(reports)
    assert "the learning rate is the string '1e-3'" in said(first)
    assert (second.training_step, red(second).function == "div") == (4, way != "trace")


@pytest.mark.parametrize("is_resized", [True, False])
def test_state_that_no_longer_fits_its_weight_is_named(is_resized, reports):
    model = fxdebug.checked(nn.Embedding(4, 2))
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.tensor([1])).sum().backward()
    optimiser.step()
    optimiser.zero_grad()
    if is_resized:
        model.weight.data = torch.ones(5, 2)
    else:
        model.sparse = True
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError):
        optimiser.step()
    (report,) = loaded(reports)
    (hint,) = report.failure.hints
    assert hint.startswith("weight is of shape [5,2], but its exp_avg is of shape [4,2]") == is_resized


@pytest.mark.parametrize(
    ("kind", "rate", "cause"),
    [
        (torch.optim.AdamW, 0.1, "0.weight has a sparse gradient"),
        (torch.optim.SparseAdam, 0.1, "1.weight and 1 more weight have a dense gradient"),
        (torch.optim.SGD, None, "the learning rate is None"),
    ],
)
def test_the_weights_whose_gradients_are_refused_are_named(kind, rate, cause, reports):
    model = fxdebug.checked(nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1)))
    set_rate(optimiser := kind(model.parameters()), rate)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises((RuntimeError, TypeError)):
        optimiser.step()
    (hint,) = loaded(reports)[0].failure.hints
    assert hint.startswith(cause)


@pytest.mark.parametrize("way", ["trace", "watch", "run"])
def test_an_exception_in_the_closure_is_the_models(way, reports):
    optimiser = torch.optim.LBFGS((model := mlp()).parameters())
    with pytest.raises(RuntimeError) as caught, checking(way, model):
        optimiser.step(lambda: model(torch.ones(5)).sum())
    assert [report.failure.phase for report in loaded(reports)] == ["forward"]
    assert way != "trace" or "_call_closure" not in [frame.name for frame in traceback.extract_tb(caught.tb)]


def test_an_interrupt_or_an_unchecked_models_optimiser_gets_none(reports):
    class Interrupted(torch.optim.SGD):
        def step(self):
            raise KeyboardInterrupt

    checked, other = fxdebug.checked(mlp()), mlp()
    with pytest.raises(KeyboardInterrupt):
        regress(checked, Interrupted(checked.parameters()), 1)
    set_rate(optimiser := torch.optim.SGD(other.parameters()), None)
    with pytest.raises(TypeError):
        regress(other, optimiser, 1)
    assert not reports.exists()


def test_a_step_that_follows_no_backward_is_reported_in_a_program(reports):
    with program(), pytest.raises(TypeError):
        torch.optim.LBFGS(mlp().parameters()).step()
    assert [red(report).target for report in loaded(reports)] == ["LBFGS.step"]


def profiled(x):
    with torch.autograd.profiler.record_function("part"):
        return x + 1


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_profiled_block_can_still_be_scripted_and_compiled():
    fxdebug.checked(Apply(profiled))
    for function in (torch.jit.script(profiled), torch.compile(profiled, backend="eager", fullgraph=True)):
        assert function(torch.zeros(())) == 1
