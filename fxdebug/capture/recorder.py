"""The tracer's hot path: a TorchFunctionMode that appends each call of the real run to a tape.

Two things here lean on Python's frames, because they have to cost a healthy call nothing:

- Stacks start at a counted frame. So add no Python function between the module-call patch and `run`, nor
  between torch and `__torch_function__`.
- A failed call is noted nowhere. blame/exception.py finds the frames of `run`, `run_node` and
  `__torch_function__` in the traceback, and reads their variables by name: `self`, `scope`, `module`, `op`,
  `func`, `args`, `kwargs` and `modes`.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fxdebug import compat
from fxdebug.capture import context, graph_modules, specs, stacks
from fxdebug.capture.backlog import Backlog
from fxdebug.capture.fused_paths import fused_paths_kept
from fxdebug.capture.modules import Site, tree_of
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.stacks import walk
from fxdebug.capture.subgraphs import forward as subgraphs
from fxdebug.capture.tape import OUTSIDE, Note, Op, Scope, Tape, Value
from fxdebug.capture.values import Values
from fxdebug.compat import function_mode_count, next_sequence_nr, no_torch_function
from fxdebug.safety import device_errors, faults
from fxdebug.safety.interrupts import is_interrupt
from fxdebug.tensors.containers import find_tensors, outputs_of
from fxdebug.tensors.devices import is_distributed, join_streams
from fxdebug.tensors.reading import ORDINARY

_SHARDING_FOLDER = os.path.join(stacks.TORCH_FOLDER, "distributed", "fsdp")


class Recorder(TorchFunctionMode):
    """Records one run, once it is given a tape by `load` and switched on by `context.recording`."""

    is_for_a_graph = False  # the ops are to run again, so each is a whole call, even one that returns its operand
    on_op: "Callable[[Recorder, Op], None] | None" = None
    listener: Callable[[Tape, Op], None] | None = None  # of this tape's ops, while their tensors are alive
    on_new_module: Callable[[nn.Module], None] | None = None  # before the call of one that is no part of its caller
    values_class = Values
    runs_eagerly = False  # compiled modules are made to, so their inside can be recorded
    inlines_checkpoints = False
    first_iterations = 8  # of a higher-order op's loop are recorded, and then those that raise or bring a new NaN
    is_between_calls = False  # it records a program, where each outermost call starts as if nothing were recording
    backlog: Backlog | None = None  # while ops are put off, which only a program's recorder does
    skips_stock_stacks = True  # they hold none of the user's frames, and this saves a small MLP 1% of its step

    def load(self, tape: Tape, *, saves_calls: bool) -> None:
        """Record onto this tape from now on."""
        self.values = self.values_class(tape, saves_calls=saves_calls)
        self.tape = tape
        self.listener = None
        self._tree_is_fresh = False
        self.scope = tape.root
        self._has_a_main, self._trees = tape.main is not None, tape.trees  # to ask the tape would end a backlog
        self._sites = tape.main.sites if tape.main else {}  # of the running module's tree
        if "torch.distributed.fsdp" in sys.modules and is_distributed():
            # FSDP swaps its parameters out, and their names must be found while they are in.
            self.values.may_be_sharded, self.values.is_lazy_with_parameters = True, False

    def join(self, other: "Recorder") -> None:
        """Go on at the end of another's tape, knowing the tensors that it knew there."""
        self.load(other.tape, saves_calls=other.values.tracker.saves_calls)
        self.values.by_id = {key: value for key, value in other.values.by_id.items() if value.op < len(self.tape.ops)}
        self.values.is_lazy_with_parameters = False
        self.values.tracker.places = other.values.tracker.places

    def inspect(self, listener: Callable[[Tape, Op], None]) -> None:
        """Measure the rest of this tape, and hand each of its ops to the listener."""
        with no_torch_function():
            self.values.tracker.settle()
        self.tape.reads_at_once = self.tape.is_measured = True
        self.listener = listener

    def run(self, call: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any) -> Any:
        """Run a module, or with no module a function, in a scope of its own."""
        parent = self.scope
        if module is None:
            return call(*args, **kwargs)
        site = None if parent.site is None else self._sites.get(id(module))
        if site is None or site.ref() is not module:
            site = self._place(module)
        is_outermost = parent.site is None and self._has_a_main
        # Frame 1 is the patch's and frame 2 torch's `__call__`, so frame 3 called the module.
        stack = [] if is_outermost else walk(_getframe(3), SCOPE_CODE)
        scope = self.scope = Scope(parent, site, stack)
        try:
            if site.is_ordinary and not isinstance(call, CompiledCall):
                if site.is_stock_leaf and self.skips_stock_stacks:
                    scope.is_stock = compat.runs_torchs_code_alone(module)
                result = call(module, *args, **kwargs)
            else:
                result = self._run_special(site, call, module, args, kwargs)
        except Exception:
            modes = autocast_state(), torch.is_grad_enabled()  # noqa: F841 - read from this frame, after they are left
            raise
        finally:
            self.scope = parent
        if self.backlog is None or not self.backlog.end_scope(scope, result):
            self.end_scope(scope, result)
        return result

    def end_scope(self, scope: Scope, result: Any) -> None:
        if type(result) is tuple:
            scope.results = tuple(map(self.values.known, result))
        elif result is None:
            scope.returned_none = True
        elif (value := self.values.by_id.get(id(result))) is not None and value.ref() is result:
            scope.result = value
        self.tape.scopes.append(scope)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        op = None
        is_waiting = is_observed = False
        try:
            spec = specs.known.get(func) or specs.describe(func)  # which spares each op a call
            if (self.is_between_calls or self.backlog) and spec.can_wait and ORDINARY.issuperset(types):
                is_waiting = self.put_off(spec, func, args, kwargs, _getframe(1))
            if is_waiting or spec.role == "ignored":
                pass
            elif spec.role == "size":
                if self.backlog is None:
                    self.size_read(spec, func, args, kwargs)
            elif spec.is_higher_order and subgraphs.can_open(self, spec, args):
                func = functools.partial(subgraphs.run, self, spec, func)
            elif not self.tape.broken:
                # No frame of torch's C++ counts, so frame 1 made the call.
                stack = [] if self.scope.is_stock else walk(_getframe(1), SCOPE_CODE)
                # A subclass or another mode would see our own reads. Hiding them is too dear to do always.
                is_observed = not ORDINARY.issuperset(types) or function_mode_count() > 0
                if is_observed:
                    op = _hidden(self.begin, spec, args, kwargs, stack)
                else:
                    op = self.begin(spec, args, kwargs, stack)
        except Exception as fault:
            self._give_up(fault)
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception:
            modes = autocast_state(), torch.is_grad_enabled()  # noqa: F841 - read from this frame, after they are left
            if is_waiting:
                op = self.stop_waiting()
            raise
        try:
            if is_waiting:
                if self.backlog is not None and self.backlog.end_op(spec, args, result):
                    return result
                op = self.stop_waiting()
            if op is not None and is_observed:
                _hidden(self.finish, op, func, args, kwargs, result)
            elif op is not None:
                self.finish(op, func, args, kwargs, result)
        except BaseException as fault:
            self._give_up(fault, op)
        return result

    def run_opaque(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any, state: Sequence[Tensor] = ()) -> Any:
        """Record a call as one node, without looking inside. `state` are tensors that it may also read."""
        return self.run_node(spec, func, args, kwargs, state, None)

    def run_node(
        self,
        spec: specs.Spec,
        func: Any,
        args: Any,
        kwargs: Any,
        state: Sequence[Tensor],
        function: context.RunningFunction | None,
    ) -> Any:
        """Record a call as one node. If a custom `function` is given, that makes the call and records its layers."""
        op = None
        try:
            op = _hidden(self.begin, spec, args, kwargs, walk(_getframe(1), SCOPE_CODE))
            if op is not None:
                _hidden(self.values.convert, state, op)
                self.values.launches.note(op)
        except Exception as fault:
            self._give_up(fault)
        if op is None:
            function = None
        try:
            with context.suspended(function):
                if op is not None and function is not None:
                    result = function.run(op, func)
                else:
                    result = func(*args, **kwargs)
        except Exception as error:
            if function is not None and function.is_from_a_layer(error):
                op = None  # so that the search for the failed op goes on inside
            raise
        if op is not None:
            try:
                self.values.launches.note(op)  # a layer inside it may have read the device since
                join_streams()
                _hidden(self.finish, op, func, args, kwargs, result)
            except BaseException as fault:
                self._give_up(fault, op)
        return result

    def start_new_tape_if_due(self) -> None:
        """Called before something is recorded. A recorder of many steps may move on to a new tape here."""

    def pause(self) -> None:
        """Called when an optimiser's step begins, which a recorder of many steps leaves out."""

    def resume(self, *, has_updated: bool = False) -> None:
        """Called when that step has ended, or calls its closure."""

    def put_off(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any, caller: FrameType) -> bool:
        """Begin an op in the backlog, if it can wait there. Only a program's recorder is asked to."""
        raise NotImplementedError

    def stop_waiting(self) -> Op | None:
        """Catch up, and return the op that was put off last, for the caller to finish."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Record all that is in the backlog, and from then on each op at once."""

    def record_the_step_before(self, oldest_node: int) -> None:
        """Give the step that was last dropped from the backlog a tape after all."""

    def take_call(self, check: Any, invocation: Any, run_checked: Callable[[], Any]) -> Any:
        """Run an outermost call of a program. Only a recorder that is ever between calls is asked to."""
        raise NotImplementedError

    def size_read(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any) -> None:
        """Note that the code has read a tensor's size or `.grad`, so that the tensor doesn't look unused."""
        if spec.name not in ("dtype", "grad") and args and (value := self.values.known(args[0])) is not None:
            value.kept = True

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: stacks.RawStack) -> Op | None:
        """Note a call's operands before it runs."""
        op, values = Op(spec, self.scope, stack), self.values
        if values.may_be_sharded and self._is_fsdps_own(args, stack):
            return None
        if values.kernel is not None and spec.role != "address":
            values.end_kernel()
        op.args = values.convert(args, op)
        if kwargs:
            op.kwargs = dict(zip(kwargs, values.convert(kwargs.values(), op)))  # noqa: B905 - `strict` is slow
        if spec.hidden_writes is not None:
            values.prepare_updates(op, spec.hidden_writes)
        is_in_place = spec.inplace
        if kwargs and not (is_in_place or op.updates):
            is_in_place = "out" in kwargs or kwargs.get("inplace")
        if is_in_place:
            if spec.name == "set_data" and args[0] is args[1]:  # as by a module's `.to()` that changes nothing
                return None
            values.prepare_write(op)
        if spec.may_transfer:
            values.prepare_transfer(op)
        if spec.may_assert:
            values.launches.note(op)
        op.first_node = next_sequence_nr()
        return op

    def finish(self, op: Op, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Note and screen a call's results."""
        op.end_node = next_sequence_nr()
        values, call = self.values, (func, args, kwargs)
        if op.targets:
            op.outputs = values.written(op, call)
        elif op.updates and not self.is_for_a_graph and (updates := values.updated(op)):
            op.outputs = values.made_and_updated(op, result, updates, call)
        elif isinstance(result, Tensor):
            old = values.by_id.get(id(result))
            if old is not None and old.ref() is result and not self.is_for_a_graph and op.spec.role != "opaque":
                return
            op.outputs = (values.made(op, result, call),)
            if type(result) is not Tensor:
                values.name_parts(op.outputs[0], result)
        elif result is NotImplemented:
            return
        elif op.spec.role == "read":
            if op.suspect:
                values.tracker.note_read(op.inputs[0])
        elif op.spec.role == "address":
            values.addressed(op)
            return
        else:
            op.several = True
            tensors = outputs_of(result) if op.spec.is_folded else [found.tensor for found in find_tensors(result)]
            op.outputs = values.made_several(op, tensors, call)
        self.tape.ops.append(op)
        if self.on_op is not None:
            self.on_op(self, op)
        if self.listener is not None:
            self.listener(self.tape, op)

    def append(self, op: Op) -> None:
        self.tape.ops.append(op)
        if self.on_op is not None:
            self.on_op(self, op)

    def value_of(self, tensor: Tensor) -> Value:
        """A tensor's current value, without a use of it being recorded."""
        return self.values.convert((tensor,), Op(specs.IGNORED, self.scope, []))[0]

    def pass_through(self, spec: specs.Spec, tensor: Tensor, note: Note | None = None) -> None:
        """Add a node that hands a tensor on unchanged."""
        op = Op(spec, self.scope, [])
        op.args = self.values.convert((tensor,), op)
        op.outputs = (self.values.alias(op, tensor),)
        op.outputs[0].note = note
        self.append(op)

    def _place(self, module: nn.Module) -> Site:
        """The site of a module that the running module's tree doesn't list."""
        if self.on_new_module is not None:
            self.on_new_module(module)
        around = self.scope.site
        if around is None:
            tree = tree_of(module)
            self._trees[tree] = None
            self._sites = tree.sites
            return tree.top
        if not self._tree_is_fresh:
            self._tree_is_fresh = True
            around.tree.refresh()
            self._sites = around.tree.sites
        # One that is built on the fly, or held in a plain list, has no path of its own.
        return around.tree.find(module) or Site(around.tree, module, around.path)

    def _is_fsdps_own(self, args: Any, stack: stacks.RawStack) -> bool:
        """Whether one of FSDP's hooks makes this call on its own buffers, which collectives may still be writing."""
        if not any(code.co_filename.startswith(_SHARDING_FOLDER) for code, _ in stack):
            return False
        # The hooks also hand a block's inputs on, which is recorded.
        known = filter(None, map(self.values.known, args))
        return not any(value.op != OUTSIDE or value.path is not None for value in known)

    def _run_special(self, site: Site, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call a module that is one node, a GraphModule, or has a fused path."""
        if type(call) is SeparateCall:
            spec = specs.Spec(site.type, site.path, "call_module", "opaque", is_folded=True)
            return self.run_opaque(spec, BoundModule(call, module), args, kwargs)
        if type(call) is CompiledCall or site.is_scripted or (site.is_opaque and not self.runs_eagerly):
            spec = specs.Spec(site.type, site.path, "call_module", "opaque")
            return self.run_opaque(spec, BoundModule(call, module), args, kwargs, list(module.parameters()))
        if site.is_graph:
            return graph_modules.run_module(call, module, args, kwargs)
        if site.is_fusable and not module.training:
            with fused_paths_kept():
                return call(module, *args, **kwargs)
        return call(module, *args, **kwargs)

    def _give_up(self, fault: BaseException, unfinished: Op | None = None) -> None:
        """Deal with an exception in our own work.

        After a fault of ours the tape proves nothing. After an interrupt, which the code may catch, it goes on.
        """
        if self.runs_eagerly and device_errors.is_out_of_memory(fault):
            raise fault  # which ends a dry run that doesn't fit
        if not (is_interrupt(fault) or device_errors.is_failed_kernel(fault)):
            self.tape.broken = True
        elif unfinished is not None and unfinished not in self.tape.ops[-1:]:
            self.tape.ops.append(unfinished)  # its results' values already point to this place
        faults.contain(fault, "record this call")


class CompiledCall(functools.partial):
    """A way of calling a module with Dynamo switched on, which makes the module a single node."""


class SeparateCall(CompiledCall):
    """A way of calling a module under a check of its own, which knows its parameters and caches."""


class BoundModule:
    """A module together with torch's own way of calling it."""

    def __init__(self, call: Callable[..., Any], module: nn.Module) -> None:
        self.call = call
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.module, *args, **kwargs)


def _hidden(step: Callable[..., Any], *args: Any) -> Any:
    """Take a step of ours, unseen by tensor subclasses and other modes."""
    with no_torch_function():
        return step(*args)


SCOPE_CODE = Recorder.run.__code__
CALL_CODES = (Recorder.__torch_function__.__code__, Recorder.run_node.__code__)
# Between a compiled function's graphs its ops run eagerly, and Dynamo would try to compile the recorder.
compat.hide_from_dynamo(Recorder.__torch_function__, callees_too=True)
