"""Every change that fxdebug makes to torch. Each passes straight through for whatever isn't checked."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fxdebug import compat, faults, tracebacks
from fxdebug.capture import custom_functions, specs, tape
from fxdebug.capture.backward.hooks import SCALE
from fxdebug.capture.context import thread
from fxdebug.capture.modules import MARK
from fxdebug.capture.recorder import Recorder
from fxdebug.checking import backward as gradients
from fxdebug.checking import entry
from fxdebug.checking.guard import forward as guard
from fxdebug.compat import COMPILE_WRAPPER_KEY, dynamo_callback, set_dynamo_callback
from fxdebug.tensors.containers import find_tensors

_ABSENT = object()
_PLAIN = frozenset({Tensor, nn.Parameter, type(None)})


class _Patch:
    """One replaced attribute, in place for as long as anything holds it."""

    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._make = owner, name, make
        self.holders = 0
        self._replacement: Any = None
        self.original: Any = getattr(owner, name)

    def hold(self) -> None:
        with _lock:
            self.holders += 1
            if self._replacement is None:
                self._own = vars(self._owner).get(self._name, _ABSENT)
                self.original = getattr(self._owner, self._name)
                self._replacement = self._make(self.original)
                setattr(self._owner, self._name, self._replacement)

    def release(self) -> None:
        with _lock:
            self.holders -= 1
            # If another library has since patched over ours, it still calls ours, which must then stay.
            if self.holders == 0 and vars(self._owner).get(self._name) is self._replacement:
                if self._own is _ABSENT:
                    delattr(self._owner, self._name)
                else:
                    setattr(self._owner, self._name, self._own)
                self._replacement = None


def _module_call(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _call_impl(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if thread.native and not thread.collects_modules:
            return original(self, *args, **kwargs)
        recorder = thread.recorder
        callback = dynamo_callback()
        if recorder is not None and callback is None:
            return recorder.run(original, self, args, kwargs)
        try:
            is_marked = MARK in self.__dict__ or COMPILE_WRAPPER_KEY in self.__dict__
            if not (is_marked or recorder or entry.debugging or thread.native):
                return original(self, *args, **kwargs)
            if callback is not None:
                set_dynamo_callback(None)
            try:
                return entry.call_module(original, self, args, kwargs, callback)
            finally:
                if callback is not None:
                    set_dynamo_callback(callback)
        except Exception as error:
            if callback is None and not thread.native:
                tracebacks.drop_own_frames(error)
            raise

    compat.hide_from_dynamo(_call_impl, callees_too=False)
    return _call_impl


def _python_dispatch(original: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's way from `F.relu` and its like to a mode costs more than recording the op does."""

    @functools.wraps(original)
    def handle_torch_function(function: Any, operands: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(function, operands, *args, **kwargs)
        recorder = thread.recorder
        if recorder is None or not compat.is_only_mode(recorder) or not _PLAIN.issuperset(map(type, operands)):
            return original(function, operands, *args, **kwargs)
        compat.pop_mode()
        try:
            return recorder.__torch_function__(function, (), args, kwargs)
        finally:
            compat.push_mode(recorder)

    compat.hide_from_dynamo(handle_torch_function, callees_too=False)
    return handle_torch_function


def _engine_call(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = tape.with_gradients or guard.awaiting or thread.guarded is not None
        if thread.preserved is not None and kwargs.get("accumulate_grad"):
            thread.preserved.leaves_below(roots)
        if not is_ours or len(args) < 4 or torch.compiler.is_compiling():
            return original(roots, *args, **kwargs)
        try:
            return gradients.run(gradients.EngineCall(original, roots, args, kwargs))
        except Exception as error:
            if thread.recorder is None and not thread.native:
                tracebacks.drop_own_frames(error)
            raise

    compat.hide_from_dynamo(run_backward, callees_too=True)
    return run_backward


class _FunctionApply:
    """Hands out torch's own `apply` unless this thread is recording, since Dynamo knows that one by identity."""

    def __init__(self, original: Any) -> None:
        pass

    def __get__(self, instance: Any, cls: type) -> Callable[..., Any]:
        if thread.recorder is None or dynamo_callback() is not None or torch.compiler.is_compiling():
            return compat.native_apply(cls)
        return types.MethodType(_apply, cls) if issubclass(cls, torch.autograd.Function) else compat.native_apply(cls)


def _apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return cls.apply(*args, **kwargs)  # type: ignore[attr-defined]
    if (recorder := thread.recorder) is None:
        return compat.native_apply(cls)(*args, **kwargs)
    return custom_functions.apply(recorder, cls, args, kwargs)


compat.hide_from_dynamo(_FunctionApply.__get__, callees_too=True)


def _script_call(original: Callable[..., Any]) -> Callable[..., Any]:
    """No mode sees inside TorchScript, so without this a scripted function's result would come from nowhere."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = thread.recorder
        if recorder is None or dynamo_callback() is not None:
            return original(self, *args, **kwargs)
        return recorder.run_opaque(specs.Spec(self.name, self.name, role="opaque"), self, args, kwargs)

    compat.hide_from_dynamo(__call__, callees_too=False)
    return __call__


def _scale(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        if thread.recorder is not None and self.is_enabled() and isinstance(outputs, Tensor):
            gradients.judge_loss(thread.recorder, [outputs])
        scaled = original(self, outputs)
        with faults.contained("note the loss scale"), compat.no_torch_function():
            factor = compat.loss_scale(self)
            for found in find_tensors(scaled) if factor is not None else ():
                compat.metadata(found.tensor)[SCALE] = factor
        return scaled

    return scale


def _has_torch_function(original: Callable[..., bool]) -> Callable[..., bool]:
    """Any active mode would keep the stock transformer off its fused path, whose results differ."""

    def has_torch_function(operands: Any) -> bool:
        recorder = thread.recorder
        if recorder is None or not compat.remove_mode(recorder):
            return original(operands)
        try:
            return original(operands)
        finally:
            compat.push_mode(recorder)

    return has_torch_function


_lock = threading.RLock()
_MODULE_CALL = _Patch(*compat.MODULE_CALL, _module_call)
_STANDING = (
    _MODULE_CALL,
    _Patch(*compat.ENGINE_CALL, _engine_call),
    _Patch(*compat.FUNCTION_APPLY, _FunctionApply),
    _Patch(torch.jit.ScriptFunction, "__call__", _script_call),
    _Patch(nn.functional, "handle_torch_function", _python_dispatch),
    _Patch(torch.amp.GradScaler, "scale", _scale),
)
_FUSED_PATHS = _Patch(torch.overrides, "has_torch_function", _has_torch_function)


@contextlib.contextmanager
def _fused_paths_kept() -> Iterator[None]:
    """Only for the length of a call, since TorchScript can't compile the replacement."""
    _FUSED_PATHS.hold()
    try:
        yield
    finally:
        _FUSED_PATHS.release()


Recorder.keeping_fused_paths = staticmethod(_fused_paths_kept)


def hold() -> None:
    for patch in _STANDING:
        patch.hold()


def holders() -> int:
    return _MODULE_CALL.holders


@functools.cache
def hold_for_good() -> None:
    hold()


def release() -> None:
    for patch in _STANDING:
        patch.release()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    hold()
    try:
        yield
    finally:
        release()


@contextlib.contextmanager
def on_its_own() -> Iterator[None]:
    """Keep a block apart from any check that is running on this thread."""
    recorder, guarded = thread.recorder, thread.guarded
    thread.guarded = None
    try:
        with recorder.suspended() if recorder else contextlib.nullcontext():
            yield
    finally:
        thread.guarded = guarded


def call_module_natively(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's own module call, hooks included."""
    return _MODULE_CALL.original(module, *args, **kwargs)
