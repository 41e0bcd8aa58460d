"""A device that really fills up."""

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import needs_saved_tensors, program


def fill(sim, each, rows=lambda step: 64):
    model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 1)).to("sim")
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    with pytest.raises(torch.OutOfMemoryError), sim.memory_limit(8 << 20), program():
        for step in range(1, 200):
            x = torch.randn(rows(step), 16).to("sim")
            optimiser.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimiser.step()
            each(model, x)
    return fxdebug.last_report()


@needs_saved_tensors
def test_a_leak_on_the_device_is_measured_and_named(sim):
    previews = []
    report = fill(sim, lambda model, x: previews.append(model(x).mean()))
    assert report.verdict.cause.startswith("memory grew by 6") and "KiB a step" in report.verdict.cause
    assert "previews keeps" in report.verdict.cause and "device_memory" in report.history.series


def test_a_larger_batch_on_the_device_is_no_leak(sim):
    previews = []
    report = fill(sim, lambda model, x: previews.append(model(x).mean().item()), lambda step: 64 if step < 40 else 8192)
    assert report.verdict.cause.startswith("this batch is larger than any before it: [8192,16]")


def test_logits_that_trainer_gathers_are_the_cause(sim):
    from transformers.trainer_pt_utils import nested_concat

    model, gathered = nn.Linear(16, 4096).to("sim"), torch.zeros(1, 4096).to("sim")
    with pytest.raises(torch.OutOfMemoryError), sim.memory_limit(8 << 20), program(), torch.no_grad():
        for _ in range(200):
            gathered = nested_concat(gathered, model(torch.randn(8, 16).to("sim")))
    assert "preprocess_logits_for_metrics" in fxdebug.last_report().failure.hints[0]
