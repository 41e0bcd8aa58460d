"""The latest errors that got no files, each of which gets them after all if it ends the job or a notebook's cell."""

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from fxdebug.blame.exception import causes
from fxdebug.capture.context import unrecorded
from fxdebug.job.job import Job
from fxdebug.safety import faults


def keep(note: str, publish: Callable[[BaseException], object]) -> None:
    """Have `publish` called with the error that bears this note, should nothing catch it.

    The error itself is not kept, since it would keep its frames and their tensors alive.
    """
    Job.current.unsaved_errors.append((note, publish))
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = None if get_ipython is None else get_ipython()
    if shell is not None:
        shell.events.register("post_run_cell", _after_cell)
    elif getattr(sys.excepthook, "func", None) is not _excepthook:
        sys.excepthook = functools.partial(_excepthook, sys.excepthook)


def save(error: BaseException) -> None:
    """Give this uncaught exception its files, if it has none."""
    with faults.contained("save the report"):
        for cause in causes(error):
            notes = getattr(cause, "__notes__", [])
            for note, publish in list(Job.current.unsaved_errors):
                if any(entry is note for entry in notes):
                    notes.remove(note)
                    with unrecorded():
                        publish(cause)


def _excepthook(
    original: Callable[..., Any], kind: type, error: BaseException, traceback: TracebackType | None
) -> None:
    try:
        save(error)
    finally:
        original(kind, error, traceback)


def _after_cell(result: Any) -> None:
    if result is not None and result.error_in_exec is not None:
        save(result.error_in_exec)
