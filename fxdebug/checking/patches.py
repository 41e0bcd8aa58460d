"""The changes to torch that stand while anything is checked. They let whatever isn't checked pass."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxdebug import compat, compat_loaders
from fxdebug.calls.recording import handlers
from fxdebug.capture import batches, context, custom_functions, specs
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.context import thread
from fxdebug.capture.modules import MARK, has_been_called
from fxdebug.capture.patching import Change, Hook, Patch
from fxdebug.checking import backward, call_start, clipping, grad_scalers, job_lifecycle, optimiser_hooks
from fxdebug.compat import COMPILE_WRAPPER_KEY, dynamo_callback, set_dynamo_callback
from fxdebug.guard import collectives, whole_weights
from fxdebug.guard.calls import are_any_tagged
from fxdebug.job.job import Job
from fxdebug.job.observer import Load
from fxdebug.safety import faults, recursion_limit, tracebacks, warning_places
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.safety.weak import Ref
from fxdebug.tensors import devices

_PLAIN = frozenset({Tensor, nn.Parameter, type(None), bool, int, float})


def _module_call(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _call_impl(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if thread.native and not thread.collects_modules:
            return original(self, *args, **kwargs)
        recorder = thread.recorder
        callback = dynamo_callback()
        if recorder is not None and callback is None and not recorder.is_between_calls:
            return recorder.run(original, self, args, kwargs)  # directly: it counts the frames above it
        if thread.function is not None and callback is None:
            return thread.function.call_layer(_call_impl, self, args, kwargs)
        try:
            is_marked = MARK in self.__dict__ or COMPILE_WRAPPER_KEY in self.__dict__
            if not (is_marked or recorder or Job.current.debug_mode or thread.native):
                return original(self, *args, **kwargs)
            try:
                if callback is not None:
                    set_dynamo_callback(None)
                return call_start.call_module(original, self, args, kwargs, callback)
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
    """A short cut from `F.relu` and its like to the recorder. Torch's own way costs more than recording does."""

    @functools.wraps(original)
    def handle_torch_function(function: Any, operands: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(function, operands, *args, **kwargs)
        recorder = thread.recorder
        if recorder is None or not compat.is_only_mode(recorder) or not _PLAIN.issuperset(map(type, operands)):
            return original(function, operands, *args, **kwargs)
        try:
            compat.pop_mode()
            return recorder.__torch_function__(function, (), args, kwargs)
        finally:
            compat.push_mode(recorder)

    compat.hide_from_dynamo(handle_torch_function, callees_too=False)
    return handle_torch_function


def _mode_pop(original: Callable[[], Any]) -> Callable[[], Any]:
    """Pop a mode safely. After an interrupt, torch's own may lose ours, or put it back long after the recording."""

    def pop_mode_temporarily() -> Any:
        if is_dynamo_compiling() or dynamo_callback() is not None:
            return original()
        return compat.top_mode_popped()

    compat.hide_from_dynamo(pop_mode_temporarily, callees_too=False)
    return pop_mode_temporarily


def _engine_call(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        job = Job.current
        is_ours = job.loop.calls_since_backward or handlers or thread.guarded is not None or are_any_tagged()
        if kwargs.get("accumulate_grad"):
            if thread.preserved is not None:
                thread.preserved.leaves_below(roots)
            elif not (torch.compiler.is_compiling() or compat.in_backward()):
                job.observers.backward_begins()
        if not is_ours or len(args) < 4 or torch.compiler.is_compiling() or devices.is_capturing():
            return original(roots, *args, **kwargs)
        try:
            return backward.run(EngineCall(original, roots, args, kwargs))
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


_apply.__name__ = "apply"  # a pickle looks a bound method up by this
compat.hide_from_dynamo(_FunctionApply.__get__, callees_too=True)


def _script_call(original: Callable[..., Any]) -> Callable[..., Any]:
    """Make a scripted function's call a node, since no mode sees inside TorchScript."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = thread.recorder
        if recorder is None or dynamo_callback() is not None:
            return original(self, *args, **kwargs)
        return recorder.run_opaque(specs.Spec(self.name, self.name, role="opaque"), self, args, kwargs)

    compat.hide_from_dynamo(__call__, callees_too=False)
    return __call__


def _next_batch(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Note a batch's samples, and keep the ops that load and collate it off the tape."""

    @functools.wraps(original)
    def __next__(self: Any) -> Any:
        with context.suspended():
            batch = original(self)
        with faults.contained("note the batch's samples"):
            batches.note_batch(self, batch)
        Job.current.observers.batch_loaded(self, batch)
        return batch

    compat.hide_from_dynamo(__next__, callees_too=False)
    return __next__


def _next_indices(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def _next_index(self: Any) -> Any:
        indices = original(self)
        with faults.contained("note the batch's samples"):
            batches.note_indices(self, indices)
        return indices

    return _next_index


def _load_state(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(self, state_dict, *args, **kwargs)
        except Exception as error:
            if thread.recorder is None and not thread.native:
                tracebacks.drop_own_frames(error)
            raise
        if not is_dynamo_compiling():
            missing, unexpected = (getattr(result, keys, ()) for keys in ("missing_keys", "unexpected_keys"))
            Job.current.observers.state_loaded(Load(self, state_dict, missing, unexpected))
        return result

    compat.hide_from_dynamo(load_state_dict, callees_too=False)
    return load_state_dict


def _set_mode(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def train(self: nn.Module, mode: bool = True) -> Any:
        if not is_dynamo_compiling() and mode is False and has_been_called(self):
            Job.current.observers.eval_called(self)
        return original(self, mode)

    compat.hide_from_dynamo(train, callees_too=False)
    return train


def _zero_grad(original: Callable[..., None]) -> Callable[..., None]:
    """Spare a program's recorder the three looks at each weight's `.grad`, which make no op."""

    @functools.wraps(original)
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling() or args or not kwargs.get("set_to_none", True):
            return original(self, *args, **kwargs)
        recorder = thread.recorder
        try:
            if recorder is None or not recorder.is_between_calls or not compat.is_top_mode(recorder):
                return original(self, **kwargs)
            return context.call_unrecorded(original, self, **kwargs)
        except Exception as error:
            if recorder is None and not thread.native:
                tracebacks.drop_own_frames(error)
            raise

    compat.hide_from_dynamo(zero_grad, callees_too=False)
    return zero_grad


def _weak_references(original: Any) -> Any:
    """Hide our weak references from `swap_tensors`, which converts modules and refuses a tensor that has any."""

    def getweakrefs(item: Any) -> list[Any]:
        return [ref for ref in weakref.getweakrefs(item) if type(ref) is not Ref]

    return types.SimpleNamespace(**vars(original) | {"getweakrefs": getweakrefs})


_MODULE_CALL = Patch(*compat.MODULE_CALL, _module_call)
ENGINE_CALL = Patch(*compat.ENGINE_CALL, _engine_call)
_STANDING: tuple[Patch | Hook | Change, ...] = (
    _MODULE_CALL,
    ENGINE_CALL,
    Patch(*compat.FUNCTION_APPLY, _FunctionApply),
    Patch(torch.jit.ScriptFunction, "__call__", _script_call),
    Patch(nn.functional, "handle_torch_function", _python_dispatch),
    Patch(torch.functional, "handle_torch_function", _python_dispatch),
    Patch(*compat.METHOD_DISPATCH, _python_dispatch),
    Patch(torch.optim.Optimizer, "zero_grad", _zero_grad),
    Patch(nn.Module, "zero_grad", _zero_grad),
    Patch(*compat.MODE_POP, _mode_pop),
    Change(grad_scalers.patch_all, grad_scalers.unpatch_all),
    Change(lambda: None, whole_weights.unpatch),  # these two go in with the first call that has a process group
    Change(lambda: None, collectives.unpatch),
    Patch(torch.amp.GradScaler, "__init__", grad_scalers.constructor),
    Patch(torch.amp.GradScaler, "step", optimiser_hooks.scaler_step),
    Patch(*compat.TOTAL_NORM, clipping.total_norm),
    Patch(*compat.CLIP_TO_NORM, clipping.clip_to_norm),
    Patch(nn.utils, "get_total_norm", clipping.total_norm),
    Patch(nn.utils, "clip_grads_with_norm_", clipping.clip_to_norm),
    Patch(torch.autograd.profiler.record_function, "__exit__", optimiser_hooks.profiled_exit),
    Hook(register_optimizer_step_pre_hook, optimiser_hooks.before_step),
    Hook(register_optimizer_step_post_hook, optimiser_hooks.after_step),
    Patch(*compat_loaders.NEXT_BATCH, _next_batch),
    Patch(*compat_loaders.NEXT_INDICES, _next_indices),
    Patch(nn.Module, "load_state_dict", _load_state),
    Patch(nn.Module, "train", _set_mode),
    Patch(torch.utils, "weakref", _weak_references),
    Change(recursion_limit.put_in, recursion_limit.take_out),
    Change(warning_places.put_in, warning_places.take_out),
)
for _entry in warning_places.ENTRIES:
    compat.hide_from_dynamo(_entry, callees_too=True)


def hold(holder: object) -> None:
    """Put the patches in, until every holder has released them."""
    job_lifecycle.ensure_started()
    for patch in _STANDING:
        patch.hold(holder)


@functools.cache
def hold_for_good() -> None:
    hold("for good")


def release(holder: object) -> None:
    for patch in _STANDING:
        patch.release(holder)


def is_held_only_by(holder: object) -> bool:
    return _MODULE_CALL.holders == {holder}


@switch
def installed() -> Steps[None]:
    block = object()
    with ensuring(lambda: release(block)):
        hold(block)
        yield


def call_module_natively(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's own module call, hooks included."""
    return _MODULE_CALL.original(module, *args, **kwargs)
