"""What fxdebug is doing on the current thread."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxdebug import compat

if TYPE_CHECKING:
    from fxdebug.capture.recorder import Recorder


class _ThreadState(threading.local):
    recorder: "Recorder | None" = None
    native = False  # inside a guarded call or an opaque node: nested calls are none of our business
    collects_modules = False  # it is a function's, so its modules become known only as they are called
    preserved: Any = None  # what has to be told of changes, during a run that must leave no mark
    replaying = False
    backwards_left = 0  # a replay ends after as many backward passes as the real call had made
    guarded: Any = None  # the guarded call that is running
    out_dir: str | None = None  # of the running check


thread = _ThreadState()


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


def is_replay() -> bool:
    """Whether guard mode is running a failed call a second time."""
    return thread.replaying


def report_folder() -> Path:
    return Path(thread.out_dir or os.environ.get("FXDEBUG_DIR") or "fxdebug-reports")
