"""The line that overwrote a saved tensor between a checked call and its backward pass."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import needs_saved_tensors


def adds_to_the_result(model, x):
    y = model(x)
    other = y * 2
    other += 1
    y += 1  # here
    y.sum().backward()


def assigns_into_the_result(model, x):
    results = {"y": model(x)}
    results["y"][:, 0] = 0  # here
    results["y"].sum().backward()


def refills_the_input(model, x):
    x.zero_()
    loss = 0
    for _ in range(2):
        x.normal_()  # here
        loss = loss + model(x).sum()
    loss.backward()


def initialises_a_weight(model, x):
    nn.init.eye_(model[2].weight)
    loss = model(x).sum()
    nn.init.zeros_(model[2].bias)
    nn.init.eye_(model[2].weight)  # here
    loss.backward()


def clamps_each_weight(model, x):
    loss = model(x).sum()
    for weight in model.parameters():
        weight.detach().clamp_(-0.1, 0.1)  # here
    loss.backward()


def steps(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    model(x).sum().backward()
    loss = model(x).sum()
    optimiser.step()  # here
    loss.backward()


def loads_weights(model, x):
    nn.init.eye_(model[2].weight)
    loss = model(x).sum()
    model.load_state_dict(model.state_dict())
    loss.backward()  # here


def writes_to_what_had_the_name_before(model, x):
    kept = model(x)
    y = kept * 2
    y += 1
    y = kept
    torch.Tensor.add_(y, 1)
    y.sum().backward()  # here


def writes_in_one_of_two_branches(model, x):
    y = model(x)
    if len(x) > 5:
        y += 1
    else:
        y -= 1
    y.sum().backward()  # here


def writes_uncounted_too(model, x):
    y = model(x)
    y.data.mul_(2)
    y.requires_grad_()
    torch.Tensor.add_(y, 1)
    y.sum().backward()  # here


def hint_and_place(job, mode):
    layers = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid()
    with pytest.raises(RuntimeError, match="inplace"):
        job(fxdebug.checked(nn.Sequential(*layers), mode=mode, max_reports=0), torch.randn(2, 4))
    lines, first = inspect.getsourcelines(job)
    line = next(number for number, text in enumerate(lines, first) if text.endswith("# here\n"))
    return fxdebug.last_report().failure.hints[0], f"{Path(__file__).name}:{line}"


@needs_saved_tensors
@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize(
    ("job", "saved", "name"),
    [
        (adds_to_the_result, "its result", "y"),
        (assigns_into_the_result, "its result", "results['y']"),
        (refills_the_input, "input", "x"),
        (initialises_a_weight, "2.weight", "model[2].weight"),
        (clamps_each_weight, "2.weight", "weight"),
    ],
)
def test_the_line_that_writes_to_it_is_named(job, saved, name, mode):
    hint, place = hint_and_place(job, mode)
    assert f"saved {saved} for backward" in hint and f"{place} writes to it in place, as {name};" in hint


def test_an_optimisers_step_has_its_line():
    hint, place = hint_and_place(steps, "trace")
    assert f"a step of the optimiser (SGD) at {place} then overwrote it" in hint


@pytest.mark.parametrize(
    "job", [loads_weights, writes_to_what_had_the_name_before, writes_in_one_of_two_branches, writes_uncounted_too]
)
def test_where_the_source_leaves_a_doubt_only_the_line_of_the_backward_is_given(job):
    hint, place = hint_and_place(job, "trace")
    assert f"code that was not recorded overwrote it before the backward pass at {place};" in hint
