"""The public names, and the package as a user installs it."""

import os
import subprocess
import sys
from pathlib import Path

import fxdebug

PROJECT = Path(__file__).parent.parent


def test_importing_loads_no_torch():
    code = "import sys, fxdebug; fxdebug.Report, fxdebug.load, fxdebug.NonFiniteError; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_the_public_names_are_these_and_no_others():
    names = """Breakpoint Interpreter NonFiniteError Probe Report TensorInspector annotate annotate_nodes
        check_passes checked compare last_report load log_to_tensorboard log_to_wandb record set_debug trace unchecked
        watch"""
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
