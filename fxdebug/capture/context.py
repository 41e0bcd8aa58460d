"""What fxdebug is doing on the current thread. Anyone may read `thread`, and only this file assigns to it.

Each context manager assigns inside its `try`, and makes at most one C call in its `finally`, which is what makes it
safe from an interrupt: see safety/interrupts.py.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture.backlog import Backlog
from fxdebug.capture.specs import Spec
from fxdebug.capture.tape import Note, Op, Scope, Tape, Value
from fxdebug.capture.values import Values
from fxdebug.safety.interrupts import Steps, Switch, ensuring, switch
from fxdebug.tensors import devices


class ActiveRecorder(Protocol):
    """What others ask of the running `Recorder`, which itself needs this file."""

    tape: Tape
    values: Values
    scope: Scope
    inlines_checkpoints: bool
    first_iterations: int
    skips_stock_stacks: bool
    runs_eagerly: bool
    is_between_calls: bool
    is_for_a_graph: bool
    backlog: Backlog | None

    def __torch_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any: ...
    def run(self, call: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any) -> Any: ...
    def run_opaque(self, spec: Spec, func: Any, args: Any, kwargs: Any) -> Any: ...
    def run_node(
        self, spec: Spec, func: Any, args: Any, kwargs: Any, state: Sequence[Tensor], function: "RunningFunction"
    ) -> Any: ...
    def finish(self, op: Op, func: Any, args: Any, kwargs: Any, result: Any) -> None: ...
    def take_call(self, check: Any, invocation: Any, run_checked: Callable[[], Any]) -> Any: ...
    def start_new_tape_if_due(self) -> None: ...
    def catch_up(self) -> None: ...
    def record_the_step_before(self, oldest_node: int) -> None: ...
    def pause(self) -> None: ...
    def resume(self, *, has_updated: bool = False) -> None: ...
    def value_of(self, tensor: Tensor) -> Value: ...
    def pass_through(self, spec: Spec, tensor: Tensor, note: Note | None = None) -> None: ...
    def append(self, op: Op) -> None: ...


class Guarded(Protocol):
    """A running call of guard mode."""

    def add_module(self, module: nn.Module) -> None: ...


class RunningFunction(Protocol):
    """A custom autograd Function whose forward is running under a recording."""

    def run(self, op: Op, apply: Callable[..., Any]) -> Any: ...
    def call_layer(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any: ...
    def is_from_a_layer(self, error: BaseException) -> bool: ...


class Preserving(Protocol):
    """What saves the state that a dry run changes."""

    def leaves_below(self, roots: Sequence[Any]) -> None: ...
    def restore(self) -> None: ...


class _ThreadState(threading.local):
    recorder: ActiveRecorder | None = None
    native = False  # inside a guarded call or an opaque node: nested calls are none of our business
    guarded: Guarded | None = None
    collects_modules = False  # all the same, a guarded function or a custom Function hears of the modules it calls
    function: RunningFunction | None = None
    preserved: Preserving | None = None
    replaying = False
    out_dir: str | None = None  # of the running check


thread = _ThreadState()


@switch
def recording(recorder: ActiveRecorder, out_dir: str | None) -> Steps[None]:
    """Hand the block's torch calls and module calls to the recorder."""
    outer = thread.recorder, thread.native, thread.out_dir
    try:
        thread.recorder, thread.native, thread.out_dir = recorder, False, out_dir
        compat.push_mode(recorder)
        yield
        compat.remove_mode(recorder)
    except BaseException:  # an interrupt right here, as in `ensuring`; the block's own exception never comes in
        compat.remove_mode(recorder)
        raise
    finally:
        thread.recorder, thread.native, thread.out_dir = outer


@switch
def _setting(**changes: Any) -> Steps[None]:
    """Change these fields of the thread's state for the length of a block."""
    state, outer = vars(thread), {name: getattr(thread, name) for name in changes}
    try:
        state.update(changes)
        yield
    finally:
        state.update(outer)


def native() -> Switch[None]:
    """Let the block's module calls pass: they start no check, and are no part of one."""
    return _setting(recorder=None, native=True)


def unguarded(out_dir: str | None) -> Switch[None]:
    """Run the block natively, and as no part of the guarded call around it."""
    return _setting(native=True, guarded=None, collects_modules=False, out_dir=out_dir)


# A switch costs as much as a small op, so for the paths of a healthy step the next three take a function.


def call_guarded(
    call: Guarded | None, out_dir: str | None, collects_modules: bool, function: Callable[..., Any], *args: Any
) -> Any:
    """Call the function as a guarded call."""
    outer = thread.native, thread.guarded, thread.collects_modules, thread.out_dir
    try:
        thread.native, thread.guarded, thread.collects_modules, thread.out_dir = True, call, collects_modules, out_dir
        return function(*args)
    finally:
        thread.native, thread.guarded, thread.collects_modules, thread.out_dir = outer


def call_natively(function: Callable[[], Any]) -> Any:
    """Call the function as in `native`."""
    outer = thread.recorder, thread.native
    try:
        thread.recorder, thread.native = None, True
        return function()
    finally:
        thread.recorder, thread.native = outer


def call_unrecorded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function as if nothing were recording. The recorder has to be the mode on top."""
    recorder = thread.recorder
    try:
        thread.recorder = None
        compat.pop_mode()
        return function(*args, **kwargs)
    finally:
        thread.recorder = recorder
        compat.push_mode(recorder)


def in_layer() -> Switch[None]:
    """Run a layer that a custom Function calls. The module calls within it are no longer that Function's."""
    return _setting(function=None, collects_modules=False)


def apart() -> Switch[None]:
    """Let a check of its own start within a single node of a recording."""
    return _setting(native=False)


def replaying() -> Switch[None]:
    """Keep probes and breakpoints quiet, since they have had their say in the real call."""
    return _setting(replaying=True)


@switch
def preserving(preserved: Preserving) -> Steps[None]:
    """Undo what the block changes."""
    with _setting(preserved=preserved), ensuring(preserved.restore):
        yield


@switch
def suspended(function: RunningFunction | None = None) -> Steps[None]:
    """Let the block run as if nothing were recording. A custom Function is handed the block's module calls."""
    recorder = thread.recorder
    outer = recorder, thread.native, thread.function, thread.collects_modules
    try:
        thread.recorder, thread.native = None, True
        if function is not None:
            thread.function, thread.collects_modules = function, True
        with contextlib.nullcontext() if recorder is None else compat.without_mode(recorder):
            yield
    finally:
        thread.recorder, thread.native, thread.function, thread.collects_modules = outer


@switch
def unrecorded() -> Steps[None]:
    """Keep the block's tensor work out of the graph, out of autograd and out of all torch's modes."""
    with native(), compat.unobserved():
        yield


def drop_recorder() -> None:
    """Stop recording before the block ends: a program has switched checking off, or this is a forked process."""
    if thread.recorder is not None:
        compat.remove_mode(thread.recorder)
    thread.recorder, thread.native = None, False


def is_standing_back() -> bool:
    """Whether torch is tracing the code, or capturing it for a CUDA graph. Either would take our reads for its own."""
    return compat.is_being_traced() or devices.is_capturing()


def is_replay() -> bool:
    """Whether guard mode is running a failed call a second time."""
    return thread.replaying
