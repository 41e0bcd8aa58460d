"""A failure in a loss that nothing records."""

import math

import pytest
import torch
from torch import nn

import fxdebug
from tests.jobs import mlp
from tests.support import line_of, loaded, red, said

pytestmark = pytest.mark.parametrize("mode", ["trace", "guard"])
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def test_it_is_explained_from_the_graph_and_the_frame(mode):
    counts = torch.tensor([[1.0], [0.0], [2.0]])
    weights = 1 / counts
    loss = (fxdebug.checked(mlp(), mode=mode)(X).square() * weights).mean()
    with pytest.raises(fxdebug.NonFiniteError, match="in the loss"):
        loss.backward()
    report = fxdebug.last_report()
    assert line_of(red(report)) == "loss.backward()"
    assert report.verdict.cause == "the variable weights holds inf at [1,0]"
    assert report.failure.hints[1:] == (
        "the gradient first went non-finite in MulBackward0",
        "the model's output was finite, so this began after it, in the code that computes the loss",
        "the variable loss is inf, from MeanBackward0",
    )


def test_a_failure_inside_the_model_says_nothing_of_the_loss(mode):
    unrelated = torch.tensor(math.nan)  # noqa: F841 - it must not be named
    model = fxdebug.checked(lambda x: (x * 0).sqrt(), mode=mode)
    with pytest.raises(fxdebug.NonFiniteError):
        model(X.clone().requires_grad_()).sum().backward()
    assert red().function == "sqrt" and "loss" not in said(fxdebug.last_report())
    assert "unrelated" not in said(fxdebug.last_report())


@pytest.mark.parametrize(("label", "fails"), [(-100, True), (1, False)])
def test_a_nan_loss_with_finite_gradients_is_reported_and_not_raised(mode, label, fails, reports):
    loss = nn.functional.cross_entropy(fxdebug.checked(mlp(2), mode=mode)(X), torch.full((3,), label))
    loss.backward()
    texts = [said(report) for report in loaded(reports)]
    assert ["the variable loss is NaN, from NllLossBackward0" in text for text in texts] == [True] * fails


def test_a_float16_loss_that_only_its_scale_overflows_is_silent(mode, reports):
    loss = (fxdebug.checked(mlp(), mode=mode)(X[0]) + 9).half()
    scaled = torch.amp.GradScaler("cpu").scale(loss)
    scaled.backward()
    assert scaled.isinf() and not reports.exists()


def test_an_input_from_unchecked_code_names_the_callers_bad_tensors(mode):
    scores = (X.clone().requires_grad_() - 9).log()
    with pytest.raises(fxdebug.NonFiniteError):
        fxdebug.checked(mlp(), mode=mode)(scores)
    assert fxdebug.last_report().verdict.cause == "the variable scores holds NaN at [0,0], from LogBackward0"
