"""Living with Ctrl-C, and with any other exception that a signal handler raises into the middle of our code.

Such an *interrupt* has to reach the caller, and to leave nothing switched. Python runs a handler only on
entering a function, after a call into C, and where a loop turns. So a change is safe if it is made inside a
`try` whose `finally` only assigns attributes or makes one C call. Anything longer goes through `ensuring`.
"""

import contextlib
import functools
import inspect
import itertools
import signal
import sys
import threading
import weakref
from bdb import BdbQuit
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any, Generic, ParamSpec, TypeVar

from fxdebug.safety import device_errors, tracebacks

Entered = TypeVar("Entered")
Arguments = ParamSpec("Arguments")
# A generator that yields once, around the block. It is sent the exception that ended the block, or None.
Steps = Generator[Entered, BaseException | None, None]


def is_interrupt(error: BaseException) -> bool:
    """Whether the exception has nothing to do with the code in which it was raised. Quitting a debugger counts."""
    if not isinstance(error, Exception) or isinstance(error, BdbQuit):
        return True
    return is_in_a_handler(tracebacks.frames_left_by(error))


def is_in_a_handler(frames: list[FrameType]) -> bool:
    """Whether one of these frames is a signal handler's."""
    foreign = [frame for frame in frames if not tracebacks.is_own(frame.f_code)]
    if not foreign:
        return False
    # Neither test will do alone: a handler may uninstall itself, or delete its arguments.
    installed = _handlers_codes()
    return any(id(frame.f_code) in installed or _has_a_handlers_arguments(frame) for frame in foreign)


def _handlers_codes() -> set[int]:
    """The ids of the signal handlers' code, but for a decorator's `*args` wrapper, which the model may share."""
    codes = (getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals())
    return {id(code) for code in codes if code is not None and code.co_argcount >= 2}


def _has_a_handlers_arguments(frame: FrameType) -> bool:
    """Whether the frame was called as a handler is: with a signal's number, and then the frame that it interrupts."""
    names, rest, _ = inspect.getargs(frame.f_code)
    if frame.f_back is None or (len(names) < 2 and rest is None):
        return False
    variables = frame.f_locals
    more = variables.get(rest or "")
    given = [*map(variables.get, names), *(more if type(more) is tuple else ())]
    return any(type(number) is int and caller is frame.f_back for number, caller in itertools.pairwise(given))


def let_through(error: BaseException) -> None:
    """Raise again what isn't ours to catch, in an `except` that goes on: an interrupt, or the device's error.

    A handler may raise any type, as `DataLoader`'s does a RuntimeError.
    """
    if is_interrupt(error) or device_errors.belongs_to_the_job(error):
        raise error


def keep_exit_by_signal() -> None:
    """At exit: let a Ctrl-C that nothing caught still end the process by SIGINT, which is what stops a shell's loop.

    Python remembers only how the latest code that it ran from text has ended, and imports run such code.
    """
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


class suppress:
    """Like `contextlib.suppress`, but never of an interrupt."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not is_interrupt(error)


class _FreshExit:
    """Gives each `with` statement an `__exit__` of its own, which nothing else holds."""

    def __get__(self, manager: "Switch[Any] | None", owner: type) -> Callable[..., None]:
        if manager is None:  # ExitStack looks on the class
            return Switch._leave
        statement = object()
        # A bound method won't do, since Python takes it apart before the call.
        leave = functools.partial(Switch._leave, manager, statement=statement)
        manager._upcoming = statement, weakref.ref(leave, manager._abandon)
        return leave


class Switch(Generic[Entered]):
    """A context manager whose generator is finished however the block ends.

    An interrupt can land on the very first instruction of `__exit__`, before any `try`. The generator of a
    `contextlib.contextmanager` then stays suspended for as long as the traceback lives, which in a notebook
    is until the next error. But a `with` statement fetches `__exit__` before it enters, and lets go of it on
    every way out. So if that object dies while its generator is still open, we close the generator.
    """

    __exit__ = _FreshExit()
    _upcoming: tuple[object, object] | None = None  # the statement that fetched last, and the watcher of its exit

    def __init__(self, function: Callable[..., Steps[Entered]], /, *args: Any, **kwargs: Any) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._open: dict[object, tuple[Steps[Entered], object]] = {}  # for each statement: its steps and watcher

    def __enter__(self) -> Entered:
        steps = self._function(*self._args, **self._kwargs)
        statement, watcher = self._upcoming or (steps, None)
        self._open[statement], self._upcoming = (steps, watcher), None
        return next(steps)

    def _leave(self, kind: object, error: BaseException | None, traceback: object, statement: object = None) -> None:
        if statement not in self._open:  # called by hand
            statement = next(reversed(self._open))
        steps = self._open[statement][0]
        try:
            if error is None:
                next(steps, None)  # much quicker than catching a StopIteration
            else:
                steps.send(error)
        except StopIteration:
            pass
        finally:
            del self._open[statement]  # and with it the watcher, which so never calls back

    def _abandon(self, dead: object) -> None:
        for statement, (steps, watcher) in list(self._open.items()):
            if watcher is dead:
                del self._open[statement]
                steps.close()


def switch(function: Callable[Arguments, Steps[Entered]]) -> Callable[Arguments, Switch[Entered]]:
    """Our `contextlib.contextmanager`. The block's exception is sent to the generator, not raised in it."""
    return functools.partial(Switch, function)


@switch
def ensuring(undo: Callable[[], object]) -> Steps[None]:
    """Run `undo` to its end after the block. It must bear being run twice, and before the block has begun.

    A switch costs as much as a small op, so the paths of every healthy call spell this `try` out.
    """
    try:
        yield
        undo()
    except BaseException:
        undo()
        raise


@switch
def holding(lock: "threading.RLock") -> Steps[None]:
    """`with lock`, which on Python 3.14 keeps the lock for good if an interrupt lands just as it is taken."""
    try:
        lock.acquire()
        yield
    finally:
        try:
            lock.release()
        except RuntimeError as error:  # the interrupt came while it waited for the lock
            let_through(error)
