"""The data that the job's other threads use. To put that back after a replay would undo their work."""

import sys
import threading
import types
from typing import Any

from fxdebug.capture import stacks
from fxdebug.capture.isolation.data_copies import Variables
from fxdebug.capture.isolation.reach import Reach


def shared_with_other_threads() -> set[int]:
    """The ids of the containers, arrays and generators that the user's code on another thread can reach."""
    roots: list[Any] = []
    for thread, top in sys._current_frames().items():
        if thread == threading.get_ident():
            continue
        for frame in stacks.frames_above(top):
            if stacks.is_own_script(frame.f_code.co_filename):
                roots += _roots_of(frame)
    if not roots:
        return set()
    reach = Reach(*roots, is_of_a_model=False)
    return {id(holder.item) for holder in reach.holders if not isinstance(holder, Variables)}


def _roots_of(frame: types.FrameType) -> list[Any]:
    """A function with the frame's code and globals, and the frame's own variables."""
    cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
    function = types.FunctionType(frame.f_code, frame.f_globals, closure=cells)
    is_top_level = frame.f_code.co_name == "<module>"
    return [function] if is_top_level else [function, *stacks.variables_of(frame).values()]
