"""Capturing the Python stack cheaply, and telling the user's frames from torch's and ours."""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

import torch

from fxdebug.capture.tape import RawStack
from fxdebug.files import STANDARD_LIBRARY, is_installed
from fxdebug.safety.tracebacks import OWN_FOLDER

FlatStack = tuple[Any, ...]  # each frame's code and then its last instruction

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
GENERATED_FILES = "<eval_with_key>"  # how fx begins the name of each
_HIDDEN = (OWN_FOLDER, TORCH_FOLDER, contextlib.__file__, GENERATED_FILES, "<frozen ")


def is_users(filename: str) -> bool:
    """Whether a report shows this file's frames: it is neither torch's nor ours."""
    return not filename.startswith(_HIDDEN)


def is_own_script(filename: str) -> bool:
    """Whether the user wrote it: it is neither in an installed package nor in the standard library."""
    is_standard = filename.startswith((STANDARD_LIBRARY, "<string>"))
    return is_users(filename) and not is_installed(filename) and not is_standard


def home_of(kind: type) -> str:
    """The file that defines a class."""
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or "<string>"


def frames_above(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's variables. Before Python 3.13, asking leaves a copy in the frame, which would keep tensors alive."""
    held = frame.f_locals
    variables = dict(held)
    is_a_copy = type(held) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(held) == 3:  # the frame's and our two, so the user holds no `locals()`
        held.clear()
    return variables


def first_of_the_user(frame: FrameType | None) -> FrameType | None:
    """This frame, or the nearest of its callers, that is neither torch's nor ours."""
    while frame is not None and frame.f_code.co_filename.startswith(_HIDDEN):
        frame = frame.f_back
    return frame


def nearest_user_frame(frame: FrameType | None) -> RawStack:
    frame = first_of_the_user(frame)
    return [] if frame is None else [(frame.f_code, frame.f_lasti)]


def walk(frame: FrameType | None, stop: CodeType) -> RawStack:
    """The frames from this one up to the nearest that runs `stop`."""
    stack = []
    while frame is not None and (code := frame.f_code) is not stop:
        stack.append((code, frame.f_lasti))
        frame = frame.f_back
    return stack


def walk_flat(frame: FrameType | None, stop: CodeType) -> FlatStack:
    """`walk` for a stack that is rarely read. A tuple for each frame would keep the garbage collector busy."""
    stack: list[Any] = []
    while frame is not None and (code := frame.f_code) is not stop:
        stack += code, frame.f_lasti
        frame = frame.f_back
    return tuple(stack)


def unflatten(stack: FlatStack) -> RawStack:
    return list(zip(stack[::2], stack[1::2], strict=True))


def from_the_caller(stack: RawStack) -> RawStack:
    """An op's stack without the frames that a Python op such as `F.relu` adds: its dispatch's, and its own."""
    if not stack or stack[0][0].co_name != "handle_torch_function":
        return stack
    dispatches = sum(code.co_name == "handle_torch_function" for code, _ in stack[:2])  # our patch, torch's or both
    return stack[dispatches + 1 :]


def raw(traceback_entries: list[TracebackType]) -> RawStack:
    """A traceback's entries as a stack."""
    return [(entry.tb_frame.f_code, entry.tb_lasti) for entry in reversed(traceback_entries)]
