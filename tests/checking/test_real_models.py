import copy

import pytest
import torch

import fxdebug
from tests import models
from tests.support import assert_identical, failure_of, red

pytestmark = [
    pytest.mark.parametrize("name", models.NAMES),
    pytest.mark.parametrize("mode", ["trace", "guard"]),
]


def train(model, name):
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-2)
    outputs = []
    for step in range(3):
        _, args, kwargs = models.build(name, seed=step, layers=1)
        optimiser.zero_grad()
        outputs.append(model(*args, **kwargs))
        models.loss_of(outputs[-1]).backward()
        optimiser.step()
    return outputs, model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()


def test_training_on_padded_batches_is_silent_and_identical(name, mode, reports):
    model = models.build(name, layers=2)[0]
    checked = fxdebug.checked(copy.deepcopy(model), mode=mode)
    assert_identical(train(checked, name), train(model, name))
    assert not reports.exists()


@torch.no_grad()
def test_inference_is_identical(name, mode, reports):
    model, args, kwargs = models.build(name)
    expected = model.eval()(*args, **kwargs)
    assert_identical(fxdebug.checked(model, mode=mode)(*args, **kwargs), expected)
    assert not reports.exists()


def test_a_layer_of_the_wrong_size_is_red(name, mode):
    model, args, kwargs = models.build(name)
    path = models.break_middle_layer(model)
    assert red(failure_of(fxdebug.checked(model, mode=mode), *args, error=RuntimeError, **kwargs)).module == path
