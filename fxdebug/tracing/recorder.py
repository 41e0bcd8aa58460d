"""A recorder that keeps what a re-run needs: real callables, constants, contexts and the values that were read."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture import context, specs, stacks
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.random_state import RandomState
from fxdebug.capture.recorder import SCOPE_CODE, BoundModule
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.tape import Op, RawStack, Tape, Value
from fxdebug.safety.interrupts import ensuring, let_through
from fxdebug.schema import ops
from fxdebug.tensors.containers import Path, find_tensors
from fxdebug.tracing import runtime
from fxdebug.tracing.new_objects import NewObjects
from fxdebug.tracing.obstacles import Obstacles, here
from fxdebug.tracing.opaque_arguments import OpaqueArguments
from fxdebug.tracing.python_reads import PythonReads
from fxdebug.tracing.unrecorded_ops import Monitor, inside_an_opaque_call, paused
from fxdebug.tracing.values import TraceValues

_EXPOSING = {
    "numpy": "`numpy()`",
    "array": "NumPy",
    "data_ptr": "its address",
    "storage": "its storage",
    "untyped_storage": "its storage",
}


class TraceRecorder(RestoringRecorder):
    is_for_a_graph = True
    inlines_checkpoints = True
    values_class = TraceValues
    values: TraceValues
    _sets_gradients = False

    def __init__(self, preserved: Preserved) -> None:
        super().__init__(preserved)
        self.callables: dict[Op, Any] = {}
        self.contexts: dict[Op, tuple[bool, dict[str, torch.dtype]]] = {}
        self.reads = PythonReads()
        self.result_paths: dict[Op, list[Path]] = {}  # for an op with several results: where each stands
        self.numbers: dict[Op, Any] = {}  # and what it returned besides tensors
        self.dynamic: set[Value] = set()  # the values whose sizes may differ on inputs of the same sizes
        self.has_read_a_size = self.has_read_a_dtype = False
        self.new_objects = NewObjects()
        self._random_state = RandomState()

    def load(self, tape: Tape, *, saves_calls: bool) -> None:
        super().load(tape, saves_calls=saves_calls)
        self.obstacles = Obstacles(self.values, self.new_objects)
        self.monitor = Monitor(self.values.memory, self.obstacles)

    def run(self, call: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any) -> Any:
        if isinstance(module, torch.jit.ScriptModule):  # its tensors get their Python objects when first asked for
            self.new_objects.count_as_old([*module.parameters(), *module.buffers()])
        if not (isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()):
            return super().run(call, module, args, kwargs)
        state = vars(module)
        with ensuring(lambda: state.pop("initialize_parameters", None)):
            state["initialize_parameters"] = functools.partial(self._initialise, module, module.initialize_parameters)
            return super().run(call, module, args, kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with paused(self.monitor):
            spec = specs.describe(func)
            if spec.name == "deepcopy":  # its memo is of this run alone
                return self.run_as(runtime.deep_copy, args[:1], functools.partial(func, *args))
            if spec.name in _EXPOSING:
                self._before_exposing(args[0], spec)
            result = super().__torch_function__(func, types, args, kwargs)
            if spec.name in _EXPOSING:
                with compat.no_torch_function():
                    self.monitor.note_exposed(args[0], _EXPOSING[spec.name], result)
            return result

    def run_opaque(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any, state: Sequence[Tensor] = ()) -> Any:
        if self.monitor.is_paused:  # a part of a recorded call, as a Function is under vmap
            return func(*args, **kwargs)
        arguments = OpaqueArguments((args, kwargs), self.obstacles.own_ids)
        monitored = _MonitoredCall(func, self.monitor, [*arguments.tensors, *state])
        if isinstance(func, BoundModule) or not arguments.has_state():
            result = self._run_opaque(spec, monitored, func, args, kwargs, state)
        else:
            result = self._run_on_objects(spec, monitored, arguments, args, kwargs)
        if arguments.has_changed_a_closure():
            self.obstacles.add(f"{spec.name} changes a variable of a function that it is passed", here())
        self.values.memory.forget_outside_contents()  # it may have written any
        return result

    def run_as(self, stand_in: Callable[..., Any], args: Any, call: Callable[[], Any]) -> Any:
        """Make a call that no mode sees, and record it as one of `stand_in`."""
        results = []

        def make(*_: Any) -> Tensor | None:
            with compat.no_torch_function():
                results.append(call())
            return results[0] if isinstance(results[0], Tensor) else None

        with paused(self.monitor):
            self._run_opaque(specs.Spec(stand_in.__name__, stand_in.__name__), make, stand_in, args, {})
        if stand_in is runtime.deep_copy:
            self.obstacles.note_copy(results[0])
        return results[0]

    def note_seeding(self, stack: RawStack | None = None) -> None:
        self.obstacles.add("it seeds or rewinds the random stream", here() if stack is None else stack)

    def size_read(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any) -> None:
        super().size_read(spec, func, args, kwargs)
        if spec.name == "grad":
            self._gradient_touched(spec, func, args)
        elif spec.name == "dtype":
            self.has_read_a_dtype = True
        else:
            self.has_read_a_size = True
            is_the_rank = spec.name in ("dim", "ndim", "ndimension")
            if not is_the_rank and args and self.values.known(args[0]) in self.dynamic:
                self._record(specs.Spec(spec.name, spec.target, spec.opcode, "read", kind="read"), func, args, kwargs)

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: RawStack) -> Op | None:
        if spec.name == "repr" or spec.role == "address":
            return None
        stack = list(itertools.dropwhile(lambda place: place[0].co_filename == __file__, stack))
        with paused(self.monitor), compat.no_torch_function():
            if self._random_state.has_moved():
                self.note_seeding(stack)
            op = super().begin(spec, args, kwargs, stack)
            if op is not None:
                self.contexts[op] = torch.is_grad_enabled(), autocast_state()
                self.reads.connect_float(op)
                self.obstacles.before(op)
                self.monitor.before(_tensors(op.inputs), op)
                self._preserve_owners(op)
        return op

    def finish(self, op: Op, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        self.callables[op] = func
        with paused(self.monitor), compat.no_torch_function():
            self._random_state = RandomState()
            super().finish(op, func, args, kwargs, result)
            self.obstacles.after(op)
            self.monitor.after(_tensors(op.inputs), _written_by(op), op)
            for value in op.outputs:
                self.values.note_memory(value)
        if op.several and not op.targets:
            self.result_paths[op] = [found.path for found in find_tensors(result)]
            if numbers := runtime.numbers(result):
                self.numbers[op] = numbers
        if op.spec.name == "dlpack":
            self.obstacles.add("a tensor leaves torch through DLPack", op)
        elif op.spec.role == "read" and op.spec.name != "backward":
            self.reads.note(op, result)
        elif _is_sized_by_values(op) or not self.dynamic.isdisjoint(op.inputs):
            self.dynamic.update(op.outputs)

    def _record(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any) -> None:
        """Make an op of a call that the recorder would pass over."""
        frames = stacks.frames_above(sys._getframe())
        dispatch = next(frame for frame in frames if frame.f_code is TraceRecorder.__torch_function__.__code__)
        if (op := self.begin(spec, args, kwargs, stacks.walk(dispatch, SCOPE_CODE))) is not None:
            self.finish(op, func, args, kwargs, func(*args, **(kwargs or {})))

    def _gradient_touched(self, spec: specs.Spec, func: Any, args: Any) -> None:
        if not spec.target.endswith("__get__"):
            self._sets_gradients = True
        elif self._sets_gradients or any(op.spec.name == "backward" for op in self.tape.ops):
            self.obstacles.add("it should use torch.autograd.grad, but reads a `.grad` that it filled itself", here())
        else:
            spec = specs.Spec("grad", "Tensor.grad", role="read" if func(*args) is None else "view")
            self._record(spec, func, args, None)

    def _run_opaque(
        self, spec: specs.Spec, call: Any, stand_in: Any, args: Any, kwargs: Any, state: Sequence[Tensor] = ()
    ) -> Any:
        """Record `call` as one node, for which the graph will call `stand_in`."""
        count = len(self.tape.ops)
        result = super().run_opaque(spec, call, args, kwargs, state)
        if len(self.tape.ops) > count:
            self.callables[self.tape.ops[-1]] = stand_in
        return result

    def _run_on_objects(
        self, spec: specs.Spec, monitored: "_MonitoredCall", arguments: OpaqueArguments, args: Any, kwargs: Any
    ) -> Any:
        """Record a call on objects, as a node that takes their tensors and also gives those it leaves in them."""
        try:
            with compat.no_torch_function():
                stand_in = arguments.stand_in(runtime.applier(monitored.function))
        except Exception as error:  # the objects' own
            let_through(error)
            self.obstacles.add(f"{spec.name} is passed an object that can't be copied ({error})", here())
            return monitored(*args, **kwargs)

        def call(*_: Tensor) -> Any:
            return stand_in.with_objects(monitored(*args, **kwargs), args, kwargs)

        result, _ = self._run_opaque(spec, call, stand_in, arguments.tensors, {})
        for value in self.tape.ops[-1].inputs:  # which are among those results, and go on as they were
            self.values.by_id[id(value.ref())] = value
        return result

    def _initialise(self, module: nn.Module, initialise: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Initialise a lazy module unrecorded. That happens once, so it is no part of the graph."""
        with paused(self.monitor), context.suspended():
            initialise(*args, **kwargs)
            self.new_objects.count_as_old([*module.parameters(), *module.buffers(), *vars(module).values()])
            for buffer in module.buffers():
                self.preserved.may_write(buffer)
        self._random_state = RandomState()

    def _before_exposing(self, tensor: Tensor, spec: specs.Spec) -> None:
        with compat.no_torch_function():
            value = self.value_of(tensor)
            self.monitor.before([tensor], here())
            block = self.values.memory.block_of(tensor)
            if block is not None and block.owner is not None and not (spec.role == "address" and value.is_parameter):
                self.preserved.may_write(block.owner)
        if spec.role == "address" and value.op >= 0 and self.tape.ops[value.op].spec.name in ops.BLANKS:
            self.obstacles.add("a raw kernel outside a custom op or Function is given a tensor to fill", here())

    def _preserve_owners(self, op: Op) -> None:
        """Save the outside tensors whose memory the op writes. A wrapper, as under `vmap`, is no view of them."""
        for tensor in _written_by(op):
            block = self.values.memory.block_of(tensor)
            if block is not None and block.owner is not None:
                self.preserved.may_write(block.owner)


@dataclass
class _MonitoredCall:
    """An opaque call, which may use only the tensors of the run that it is given."""

    function: Any
    monitor: Monitor
    operands: list[Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with inside_an_opaque_call(self.monitor, self.operands):
            return self.function(*args, **kwargs)


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    return [tensor for value in values if (tensor := value.ref()) is not None]


def _written_by(op: Op) -> list[Tensor]:
    return [] if op.spec.role == "view" else _tensors(op.targets)


def _is_sized_by_values(op: Op) -> bool:
    name, others = op.spec.name, op.inputs[1:]
    if name in ops.SIZED_BY_VALUES or name.startswith("to_sparse") or op.spec.role == "opaque":
        return bool(op.inputs)
    if name == "where":
        return len(op.args) + len(op.kwargs or {}) == 1
    if name in ("getitem", "index") and any(value.dtype in (torch.bool, torch.uint8) for value in others):
        return True
    has_a_count = any(math.prod(v.shape) == 1 and v.dtype in (torch.int64, torch.int32) for v in op.inputs)
    return has_a_count and name not in ops.TAKE_NO_SIZE
