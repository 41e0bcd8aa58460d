import io
import sys

import pexpect
import pytest

from fxdebug.probes import inspector


@pytest.fixture(autouse=True)
def fresh_visits(monkeypatch, tmp_path):
    """Visits and skips belong to the process, and dumps land in the current folder."""
    monkeypatch.setattr(inspector, "_visits", type(inspector._visits)())
    monkeypatch.setattr(inspector, "_skipped", set())
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def type_in(monkeypatch):
    """Make these lines all that stdin holds."""
    return lambda *lines: monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{x}\n" for x in lines)))


@pytest.fixture
def terminal(monkeypatch, tmp_path):
    """Start a script on a real pseudo-terminal."""
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setenv("TERM", "dumb")
    children = []

    def start(source):
        (tmp_path / "session.py").write_text(source)
        children.append(pexpect.spawn(sys.executable, ["session.py"], encoding="utf-8", timeout=300))
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)
