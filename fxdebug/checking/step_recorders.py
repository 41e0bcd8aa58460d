"""Recording code that may hold a whole training loop, in flat memory: one tape after another, each a check."""

import abc
import dataclasses
import itertools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.output import judge
from fxdebug.calls import ranks
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.recording import close_recording, open_recording
from fxdebug.calls.tape_excerpt import Excerpt
from fxdebug.capture import context, specs, stacks
from fxdebug.capture.modules import Tree, tree_of
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.capture.values import Carried
from fxdebug.checking import skipped_losses
from fxdebug.checking.call_inputs import note_inputs
from fxdebug.job.check import Check
from fxdebug.job.job import Job
from fxdebug.job.observer import ReturnedCall
from fxdebug.reporting import publish
from fxdebug.reporting.reporter import Reporter
from fxdebug.safety import faults
from fxdebug.safety.interrupts import ensuring
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors.containers import find_tensors

_LONG = 2_000  # ops, after which a tape ends at the next step that it can make out
_MANY_CALLS = 16  # of outermost modules: more than one step without a backward would make
_MAX_CARRIED = 16  # faulty tensors, each of which keeps the tape that it was born on


def inspect_if_due(recorder: Recorder) -> None:
    """Before a call, let the observer of mistakes see its ops, if that has asked to."""
    if (listener := Job.current.op_listener) is not None:
        recorder.inspect(listener)


