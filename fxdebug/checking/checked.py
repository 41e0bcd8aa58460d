"""`checked`, `unchecked` and `set_debug`."""

import dataclasses
import functools
import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn
from torch.compiler import is_dynamo_compiling

from fxdebug import compat
from fxdebug.calls import options as settings
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.capture.modules import MARK
from fxdebug.checking import call_start, generators, job_lifecycle, patches
from fxdebug.guard import forward as guard
from fxdebug.job.job import DebugMode, Job
from fxdebug.job.model import CheckedModel
from fxdebug.reporting.publish import Unpublished
from fxdebug.safety import tracebacks
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.safety.weak import WeakTable

Target = TypeVar("Target", bound=Callable[..., Any])


@dataclasses.dataclass
class _Wrapped:
    """A checked function, with what is known of it."""

    function: Any
    model: CheckedModel | None  # None once it is unchecked

    def __post_init__(self) -> None:
        self._name = getattr(self.function, "__name__", "")
        original = compat.compiled_function_original(self.function)
        self.is_compiled = original is not None
        self._bound = getattr(original or self.function, "__self__", None)

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CheckedModel, Invocation] | None:
        if self.model is None:
            return None
        method = getattr(type(args[0]), self._name, None) if args else None
        owner = args[0] if getattr(method, "__wrapped__", None) is self.function else self._bound
        invocation = Invocation(self.function, None, args, kwargs, call_start.caller())
        invocation.owner = owner if isinstance(owner, nn.Module) else None
        return self.model, invocation


class _CheckedMethod(functools.partial):
    """A checked method. Unlike a function, its copy is bound to the copy of its object."""

    def __getattr__(self, name: str) -> Any:
        """Hand on what a method has too, such as `__code__`."""
        return getattr(self.func, name)

    def __reduce__(self) -> tuple[Any, ...]:
        state = _state_of(self)
        assert state is not None
        stored = None if state.model is None else settings.store(state.model.options, state.model.name)
        return _load_method, (state.function, stored)


def _load_method(function: Callable[..., Any], stored: dict[str, Any] | None) -> Callable[..., Any]:
    """Unpickle a checked method. Pickles name this function."""
    return function if stored is None else _check_function(function, settings.restore(stored))


_holders: WeakTable[object, None] = WeakTable()  # the wrappers and stored settings that need the patches
_holds = 0  # how many they are, with those that died while still checked
# By the wrapper, which holds it. A strong entry would keep a model that holds its own checked method.
_wrapped: "WeakTable[Callable[..., Any], weakref.ref[_Wrapped]]" = WeakTable()


@overload
def checked(model: Target, **options: Any) -> Target: ...
@overload
def checked(model: None = None, **options: Any) -> Callable[[Target], Target]: ...
def checked(model: Any = None, **options: Any) -> Any:
    """Report when this module or function raises or yields NaN, forward or backward.

    A module is instrumented in place and returned; a function gets a wrapper, so this also works as a
    decorator, with or without options: `out_dir`, `name`, `on_nonfinite`, `mode`, `max_reports`,
    `verbose`, `save_tensors` and `lint`.
    """
    parsed = settings.parse(options)
    if model is None:
        return functools.partial(checked, **options)
    if isinstance(model, type):
        raise TypeError(f"checked takes a module or a function, not the class {model.__name__}; make an instance first")
    if not callable(model):
        raise TypeError(f"checked takes a module or a function, not {type(model).__name__}")
    if not isinstance(model, nn.Module):
        return _check_function(model, parsed)
    stored = settings.store(parsed, name_of(model))
    _hold(stored)
    unchecked(model)
    inner = compat.compiled_original(model)
    model.__dict__[MARK] = (stored, "")
    for path, module in (model if inner is None else inner).named_modules():
        mark = module.__dict__.get(MARK)
        if mark is None or mark[1] or module is model:  # a submodule that is checked itself stays so
            module.__dict__[MARK] = (stored, path)
    return model


