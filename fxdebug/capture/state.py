"""What fxdebug is doing on the current thread."""

import threading
from typing import TYPE_CHECKING, Any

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
