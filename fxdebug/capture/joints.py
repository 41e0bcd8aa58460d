"""What the probes need from a recording. Each is harmless when nothing records."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxdebug import faults
from fxdebug.capture import compat, ops
from fxdebug.capture.state import thread
from fxdebug.capture.structure import find_tensors
from fxdebug.capture.tape import Note


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep the block's tensor work out of the graph, out of autograd and out of torch's modes."""
    outer = thread.recorder, thread.native
    thread.recorder, thread.native = None, True
    try:
        with compat.unobserved():
            yield
    finally:
        thread.recorder, thread.native = outer


def mark_probe(name: str, value: Any) -> None:
    """Put a node with this name behind each tensor in `value`."""
    if (recorder := thread.recorder) is not None:
        with faults.contained("record a probe"), compat.no_torch_function():
            for found in find_tensors(value):
                recorder.pass_through(ops.PROBE, found.tensor, Note(name))


def is_replay() -> bool:
    """Whether guard mode is running a failed call a second time."""
    return thread.replaying


def report_folder() -> Path:
    return Path(thread.out_dir or os.environ.get("FXDEBUG_DIR") or "fxdebug-reports")
