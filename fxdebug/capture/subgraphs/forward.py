"""Recording the ops inside a higher-order op.

Torch's own kernel makes the call, so the results are those of a plain run. Only its calls of the subgraphs are
recorded. What it does between them, such as slicing and stacking, is a node wherever it hands a subgraph a new
tensor, and the op's own node at the end.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdebug import compat
from fxdebug.capture import context, graph_modules, specs
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.capture.graphs import nodes
from fxdebug.capture.random_state import RandomState
from fxdebug.capture.subgraphs import backward, names
from fxdebug.capture.subgraphs.flow import Flow
from fxdebug.capture.tape import Op, Value, restore_requires_grad
from fxdebug.safety import faults, tracebacks
from fxdebug.safety.interrupts import ensuring, let_through
from fxdebug.schema import ops
from fxdebug.tensors.containers import find_tensors

_RETRACED = ops.words("scan flex_attention")  # under autograd these run a graph of their own making instead


def can_open(recorder: ActiveRecorder, spec: specs.Spec, args: Any) -> bool:
    """Whether this call of a higher-order op is to be looked into. One on stand-ins has no values to follow."""
    if recorder.is_for_a_graph or recorder.tape.broken or compat.in_func_transform():
        return False
    found: list[Any] = []
    names.replace_subgraphs(spec.name, args, lambda subgraph, role: found.append(subgraph))
    return bool(found) and _are_real(args)


def run(recorder: ActiveRecorder, spec: specs.Spec, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a higher-order op under a recording."""
    call = _Call(recorder, spec.name, func, args, kwargs)
    return recorder.run_node(dataclasses.replace(spec, role="opaque"), func, args, kwargs, (), call)


