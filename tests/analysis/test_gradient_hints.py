from math import inf, nan

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdebug
from tests.analysis.asking import Holder, Root, Twins, check, each, hints, layer, leaf, values, x
from tests.support import needs_saved_tensors

F16 = torch.float16


def overwritten(a):
    result = a.exp()
    result[0] = 0
    return result


def hooked(a, factor):
    doubled = a * 2
    doubled.register_hook(lambda gradient: gradient * factor)
    return doubled + 1


def root(*args):
    return Root.apply(*args)  # looked up in the call, so that it is one node on every torch


BACKWARD = {
    "sqrt": Twins(
        lambda a: a.square().sum().sqrt(), (leaf(0, 0),), "the slope of sqrt is infinite at 0",
        (leaf(0, 1),),
    ),
    "root": Twins(
        lambda a: a**0.25, (leaf(0),), "the slope of pow is infinite at 0",
        (leaf(0),), None, lambda a: a**2,
    ),
    "where": Twins(
        lambda a: torch.where(a > 0, a.sqrt(), 0), (leaf(-1, 1),), "still computes 0 × NaN",
        (leaf(0, 1),), "already",
    ),
    "log": Twins(
        lambda a: torch.where(a > 0, a.log(), 0), (leaf(0, 1),), "log already made -inf",
        (leaf(-1, 1),),
    ),
    "missing row": Twins(
        Holder(lambda self, a: self.fc(a)[1:], fc=nn.Linear(1, 1)), (values([nan], [1]),),
        "already held NaN in forward",
        (values([0], [1]),),
    ),
    "broadcast": Twins(
        lambda a, b: (a / b)[1:], (leaf(1), values(0, 1)), "div already made inf",
        (leaf(1), values(2, 1)),
    ),
    "logistic": Twins(
        lambda a: 1 / (1 + a.exp()), (leaf(99),), "finite again, but not its slope",
        (leaf(9),),
    ),
    "custom": Twins(
        root, (leaf(1), lambda g: (g / 0, None)), "Root.backward returned a non-finite gradient",
        (leaf(1), lambda g: (g, None)),
    ),
    "hook": Twins(hooked, (leaf(1), inf), "bad on arrival", (leaf(1), 2)),
    "spoiled": Twins(
        overwritten, (leaf(1, 2),), "exp saved its result for backward, and indexed assignment at",
        (values(1, 2),),
    ),
    "inplace option": Twins(
        nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True)), (leaf(1),), "pass inplace=False",
        (leaf(1, 2),), "inplace=False", overwritten,
    ),
    "custom shape": Twins(
        root, (leaf(1, 2), lambda g: (g[:1], None)), "returned [1] for",
        (leaf(1, 2), lambda g: (g, None)),
    ),
    "custom count": Twins(
        root, (leaf(1), lambda g: g), "1 gradient for 2 arguments",
        (leaf(1), lambda g: (g, None)),
    ),
}  # fmt: skip


FROM_SAVED_VALUES = {
    "asin": Twins(torch.asin, (leaf(0, -1),), "infinite at -1", (leaf(0.99),)),
    "masked pole": Twins(
        lambda a: torch.where(a > 0, a.sqrt(), 0), (leaf(0, 1),), "in where at",
        (leaf(-1, 1),), "slope of",
    ),
    "exponent": Twins(lambda a, p: a**p, (values(-2), leaf(2)), "log of the base", (values(2), leaf(2))),
    "spectrum": Twins(
        lambda a: torch.linalg.eigh(a.diag())[1] * values(1, 2), (leaf(1, 1),), "two eigenvalues",
        (leaf(1, 2),),
    ),
    "overflow": Twins(
        lambda a, b: a / b, (values(1, dtype=F16), leaf(1e-3, dtype=F16)),
        "overflowed float16, which ends at 65504; it divides by b",
        (values(1), leaf(1e-3)),
    ),
}  # fmt: skip


@each(BACKWARD)
def test_why_a_backward_pass_failed(twins):
    check(twins, backward=True)


def hint_after(change, before=lambda model: None):
    """The hint for a backward whose weights were changed after its forward."""
    model = fxdebug.checked(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), max_reports=0)
    model(x(2, 2)).sum().backward()
    kept = before(model)
    loss = model(x(2, 2)).sum()
    kept = change(model), kept
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    return fxdebug.last_report().failure.hints[0]


def step(part):
    optimiser = torch.optim.SGD(part.parameters(), lr=0.1)
    optimiser.step()
    return optimiser


def scale_by_hand(model):
    model[1].weight.detach().mul_(0.9)


def test_a_step_between_forward_and_backward_is_named():
    assert "1.weight for backward, and a step of the optimiser (SGD) at " in hint_after(step)


@pytest.mark.parametrize(
    ("change", "before"),
    [(scale_by_hand, step), (lambda model: (step(model[0]), scale_by_hand(model)), lambda model: None)],
    ids=["it stepped before the forward", "it holds other weights"],
)
def test_an_optimiser_that_did_not_write_the_weight_is_not_named(change, before):
    assert "code that was not recorded overwrote it before" in hint_after(change, before)


def test_a_weight_that_was_written_unseen_is_named():
    model = fxdebug.checked(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)))
    loss = model(x(4, 2)).sum()
    scale_by_hand(model)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert "1.weight for backward, and code that was not recorded" in fxdebug.last_report().failure.hints[0]


def test_a_second_backward_is_said_to_find_its_graph_freed():
    model = fxdebug.checked(layer(nn.Linear(2, 1)))
    loss = model(x(1, 2)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    assert "call backward once" in fxdebug.last_report().verdict.advice


@needs_saved_tensors
@each(FROM_SAVED_VALUES)
def test_what_only_the_saved_values_prove(twins):
    check(twins, backward=True)


def test_under_checkpointing_a_slope_is_explained_without_its_values():
    def hints_for(function, value):
        return hints(lambda a: checkpoint(function, a, use_reentrant=False), leaf(value), backward=True)

    assert "infinite at ±1, and a is at or next to it" in hints_for(torch.acos, 1)
    assert "slope" not in hints_for(lambda a: a**-2.0, 1e-15)


@needs_saved_tensors
def test_a_guard_names_the_optimiser_too():
    model = fxdebug.checked(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), mode="guard", max_reports=0)
    model(x(4, 2)).sum().backward()
    loss, optimiser = model(x(4, 2)).sum(), step(model)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert f"a step of the optimiser ({type(optimiser).__name__})" in fxdebug.last_report().failure.hints[0]
