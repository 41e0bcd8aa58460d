"""Checking generators, coroutines and async generators, whose code runs a stretch at a time.

A stretch can't be replayed, so each is traced, whatever the mode. Between two of them nothing is switched on.
"""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from torch.compiler import is_dynamo_compiling

from fxdebug import compat
from fxdebug.blame.output import blame_output
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import context
from fxdebug.capture.context import thread
from fxdebug.checking import call_start
from fxdebug.checking.call_inputs import note_inputs
from fxdebug.checking.step_recorders import FunctionRecorder
from fxdebug.job.model import CheckedModel
from fxdebug.reporting.reporter import report_exception
from fxdebug.safety import faults, tracebacks
from fxdebug.safety.interrupts import ensuring

# From a call's arguments: its model and the call as data, or None if the function is no longer checked.
Describe = Callable[[tuple[Any, ...], dict[str, Any]], tuple[CheckedModel, Invocation] | None]


class _Call:
    """One call, over all its stretches. A graph ends where it hands out a value, and goes on past an `await`."""

    def __init__(self, describe: Describe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._describe = functools.partial(describe, args, kwargs)
        self._recorder: FunctionRecorder | None = None
        self._modes: list[Any] = []  # that it has entered and not yet left, as `with torch.device(...)` does
        self._end: Exception | None = None

    def resume(self, advance: Callable[[], Any], thrown: BaseException | None, *, yields_results: bool) -> Any:
        """Run the next stretch. Returns what it yields, and raises what it raises."""
        described = self._describe() if call_start.is_outermost() else None
        if described is None or (recorder := self._take_up(*described)) is None:
            return advance()
        run = functools.partial(self._record, recorder, advance, thrown, yields_results)
        program = thread.recorder
        yielded = run() if program is None else program.take_call(recorder.reporter.check, described[1], run)
        try:
            if self._end is not None:
                raise self._end
        finally:
            self._end = None
        return yielded

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close_tape()

    def _take_up(self, model: CheckedModel, invocation: Invocation) -> FunctionRecorder | None:
        with faults.contained("start recording"):
            if self._recorder is None:
                plan = model.schedule.plan_trace("a generator or a coroutine can't be replayed")
                check = call_start.open_check(model, invocation, model.count_call(), plan)
                note_inputs(check, invocation.root, invocation.args, invocation.kwargs)
                self._recorder = FunctionRecorder(check, invocation)
            self._recorder.take_up()
            return self._recorder
        return None

    def _record(self, recorder: FunctionRecorder, advance: Callable[[], Any], thrown: Any, yields_results: bool) -> Any:
        try:
            with context.recording(recorder, recorder.reporter.check.options.out_dir):
                value = recorder.run(self._advance, None, (recorder, advance), {})
        except BaseException as error:
            with ensuring(recorder.close_tape):
                if error is not thrown:  # which is the consumer's, or that of what it awaited
                    report_exception(recorder, error)
            raise
        if (yields_results or self._end is not None) and (failure := _judge(recorder, value)) is not None:
            raise failure
        return value

    def _advance(self, recorder: FunctionRecorder, advance: Callable[[], Any]) -> Any:
        """Run a stretch with its own modes above the recorder again, since each pops whatever is on top at its end."""
        for mode in filter(compat.has_mode, self._modes):
            compat.remove_mode(mode)
            compat.push_mode(mode)
        try:
            return advance()
        except (StopIteration, StopAsyncIteration) as end:
            self._end = end.with_traceback(None)
            return getattr(end, "value", None)
        finally:
            self._modes = _modes_above(recorder)


class _Stretches:
    """What `yield from` or `await` drives in the place of the real generator or coroutine."""

    def __init__(self, call: _Call, inner: Any, *, yields_results: bool, thrown: BaseException | None = None) -> None:
        self._resume = functools.partial(call.resume, yields_results=yields_results)
        self._inner = inner
        self._thrown = thrown

    def __iter__(self) -> Any:
        return self

    __await__ = __iter__

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, item: Any) -> Any:
        return self._resume(functools.partial(self._inner.send, item), self._thrown)

    def throw(self, *error: Any) -> Any:
        """Throw in an exception, or the class and the value of one, as with a generator."""
        given = [item for item in error if isinstance(item, BaseException)]
        thrown = given[0] if given else error[0](*error[1:2])
        return self._resume(functools.partial(self._inner.throw, thrown), thrown)

    def close(self) -> None:
        """Close it unrecorded, since the garbage collector may call this in the middle of anything."""
        self._inner.close()


