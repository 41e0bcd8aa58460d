import runpy
import subprocess
import sys
import types

import pytest

from fxdebug.integrations import pytest_plugin
from tests.support import saved

SUITE = """
import fxdebug, pytest, torch
from torch import nn

def test_fails():
    nn.Sequential(nn.Linear(4, 8), nn.Linear(7, 2))(torch.ones(3, 4))

def test_expects_the_error():
    with pytest.raises(RuntimeError):
        nn.Bilinear(2, 2, 2)(torch.ones(3), torch.ones(3))

def test_expects_it_from_a_checked_model():
    with pytest.raises(RuntimeError):
        fxdebug.checked(nn.Linear(2, 2))(torch.ones(3))

def test_expects_a_nan():
    assert nn.Tanh()(torch.tensor(torch.nan)).isnan()

def test_fails_on_a_nan():
    assert nn.Softmax(0)(torch.full((2,), -torch.inf)).sum() == 1
"""


def run_pytest(folder, source, *flags):
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_only_failing_tests_get_a_summary_and_files(tmp_path, reports):
    result = run_pytest(tmp_path, SUITE, "--fxdebug", "--show-capture=no")
    assert "2 failed, 3 passed" in result.stdout
    assert "fxdebug: Sequential failed in layer 1 (Linear)" in result.stdout
    assert str(reports / "Sequential.svg") in result.stdout
    assert saved(reports) == ["Sequential.json", "Softmax.json"]


def test_without_the_flag_the_plugin_imports_no_torch(tmp_path):
    source = """
import sys
def test_it():
    assert "fxdebug.integrations.pytest_plugin" in sys.modules and "torch" not in sys.modules
"""
    assert "1 passed" in run_pytest(tmp_path, source).stdout


def test_the_plugin_loads_with_what_old_pytest_and_pluggy_offer(monkeypatch):
    def hookimpl(function=None, hookwrapper=False, optionalhook=False, tryfirst=False, trylast=False):
        return pytest.hookimpl(function, hookwrapper, optionalhook, tryfirst, trylast)

    monkeypatch.setitem(sys.modules, "pytest", types.SimpleNamespace(hookimpl=hookimpl))
    assert "pytest_addoption" in runpy.run_path(pytest_plugin.__file__)
