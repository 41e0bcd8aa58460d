"""`watch`: a whole block, with model, loss and backward, in one graph."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from fxdebug import compat, faults, tracebacks
from fxdebug.blame.output import judge
from fxdebug.capture import context, specs, stacks
from fxdebug.capture.recorder import SCOPE_CODE, Recorder
from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.checking import entry, patches, ranks, trace_mode
from fxdebug.checking import options as settings
from fxdebug.checking.invocation import Invocation
from fxdebug.checking.ledger import Check, Ledger
from fxdebug.checking.recording import close_recording, open_recording
from fxdebug.interrupts import Steps, Switch, ensuring
from fxdebug.tensors.containers import outputs_of

# A block that never ends starts a new tape now and then. The old one lives on for as long as its graph does.
_LONG = 2_000  # ops, after which a tape ends at the next step that it can make out
_MANY_CALLS = 16  # of outermost modules: more than one step without a backward would make
_TOO_LONG = 20_000  # ops, after which it ends wherever the block stands
_PATIENCE = 4  # times as long, while a NaN is alive whose origin a new tape would lose


class watch(Switch[None]):
    """Check everything that runs in a `with` block on this thread. Takes the options of `checked`."""

    def __init__(self, **options: Any) -> None:
        parsed = settings.parse(options)
        if parsed.mode == "guard":
            raise ValueError("watch can't use mode=\"guard\": a block can't be replayed; use checked on a function")
        self._ledger = Ledger(parsed, "watch")
        super().__init__(self._check_block)

    def _check_block(self) -> Steps[None]:
        if not entry.is_outermost():
            yield
            return
        patches.hold_for_good()  # the backward may come after the block
        # Frame 1 is `__enter__`, so frame 2 holds the block.
        recorder = _BlockRecorder(self, self._ledger, sys._getframe(2))
        with ensuring(recorder.close_tape):
            recorder.open_tape()
            with context.recording(recorder, self._ledger.options.out_dir):
                error = yield
            if error is not None:
                trace_mode.report_exception(recorder, error)
                tracebacks.drop_own_frames(error)
                return
            to_raise = recorder.judge_loose_ends() or recorder.take_error()
        if to_raise is not None:
            raise to_raise


class _BlockRecorder(Recorder):
    """Records a block on one tape after another, each a check of its own."""

    _postponed: BaseException | None = None  # from the end of a tape, to be raised at the next module call

    def __init__(self, block: watch, ledger: Ledger, frame: FrameType) -> None:
        self._block = block  # nothing else may hold one that was entered by hand, and it ends when it is freed
        self._ledger = ledger
        self._frame = frame

    def run(self, call: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any) -> Any:
        if self.scope is not self.tape.root:
            return super().run(call, module, args, kwargs)
        self._calls += 1
        if self._reporter.has_run_backward:
            self._maybe_cut(0)
        elif self._calls > _MANY_CALLS:
            self._maybe_cut(_LONG)
        if (error := self.take_error()) is not None:
            raise error
        if ranks.has_peers():
            self._reporter.check.syncs_gradients &= ranks.syncs_gradients(module)
        result = super().run(call, module, args, kwargs)
        self._returned += filter(None, map(self.values.known, outputs_of(result)))
        return result

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: stacks.RawStack) -> Op | None:
        if self.scope is self.tape.root and len(self.tape.ops) > _LONG and spec.name != "backward":
            self._maybe_cut(_LONG if self._reporter.has_run_backward and not self._calls else _TOO_LONG)
        return super().begin(spec, args, kwargs, stack)

    def judge_loose_ends(self) -> BaseException | None:
        """Without a backward there is no loss to judge, so the results that nothing went on to use are."""
        with faults.contained("judge this block's results"):
            self.values.tracker.settle()
            if self._reporter.has_run_backward:
                return None
            if (blame := judge(self.tape, self._loose_ends(), "a result", None)) is not None:
                return self._reporter.take_nonfinite(blame, None)
        return None

    def take_error(self) -> BaseException | None:
        error, self._postponed = self._postponed, None
        return error

    def close_tape(self) -> None:
        if hasattr(self, "tape"):  # an interrupt may come before the first is open
            self._reporter.check.name_inputs = None  # it holds this recorder, and so the tape
            close_recording(self)

    def open_tape(self) -> None:
        check = Check(self._ledger, next(self._ledger.calls[""]), name_inputs=self._name_inputs)
        self._reporter = trace_mode.Reporter(check)
        self._calls, self._waited_until = 0, 0
        self._returned: list[Value] = []
        # A block is a call of nothing, made by the line on which it now stands.
        invocation = Invocation(lambda: None, None, (), {}, stacks.nearest_user_frame(self._frame))
        tape = open_recording(self, invocation, self._ledger.options, self._reporter)
        tape.outer_frames, tape.is_block = len(stacks.walk(self._frame.f_back, SCOPE_CODE)), True

    def _maybe_cut(self, limit: int) -> None:
        length = len(self.tape.ops)
        if length < max(limit, self._waited_until):
            return
        if not self._waited_until and not self._reporter.check.failed and self._has_live_fault():
            self._waited_until = length + _PATIENCE * max(limit, 1) if limit else length + 1
            return
        with compat.no_torch_function():
            error = self.judge_loose_ends()
        with ensuring(self._change_tapes):
            self._postponed = self._postponed or error

    def _change_tapes(self) -> None:
        self.close_tape()
        self.open_tape()

    def _has_live_fault(self) -> bool:
        live = (v for op in self.tape.ops for v in op.outputs if v.faults and not v.is_stale and v.ref() is not None)
        return any(value.faults[0].op != OUTSIDE for value in live)

    def _loose_ends(self) -> list[Value]:
        tape = self.tape
        used = {v for op in tape.ops if any(out.dtype.is_floating_point for out in op.outputs) for v in op.inputs}
        made = [v for op in tape.ops if op.scope is tape.root and op.inputs for v in op.outputs]
        made += self._returned
        return [v for v in made if v.taint and v not in used and (v.faults or v.requires_grad) and not v.is_stale]

    def _name_inputs(self) -> None:
        """The block's variables that hold a tensor from outside it are its inputs."""
        for name, item in list(self._frame.f_locals.items()):
            value = self.values.known(item)
            if value is not None and value in self.tape.outsiders and not value.is_parameter and not value.owner:
                value.path = (name,)
                self.tape.outsiders.remove(value)
                self.tape.inputs.append(value)