def unchecked(model: Target) -> Target:
    """Undo `checked`. Returns the module, or the function that was wrapped."""
    if isinstance(model, nn.Module):
        mark = model.__dict__.get(MARK)
        if mark is not None and not mark[1]:
            for module in model.modules():
                if module.__dict__.get(MARK, (None,))[0] is mark[0]:
                    del module.__dict__[MARK]
            job_lifecycle.ensure_started()  # an unpickled model may be the first that fxdebug meets
            memory = Job.current.model_of(mark[0]).guard
            for calls in (memory.awaiting_backward, memory.after_backward):
                calls.clear()
            _hold_for_copies(mark[0])
            _let_go(mark[0])
        return model
    if (state := _state_of(model)) is not None:
        state.model = None
        _let_go(model)
        return state.function
    if not callable(model):
        raise TypeError(f"unchecked takes a module or a function, not {type(model).__name__}")
    return model


def set_debug(enabled: bool = True, **options: Any) -> None:
    """Check every outermost module call in the process, or with False stop doing so.

    Takes the options of `checked`, but `on_nonfinite` defaults to "warn": later code may still mask the value.
    """
    if not isinstance(enabled, bool | int):
        raise TypeError(f"set_debug takes True or False, not {type(enabled).__name__}; for one model use checked")
    parsed = settings.parse(options, on_nonfinite="warn")
    job_lifecycle.ensure_started()
    job = Job.current
    if enabled:
        patches.hold(job)
        job.debug_mode = DebugMode(parsed)
    else:
        job.debug_mode = None
        patches.release(job)


@switch
def checking_a_test(reports: list[Unpublished]) -> Steps[None]:
    """Run the block as a job of its own under `set_debug(True)`, and collect its reports for the caller."""
    with job_lifecycle.separate_job(reports), ensuring(lambda: set_debug(False)):
        set_debug(True)
        yield


def _hold(holder: object) -> None:
    """Keep the patches in until `unchecked`, since a copy of a model or a backward pass may outlive the original."""
    global _holds
    patches.hold(checked)
    _holders[holder] = None
    _holds += 1


def _hold_for_copies(leaving: dict[str, Any]) -> None:
    """Before the patches go, look for a copy of a checked model, which can't announce itself."""
    if _holds == 1 and leaving in _holders and patches.is_held_only_by(checked):
        for item in gc.get_objects():
            if item is not leaving and settings.is_stored(item):
                _hold(item)


def _let_go(holder: object) -> None:
    global _holds
    if holder in _holders:
        _holders.pop(holder)
        _holds -= 1
        if not _holds:
            patches.release(checked)


def _state_of(wrapper: Callable[..., Any]) -> _Wrapped | None:
    ref = _wrapped.get(wrapper)
    return None if ref is None else ref()


def _check_function(function: Callable[..., Any], options: settings.Options) -> Callable[..., Any]:
    if (earlier := _state_of(function)) is not None:
        function = earlier.function
    state = _Wrapped(function, CheckedModel(options, name_of(function)))
    wrapper = generators.wrapper_for(function, state.describe) or _plain_wrapper(function, state)
    functools.update_wrapper(wrapper, function, updated=())
    if inspect.ismethod(function) or isinstance(function, functools.partial):
        method = _CheckedMethod(wrapper)
        compat.compile_in_place_of(method, wrapper)
        wrapper = functools.update_wrapper(method, function, updated=())
    _wrapped[wrapper] = weakref.ref(state)
    _hold(wrapper)
    return wrapper


def _plain_wrapper(function: Callable[..., Any], state: _Wrapped) -> Callable[..., Any]:
    def check(args: tuple[Any, ...], kwargs: dict[str, Any], callback: Any) -> Any:
        described = state.describe(args, kwargs) if call_start.is_outermost() else None
        if described is None:
            return guard.run_natively(function, None, args, kwargs, callback)
        return call_start.start(*described, state.is_compiled, callback)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        callback = compat.dynamo_callback()
        try:
            if callback is not None:
                compat.set_dynamo_callback(None)
            return check(args, kwargs, callback)
        except Exception as error:
            if call_start.is_outermost():
                tracebacks.drop_own_frames(error)
            raise
        finally:
            if callback is not None:
                compat.set_dynamo_callback(callback)

    compat.hide_from_dynamo(wrapper, callees_too=False)
    return wrapper
