"""Letting a program's tape lag behind it. A healthy step is dropped from the backlog, and is never recorded at all.

Whatever asks for the tape or its values has the backlog recorded first, so nothing else needs to know of the lag.
"""

import abc
import itertools
import operator
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from fxdebug import compat
from fxdebug.blame.harmless_metrics import metric_slots
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import specs
from fxdebug.capture.backlog import Backlog, Begun, Entry
from fxdebug.capture.modules import tree_of
from fxdebug.capture.recorder import SCOPE_CODE
from fxdebug.capture.stacks import unflatten, walk_flat
from fxdebug.capture.tape import Op, Scope, Tape
from fxdebug.capture.values import Values
from fxdebug.checking.step_recorders import BlockRecorder
from fxdebug.guard.calls import GuardedCall
from fxdebug.job.check import Check
from fxdebug.job.job import Job
from fxdebug.safety import faults
from fxdebug.tensors import devices, screen
from fxdebug.tensors.containers import outputs_of

_UNFINISHED = object()  # the result of an op that is still running
_requires_grad = operator.attrgetter("requires_grad")


@dataclass(slots=True)
class _WaitingCall:
    """A guarded call in the backlog, which keeps neither the model nor what a replay needs alive."""

    check: Check
    model: Callable[[], nn.Module | None]
    guarded: Callable[[], GuardedCall | None] = lambda: None


