"""Choose which Graphviz a test finds."""

import shutil
import sys

import pytest


@pytest.fixture(params=["system", "wheel"])
def engine(request, monkeypatch, tmp_path):
    """Each of the two engines, with the other out of reach."""
    if request.param == "wheel":
        monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    elif shutil.which("dot"):
        monkeypatch.setitem(sys.modules, "pygraphviz", None)
    else:
        pytest.skip("this machine has no system Graphviz")


def remove_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    monkeypatch.setitem(sys.modules, "pygraphviz", None)


def install_dot(monkeypatch, tmp_path, program):
    """Put a `dot` on the path that runs this Python, with the DOT text in `source`."""
    dot = tmp_path / "bin" / "dot"
    dot.parent.mkdir()
    dot.write_text(f"#!{sys.executable}\nimport sys, time\nsource = sys.stdin.buffer.read().decode()\n{program}\n")
    dot.chmod(0o755)
    monkeypatch.setenv("PATH", str(dot.parent))
