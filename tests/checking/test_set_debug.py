import subprocess
import sys

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import Net, around, failure_of, red, saved

X = torch.ones(3, 4)


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    yield
    fxdebug.set_debug(False)


def test_every_outermost_call_is_checked_until_it_is_switched_off(reports):
    fxdebug.set_debug(True)
    assert red(failure_of(Net(hidden=7), X, error=RuntimeError)).module == "fc2"
    fxdebug.set_debug(False)
    with pytest.raises(RuntimeError):
        Net(hidden=7)(X)
    assert saved(reports) == ["Net.json"]


def test_a_nan_is_one_warning_though_the_loss_and_the_backward_see_it_too(reports):
    fxdebug.set_debug(True)
    nn.MSELoss()(around(lambda x: (x - 9).log())(X), X[:, :2]).backward()
    assert (saved(reports), red().function) == (["Sequential.json"], "log")


def test_max_reports_counts_for_the_whole_process(reports):
    fxdebug.set_debug(True, max_reports=1)
    for _ in range(2):
        failure_of(Net(hidden=7), X, error=RuntimeError)
    assert saved(reports) == ["Net.json"]


def test_a_checked_model_keeps_its_own_options(reports):
    fxdebug.set_debug(True, name="Everything")
    failure_of(fxdebug.checked(around(lambda x: (x - 9).log())), X)
    assert saved(reports) == ["Sequential.json"]


def test_torch_is_patched_only_while_something_needs_it():
    script = """
import copy, torch, fxdebug
def patched():
    owners = torch.nn.Module, torch.autograd, torch.amp.GradScaler, torch.autograd.Function.__base__
    return [{**vars(owner)} for owner in (*owners, torch.jit.ScriptFunction, torch.overrides)]
before = patched()
fxdebug.set_debug(True)
assert patched() != before
model = fxdebug.checked(torch.nn.ReLU())
fxdebug.set_debug(False)
assert patched() != before
twin = copy.deepcopy(model)
fxdebug.unchecked(model)
assert patched() != before
fxdebug.unchecked(twin)
assert patched() == before
fxdebug.record(model, (torch.ones(1),))
fxdebug.trace(model, (torch.ones(1),))
assert patched() == before
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
