"""A tensor that a distribution's validation has refused."""

import pytest
import torch
from torch import distributions as D

import fxdebug

pytestmark = pytest.mark.usefixtures("without_pictures")

CASES = {
    "raw scale": (lambda a: D.Normal(0, a * 2), "must be above 0, but mul", "softplus"),
    "zero scale": (lambda a: D.Normal(0, a.relu()), "must be above 0, but relu", "relu can give exactly 0"),
    "scores": (lambda a: D.Categorical(a * 2), "must be probabilities, but mul", "Categorical(logits=...)"),
    "one score": (lambda a: D.Bernoulli(a * 2), "must be from 0 to 1, but mul", "Bernoulli(logits=...)"),
    "zeros": (lambda a: D.Categorical(a * (a[0] > 0)), "gives a row whose sum is 0", "leave one choice open"),
    "matrix": (lambda a: D.MultivariateNormal(a, a.diag()), "must be positive definite, but diag", "identity"),
    "support": (lambda a: D.Beta(2.0, 2.0).log_prob(a * 2), "the value given to Beta must be from 0 to 1", "log_prob"),
}


@pytest.mark.parametrize(("function", "cause", "advice"), CASES.values(), ids=CASES)
def test_the_advice_is_that_of_the_constraint(function, cause, advice, reports):
    checked = fxdebug.checked(function)
    checked(torch.tensor([0.1, 0.4]))
    assert not reports.exists()
    with pytest.raises(ValueError, match="Expected"):
        checked(torch.tensor([-1.0, 3.0]))
    verdict = fxdebug.last_report().verdict
    assert cause in verdict.cause and advice in verdict.advice
