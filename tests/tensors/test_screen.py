"""The path for devices on which a read stalls the host: forced on the CPU, and real where there is a GPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.tensors import screen
from tests import models
from tests.support import Apply, around, failure_of, red, related

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
MASK = torch.tensor([[False, True, False, True], [True] * 4])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    immediate = set(screen.IMMEDIATE_DEVICES)
    screen.IMMEDIATE_DEVICES.clear()
    yield request.param
    screen.IMMEDIATE_DEVICES.update(immediate)


def count_reads(call):
    """How often values travel to the host, as torch's profiler and Python's see it."""
    lists = []
    sys.setprofile(lambda frame, event, f: event == "c_call" and f.__name__ in ("tolist", "numpy") and lists.append(f))
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = call()
    finally:
        sys.setprofile(None)
    reads = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
    return result, len(lists) + sum(event.name in reads for event in profile.events())


def deep_model(device):
    future = torch.ones(4, 4, dtype=torch.bool, device=device).triu(1)

    def attend(x):
        return (x @ x.mT).masked_fill(future, -torch.inf).softmax(-1) @ x

    return nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(4, 4), Apply(attend)))).to(device)


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_healthy_pass_reads_the_device_once(device, mode):
    model, x = fxdebug.checked(deep_model(device), mode=mode), torch.ones(4, 4, device=device)
    output, forward_reads = count_reads(lambda: model(x))
    assert (forward_reads, count_reads(output.sum().backward)[1]) == (1, 1)


def test_the_cpu_reads_each_flag_at_once():
    assert count_reads(lambda: fxdebug.checked(deep_model("cpu"))(torch.ones(4, 4)))[1] > 30


@pytest.mark.parametrize(
    ("function", "origin", "phase"),
    [
        (lambda x: (x - 9).log().t().t(), "log", "forward"),
        (lambda x: (x.abs() + 99).exp() * 0, "exp", "forward"),
        (lambda x: x.masked_fill(MASK.to(x.device), -torch.inf).softmax(-1), "softmax", "forward"),
        (lambda x: (x * 0).t().sqrt().t(), "sqrt", "backward"),
    ],
)
def test_flags_alone_find_the_origin(device, function, origin, phase):
    model = fxdebug.checked(around(function).to(device))
    report = failure_of(lambda: model(torch.ones(2, 4, device=device)).sum().backward())
    assert (red(report).function, report.failure.phase) == (origin, phase)


def test_a_bad_parameter_or_input_is_found(device):
    model, x = fxdebug.checked(around(torch.relu).to(device)), torch.ones(2, 4, device=device)
    assert red(failure_of(model, x / 0)).op == "placeholder"
    nn.init.constant_(model[2].bias, torch.nan)
    assert red(failure_of(model, x)).target == "2.bias"


@pytest.mark.parametrize("function", [lambda x: x.relu().sqrt(), lambda x: x + x.detach().log().nan_to_num(0, 0, 0)])
def test_what_is_masked_away_raises_no_alarm(device, function, reports):
    fxdebug.checked(around(function).to(device))(torch.ones(2, 4, device=device)).sum().backward()
    assert not reports.exists()


@pytest.mark.parametrize("name", ["gpt2", "t5", "transformer"])
def test_real_models_are_silent(device, name, reports):
    model, args, kwargs = models.build(name)
    args, kwargs = [t.to(device) for t in args], {key: t.to(device) for key, t in kwargs.items()}
    models.loss_of(fxdebug.checked(model.to(device))(*args, **kwargs)).backward()
    assert not reports.exists()


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_after_a_device_side_assert_nothing_is_read_and_the_indexing_op_is_named(device, mode):
    def noticed_late(x):
        raise RuntimeError("CUDA error: device-side assert triggered")

    model = fxdebug.checked(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), Apply(noticed_late)), mode=mode)
    report, reads = count_reads(lambda: failure_of(model, torch.tensor([1, 2]), error=RuntimeError))
    assert reads == 0
    assert "asynchronous" in report.failure.notes[0]
    if mode == "trace":
        assert (red(report).function, related(report)[0].module) == ("embedding", "2")


@needs_gpu
def test_a_real_device_side_assert(reports):
    script = """
import torch, fxdebug
model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 4)).cuda()
fxdebug.checked(model)(torch.tensor([9]).cuda()).sum().item()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 1
    assert red(fxdebug.load(reports / "Sequential.json")).function == "embedding"
