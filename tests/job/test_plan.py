"""The reason that is given for how a call is checked."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import Net, failure_of, program

pytestmark = pytest.mark.usefixtures("without_pictures")

X = torch.ones(2, 4)


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(4, 4)

    def forward(self, x):
        return self.time(x)


def hooked():
    model, numbers = Net(), itertools.count()
    model.fc1.register_forward_hook(lambda layer, args, out: out + next(numbers))
    return model


def train(model, calls=14):
    for _ in range(calls):
        model(X).sum().backward()


@pytest.mark.parametrize("is_in_a_program", [False, True])
@pytest.mark.parametrize(
    ("make", "calls", "plan"),
    [
        (Net, 2, "traced, because its first 10 calls always are"),
        (Net, 14, "guarded, because a replay can explain a failure"),
        (Timed, 14, "guarded, because a replay can explain a failure"),
        (hooked, 14, "traced, because it may use a count"),
    ],
)
def test_a_report_says_how_the_failed_call_was_checked(make, calls, plan, is_in_a_program, reports):
    with program() if is_in_a_program else contextlib.nullcontext():
        model = make() if is_in_a_program else fxdebug.checked(make())
        train(model, calls)
        report = failure_of(model, torch.ones(2, 3), error=RuntimeError)
    assert report.plan == plan
    assert [fxdebug.load(path) for path in reports.glob("*.json")] == [report]


@pytest.mark.parametrize(
    ("make", "mode", "plan"),
    [
        (hooked, "auto", "traced, because it may use a count"),
        (Net, "auto", "traced, because verbose=True prints each op; without that it would be guarded"),
        (Net, "trace", 'traced, because the mode is "trace"'),
        (Net, "guard", 'guarded, because the mode is "guard"'),
    ],
)
def test_verbose_gives_the_reason_that_would_hold_without_it(make, mode, plan, capsys):
    train(fxdebug.checked(make(), verbose=True, mode=mode))
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("fxdebug:")]
    assert len(lines) == 14 and lines[-1] == f"fxdebug: call 14 of Net is {plan}"


def test_a_programs_loss_module_is_said_to_be_traced():
    model, criterion = Net(), nn.MSELoss()
    with program():
        for _ in range(14):
            criterion(model(X), X[:, :2]).backward()
        report = failure_of(criterion, torch.ones(2, 3), torch.ones(2, 5), error=RuntimeError)
    assert report.plan == "traced, because it has no weights, and so counts as a part of the program's loss"


def test_verbose_names_a_part_of_a_model_and_a_block(capsys):
    fxdebug.checked(Net(), verbose=True, mode="guard").fc1(X)
    with fxdebug.watch(verbose=True):
        pass
    assert capsys.readouterr().err.splitlines() == [
        'fxdebug: call 1 of Net.fc1 is guarded, because the mode is "guard"',
        "fxdebug: call 1 of watch is traced, because a block can't be replayed",
    ]


def test_a_passing_reason_is_given_only_while_it_holds(capsys):
    model = fxdebug.checked(Net(), verbose=True)
    train(model)
    model(torch.ones(3, 4))
    failure_of(model, torch.ones(2, 3), error=RuntimeError)
    train(model, 11)
    reasons = [line.partition("because ")[2] for line in capsys.readouterr().err.splitlines() if " is traced" in line]
    assert reasons[14] == "its inputs are larger than any before"
    assert reasons[16:26] == ["a failure has just been reported"] * 10
    assert reasons[26].startswith("verbose=True")
