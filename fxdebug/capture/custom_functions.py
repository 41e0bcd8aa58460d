"""Custom autograd Functions: one node each, except a reentrant checkpoint, whose inside stays visible."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from fxdebug import compat, faults
from fxdebug.capture import specs, stacks
from fxdebug.capture.context import ActiveRecorder
from fxdebug.capture.recorder import SCOPE_CODE
from fxdebug.capture.tape import PIN, Op, RawStack, Tape
from fxdebug.tensors.containers import find_tensors


def apply(recorder: ActiveRecorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is CheckpointFunction:
        if recorder.inlines_checkpoints:
            return args[0](*args[2:])
        recorder.turn_page()
        return _Checkpoint(recorder.tape, args[0]).apply(recorder, args[1:])
    spec = specs.Spec(function.__name__, f"{function.__name__}.apply", role="opaque")
    return recorder.run_opaque(spec, compat.native_apply(function), args, kwargs)


class _Checkpoint:
    """The forward runs without autograd. The backward runs it again, and those nodes are pinned to its ops."""

    def __init__(self, tape: Tape, block: Callable[..., Any]) -> None:
        self._tape = tape
        self._block = block
        self._ops: list[Op] | None = None

    def apply(self, recorder: ActiveRecorder, args: tuple[Any, ...]) -> Any:
        first = len(self._tape.ops)
        skipped, recorder.skips_stock_stacks = recorder.skips_stock_stacks, False  # the matching needs them
        try:
            result = compat.native_apply(CheckpointFunction)(self, *args)
        finally:
            recorder.skips_stock_stacks = skipped
        self._ops = self._tape.ops[first:]
        with faults.contained("record a checkpoint"), compat.no_torch_function():
            outputs = [found.tensor for found in find_tensors(result) if found.tensor.grad_fn]
            if outputs and self._ops:
                compat.metadata(outputs[0])[PIN] = (self._tape, self._ops[-1])
                self._restore_requires_grad()
        return result

    def __call__(self, *args: Any) -> Any:
        if self._ops is None:
            return self._block(*args)
        with compat.with_mode(_Pinning(self._tape, self._ops)):
            return self._block(*args)

    def _restore_requires_grad(self) -> None:
        """Give the values the `requires_grad` that they will have in the recomputation."""
        for op in self._ops or ():
            if op.spec.name not in ("detach", "data") and any(value.requires_grad for value in op.inputs):
                for value in op.outputs:
                    value.requires_grad = value.dtype.is_floating_point or value.dtype.is_complex


class _Pinning(TorchFunctionMode):
    """Matches each call of a recomputation with the op that the same line made in the forward."""

    def __init__(self, tape: Tape, recorded: list[Op]) -> None:
        self._tape = tape
        self._unmatched: dict[Any, deque[Op]] = defaultdict(deque)
        for op in recorded:
            self._unmatched[op.spec, _line(op.stack)].append(op)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_dynamo_compiling() or (spec := specs.known.get(func)) is None:
            return result
        with faults.contained("follow a recomputation"), compat.no_torch_function():
            is_noop = isinstance(result, Tensor) and args and result is args[0] and not spec.inplace
            # Frame 1 made the call, as in the recorder.
            waiting = self._unmatched.get((spec, _line(stacks.walk(sys._getframe(1), SCOPE_CODE))))
            if waiting and (not is_noop or waiting[0].targets):
                op = waiting.popleft()
                for found in find_tensors(args[0] if result is None and args else result):
                    compat.metadata(found.tensor).setdefault(PIN, (self._tape, op))
        return result


def _line(stack: RawStack) -> Any:
    """The line that made a call."""
    return tuple((id(code), next(_lines(code, offset), 0)) for code, offset in stacks.from_the_caller(stack)[:1])


def _lines(code: Any, offset: int) -> Any:
    return (line for start, end, line in code.co_lines() if start <= offset < end)


compat.hide_from_dynamo(_Pinning.__torch_function__, callees_too=True)
