"""`watch`: a whole block, with model, loss and backward, in one graph."""

import contextlib
import sys
from types import FrameType
from typing import Any

from torch import nn

from fxdebug import compat
from fxdebug.blame.harmless_metrics import metrics_on_tape
from fxdebug.blame.output import bad_results, judge
from fxdebug.calls import options as settings
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import context, stacks
from fxdebug.capture.recorder import SCOPE_CODE
from fxdebug.capture.tape import Value
from fxdebug.checking import call_start, patches
from fxdebug.checking.step_recorders import BlockRecorder
from fxdebug.job.check import Check
from fxdebug.job.model import CheckedModel
from fxdebug.reporting.reporter import Reporter, report_exception
from fxdebug.safety import faults, tracebacks
from fxdebug.safety.interrupts import Steps, Switch, ensuring
from fxdebug.schema import ops
from fxdebug.tensors.containers import outputs_of


class watch(Switch[None]):
    """Check everything that runs in a `with` block on this thread. Takes the options of `checked`."""

    def __init__(self, **options: Any) -> None:
        parsed = settings.parse(options)
        if parsed.mode == "guard":
            raise ValueError("watch can't use mode=\"guard\": a block can't be replayed; use checked on a function")
        self._model = CheckedModel(parsed, "watch")
        super().__init__(self._check_block)

    def _check_block(self) -> Steps[None]:
        if not call_start.is_outermost():
            yield
            return
        patches.hold_for_good()  # the backward may come after the block
        # Frame 1 is `__enter__`, so frame 2 has entered the block.
        recorder = _WatchRecorder(self, self._model, _holder(sys._getframe(2)))
        with context.suspended(), ensuring(recorder.close_tape):  # a program's recorder stands back
            recorder.open_tape()
            with context.recording(recorder, self._model.options.out_dir):
                error = yield
            if error is not None:
                report_exception(recorder, error)
                recorder.report_skipped_losses()
                tracebacks.drop_own_frames(error)
                return
            to_raise = recorder.judge_loose_ends() or recorder.take_error()
            recorder.report_skipped_losses()
        if to_raise is not None:
            raise to_raise


def _holder(frame: FrameType) -> FrameType:
    """The frame whose code is the block, past an `ExitStack` or a context manager of the user's around `watch`."""
    while (caller := frame.f_back) is not None:
        is_wrapping = caller.f_code.co_filename == contextlib.__file__ and caller.f_code.co_name == "__enter__"
        if not (is_wrapping or frame.f_code.co_filename == contextlib.__file__):
            break
        frame = caller
    return frame


class _WatchRecorder(BlockRecorder):
    _postponed: BaseException | None = None  # from the end of a tape, to be raised at the next module call
    _first_judged: int | None = 0  # None after a backward pass, until a module is called: those ops are the update's

    def __init__(self, block: watch, model: CheckedModel, frame: FrameType) -> None:
        super().__init__()
        self._block = block  # nothing else may hold one that was entered by hand, and it ends when it is freed
        self._model = model
        self._frame = frame

    def before_call(self, module: nn.Module) -> None:
        super().before_call(module)
        if self._first_judged is None:
            self._first_judged = len(self.tape.ops)
        if (error := self.take_error()) is not None:
            raise error

    def after_call(self, result: Any) -> Any:
        self._returned.append(list(filter(None, map(self.values.known, outputs_of(result)))))
        return result

    def start_new_tape(self) -> None:
        """Judge the results that are gone, and begin a new tape. One that is still alive may yet be masked."""
        error = self.judge_loose_ends(has_more_to_come=not self.reporter.has_run_backward)
        self._postponed = self._postponed or error
        is_in_an_update = self.reporter.has_run_backward or self._first_judged is None
        self._first_judged = None if is_in_an_update else 0
        super().start_new_tape()

    def judge_loose_ends(self, has_more_to_come: bool = False) -> BaseException | None:
        """Judge the results that nothing went on to use, if no backward has named a loss. Returns what to raise."""
        if self.reporter.has_run_backward or self._first_judged is None:
            return None
        with faults.contained("judge this block's results"), compat.no_torch_function():
            self.values.tracker.settle()
            ends = self._loose_ends(self._first_judged)
            for value in ends:
                self.values.tracker.resolve(value)
            if has_more_to_come and len(self.tape.ops) > self.longest:  # it was cut in the middle of something
                ends = [value for value in ends if value.ref() is None]
            if (blame := judge(self.tape, bad_results(self.tape, ends), "a result", None)) is not None:
                return self.reporter.take_nonfinite(blame, None)
        return None

    def take_error(self) -> BaseException | None:
        error, self._postponed = self._postponed, None
        return error

    def close_tape(self) -> None:
        if hasattr(self, "reporter"):
            self.reporter.check.name_inputs = None  # it holds this recorder, and so the tape
        super().close_tape()

    def open_tape(self) -> None:
        is_a_new_step = not hasattr(self, "tape") or self._calls or self.reporter.has_run_backward
        number = self._model.count_call() if is_a_new_step else self.reporter.check.number
        check = Check.begin(self._model, number, self._model.schedule.plan_trace("a block can't be replayed"))
        check.name_inputs = self._name_inputs
        if check.options.verbose and is_a_new_step:
            call_start.print_plan(check)
        self._returned: list[list[Value]] = []  # each call's results
        # A block is a call of nothing, made by the line on which it now stands.
        invocation = Invocation(lambda: None, None, (), {}, stacks.nearest_user_frame(self._frame))
        tape = self._open(Reporter(check), invocation)
        tape.outer_frames = len(stacks.walk(self._frame.f_back, SCOPE_CODE))
        tape.is_block = True

    def _loose_ends(self, first: int) -> list[Value]:
        tape = self.tape
        uses = (op for op in tape.ops if op.spec.name in ops.TO_NUMPY or any(v.is_floating for v in op.outputs))
        used = {value for op in uses for value in op.inputs}
        made = [v for op in tape.ops[first:] if op.scope is tape.root and op.inputs for v in op.outputs]
        returned = [value for results in self._returned for value in results]
        results = made + returned if tape.is_screened else returned
        ends = [v for v in results if v not in used and not v.is_stale]
        return [v for v in self._without_metrics(ends) if v.taint and (v.faults or v.requires_grad)]

    def _without_metrics(self, ends: list[Value]) -> list[Value]:
        """Leave out the block's own metrics, those of its calls, and what it made of them, such as a running total."""
        of_calls = {value for results in self._returned for value in metrics_on_tape(self.tape, results)}
        harmful = {fault for results in self._returned for v in results if v not in of_calls for fault in v.faults}
        metrics = [*of_calls, *metrics_on_tape(self.tape, ends)]
        harmless = {fault for value in metrics for fault in value.faults} - harmful
        return [v for v in ends if v.requires_grad or not v.faults or not harmless.issuperset(v.faults)]

    def _name_inputs(self) -> None:
        """Make an input of each tensor from outside the block that one of its variables holds."""
        for name, item in stacks.variables_of(self._frame).items():
            value = self.values.known(item)
            if value is not None and value in self.tape.outsiders and not value.is_parameter and not value.owner:
                value.path = (name,)
                self.tape.outsiders.remove(value)
                self.tape.inputs.append(value)