class _Call:
    """One call of a higher-order op, which is made in one of three ways.

    Mostly torch's kernel runs once, and we listen to its calls of the subgraphs. One that `_is_retraced` makes no such
    calls under autograd, so it runs a second time without. With a `_plain_kernel`, autograd sees each op inside.
    """

    _flow: Flow  # from `run` on, since only then has the recorder made the op

    def __init__(self, recorder: ActiveRecorder, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._recorder, self._name, self._kwargs = recorder, name, kwargs
        self._roles: dict[nn.Module, str] = {}
        self._args = names.replace_subgraphs(name, args, self._as_module)
        self._calls: Counter[nn.Module] = Counter()
        self._plain_kernel = self._kernel_for_closures(func)
        with compat.no_torch_function():
            has_grad = torch.is_grad_enabled() and any(one.tensor.requires_grad for one in find_tensors((args, kwargs)))
        self._is_one_autograd_node = has_grad and not self._plain_kernel
        self._is_retraced = self._is_one_autograd_node and name in _RETRACED  # False again for the second run
        self._recorded_iterations: float = recorder.first_iterations

    def _as_module(self, subgraph: Any, role: str) -> nn.Module:
        module = subgraph if isinstance(subgraph, fx.GraphModule) else names.Function(subgraph)
        self._roles[module] = role
        return module

    def run(self, op: Op, apply: Callable[..., Any]) -> Any:
        self._flow = Flow(self._recorder, op)
        call = functools.partial(self._plain_kernel or apply, *self._args, **self._kwargs)
        if self._is_retraced:
            result = _run_twice(call, functools.partial(self._listen_without_grad, call), lambda result: True)
        else:
            result = call()
        with faults.contained("record a subgraph"), compat.no_torch_function():
            self._end(op, apply, result)
        return result

    def call_layer(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        with context.in_layer():
            number = self._calls[module]
            if number < self._recorder.first_iterations and not self._is_its_real_call(module, args):
                return call(module, *args, **kwargs)
            self._calls[module] += 1
            record = functools.partial(self._record, call, module, number, args, kwargs)
            if number < self._recorded_iterations:
                return record()
            natively = functools.partial(call, module, *args, **kwargs)
            if self._flow.writes_operands:
                return natively()
            if self._roles[module] == names.CONDITION:
                return _run_twice(natively, record, lambda result: False, args)
            return _run_twice(natively, record, self._flow.is_worth_recording, args)

    def is_from_a_layer(self, error: BaseException) -> bool:
        return any(frame.f_code is _Call._record.__code__ for frame in tracebacks.frames_left_by(error))

    def _kernel_for_closures(self, apply: Any) -> Any:
        """The op's plain kernel, if autograd has to follow the subgraphs itself.

        In a dry run Dynamo is off, so what a Python function closes over is no operand, and would get no gradient.
        """
        has_functions = any(isinstance(module, names.Function) for module in self._roles)
        is_needed = has_functions and self._recorder.runs_eagerly and torch.is_grad_enabled()
        return compat.plain_kernel(apply) if is_needed and not compat.dispatch_mode_count() else None

    def _listen_without_grad(self, call: Callable[[], Any]) -> None:
        self._is_retraced = False
        with compat.grad_mode(has_grad=False, is_inference=False):
            call()

    def _is_its_real_call(self, module: nn.Module, args: Any) -> bool:
        """False while torch traces the subgraph, to check it or to differentiate it."""
        if self._is_retraced or module not in self._roles or context.is_standing_back():
            return False
        if self._is_one_autograd_node and torch.is_grad_enabled():
            return False
        return _are_real(args)

    def _record(self, call: Any, module: nn.Module, number: int, args: Any, kwargs: Any) -> Any:
        recorder, role = self._recorder, self._roles[module]
        subgraph = names.subgraph_of(self._flow.op, self._name, role, number)
        _fxdebug_subgraph = nodes.Entered(recorder, subgraph, len(recorder.tape.ops))  # see `nodes.ENTERED`
        given: list[Value] = []
        with faults.contained("record a subgraph"), compat.no_torch_function():
            given = [self._flow.hand_over(found.tensor, slot) for slot, found in enumerate(find_tensors(args))]
        with context.recording(recorder, thread.out_dir):
            if isinstance(module, fx.GraphModule):  # past the patch, which would make it a module of the model
                result = graph_modules.run_module(call.__wrapped__, module, args, kwargs)
            else:
                result = module.forward(*args, **kwargs)
        with faults.contained("record a subgraph"), compat.no_torch_function():
            self._flow.writes_operands |= any(value.is_stale for value in given)
            inside = recorder.tape.ops[_fxdebug_subgraph.first :]
            if self._plain_kernel and any(op.spec.is_higher_order for op in inside):
                self._recorded_iterations = math.inf  # since an op within this one needs its plain kernel too
            if role == names.CONDITION:
                for found in find_tensors(result):
                    recorder.value_of(found.tensor).kept = True
            else:
                self._flow.take_back(number, result)
            nodes.leave(_fxdebug_subgraph)
        return result

    def _end(self, op: Op, apply: Any, result: Any) -> None:
        tape, results = self._recorder.tape, [found.tensor for found in find_tensors(result)]
        iterations = sum(calls for module, calls in self._calls.items() if self._roles[module] != names.CONDITION)
        self._flow.end(results, self._calls.total(), iterations)
        if self._plain_kernel:
            backward.share_out(tape, op, self._flow.first, result)
        elif self._is_one_autograd_node:
            inside = tape.ops[self._flow.first :]
            restore_requires_grad(inside)
            for step in inside:
                step.had_grad_mode = True
            backward.watch(tape, op, inside, (apply, self._args, self._kwargs), results)


def _run_twice(
    natively: Callable[[], Any], recorded: Callable[[], Any], is_wanted: Callable[[Any], bool], operands: Any = ()
) -> Any:
    """Make a call natively, and then again on the tape if it has raised or its result is wanted there.

    The caller gets the first call's exception, with the second's traceback, in which the failed op is found.
    """
    start = _Start(operands)
    try:
        result = natively()
    except Exception as error:
        let_through(error)
        if (second := start.repeat(recorded)[1]) is None:
            raise
        raise BaseException.with_traceback(error, second.__traceback__)  # noqa: B904 - it is the same exception
    try:
        is_due = is_wanted(result)
    except Exception as fault:
        faults.contain(fault, "record a subgraph")
        is_due = False
    repeated = start.repeat(recorded)[0] if is_due else None
    return result if repeated is None else repeated


class _Start:
    """The state in which a call began."""

    def __init__(self, operands: Sequence[Any]) -> None:
        self._tensors = [item for item in operands if isinstance(item, Tensor)]
        self._versions, self._streams = self._versions_now(), RandomState()

    def repeat(self, call: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """Make the call again with the same draws, unless it has written an operand. Gives its result or its error."""
        if self._versions_now() != self._versions:
            return None, None
        try:
            with ensuring(RandomState().restore):
                self._streams.restore()
                return call(), None
        except Exception as error:  # the model's own
            let_through(error)
            return None, error

    def _versions_now(self) -> list[int]:
        with compat.no_torch_function():
            return compat.versions(self._tensors)


def _are_real(args: Any) -> bool:
    with compat.no_torch_function():
        return all(compat.plain_data(found.tensor) is not None for found in find_tensors(args))
