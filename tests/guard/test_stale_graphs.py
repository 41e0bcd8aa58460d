"""A backward pass that fails in the graph of a tensor which the model has kept from before the call."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fxdebug
from tests.support import failure_of, red

pytestmark = pytest.mark.usefixtures("without_pictures")

X = torch.linspace(-1, 1, 24).view(2, 3, 4)


class Pruned(nn.Module):
    """Attention never calls its `out_proj`, so the hook that would renew the pruned weight never runs."""

    def __init__(self, layers=1):
        super().__init__()
        self.layers = nn.ModuleList(nn.MultiheadAttention(4, 2) for _ in range(layers))
        for layer in self.layers:
            prune.l1_unstructured(layer.out_proj, "weight", 0.3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, x, x)[0]
        return x.sum()


class Carrying(nn.Module):
    def __init__(self, detaches=False):
        super().__init__()
        self.cell, self.state, self.detaches = nn.Linear(4, 4), torch.zeros(4), detaches

    def forward(self, x):
        self.state = self.cell(x + (self.state.detach() if self.detaches else self.state)).tanh()
        return self.state.sum()


def second_step(model, mode):
    fxdebug.checked(model, mode=mode)
    model(X).backward()
    return failure_of(lambda: model(X).backward(), error=RuntimeError)


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("layers", [1, 3])
def test_a_pruned_weight_that_is_never_renewed_is_red(layers, mode):
    report = second_step(Pruned(layers), mode)
    assert red(report).target == f"layers.{layers - 1}.out_proj.weight"
    assert "out_proj.weight was computed once" in report.verdict.cause and "anew in each call" in report.verdict.advice


def test_a_pruned_weight_that_is_computed_anew_in_each_call_trains_quietly(reports):
    model = fxdebug.checked(Pruned())
    projection = model.layers[0].out_proj
    for _ in range(3):
        projection.weight = projection.weight_orig * projection.weight_mask
        model(X).backward()
    assert not reports.exists()


def test_results_that_a_list_keeps_past_the_update_are_told_to_be_cleared():
    def train(clears):
        model, kept = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), []
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            kept.append(model(X))
            kept[0].sum().backward()
            optimiser.step()
            if clears:
                kept.clear()

    assert "clear it after each backward" in failure_of(train, False, error=RuntimeError).verdict.advice
    train(True)


def test_a_state_that_is_carried_over_in_an_attribute_is_red():
    node = red(second_step(Carrying(), "guard"))
    assert node.op == "get_attr" and "self.state" in node.stack[-1].code


def test_a_state_that_is_detached_trains_quietly(reports):
    model = fxdebug.checked(Carrying(detaches=True), mode="guard")
    for _ in range(3):
        model(X).backward()
    assert not reports.exists()


def test_a_guarded_step_gets_its_own_error_and_a_red_node():
    model = Pruned()
    step = fxdebug.checked(lambda: model(X).backward(), mode="guard")
    step()
    assert red(failure_of(step, error=RuntimeError)).target.endswith("out_proj.weight")


def test_a_call_that_has_finished_a_backward_pass_says_why_it_has_no_red_node():
    model = Pruned()

    def two_passes():
        model(X).backward()
        return model(X)

    loss = fxdebug.checked(two_passes, mode="guard")()
    failure = failure_of(loss.backward, error=RuntimeError).failure
    assert failure.node is None and "it had finished a backward pass" in failure.notes[0]
