"""Custom autograd Functions. Their own code is opaque, and their layers are not. Of a checkpoint, all is visible."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from fxdebug import compat
from fxdebug.capture import context, specs, stacks
from fxdebug.capture.context import ActiveRecorder
from fxdebug.capture.recorder import SCOPE_CODE
from fxdebug.capture.tape import PIN, Op, RawStack, Tape, Value, restore_requires_grad
from fxdebug.safety import faults, tracebacks
from fxdebug.tensors.containers import find_tensors
from fxdebug.tensors.screen import read_nonfinite


def apply(recorder: ActiveRecorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a Function's `apply` under a recording."""
    if function is CheckpointFunction:
        if recorder.inlines_checkpoints:
            return args[0](*args[2:])
        recorder.start_new_tape_if_due()
        return _Checkpoint(recorder.tape, args[0]).apply(recorder, args[1:])
    spec = specs.Spec(function.__name__, f"{function.__name__}.apply", role="opaque")
    if recorder.is_for_a_graph or not compat.has_mode(recorder):  # without the mode, another op is running this one
        return recorder.run_opaque(spec, compat.native_apply(function), args, kwargs)
    return recorder.run_node(spec, compat.native_apply(function), args, kwargs, (), _Forward(recorder, args, kwargs))


class _Forward:
    """One call of a Function. Only the layers that it calls are recorded, so without any it is one node.

    Its own code is a node under its name wherever that hands a layer a new tensor, and once more at the end.
    """

    _op: Op  # that last node
    _tape: Tape | None = None  # once it has called a layer
    _first = 0  # of the ops on that tape

    def __init__(self, recorder: ActiveRecorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._recorder, self._args, self._kwargs = recorder, args, kwargs
        self._operands: list[Value] = []
        self._sources: list[Value] = []  # what its own code may make the next tensor from

    def run(self, op: Op, apply: Callable[..., Any]) -> Any:
        self._op = op
        result = apply(*self._args, **self._kwargs)
        try:
            with compat.no_torch_function():
                self._end(result)
        except Exception as fault:
            faults.contain(fault, "record a custom Function")
        return result

    def call_layer(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        with context.in_layer():
            if compat.in_backward() or context.is_standing_back():
                return call(module, *args, **kwargs)
            with faults.contained("record a custom Function"), compat.no_torch_function():
                self._hand_over([found.tensor for found in find_tensors((args, kwargs))])
            with context.recording(self._recorder, context.thread.out_dir):
                result = call(module, *args, **kwargs)
            with faults.contained("record a custom Function"), compat.no_torch_function():
                self._take_back([found.tensor for found in find_tensors(result)])
            return result

    def is_from_a_layer(self, error: BaseException) -> bool:
        frames = (entry.tb_frame for entry in tracebacks.entries(error.__traceback__))
        return any(frame.f_code is _Forward.call_layer.__code__ for frame in frames)

    def _hand_over(self, tensors: list[Tensor]) -> None:
        """Record the Function's own code as the maker of those tensors, about to go into a layer, that it made."""
        recorder = self._recorder
        if self._tape is None:
            self._begin()
        recorder.values.end_kernel()
        own = list({id(tensor): tensor for tensor in tensors if self._is_its_own_work(tensor)}.values())
        used = {recorder.values.known(tensor) for tensor in tensors}
        if own:
            step = Op(self._op.spec, self._op.scope, self._op.stack)
            step.inputs, step.first_node = list(self._sources), compat.next_sequence_nr()
            step.graph_stack = ()  # the variable on that line is not for this result
            self._own_up_to_writes(step, own)
            recorder.finish(step, None, (), None, own[0] if len(own) == 1 else own)
            used.update(step.inputs)
        # One that may be non-finite has to stay, or the Function would be blamed for handing it on.
        self._sources = [value for value in self._sources if value not in used or value.taint is not None]

    def _take_back(self, tensors: list[Tensor]) -> None:
        """Note the tensors that a layer has returned, which the Function's own code may now use."""
        if self._recorder.tape is not self._tape:  # its call has begun a new step of a block or a program
            op, values = self._op, self._recorder.values
            op.scope, op.inputs = self._recorder.scope, []
            op.args = values.convert(self._args, op)
            op.kwargs = dict(zip(self._kwargs, values.convert(self._kwargs.values(), op), strict=True))
            self._begin()
            self._first = 0
        returned = filter(None, map(self._recorder.values.known, tensors))
        self._sources = list(dict.fromkeys([*self._sources, *returned]))
        self._op.inputs = list(dict.fromkeys([*self._operands, *self._sources]))

    def _begin(self) -> None:
        self._tape, self._first = self._recorder.tape, len(self._recorder.tape.ops)
        self._operands, self._sources = list(self._op.inputs), list(dict.fromkeys(self._op.inputs))

    def _is_its_own_work(self, tensor: Tensor) -> bool:
        """Whether the Function's own code made the tensor, or has since written NaN or inf into it."""
        value = self._recorder.values.known(tensor)
        if value is None:
            return not isinstance(tensor, nn.Parameter)
        return self._has_gone_bad(value)

    def _has_gone_bad(self, value: Value) -> bool:
        return value.taint is None and self._recorder.values.can_read(value) and bool(read_nonfinite([value.ref()]))

    def _own_up_to_writes(self, op: Op, results: list[Tensor]) -> None:
        """Mark the operands that this code has spoiled since their screen, so that their makers aren't blamed."""
        values = self._recorder.values
        if op.inputs and all(map(values.can_read, op.inputs)) and read_nonfinite(results):
            for value in filter(self._has_gone_bad, op.inputs):
                value.overwritten = True

    def _end(self, result: Any) -> None:
        values = self._recorder.values
        if self._tape is not None:
            results = [found.tensor for found in find_tensors(result)]
            self._own_up_to_writes(self._op, results)
            if any(tensor.requires_grad for tensor in results):
                restore_requires_grad(self._tape.ops[self._first :])
            return
        for item in (*self._args, *self._kwargs.values()):
            if isinstance(item, nn.Module):  # which it didn't call, so it is there for its tensors
                values.convert((*item.parameters(), *item.buffers()), self._op)
        if isinstance(result, Tensor) and (values.known(result) or values.known(compat.base_of(result))):
            self._own_up_to_writes(self._op, [result])


class _Checkpoint:
    """One call of a reentrant checkpoint.

    The forward runs without autograd. The backward runs it again, and those nodes are pinned to the forward's ops.
    """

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
                restore_requires_grad(self._ops)
        return result

    def __call__(self, *args: Any) -> Any:
        if self._ops is None:
            return self._block(*args)
        with compat.with_mode(_Pinning(self._tape, self._ops)):
            return self._block(*args)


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


def _line(stack: RawStack) -> tuple[int, int | None] | None:
    """The code and the line that made a call."""
    callers = stacks.from_the_caller(stack)
    if not callers:
        return None
    code, offset = callers[0]
    return id(code), next((line for start, end, line in code.co_lines() if start <= offset < end), 0)


compat.hide_from_dynamo(_Pinning.__torch_function__, callees_too=True)