class StepRecorder(Recorder, abc.ABC):
    """Records one tape after another. An old one lives for as long as its graph does, or a NaN that was born on it."""

    longest: int  # ops, after which a tape ends wherever the code stands
    reporter: Reporter
    _paused_over: int | None = None  # so many other modes
    _has_written = False  # in place and outside every module, since a module was last called
    _has_updated = False
    _trains_in_eval_mode = False  # the latest backward pass went through a model after its `eval()`
    _calls = 0

    def __init__(self) -> None:
        self._met: WeakTable[Tree, None] = WeakTable()
        self._reads: list[Op] = []  # outside every module, since skipped losses were last looked for
        self._roots: list[Value] = []  # of the tape's backward passes

    @abc.abstractmethod
    def open_tape(self) -> None:
        """Call `_open` with a new check."""

    @abc.abstractmethod
    def _is_step_over(self, module: nn.Module | None) -> bool:
        """Whether this call of a module, or else the coming op, belongs on a new tape."""

    def close_tape(self) -> None:
        if hasattr(self, "tape"):  # an interrupt may come before the first is open
            close_recording(self)

    def run(self, call: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any) -> Any:
        if module is None or self.scope.parent is not None:
            return Recorder.run(self, call, module, args, kwargs)
        if context.is_standing_back():
            return call(module, *args, **kwargs)
        Job.current.observers.call_begins(self.reporter.check.model, module, args)
        self.resume()
        self.before_call(module)
        if self.tape.is_block:
            note_inputs(self.reporter.check, module, args, kwargs)
        first = len(self.tape.ops)
        excerpt = self._begin_excerpt(self.reporter.check, module, args, kwargs)
        result = Recorder.run(self, call, module, args, kwargs)
        self._end_call(ReturnedCall(self.reporter.check, module, self.tape, first, excerpt), result)
        return self.after_call(result)

    def _begin_excerpt(self, check: Check, module: nn.Module | None, args: Any, kwargs: Any) -> Excerpt | None:
        """Mark where a model's call begins, if the lints will want it apart from the code around it."""
        if check.options.lint and module is not None and self.tape.main is None:
            with faults.contained("lint this call"):
                return Excerpt(self, module, args, kwargs) if tree_of(module).has_weights else None
        return None

    def _end_call(self, call: ReturnedCall, result: Any) -> None:
        if call.excerpt is not None:
            with faults.contained("lint this call"):
                call.excerpt.end(result)
        Job.current.observers.call_ended(call)

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: stacks.RawStack) -> Op | None:
        if self.scope is not self.tape.root:
            return Recorder.begin(self, spec, args, kwargs, stack)
        if context.is_standing_back():
            return None
        if spec.name != "backward" or self.reporter.has_freed_its_graph:
            self.start_new_tape_if_due()
        if spec.name in ("backward", "grad"):
            self._before_backward(args[0] if args else kwargs, is_training=spec.name == "backward")
        op = Recorder.begin(self, spec, args, kwargs, stack)
        if op is not None and spec.role == "read" and spec.name != "backward":
            self.note_read(op)
        if op is not None and op.targets:
            self._has_written = True
            Job.current.loop.step.gradients = None  # a write through `.data` moves no version
        return op

    def before_call(self, module: nn.Module) -> None:
        with faults.contained("start recording"), compat.no_torch_function():
            if self._is_step_over(module):
                self.start_new_tape()
            self._calls += 1
            inspect_if_due(self)
            self._forget_state(module)
            if ranks.has_peers():
                self.reporter.check.syncs_gradients &= ranks.syncs_gradients(module)

    def after_call(self, result: Any) -> Any:
        return result

    def start_new_tape_if_due(self) -> None:
        if self.scope is self.tape.root and (self._is_step_over(None) or self._is_too_long()):
            self.start_new_tape()

    def pause(self) -> None:
        self.report_skipped_losses()  # while it is still their step, with their weights
        if self.scope.parent is None and compat.is_top_mode(self):
            self._paused_over = compat.function_mode_count() - 1
            compat.pop_mode()

    def resume(self, *, has_updated: bool = False) -> None:
        self._has_updated |= has_updated
        if self._paused_over == compat.function_mode_count():
            if not (self._paused_over and compat.has_mode(self)):
                compat.push_mode(self)
            self._paused_over = None

    def note_read(self, read: Op) -> None:
        """Note that the code is about to take a value out to Python, outside every module."""
        self._reads.append(read)

    def report_skipped_losses(self) -> None:
        """Report each non-finite loss that the code has tested and passed over. The job goes on, so none raises."""
        reads, self._reads = self._reads, []
        if not reads or self.tape.broken or not self.tape.readable:
            return
        with faults.contained("judge a skipped loss"), compat.no_torch_function():
            losses = skipped_losses.tested_losses(self.values.tracker, reads)
            for loss in (
                skipped_losses.left_out(self.tape, losses, self._roots) if losses and self.is_training() else ()
            ):
                blame = judge(self.tape, [loss], "the program skipped a step whose loss", None)
                if blame is not None and (blame := self.explain_skipped(blame)) is not None:
                    # It fails under a check of its own, since the tape may hold the next step too.
                    check = dataclasses.replace(self.reporter.check, is_abandoned=True, explained=frozenset())
                    publish.report_nonfinite(check, blame, may_raise=False)

    def explain_skipped(self, blame: Blame) -> Blame | None:
        """The blame to report for a skipped loss, or None if its origin has had a report."""
        return None if id(blame.red) in self.reporter.check.explained else blame

    def _before_backward(self, roots: Any, *, is_training: bool) -> None:
        self._roots += filter(None, (self.values.known(found.tensor) for found in find_tensors(roots)))
        if is_training:
            self._trains_in_eval_mode = self._is_in_eval_mode()
        self.report_skipped_losses()

    def _is_in_eval_mode(self) -> bool:
        modes = [model.training for model in self.tape.models() if tree_of(model).has_weights]
        return bool(modes) and not any(modes)

    def is_training(self) -> bool:
        """False in an evaluation that only lacks its `no_grad`."""
        return self._trains_in_eval_mode or not self._is_in_eval_mode()

    def start_new_tape(self) -> None:
        """End this tape and begin the next."""
        self.report_skipped_losses()
        with compat.no_torch_function():
            self.values.tracker.settle()
            carried = self._live_faults()
        with ensuring(lambda: self._change_tapes(carried)):
            pass  # so that an interrupt can't leave it between two tapes

    def _change_tapes(self, carried: Carried) -> None:
        self.close_tape()
        self.open_tape()
        self.values.carried = carried

    def _open(self, reporter: Reporter, invocation: Invocation) -> Tape:
        self.reporter = reporter
        self._calls = 0
        self._has_updated = False
        self._reads = []
        self._roots = []
        tape = open_recording(self, invocation, reporter.check.options, reporter)
        self.values.is_lazy_with_parameters = False  # or this tape would keep a deleted model's memory
        return tape

    def _is_too_long(self) -> bool:
        """Whether the tape must end. It may run on while an exception that it explains is on its way out."""
        length = len(self.tape.ops)
        return length > self.longest and (sys.exception() is None or length > 2 * self.longest)

    def _live_faults(self) -> Carried:
        """Each faulty tensor that is still alive."""
        found = {key: entry for key, entry in self.values.carried.items() if entry[0].ref() is not None}
        for key, value in self.values.by_id.items():
            if value.earlier is not None and not value.is_stale:
                continue
            found.pop(key, None)
            if value.taint is None or not value.faults or value.is_stale or value.ref() is None:
                continue
            origin = value.faults[0]
            if origin.earlier is not None:
                found[key] = (value, *origin.earlier)
            elif origin.op != OUTSIDE and self.tape.is_screened and not isinstance(value.ref(), nn.Parameter):
                found[key] = (value, self.tape, value)
                self.tape.is_cited = True
        entries = list(found.items())
        del entries[_MAX_CARRIED // 2 : -_MAX_CARRIED // 2]
        return dict(entries)

    def _forget_state(self, module: nn.Module) -> None:
        """Let a model's weights and buffers enter the graph as what they are, whatever ops made or changed them."""
        tree = tree_of(module)
        if tree in self._met and not self._has_written:
            return
        self._met[tree] = None
        self._has_written = False
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            value = self.values.known(tensor)
            if value is not None and (value.op != OUTSIDE or value.is_stale) and not compat.gradient_slot(tensor):
                del self.values.by_id[id(tensor)]
            self.values.carried.pop(id(tensor), None)


class FunctionRecorder(StepRecorder):
    """A checked function stays on one tape, unless it goes on to another training step or yields a value."""

    longest = 250_000
    _carried: Carried | None = None  # while a generator is between two tapes

    def __init__(self, check: Check, invocation: Invocation) -> None:
        super().__init__()
        self._invocation = invocation
        self._open(Reporter(check), invocation)

    def open_tape(self) -> None:
        before = self.reporter.check
        check = Check.begin(before.model, before.number, before.model.schedule.plan_trace(before.plan.reason))
        check.saved_inputs = before.saved_inputs
        self._open(Reporter(check), self._invocation)

    def _is_step_over(self, module: nn.Module | None) -> bool:
        is_long = self.reporter.has_freed_its_graph and len(self.tape.ops) > _LONG
        return is_long or (module is not None and self._has_updated)

    def set_aside(self) -> None:
        """End a generator's tape at a value that it hands out."""
        with compat.no_torch_function():
            self.values.tracker.settle()
            self._carried = self._live_faults()
        self.close_tape()

    def take_up(self) -> None:
        """Begin a generator's next tape, if its last has ended."""
        if self._carried is not None:
            self._change_tapes(self._carried)
            self._carried = None


class BlockRecorder(StepRecorder):
    """A block, or a whole program, has a tape for each backward pass."""

    longest = 20_000

    def _is_step_over(self, module: nn.Module | None) -> bool:
        reporter, check = self.reporter, self.reporter.check
        if module is None:
            return reporter.has_freed_its_graph
        if reporter.has_run_backward or self.tape.broken:
            return True
        if check.presumed_repeat is not None and not check.presumed_repeat.has_spoiled_weights():
            return True  # the job has gone back to a checkpoint
        if (check.failed or check.presumed_repeat) and tree_of(module) in self.tape.trees:
            return True
        return self._calls >= _MANY_CALLS and len(self.tape.ops) > _LONG