class _Reply:
    """How a consumer resumes an async generator. What it throws, even an interrupt, goes on into the real one."""

    sent: Any = None
    thrown: BaseException | None = None

    def __enter__(self) -> "_Reply":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.thrown = error
        return True


def wrapper_for(function: Callable[..., Any], describe: Describe) -> Callable[..., Any] | None:
    """A function of the same kind that checks this one, or None for a plain function."""
    is_an_object = not (inspect.isroutine(function) or isinstance(function, functools.partial))
    called = type(function).__call__ if is_an_object else function
    if inspect.iscoroutinefunction(called):
        return _coroutine(function, describe)
    if inspect.isasyncgenfunction(called):
        return _async_generator(function, describe)
    if not inspect.isgeneratorfunction(called):
        return None
    is_awaitable = getattr(getattr(called, "__code__", None), "co_flags", 0) & inspect.CO_ITERABLE_COROUTINE
    return types.coroutine(_generator(function, describe)) if is_awaitable else _generator(function, describe)


def _generator(function: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if is_dynamo_compiling():
            return (yield from function(*args, **kwargs))
        inner, call = function(*args, **kwargs), _Call(describe, args, kwargs)
        try:
            return (yield from _Stretches(call, inner, yields_results=True))
        except Exception as error:
            _tidy(error)
            inner.close()  # which is still suspended if what it yielded was a failure
            raise
        finally:
            call.close()

    return wrapper


def _coroutine(function: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        inner, call = function(*args, **kwargs), _Call(describe, args, kwargs)
        try:
            return await _Stretches(call, inner, yields_results=False)
        except Exception as error:
            _tidy(error)
            raise
        finally:
            call.close()

    return wrapper


def _async_generator(function: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, call = function(*args, **kwargs), _Call(describe, args, kwargs)
        step = _Stretches(call, _first_step(inner), yields_results=False)
        try:
            while True:
                items = [await step]  # in a list, so that only the consumer holds it
                with _Reply() as reply:
                    reply.sent = yield items.pop()
                advance = inner.asend(reply.sent) if reply.thrown is None else inner.athrow(reply.thrown)
                step = _Stretches(call, advance, yields_results=False, thrown=reply.thrown)
        except StopAsyncIteration:
            return
        except Exception as error:
            _tidy(error)
            await inner.aclose()
            raise
        finally:
            call.close()

    return wrapper


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start it unseen by the event loop, which at its end would close it and the wrapper at once."""
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _judge(recorder: FunctionRecorder, result: Any) -> BaseException | None:
    """End the graph at a value that is handed out. Returns what to raise."""
    failure = None
    with faults.contained("judge this call's output"):
        if (blame := blame_output(recorder, result)) is not None:
            failure = recorder.reporter.take_nonfinite(blame, result)
        recorder.set_aside()
    return failure


def _modes_above(mode: object) -> list[Any]:
    above: list[Any] = []
    with ensuring(lambda: [compat.push_mode(other) for other in above if not compat.has_mode(other)]):
        while compat.has_mode(mode) and not compat.is_top_mode(mode):
            above.insert(0, compat.pop_mode())
    return above


def _tidy(error: Exception) -> None:
    if call_start.is_outermost():
        tracebacks.drop_own_frames(error)


for _method in (_Call.__init__, _Stretches.__init__, _Stretches.__next__, _Stretches.send, _Stretches.throw):
    compat.hide_from_dynamo(_method, callees_too=True)
