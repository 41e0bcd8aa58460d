import gc
import os
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from fxdebug.checking import job_lifecycle
from fxdebug.job.job import Job
from fxdebug.safety import faults

QUICK_START = str(Path(__file__).with_name("quick_start"))
SLOWEST = ("test_samples.py", "test_interrupts.py", "test_ranks.py", "test_gradient.py", "test_workers.py")
SLOWEST += ("test_docs.py", "test_flags.py", "test_package.py", "test_without_posix.py")  # which would come last
# Inductor is to use no vector extensions, or it would compile a trial program for each and load it in a new Python.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
job_lifecycle.ensure_started()
torch.set_num_threads(1)  # the threads of two workers wait for each other, which makes a tiny op take milliseconds
gc.set_threshold(20_000)  # as quick_start/sitecustomize.py does, but low enough that it still runs in many a test
for backend in (torch.cuda, torch.xpu, torch.mtia):  # or each `torch.manual_seed` formats pytest's stack for all three
    backend.traceback = types.SimpleNamespace(format_stack=list)


def pytest_addoption(parser):
    parser.addoption("--device", default="sim", help="for tests/accelerator: sim, the stand-in, or cuda")
    parser.addoption("--firefox", help="run the browser tests in the Firefox at this path, and not in Chromium")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries make a million objects that last, which the collector would go through again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The slowest files go first. Near the end, one of them would leave the other worker idle."""
    items.sort(key=lambda item: item.path.name not in SLOWEST)


@pytest.fixture(autouse=True, scope="session")
def quick_start():
    """Each new Python imports quick_start/sitecustomize.py first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", QUICK_START, prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Hide from the collector what is older than this file's tests, so that a search of the heap is quick."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def strict_and_tidy(monkeypatch, tmp_path):
    """Let fxdebug's own faults raise, keep reports out of the checkout, and make each test repeat."""
    monkeypatch.setattr(faults, "strict", True)
    monkeypatch.setenv("FXDEBUG_DIR", str(tmp_path / "reports"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(Job, "current", job_lifecycle.new_job())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # an error that is left unsaved wraps it
    torch.distributions.Distribution.set_default_validate_args(True)  # which `torch.compile` switches off for good
    torch.manual_seed(0)


@pytest.fixture
def without_pictures(monkeypatch):
    """Save an empty picture, for tests of what is reported, whose time would mostly go to Graphviz."""
    monkeypatch.setattr("fxdebug.render.save.svg_of", lambda views: "<svg/>")


@pytest.fixture
def temporary(monkeypatch, tmp_path):
    """The folder that stands in for the system's temporary one."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


@pytest.fixture
def reports(tmp_path):
    """The folder in which this test's reports land."""
    return tmp_path / "reports"
