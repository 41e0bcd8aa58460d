"""Deciding how each of one model's calls is checked: traced, or guarded and perhaps sampled."""

import enum
import functools
import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from fxdebug import compat
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.options import Options
from fxdebug.capture.tape import Taint, Value
from fxdebug.job.incidents import Incidents

FIRST_CALLS = 10

# These periods are primes, so that they don't fall into step with a job's own.
_MEASURED_EVERY = 17  # calls
_SAMPLED_EVERY = 193  # backward passes
_LONG_PASS = 128  # calls, which count as a pass though none has come
_SAMPLED_WHILE_GRADIENTS_JUMP = 4
_A_LONG_WHILE = 1000  # calls
_ROUTINE_GAP = 500  # calls between two overflows. A GradScaler tries a larger scale after 2,000 steps.


class Way(enum.Enum):
    TRACED = "traced"  # each op is recorded as it runs
    GUARDED = "guarded"  # it runs natively, and is replayed if it fails
    SAMPLED = "guarded and sampled"  # it is also recorded, for the history


@dataclass(frozen=True)
class Plan:
    """How one call is checked, and why."""

    way: Way
    reason: str  # follows "because"; "it" is the model
    reads_at_once: bool = False  # each result is screened as it is made, even on an accelerator
    is_measured: bool = False  # its nodes' magnitudes go into the history, or into its report
    checks_replay: bool = False  # it is also searched for what a replay couldn't repeat
    is_automatic: bool = False  # the default mode chose, and can choose otherwise for the next call
    is_compiled: bool = False

    @functools.cached_property
    def is_guarded(self) -> bool:
        return self.way is not Way.TRACED

    @functools.cached_property
    def is_native(self) -> bool:
        """Whether nothing of the call is recorded."""
        return self.way is Way.GUARDED

    def __str__(self) -> str:
        return f"{self.way.value}, because {self.reason}"


_FIRST = Plan(Way.TRACED, f"its first {FIRST_CALLS} calls always are", reads_at_once=True, checks_replay=True)
_SAMPLE = Plan(Way.SAMPLED, "a replay can explain a failure, and a sample is due", checks_replay=True)
_GUARD = Plan(Way.GUARDED, "a replay can explain a failure", is_automatic=True)
_GUARD_MODE = Plan(Way.GUARDED, 'the mode is "guard"')
_COMPILED = Plan(Way.GUARDED, "it is compiled, and a trace would recompile it or change its results", is_compiled=True)


