"""What most tests need: small models, and ways to ask a report about its red node."""

import contextlib
import linecache
from pathlib import Path

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug import compat
from fxdebug.job.job import Job
from fxdebug.program.recorder import checking_the_program
from fxdebug.tensors.containers import find_tensors

STORED = Path(__file__).parent / "samples"  # one file for each version of each format that users store
READS_SAVED_TENSORS = bool(compat.saved_tensor_names(torch.ones(1, requires_grad=True).exp().grad_fn))

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
needs_saved_tensors = pytest.mark.skipif(
    not READS_SAVED_TENSORS,
    reason="this torch can't tell whether a saved tensor is safe to read",
)


class Apply(nn.Module):
    """A module whose forward is the given function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Net(nn.Module):
    def __init__(self, hidden=8):
        super().__init__()
        self.fc1 = nn.Linear(4, 8)
        self.fc2 = nn.Linear(hidden, 2)

    def forward(self, x):
        hidden = torch.relu(self.fc1(x))
        return self.fc2(hidden)


def around(function, width=4):
    """`function` between two linear layers, as module `1`."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), Apply(function), nn.Linear(width, 2))


def node_named(report, name):
    return next(node for node in report.nodes if node.name == name)


def red(report=None):
    report = report or fxdebug.last_report()
    return node_named(report, report.failure.node)


def related(report=None):
    report = report or fxdebug.last_report()
    return [node_named(report, name) for name in report.failure.related]


def line_of(node):
    """The text of the node's innermost line, read from the file rather than from the report."""
    return linecache.getline(node.stack[-1].file, node.stack[-1].line).strip()


def failure_of(call, *args, error=fxdebug.NonFiniteError, **kwargs):
    """Call something checked that must fail, and return the report."""
    with pytest.raises(error):
        call(*args, **kwargs)
    return fxdebug.last_report()


@contextlib.contextmanager
def program(**options):
    """Check the block as `fxdebug run` checks a program."""
    fxdebug.set_debug(True, **options)
    Job.current.seeks_mistakes = True
    try:
        with checking_the_program():
            yield
    finally:
        fxdebug.set_debug(False)


def loaded(folder):
    """The folder's reports, the earliest first."""
    return sorted(map(fxdebug.load, folder.glob("*.json")), key=lambda report: report.time)


def said(report):
    """A report's message, hints and notes."""
    return "\n".join([report.failure.message, *report.failure.hints, *report.failure.notes])


def saved(folder, suffix=".json"):
    return sorted(path.name for path in folder.glob(f"*{suffix}"))


def assert_identical(actual, expected):
    """Every tensor inside is the same, bit for bit."""
    actual, expected = ([found.tensor for found in find_tensors(item)] for item in (actual, expected))
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
