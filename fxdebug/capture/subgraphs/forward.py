"""Recording the ops inside a higher-order op.

Torch's own kernel makes the call, so the results are those of a plain run. Only its calls of the subgraphs are
recorded. What it does between them, such as slicing and stacking, is a node wherever it hands a subgraph a new
tensor, and the op's own node at the end.
"""

import dataclasses
import functools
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
from fxdebug.capture.tape import Op, Value, restore_requires_grad
from fxdebug.safety import faults, tracebacks
from fxdebug.safety.interrupts import ensuring, let_through
from fxdebug.schema import ops
from fxdebug.tensors.containers import as_sequence, find_tensors
from fxdebug.tensors.reading import FLOATING
from fxdebug.tensors.screen import read_nonfinite

_MAX_RETURNS = 3  # of one flag to one result, each of which has its iteration recorded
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
    call = _Call(recorder, spec.name, args, kwargs)
    return recorder.run_node(dataclasses.replace(spec, role="opaque"), func, args, kwargs, (), call)


class _Call:
    """One call of a higher-order op."""

    _op: Op
    _is_listening = False  # to the calls of its subgraphs
    _records_all = False  # of a loop's iterations

    def __init__(self, recorder: ActiveRecorder, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._recorder, self._name, self._kwargs = recorder, name, kwargs
        self._roles: dict[nn.Module, str] = {}
        self._args = names.replace_subgraphs(name, args, self._as_module)
        self._calls: Counter[nn.Module] = Counter()
        self._returned: list[list[Value]] = []  # by each recorded call
        self._flags: set[tuple[int, Any]] = set()  # of the latest call's results, each with its slot
        self._flags_seen: Counter[tuple[int, Any]] = Counter()
        self._writes_operands = False

    def _as_module(self, subgraph: Any, role: str) -> nn.Module:
        module = subgraph if isinstance(subgraph, fx.GraphModule) else names.Function(subgraph)
        self._roles[module] = role
        return module

    def run(self, op: Op, apply: Callable[..., Any]) -> Any:
        self._op, self._operands, self._first = op, list(op.inputs), len(self._recorder.tape.ops)
        self._has_grad = torch.is_grad_enabled() and any(value.requires_grad for value in op.inputs)
        self._can_read = all(map(self._recorder.values.can_read, op.inputs))
        call = functools.partial(apply, *self._args, **self._kwargs)
        kernel = self._kernel = self._kernel_for_closures(apply)
        if kernel:
            self._has_grad, self._is_listening = False, True
            result = kernel(*self._args, **self._kwargs)
        elif self._has_grad and self._name in _RETRACED:
            result = _run_twice(call, functools.partial(self._listen_without_grad, call), lambda result: True)
        else:
            self._is_listening = True
            result = call()
        with faults.contained("record a subgraph"), compat.no_torch_function():
            self._end(apply, result)
            if kernel:
                backward.share_out(self._recorder.tape, op, self._first, result)
        return result

    def call_layer(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        with context.in_layer():
            number = self._calls[module]
            if number < self._recorder.first_iterations and not self._is_its_real_call(module, args):
                return call(module, *args, **kwargs)
            self._calls[module] += 1
            record = functools.partial(self._record, call, module, number, args, kwargs)
            if number < self._recorder.first_iterations or self._records_all:
                return record()
            natively = functools.partial(call, module, *args, **kwargs)
            if self._writes_operands:
                return natively()
            return _run_twice(natively, record, functools.partial(self._brings_a_new_flag, module), args)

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
        self._is_listening = True
        with compat.grad_mode(has_grad=False, is_inference=False):
            call()

    def _is_its_real_call(self, module: nn.Module, args: Any) -> bool:
        """False while torch traces the subgraph, to check it or to differentiate it."""
        if not self._is_listening or module not in self._roles or context.is_standing_back():
            return False
        if self._has_grad and torch.is_grad_enabled():
            return False
        return _are_real(args)

    def _record(self, call: Any, module: nn.Module, number: int, args: Any, kwargs: Any) -> Any:
        recorder, role = self._recorder, self._roles[module]
        subgraph = names.subgraph_of(self._op, self._name, role, number)
        _fxdebug_subgraph = nodes.Entered(recorder, subgraph, len(recorder.tape.ops))  # see `nodes.ENTERED`
        given: list[Value] = []
        with faults.contained("record a subgraph"), compat.no_torch_function():
            given = [self._handed_over(found.tensor, slot) for slot, found in enumerate(find_tensors(args))]
        with context.recording(recorder, thread.out_dir):
            if isinstance(module, fx.GraphModule):  # past the patch, which would make it a module of the model
                result = graph_modules.run_module(call.__wrapped__, module, args, kwargs)
            else:
                result = module.forward(*args, **kwargs)
        with faults.contained("record a subgraph"), compat.no_torch_function():
            self._writes_operands |= any(value.is_stale for value in given)
            if self._kernel and not self._records_all:  # since an op within this one needs its plain kernel too
                self._records_all = any(op.spec.is_higher_order for op in recorder.tape.ops[_fxdebug_subgraph.first :])
            self._take_back(module, result)
            nodes.leave(_fxdebug_subgraph)
        return result

    def _handed_over(self, tensor: Tensor, slot: int) -> Value:
        """The value of a subgraph's argument. One that the op has made itself gets a node."""
        recorder = self._recorder
        if recorder.values.known(tensor) is None:
            name, sources = self._origin_of(tensor, slot)
            spec = specs.Spec(name, f"{self._name}.{name}", role="opaque", is_glue=True)
            step = Op(spec, self._op.scope, self._op.stack)
            step.inputs, step.first_node = sources, compat.next_sequence_nr()
            recorder.finish(step, None, (), None, tensor)
        return recorder.value_of(tensor)

    def _origin_of(self, tensor: Tensor, slot: int) -> tuple[str, list[Value]]:
        """How the op has made an argument, and from what."""
        if compat.is_transformed(tensor):  # attention's scores come from the query and the key
            return ("scores", self._operands[:2]) if tensor.is_floating_point() else ("positions", [])
        earlier = [*self._operands, *(value for returned in self._returned for value in returned)]
        wholes = [value for value in earlier if (whole := value.ref()) is not None and _is_part_of(tensor, whole)]
        if wholes:
            return "row", wholes[:1]
        carried = self._returned[-1][slot : slot + 1] if self._returned else []
        if carried and (carried[0].shape, carried[0].dtype) == (tensor.shape, tensor.dtype):
            return "iterations_between", carried
        return "partial_result", [value for value in earlier if value.dtype == tensor.dtype]

    def _take_back(self, module: nn.Module, result: Any) -> None:
        returned = [self._recorder.value_of(found.tensor) for found in find_tensors(result)]
        if self._roles[module] != names.CONDITION:
            self._returned.append(returned)
            self._brings_a_new_flag(module, result)
            return
        for value in returned:
            value.kept = True

    def _brings_a_new_flag(self, module: nn.Module, result: Any) -> bool:
        """Whether a result has NaN or inf where the last call's had not. It notes their flags for the next call."""
        if self._roles[module] == names.CONDITION or not self._can_read:
            return False
        with compat.no_torch_function():
            bad = read_nonfinite([item if _is_floating(item) else None for item in as_sequence(result)])
        flags = {(slot, bounds.flag) for slot, bounds in bad.items()}
        new, self._flags = flags - self._flags, flags
        if not new:
            return False
        self._flags_seen.update(new)
        return any(self._flags_seen[flag] <= _MAX_RETURNS for flag in new)

    def _end(self, apply: Any, result: Any) -> None:
        """Make the op's node take what the subgraphs returned, in the place of the operands that they took."""
        op, inside = self._op, self._recorder.tape.ops[self._first :]
        results = [found.tensor for found in find_tensors(result)]
        op.sources = [self._sources_of(tensor, slot, len(results)) for slot, tensor in enumerate(results)]
        used = {value for step in inside for value in step.inputs}
        returned = [value for values in self._returned for value in values]
        direct = [value for sources in op.sources for value in sources if value.taint or value not in used]
        op.inputs = list(dict.fromkeys([*(v for v in (*self._operands, *returned) if v not in used), *direct]))
        if not self._has_grad:
            return
        restore_requires_grad(inside)
        for step in inside:
            step.had_grad_mode = True
        backward.watch(self._recorder.tape, op, inside, (apply, self._args, self._kwargs), results)

    def _sources_of(self, result: Tensor, slot: int, count: int) -> list[Value]:
        """The values whose elements one of the op's `count` results holds, or was computed from."""
        is_followed = self._name in ops.PASS_RESULTS_ON and all(len(values) == count for values in self._returned)
        if self._calls.total() > self._recorder.first_iterations and (self._writes_operands or not self._can_read):
            is_followed = False  # an operand's NaN may have come in through an iteration that nobody looked at
        if not is_followed:
            return [*self._operands, *(value for values in self._returned for value in values)]
        if not self._returned:  # a loop that never ran
            return self._operands[slot : slot + 1]
        each = [values[slot] for values in self._returned]
        if self._name == "associative_scan":  # which leaves the first row as it is
            return [*self._operands[slot : slot + 1], *each]
        return each[-1:] if each[-1].shape == result.shape else each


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


def _is_floating(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in FLOATING


def _are_real(args: Any) -> bool:
    with compat.no_torch_function():
        return all(compat.plain_data(found.tensor) is not None for found in find_tensors(args))


def _is_part_of(tensor: Tensor, whole: Tensor) -> bool:
    return whole.ndim >= tensor.ndim and whole.ndim > 0 and compat.shares_memory(whole, tensor)
