"""Run Graphviz in a subprocess with a timeout: the system's `dot`, else the one in the pygraphviz wheel."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from fxdebug.safety.interrupts import let_through, suppress
from fxdebug.text import clip

INSTALL = "install Graphviz (apt install graphviz, brew install graphviz or conda install graphviz)"

_WHEEL_PROGRAM = """
import sys
sys.path.append(sys.argv[2])
import pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""
_ENDINGS = {"svg": b"</svg>", "png": b"IEND", "pdf": b"%%EOF", "dot": b"}"}


class LayoutError(RuntimeError):
    """Graphviz gave no picture. The message is one line."""


class LayoutTimeout(LayoutError):
    """Graphviz took too long, and was stopped."""


class NoGraphviz(LayoutError):
    """No Graphviz is installed."""


def lay_out(source: str, format: str, timeout: float) -> bytes:
    """The picture of a DOT source, as svg, png, pdf or dot with places, from the first engine that gives one."""
    reasons = []
    for name, command in _engines(format):
        try:
            return _run(command, source.encode(), _ENDINGS[format], timeout)
        except subprocess.TimeoutExpired:
            raise LayoutTimeout(f"Graphviz did not finish the layout in {timeout:.3g} s") from None
        except (OSError, LayoutError) as error:
            let_through(error)
            reasons.append(f"{name}: {clip(str(error), 160)}")
    if not reasons:
        raise NoGraphviz(f"no Graphviz was found; {INSTALL}")
    raise LayoutError(f"no Graphviz could draw it ({'; '.join(reasons)}); {INSTALL}")


def _engines(format: str) -> Iterator[tuple[str, list[str]]]:
    if dot := shutil.which("dot"):
        yield "dot", [dot, f"-T{format}"]
    wheel = importlib.util.find_spec("pygraphviz")
    if wheel and wheel.origin and sys.executable:
        # -P keeps the user's own files, such as a `random.py`, from shadowing the standard library.
        home = str(Path(wheel.origin).parent.parent)
        yield "pygraphviz", [sys.executable, "-P", "-c", _WHEEL_PROGRAM, format, home]


def _run(command: list[str], source: bytes, ending: bytes, timeout: float) -> bytes:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as process:
        try:
            picture, complaints = process.communicate(source, timeout)
        finally:
            if process.returncode is None:
                _stop(process)
    # Graphviz may complain and exit with 1 after it has written a whole picture, so judge the picture.
    if ending not in picture[-64:]:
        last = complaints.decode(errors="replace").strip().rpartition("\n")[2]
        raise LayoutError(last or f"exit status {process.returncode}")
    return picture


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Kill the process and its children, since `dot` may be a wrapper script."""
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
