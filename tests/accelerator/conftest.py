"""These tests run on the stand-in, or with `--device cuda` on a GPU."""

import pytest
import torch

from fxdebug.capture.nonfinite import waiting_calls


def pytest_configure(config):
    if config.getoption("--device") == "sim":
        from tests import sim_device  # noqa: F401 - before the first backward pass


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def sim(device):
    """The stand-in's counters and imitations."""
    if device != "sim":
        pytest.skip("needs the stand-in")
    from tests import sim_device

    return sim_device


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("needs a CUDA GPU")
    return device


@pytest.fixture
def two_devices(device):
    if torch.get_device_module(device).device_count() < 2:
        pytest.skip("needs two devices")
    return f"{device}:0", f"{device}:1"


@pytest.fixture
def large(monkeypatch):
    """Every tensor counts as too large to be held until its flag is read."""
    monkeypatch.setattr(waiting_calls, "_LARGEST", -1)
