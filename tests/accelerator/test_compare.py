"""`compare` between the CPU and an accelerator."""

import copy

import pytest

import fxdebug
from tests import models
from tests.support import red


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_a_model_agrees_with_its_copy_on_the_device_and_a_changed_weight_is_red(name, device):
    reference, args, kwargs = models.build(name, layers=1)
    candidate = copy.deepcopy(reference.eval()).to(device)
    assert fxdebug.compare(reference, candidate, args, kwargs, backward=True).failure is None
    path, weight = [(path, weight) for path, weight in candidate.named_parameters() if weight.ndim > 1][4]
    weight.data.mul_(2)
    assert red(fxdebug.compare(reference, candidate, args, kwargs)).target == path
    assert red(fxdebug.compare(candidate, reference, args, kwargs)).target == path
