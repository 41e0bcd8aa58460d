"""The start and the end of a process's journal, however that process forks or exits."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from fxdebug.calls.options import Options
from fxdebug.capture.patching import Patch
from fxdebug.capture.stacks import frames_above
from fxdebug.job.job import Job
from fxdebug.journal import last_words, stacks
from fxdebug.monitor import loader_errors
from fxdebug.monitor.keeper import Keeper
from fxdebug.reporting import publish
from fxdebug.safety import faults
from fxdebug.safety.interrupts import is_in_a_handler

_kept: list[tuple[Keeper, Job, Options]] = []  # at most one


def start(name: str, options: Options, stall_after: float, *, is_a_child: bool) -> None:
    with faults.contained("start the journal"):
        _follow_forks()
        keeper = Keeper(options.name or name, options, stall_after, is_a_child=is_a_child)
        _kept.append((keeper, Job.current, options))
        Job.current.observers.add(keeper)
        for patch in _PATCHES:
            patch.hold(_HOLDER)


def current() -> Keeper | None:
    return _kept[0][0] if _kept else None


def report_a_loaders_error(error: BaseException | None) -> None:
    """Report the exception that ends the job, if it came out of a DataLoader."""
    error = _behind_an_exit(error)
    if _kept and isinstance(error, Exception) and not publish.has_report(error):
        keeper, _, options = _kept[0]
        with faults.contained("report the DataLoader's failure"):
            if (run := loader_errors.report_of(error, keeper.counted())) is not None:
                publish.publish_run(run, options, error)


def end(error: BaseException | None) -> None:
    if (keeper := _take()) is not None:
        with faults.contained("close the journal"):
            keeper.close(_behind_an_exit(error))


def _behind_an_exit(error: BaseException | None) -> BaseException | None:
    """The exception that an exit is the answer to, as in a worker of `torch.multiprocessing.spawn`."""
    return (error.__context__ or error) if isinstance(error, SystemExit) and error.code else error


def _take() -> Keeper | None:
    """Stop telling the keeper of the job."""
    if not _kept:
        return None
    keeper, job, _ = _kept.pop()
    job.observers.remove(keeper)
    for patch in _PATCHES:
        patch.release(_HOLDER)
    return keeper


def _drop_in_the_child() -> None:
    if _kept:
        keeper, job, _ = _kept.pop()
        job.observers.remove(keeper)
        keeper.let_go()


@functools.cache
def _follow_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_drop_in_the_child)


def _exiting(original: Callable[[int], None]) -> Callable[[int], None]:
    """`os._exit` runs no exit handler, and some scripts end with it as a matter of course."""

    @functools.wraps(original)
    def _exit(status: int) -> None:
        try:
            frames = list(frames_above(sys._getframe(1)))
            if status == 0 or is_in_a_handler(frames):  # which has dealt with its signal
                end(None)
            elif (keeper := _take()) is not None:
                keeper.note_exit(f"os._exit({status})", stacks.places_of(frames))
        finally:
            original(status)

    return _exit


def _replacing_the_program(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def execute(*args: Any, **kwargs: Any) -> None:
        end(None)
        original(*args, **kwargs)

    return execute


def _setting_a_handler(original: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
    """Listen for a signal again once the job has put back its default, as Lightning does after `fit`."""

    @functools.wraps(original)
    def set_handler(signalnum: int, handler: Any) -> Any:
        previous = original(signalnum, handler)
        last_words.listen_for(signalnum)
        return previous

    return set_handler


_HOLDER = "the journal"
_PATCHES = (
    loader_errors.NOTING_DEATHS,
    Patch(signal, "signal", _setting_a_handler),
    Patch(os, "_exit", _exiting),
    Patch(os, "execv", _replacing_the_program),
    Patch(os, "execve", _replacing_the_program),
)
