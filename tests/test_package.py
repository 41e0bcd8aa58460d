"""The import rules, the public names, and the package as a user installs it."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fxdebug

PACKAGE = Path(fxdebug.__file__).parent
PROJECT = Path(__file__).parent.parent


def imports_of(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("schema", ("fxdebug.schema",)),
        ("analysis", ("fxdebug.schema", "fxdebug.analysis")),
        (
            "render",
            (
                "fxdebug.schema",
                "fxdebug.render",
                "fxdebug.faults",
                "fxdebug.gc_pause",
                "fxdebug.text",
                "fxdebug.files",
                "graphviz",
                "pydot",
                "rich",
            ),
        ),
        (
            "capture",
            (
                "fxdebug.schema",
                "fxdebug.capture",
                "fxdebug.compat",
                "fxdebug.tensors",
                "fxdebug.faults",
                "fxdebug.tracebacks",
                "torch",
                "numpy",
                "executing",
            ),
        ),
    ],
)
def test_each_layer_imports_only_what_it_may(folder, allowed):
    outside = {name for name in imports_of(folder) if name.partition(".")[0] not in sys.stdlib_module_names}
    assert outside
    assert not {name for name in outside if not name.startswith(allowed)} - {"fxdebug"}


def test_only_compat_names_torchs_private_modules():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch[\w.]* import [\w, ]*\b_[A-Za-z]")
    users = [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["compat.py"]


def test_importing_loads_no_torch():
    code = "import sys, fxdebug; fxdebug.Report, fxdebug.load, fxdebug.NonFiniteError; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_the_public_names_are_these_and_no_others():
    names = """Breakpoint Interpreter NonFiniteError Probe Report TensorInspector annotate annotate_nodes checked
        last_report load record set_debug trace unchecked watch"""
    assert dir(fxdebug) == names.split()
    assert all(callable(getattr(fxdebug, name)) for name in dir(fxdebug))


def test_installed_from_a_wheel_it_saves_the_svg_with_no_system_graphviz(tmp_path, reports):
    def run(*args, **options):
        result = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, PROJECT)
    run("-m", "zipfile", "--extract", next(tmp_path.glob("*.whl")), tmp_path / "site")
    alone = {"cwd": tmp_path, "env": os.environ | {"PATH": "", "PYTHONPATH": str(tmp_path / "site")}}
    assert run("-c", "import fxdebug; print(fxdebug.__file__)", **alone).startswith(str(tmp_path))
    run(PROJECT / "samples" / "wrong_size.py", **alone)
    assert "failed" in (reports / "Classifier.svg").read_text(encoding="utf-8")
    assert (reports / "Classifier.html").exists()
    assert (tmp_path / "site" / "fxdebug" / "py.typed").exists()
