"""Reading tracebacks, and keeping fxdebug's own frames out of them. Imports no torch."""

import os
from types import CodeType, FrameType, TracebackType

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_own(code: CodeType) -> bool:
    return code.co_filename.startswith(OWN_FOLDER)


def entries(traceback: TracebackType | None) -> list[TracebackType]:
    """A traceback's entries, the outermost first."""
    found = []
    while traceback is not None:
        found.append(traceback)
        traceback = traceback.tb_next
    return found


def frames_left_by(error: BaseException) -> list[FrameType]:
    """The frames of its traceback, the innermost first."""
    return [entry.tb_frame for entry in reversed(entries(error.__traceback__))]


def drop_own_frames(error: BaseException) -> None:
    """Take fxdebug's frames out of the traceback that the user will see."""
    kept = None
    for entry in reversed(entries(error.__traceback__)):
        if not is_own(entry.tb_frame.f_code):
            # The turn of a loop, where an interrupt may land, can be without a line.
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno or -1)
    BaseException.with_traceback(error, kept)  # past the `__setattr__` of a frozen dataclass
