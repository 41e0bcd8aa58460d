"""A replay starts from the state in which its call began, whatever has changed since, and puts all of it back."""

import numpy as np
import pytest
import torch
from torch import nn

import fxdebug
from tests.support import failure_of, red

X = torch.ones(2, 4)


class Counting(nn.Module):
    """Divides by zero when its log has grown to a given length."""

    def __init__(self, log, fatal):
        super().__init__()
        self.log, self.fatal = log, fatal

    def forward(self, x):
        self.log.append(1)
        return x / (len(self.log) - self.fatal)


@pytest.mark.parametrize("length", [3, 200])
def test_a_list_that_two_modules_share_goes_back_to_before_the_first(length):
    log = [1] * length
    first, second = Counting(log, length + 1), Counting(log, 0)
    report = failure_of(fxdebug.checked(lambda x: second(first(x)), mode="guard"), X)
    assert red(report).function == "div" and len(log) == length + 2


class Countdown(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("left", torch.ones(()))

    def forward(self, x):
        self.left -= 1
        return x / self.left


def test_a_buffer_of_a_shared_layer_goes_back_to_before_its_first_call():
    shared = Countdown()
    first, second = nn.Sequential(shared), nn.Sequential(shared)
    report = failure_of(fxdebug.checked(lambda x: second(first(x)), mode="guard"), X)
    assert red(report).function == "div" and shared.left == -1


def test_a_shared_layer_goes_back_to_the_mode_of_its_first_call():
    trunk = nn.Dropout(1.0)
    student, teacher = nn.Sequential(trunk), nn.Sequential(trunk)

    def step(x):
        return x / student(x) + teacher.eval()(x)

    assert red(failure_of(fxdebug.checked(step, mode="guard"), X)).function == "div"
    assert not trunk.training


class Norm(nn.Linear):
    def forward(self, x):
        return super().forward(x).square().sum().sqrt()


def test_an_input_from_a_slice_of_an_array_keeps_its_strides():
    columns = torch.from_numpy(np.ones((6, 8), np.float32)[:, :4])
    report = failure_of(fxdebug.checked(lambda x: x.view(-1, 8), mode="guard"), columns, error=RuntimeError)
    assert red(report).function == "view"


def test_an_input_whose_array_is_used_again_before_the_backward_pass_goes_back():
    model, losses = fxdebug.checked(Norm(4, 4, bias=False), mode="guard"), []
    state = np.zeros(4, np.float32)
    observations = [torch.from_numpy(state) for _ in range(3)]
    for observation, level in zip(observations, (1, 0, 2), strict=True):
        state[:] = level
        losses.append(model(observation))
    assert red(failure_of(sum(losses).backward)).function == "sqrt"
    assert state.tolist() == [2] * 4
    assert {observation.data_ptr() for observation in observations} == {state.ctypes.data}


def test_the_hooks_of_a_shared_layer_go_back_to_before_its_first_call():
    trunk = nn.Identity()
    first, second = nn.Sequential(trunk), nn.Sequential(trunk)
    trunk.register_forward_hook(lambda layer, args, out: out * 2)

    def step(x):
        doubled = first(x)
        trunk.register_forward_hook(lambda layer, args, out: out * 2)
        return second(x) / (doubled - 2)

    assert red(failure_of(fxdebug.checked(step, mode="guard"), X)).function == "div"
