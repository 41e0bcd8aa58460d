"""Late calls, whose screens wait on the device, name the same hidden writer or layer as a first call does."""

import math

import pytest
import torch

import fxdebug
from tests.capture.test_custom_functions import Net, X
from tests.capture.test_hidden_writes import HUGE, NORMS, TAME, root_into
from tests.support import Apply, failure_of, red


def late(model, healthy):
    fxdebug.checked(model, mode="trace", max_reports=0)
    for _ in range(15):
        model(healthy)
    return model


def filled(x):
    target = torch.zeros_like(x)
    root_into(x, target)
    return target * 2


def running_variance(x):
    mean, var = x.new_zeros(1) + 0, x.new_ones(1) + 0
    NORMS["native"](x, mean, var)
    return var * 0


@pytest.mark.parametrize(
    ("function", "bad", "writer"), [(filled, -TAME, "root_into"), (running_variance, HUGE, "native_batch_norm")]
)
def test_a_hidden_writer_is_red(function, bad, writer, device):
    model = late(Apply(function), TAME.to(device))
    assert red(failure_of(model, bad.to(device))).function == writer


def test_a_weight_inside_a_function_is_red(device):
    net = late(Net().to(device), X.to(device))
    net.f.weight.data[0, 0] = math.nan
    assert red(failure_of(net, X.to(device))).target == "f.weight"
