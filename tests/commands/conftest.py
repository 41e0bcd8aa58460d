import dataclasses
import subprocess
import sys

import pytest

from fxdebug import cli
from fxdebug.schema import codec
from fxdebug.schema.data import Failure, Frame, ModuleInfo, Node, Run, TensorInfo


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refused(self, cause):
        """Status 2, and one line that names the cause."""
        return self.status == 2 and len(self.err.splitlines()) == 1 and cause in self.err


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    """Run in an empty folder, and forget what a command imported from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def command(capsys):
    """Run a command in this process."""
    return lambda *words: Outcome(cli.main([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def python():
    """Run Python in a process of its own."""

    def run(*words):
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, input="", timeout=600)
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def save_report(tmp_path):
    """Write a small report of a NaN in `log`, or in the node that `red` names."""

    def save(file, red="log", received=False, phase="forward", **fields):
        value = (TensorInfo((2,), "float32", "cpu", "nan"),)
        nodes = (
            Node("x", "placeholder", "x", "", (), (), value, kind="input"),
            Node("exp", "call_function", "torch.exp", "body", ("x",), (Frame("net.py", 5, "forward"),), value),
            Node("log", "call_function", "torch.log", "head", ("exp",), (Frame("net.py", 9, "forward"),), value),
        )
        failure = Failure("nonfinite", phase, red, (), "NonFiniteError", "a NaN", (), received=received)
        modules = (ModuleInfo("", "Net"), ModuleInfo("body", "Body"), ModuleInfo("head", "Head"))
        run = Run(**{"name": "Net", "failure": failure, "nodes": nodes, "modules": modules} | fields)
        (tmp_path / file).write_text(codec.dumps(run), encoding="utf-8")
        return file

    return save