class LaggingRecorder(BlockRecorder):
    _may_lag = False  # on this tape
    _is_catching_up = False
    _incidents_before = 0  # this tape
    _dropped: Backlog | None = None  # that of the step before, into whose graph a backward pass may yet reach
    _running_op: Op | None = None  # that was put off, and has had to be begun before it returned

    @property
    def tape(self) -> Tape:
        """The tape, with the backlog recorded. Use `_tape` to leave the backlog alone."""
        if self.backlog is not None:
            self.catch_up()
        return self._tape

    @tape.setter
    def tape(self, tape: Tape) -> None:
        self._tape = tape

    @property
    def values(self) -> Values:
        if self.backlog is not None:
            self.catch_up()
        return self._values

    @values.setter
    def values(self, values: Values) -> None:
        self._values = values

    @abc.abstractmethod
    def _record_call(self, entry: Entry) -> Op | None:
        """Put a guarded call that has returned onto the tape, and return its node."""

    def put_off(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any, caller: FrameType) -> bool:
        if not (self._may_lag and compat.runs_plainly()):
            return False
        backlog = self.backlog
        is_over = self.reporter.has_freed_its_graph if backlog is None else backlog.is_over
        if spec.name == "backward":
            if backlog is None or is_over or not (self.is_between_calls and backlog.is_clear()):
                return False
            backlog.awaits_backward = True
        elif is_over:
            backlog = self._next_backlog()
        if backlog is None:
            return False
        scope = self.scope
        stack = () if scope.is_stock else walk_flat(caller, SCOPE_CODE)
        return backlog.begin_op(spec, func, args, kwargs, stack, scope)

    def stop_waiting(self) -> Op | None:
        self.catch_up()
        op, self._running_op = self._running_op, None
        return op

    def catch_up(self) -> None:
        backlog, self.backlog, self._dropped = self.backlog, None, None
        if backlog is None:
            return
        entries, scope = backlog.entries(), self.scope
        if backlog.running is not None:
            self._running_op = None
            entries.append(Entry.ended(backlog.running, _UNFINISHED, 0))
        try:
            self._is_catching_up = True
            for has_grad, alike in itertools.groupby(enumerate(entries), lambda pair: pair[1].has_grad):
                with compat.no_torch_function(), compat.grad_mode(has_grad=has_grad, is_inference=False):
                    for index, entry in alike:
                        self._record(entry, was_finite=index < backlog.cleared)
        finally:
            self.scope, self._is_catching_up = scope, False
        if backlog.is_over:
            self.reporter.has_run_backward = self.reporter.has_freed_its_graph = True

    def record_the_step_before(self, oldest_node: int) -> None:
        """Record the backlog that was dropped last, if a backward pass has reached back to this autograd node."""
        if oldest_node >= self._tape.first_node:
            return
        backlog, self.backlog, self._dropped = self.backlog, self._dropped, None
        if self.backlog is not None:
            self.catch_up()
            first_node = self._tape.first_node
            self.start_new_tape()
            self._tape.first_node = first_node
        self.backlog = backlog

    def report_skipped_losses(self) -> None:
        with compat.no_torch_function():
            self._screen_backlog()
        super().report_skipped_losses()

    def _screen_backlog(self) -> None:
        """Catch up unless the backlog is clear. Call this with torch functions disabled."""
        if self.backlog is not None and not self.backlog.is_clear():
            self.catch_up()

    def _is_step_over(self, module: nn.Module | None) -> bool:
        return not self._is_catching_up and super()._is_step_over(module)

    def _is_too_long(self) -> bool:
        return not self._is_catching_up and super()._is_too_long()

    def _can_lag_through(self, check: Check, module: nn.Module) -> bool:
        """Whether the ops of a traced call can wait in the backlog, as those of a loss module can."""
        if self.backlog is None or check.plan.reads_at_once or Job.current.op_listener is not None:
            return False
        if tree_of(module).has_weights or check.plan.checks_replay:
            return False
        with compat.no_torch_function():
            return not self.backlog.is_over or self._next_backlog() is not None

    def _begin_tape(self, *, may_lag: bool) -> None:
        """Call it for each new tape. On an accelerator an op that may assert has to be recorded before it runs."""
        self._may_lag = may_lag and devices.in_use() is None
        self._incidents_before = self._count_incidents()

    def _entry_for(self, check: Check, invocation: Invocation) -> Begun | None:
        """The beginning of a guarded call's entry, if it can wait in the backlog."""
        model = invocation.module
        if model is None or not self._may_lag or not check.plan.is_native or check.plan.is_compiled:
            return None
        if Job.current.op_listener is not None or not compat.is_only_mode(self):
            return None
        try:
            with compat.no_torch_function():
                if (backlog := self._backlog_for(model)) is None:
                    return None
                call = _WaitingCall(check, weakref.ref(model))
                size = check.model.graph_size if torch.is_grad_enabled() else 0
                stack = walk_flat(sys._getframe(1), SCOPE_CODE)
                return backlog.begin_call(call, invocation.args, invocation.kwargs, stack, self.scope, size)
        except Exception as fault:
            faults.contain(fault, "start recording")
            return None

    def _end_entry(self, begun: Begun, result: Any) -> bool:
        """Leave a call that has returned in the backlog, if it can wait there."""
        waiting, tensors = begun[0], outputs_of(result)
        call = waiting.check.guarded_call
        if call is None or self.backlog is None:
            return False
        waiting.guarded = weakref.ref(call)
        has_lost_its_graph = call.start.has_grad and not any(map(_requires_grad, tensors))  # its replay has to be kept
        if has_lost_its_graph or screen.read_nonfinite(tensors):
            return False
        metric_slots(tensors, call.check.model)  # which remembers them for an evaluation
        return self.backlog.end_call(begun, result, tensors)

    def _backlog_for(self, module: nn.Module) -> Backlog | None:
        """The backlog that takes a guarded call, if any does. Call this with torch functions disabled."""
        backlog = self.backlog
        if backlog is not None:
            if backlog.is_over:
                return self._next_backlog()
            if backlog.is_long and not self._has_a_graph():
                self._screen_backlog()
                if self.backlog is not None:
                    return self._next_backlog(keeps_the_last_call=True)
            return self.backlog
        if self._is_step_over(module):
            return self._next_backlog()
        if not self._has_a_graph():  # or else its backward pass needs the tape in any case
            self.backlog = Backlog()
        return self.backlog

    def _next_backlog(self, *, keeps_the_last_call: bool = False) -> Backlog | None:
        """End a step, and drop its backlog. Its tape will do for the next, if nothing was recorded or reported."""
        dropped, self.backlog = self.backlog, None
        if dropped is not None and not self._tape.ops and self._incidents_before == self._count_incidents():
            self._tape.first_node = compat.next_sequence_nr()
            self._tape.trees.clear()
            self.reporter.check.calls.clear()
        else:
            self.start_new_tape()
        if self._may_lag:
            self.backlog = Backlog(dropped if keeps_the_last_call else None)
            self._dropped = dropped if dropped is not None and dropped.is_over else None
        return self.backlog

    def _has_a_graph(self) -> bool:
        return self._tape.first_node != compat.next_sequence_nr()

    def _count_incidents(self) -> int:
        incidents = self.reporter.check.incidents
        return incidents.reports + incidents.repeats

    def _record(self, entry: Entry, *, was_finite: bool) -> None:
        op = None
        try:
            self.scope = self._on_this_tape(entry.scope)
            if isinstance(entry.what, Scope):
                self.end_scope(entry.what, entry.result)
            elif isinstance(entry.what, _WaitingCall):
                op = self._record_call(entry)
            elif not self._tape.broken:
                args, kwargs = entry.operands()
                op = self.begin(entry.what, args, kwargs, unflatten(entry.stack))
                if entry.result is _UNFINISHED:
                    self._running_op = op
                elif op is not None:
                    self.finish(op, entry.func, args, kwargs, entry.result)
            if op is not None:
                op.first_node, op.end_node = entry.first_node, entry.end_node
                if was_finite and op.spec.role != "view":
                    _forget_numpys_writes(op)
        except Exception as fault:
            self._give_up(fault, op)

    def _on_this_tape(self, scope: Scope) -> Scope:
        """An entry's scope, which may be from before the tape began."""
        *inner, _ = scope.outwards()
        if not inner:
            return self._tape.root
        inner[-1].parent = self._tape.root
        if inner[-1].site is not None:
            self._tape.trees[inner[-1].site.tree] = None
        return scope


def _forget_numpys_writes(op: Op) -> None:
    """Show as finite the results that were so until NumPy got them."""
    for value in op.outputs:
        if value in value.faults and (tensor := value.ref()) is not None and compat.has_foreign_memory(tensor):
            value.taint = value.bounds = value.bad_values = op.facts = None