class Schedule:
    """Gives each call of one model its `Plan`."""

    obstacle = ""  # what the model does that a replay couldn't repeat, so that it stays traced
    is_trained = False  # an optimiser has updated the model
    is_routine_sample = False  # the latest sample was not the first of its kind
    calls_in_pass = 0  # those with gradients, since the latest backward pass
    _calls = 0
    _unsampled = 0  # backward passes since the latest sample
    _largest_input = 0  # the most elements that such a call was given
    _overflowed_at = -_ROUTINE_GAP
    # The last call that is traced for each cause. The first calls are read as closely as those after a report.
    _after_report_until = _after_overflow_until = FIRST_CALLS
    _traced_until = 0
    _traced_because = ""
    # The incidents' counts when they were last looked at
    _repeats = _jumps_at_call = _jumps_at_sample = 0

    def __init__(self, options: Options, incidents: Incidents) -> None:
        self._options = options
        self._incidents = incidents
        self._reports = incidents.reports
        self._thread: int | None = None
        self._sampled_kinds: set[Hashable] = set()

    def plan_trace(self, reason: str) -> Plan:
        """The plan for code that can only be traced, such as a step of a block."""
        reads_at_once, is_measured = self._count_call()
        return Plan(Way.TRACED, reason, reads_at_once, is_measured)

    def plan_call(self, invocation: Invocation, number: int, *, is_compiled: bool) -> Plan:
        """The plan for a call. `number` counts the calls of this part of the model."""
        reads_at_once, is_measured = self._count_call()
        if is_compiled:
            return _COMPILED
        mode = self._options.mode
        if mode == "trace":
            return Plan(Way.TRACED, 'the mode is "trace"', reads_at_once, is_measured)
        if mode == "guard":
            if number == 1 and _has_lazy_weights(invocation.root):
                return Plan(Way.TRACED, "this call makes its lazy modules' weights", reads_at_once, is_measured)
            return _GUARD_MODE
        plan = self._choose(invocation, number)
        if plan.is_guarded and (reason := self._why_not_guarded()):
            plan = Plan(Way.TRACED, reason, checks_replay=plan.checks_replay)
        if plan is _GUARD:
            return plan
        reads_at_once = reads_at_once or plan.reads_at_once
        return Plan(plan.way, plan.reason, reads_at_once, is_measured, plan.checks_replay, is_automatic=True)

    def keep_traced(self, obstacle: str) -> None:
        """Trace every later call, unless the obstacle is empty. The first one is the reason that is given."""
        if not self.obstacle:
            self.obstacle = obstacle

    def trace_for_a_while(self, reason: str = "a recent replay has explained nothing") -> None:
        """Stop relying on replays, for a cause that may pass."""
        self._trace_next(_A_LONG_WHILE, reason)

    def trace_next_call(self, reason: str) -> None:
        """Trace the call that is about to be planned, if the mode allows that."""
        self._trace_next(1, reason)

    def sample_next_call(self) -> None:
        """Study the next guarded call of each kind as closely as the first, since the model has changed."""
        self._sampled_kinds.clear()

    def note_overflow(self) -> None:
        """Trace the calls after an overflow under a loss scale, to see whether a smaller scale would cure it.

        If overflows are too frequent to be routine, that goes on until the next is due.
        """
        if self._calls <= self._after_overflow_until:
            return
        gap = self._calls - self._overflowed_at
        calls = max(FIRST_CALLS, 2 * gap) if gap < _ROUTINE_GAP else FIRST_CALLS
        self._overflowed_at = self._calls
        self._after_overflow_until = self._calls + calls

    def note_output(self, results: Iterable[Value], *, are_meant: bool) -> None:
        """Trace the calls after a non-finite output, since only a trace can tell whether one is meant or masked."""
        taints = [value.taint for value in results if isinstance(value.taint, Taint)]
        if not any(taint.bounds.flag != "-inf" or taint.whole for taint in taints):
            return
        if are_meant:
            self.trace_for_a_while("its output has held a harmless NaN or inf")
        else:
            self._trace_next(FIRST_CALLS, "its output has just held NaN or inf")

    def _count_call(self) -> tuple[bool, bool]:
        """Count a call. Returns whether it is read at once, and whether it is measured."""
        self._calls += 1
        if self._reports != self._incidents.reports:
            self._reports = self._incidents.reports
            self._after_report_until = self._calls + FIRST_CALLS - 1
        has_jumped = self._jumps_at_call != self._incidents.gradient_jumps
        self._jumps_at_call = self._incidents.gradient_jumps
        if self._calls <= self._after_report_until:
            return True, True
        return False, self.is_trained and (has_jumped or self._calls % _MEASURED_EVERY == 0)

    def _choose(self, invocation: Invocation, number: int) -> Plan:
        """The default mode's choice, from what the model has done so far."""
        thread = threading.get_ident()
        if self._thread not in (None, thread):
            self.keep_traced("it is called from several threads")
        self._thread = thread
        if self._repeats != self._incidents.repeats:
            self._repeats = self._incidents.repeats
            self._trace_next(FIRST_CALLS, "a failure has just been repeated")
        has_grad = torch.is_grad_enabled()
        size = _input_size(invocation) if has_grad else 0
        is_the_largest = size > self._largest_input
        if is_the_largest:
            self._largest_input = size

        if number <= FIRST_CALLS:
            self.is_routine_sample = False
            return _FIRST
        is_after_an_overflow = self._calls <= self._after_overflow_until
        if self.obstacle:
            return Plan(Way.TRACED, self.obstacle, reads_at_once=is_after_an_overflow)
        if is_after_an_overflow:
            return Plan(Way.TRACED, "a gradient has just overflowed under a loss scale", reads_at_once=True)
        if self._calls <= self._traced_until:
            return Plan(Way.TRACED, self._traced_because)
        if is_the_largest:  # that is when memory runs out, and in a backward pass only a trace shows where
            return Plan(Way.TRACED, "its inputs are larger than any before", reads_at_once=True)
        return _SAMPLE if self._is_sample_due(invocation, has_grad) else _GUARD

    def _is_sample_due(self, invocation: Invocation, has_grad: bool) -> bool:
        """True for the first call of each kind, such as an evaluation, and then for one in many passes."""
        root = invocation.root
        kind = invocation.prefix, has_grad, root is not None and root.training
        if has_grad:
            if self.calls_in_pass % _LONG_PASS == 0:
                self._unsampled += 1
            self.calls_in_pass += 1
        has_jumped = self._jumps_at_sample != self._incidents.gradient_jumps
        period = _SAMPLED_WHILE_GRADIENTS_JUMP if has_jumped else _SAMPLED_EVERY
        if kind in self._sampled_kinds and self._unsampled < period:
            return False
        self.is_routine_sample = kind in self._sampled_kinds
        self._sampled_kinds.add(kind)
        self._unsampled = 0
        self._jumps_at_sample = self._incidents.gradient_jumps
        return True

    def _why_not_guarded(self) -> str:
        """What speaks against a guard just now, though the model itself could have one."""
        if self._calls <= self._after_report_until:
            return "a failure has just been reported"
        if compat.dispatch_mode_count():
            return "a dispatch mode is on, which would see a replay's ops too"
        if self._options.verbose:
            return "verbose=True prints each op; without that it would be guarded"
        return ""

    def _trace_next(self, calls: int, reason: str) -> None:
        if self._calls + calls > self._traced_until:
            self._traced_until = self._calls + calls
            self._traced_because = reason


def _has_lazy_weights(model: nn.Module | None) -> bool:
    return model is not None and any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _input_size(invocation: Invocation) -> int:
    size = 0
    with compat.no_torch_function():
        for item in (*invocation.args, *invocation.kwargs.values()):
            if type(item) is torch.Tensor:
                size += item.numel()
    return size
