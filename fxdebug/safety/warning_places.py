"""Giving each warning the file and line that it has in a plain run, where none of our frames are on the stack.

Python finds a warning's place by counting frames, and a warning from C++ passes no function that could be
wrapped. But for each one Python reads two attributes of the `warnings` module: `filters`, and `_showwarnmsg` if
those let it pass. While we stand in for the module's class, a warning that has landed on the wrong frame gets past
the filters, and is issued again at the right one. So a call that warns of nothing pays nothing, and the user's own
list of filters is never touched.
"""

import dis
import importlib
import itertools
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any
from warnings import warn

from fxdebug.safety.interrupts import Steps, switch
from fxdebug.safety.tracebacks import is_own

_REACH = 16  # the greatest `stacklevel` that is put right
_DISPATCH_DEPTH = 4  # the most frames that torch spends on the way from one of its functions to a mode
_CALL_FOR_THE_USER = frozenset({"__torch_function__", "run_node", "run", "_apply", "__call__"})
_STARTS_THE_PROGRAM = "Program.run"  # what lies below it has only launched `fxdebug run`
_READS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"})
_STATE = vars(warnings)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame and its callers, as `stacklevel` counts them."""
    while frame is not None:
        file = frame.f_code.co_filename
        if "importlib" not in file or "_bootstrap" not in file:
            yield frame
        frame = frame.f_back


def _plain_depths(stack: list[FrameType]) -> Iterator[int]:
    """The depths of the frames that a plain run has too."""
    depth = 0
    while depth < len(stack):
        code = stack[depth].f_code
        if not is_own(code):
            yield depth
        elif code.co_qualname == _STARTS_THE_PROGRAM:
            return
        elif code.co_name == "__torch_function__" and depth:
            # A function such as `F.relu` hands itself to the mode, which calls it a second time.
            callers = [frame.f_code for frame in stack[depth + 1 : depth + 1 + _DISPATCH_DEPTH]]
            if stack[depth - 1].f_code in callers:
                depth += callers.index(stack[depth - 1].f_code) + 1
        depth += 1


def _misplaced(issuer: FrameType) -> list[tuple[FrameType, int]]:
    """Each frame whose warnings get past the filters to be issued again, with the depth at which they belong."""
    code = issuer.f_code
    if "warn_explicit" in code.co_names or (is_own(code) and code.co_name not in _CALL_FOR_THE_USER):
        return []
    if not any(is_own(frame.f_code) for frame in itertools.islice(_frames(issuer), _REACH)):
        return []
    stack = list(_frames(issuer))
    depths = itertools.chain(_plain_depths(stack), itertools.repeat(len(stack)))
    innermost: dict[tuple[str, int], tuple[FrameType, int]] = {}  # of a line that is on the stack twice, the likelier
    for frame, depth in zip(stack[:_REACH], depths, strict=False):
        innermost.setdefault((frame.f_code.co_filename, frame.f_lineno), (frame, depth))
    wrong = {_filtered_as(frame) for frame, depth in innermost.values() if stack[depth : depth + 1] != [frame]}
    # A filter can't tell apart two files of one module's name, such as a script and our own `__main__`.
    return [(frame, depth) for frame, depth in innermost.values() if _filtered_as(frame) in wrong]


def _show(warning: warnings.WarningMessage) -> None:
    for frame, depth in _misplaced(sys._getframe().f_back or sys._getframe()):
        if (frame.f_code.co_filename, frame.f_lineno) == (warning.filename, warning.lineno):
            warn(warning.message, stacklevel=depth + 2, source=warning.source)
            return
    _STATE["_showwarnmsg"](warning)


def _is_asked_by_name(frame: FrameType | None) -> bool:
    """Whether Python code reads the attribute, and no warning does."""
    return frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] in _READS


class _Widened(list[Any]):
    """The user's filters, behind ours."""

    users: list[Any]


def _get_filters(module: ModuleType) -> list[Any]:
    users, asker = _STATE["filters"], sys._getframe().f_back
    misplaced = [] if asker is None or _is_asked_by_name(asker) else _misplaced(asker)
    if not misplaced:
        return users
    ours = (("always", None, Warning, *_filtered_as(frame)) for frame, _ in misplaced)
    widened = _Widened([*ours, *users])
    widened.users = users
    return widened


def _set_filters(module: ModuleType, filters: list[Any]) -> None:
    _STATE["filters"] = filters.users if isinstance(filters, _Widened) else filters


def _get_show(module: ModuleType) -> Any:
    return _STATE["_showwarnmsg"] if _is_asked_by_name(sys._getframe().f_back) else _show


def _set_show(module: ModuleType, show: Any) -> None:
    if show is not _show:
        _STATE["_showwarnmsg"] = show


def _filtered_as(frame: FrameType) -> tuple[str, int]:
    """The module and the line that filters see of a warning on this frame."""
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else "<string>", frame.f_lineno


class _Warnings(ModuleType):
    filters = property(_get_filters, _set_filters)
    _showwarnmsg = property(_get_show, _set_show)

    def __reduce__(self) -> Any:
        """Pickle it by name. Whatever pickles a function's globals knows a module by its exact type."""
        return importlib.import_module, (self.__name__,)


def put_in() -> None:
    """Stand in for the class of the `warnings` module. Anyone else who has changed that class keeps it."""
    if type(warnings) is ModuleType:
        warnings.__class__ = _Warnings


def take_out() -> None:
    if type(warnings) is _Warnings:
        warnings.__class__ = ModuleType  # type: ignore[assignment]


class _OneThread:
    """A stand-in for a filter's pattern, which matches whatever one thread says."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return self.thread == threading.get_ident()


@switch
def ignoring_warnings() -> Steps[None]:
    """Ignore this thread's warnings during work of our own.

    `warnings.catch_warnings` would silence the other threads too. It also makes Python forget which warnings it has
    shown, so that the program's are all shown again.
    """
    pattern, filters = _OneThread(), _STATE["filters"]
    ours = ("ignore", pattern, Warning, None, 0)
    try:
        filters.insert(0, ours)
        yield
    finally:
        pattern.thread = None  # another thread may have copied the list
        if ours in filters:
            filters.remove(ours)


ENTRIES = (_get_filters, _set_filters, _get_show, _set_show, _show)  # the functions that Python itself calls
