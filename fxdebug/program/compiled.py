"""In a program, each function from `torch.compile` is a guarded call, as a compiled module is anywhere."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from fxdebug import compat
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import specs, stacks
from fxdebug.capture.context import thread
from fxdebug.capture.patching import Patch, held
from fxdebug.checking import call_start
from fxdebug.job.job import Job
from fxdebug.safety.interrupts import Switch
from fxdebug.safety.weak import WeakTable

_compiled: WeakTable[Callable[..., Any], Callable[..., Any]] = WeakTable()  # by our wrapper


def _compile(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile(model: Any = None, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(model, **options)
        compiled = original(_compiled.get(model) or model, **options)
        is_function = not isinstance(compiled, nn.Module | type) and compat.compiled_function_original(compiled)
        return _as_one_node(compiled) if is_function and _is_the_users_call(sys._getframe(1)) else compiled

    compat.hide_from_dynamo(compile, callees_too=False)
    return compile


def _is_the_users_call(frame: FrameType) -> bool:
    """False where torch compiles for its own ends. As a decorator with options, `compile` calls itself."""
    caller = frame.f_back if frame.f_code.co_filename == torch.__file__ else frame
    return caller is not None and stacks.is_users(caller.f_code.co_filename)


def _as_one_node(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Call it without our mode, or Dynamo would find that on the stack and compile again whenever it changes."""
    name = getattr(compiled, "__name__", "compiled")
    bound = getattr(compat.compiled_function_original(compiled), "__self__", None)

    @functools.wraps(compiled)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled(*args, **kwargs)
        recorder = thread.recorder
        if recorder is None or recorder.runs_eagerly or compat.dynamo_callback() is not None:
            return compiled(*args, **kwargs)
        if Job.current.debug_mode is None or not call_start.is_outermost():
            return recorder.run_opaque(specs.Spec(name, name, role="opaque"), compiled, args, kwargs)
        invocation = Invocation(compiled, None, args, kwargs, call_start.caller())
        invocation.owner = bound if isinstance(bound, nn.Module) else None
        return call_start.start(Job.current.debug_mode.model_of(compiled), invocation, is_compiled=True)

    compat.hide_from_dynamo(wrapper, callees_too=False)
    _compiled[wrapper] = compiled
    return wrapper


_COMPILE = Patch(torch, "compile", _compile)


def checking_compiled_functions() -> Switch[None]:
    return held(_COMPILE)
