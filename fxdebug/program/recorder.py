"""A whole program under `fxdebug run`, or a test under pytest: `set_debug`, and all that lies between the calls."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.device import failed_kernel
from fxdebug.blame.exception import causes, is_failure, is_out_of_memory, was_raised_by_hand
from fxdebug.calls.errors import is_reported
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.recording import blame_for, handlers
from fxdebug.capture import context, specs
from fxdebug.capture.backlog import Begun, Entry
from fxdebug.capture.context import thread
from fxdebug.capture.modules import tree_of
from fxdebug.capture.recorder import Recorder, SeparateCall
from fxdebug.capture.stacks import unflatten
from fxdebug.capture.tape import Op
from fxdebug.capture.values import Carried
from fxdebug.checking import skipped_losses
from fxdebug.checking.call_inputs import note_inputs
from fxdebug.guard import explanations
from fxdebug.guard.replay_check import ReplayCheck
from fxdebug.job.check import Check
from fxdebug.job.job import DebugMode, Job
from fxdebug.job.model import CheckedModel
from fxdebug.job.observer import ReturnedCall
from fxdebug.job.schedule import Way
from fxdebug.program import outputs
from fxdebug.program.compiled import checking_compiled_functions
from fxdebug.program.earlier_passes import EarlierPasses
from fxdebug.program.folded_calls import FoldedCall, unfold_behind
from fxdebug.program.lagging import LaggingRecorder
from fxdebug.program.last_exception import blame_last_read, involves_tensors
from fxdebug.program.step_reporter import StepReporter
from fxdebug.reporting import publish, unsaved_errors
from fxdebug.reporting.reporter import Reporter, report_exception
from fxdebug.safety import faults
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.schema.wording import OF_VALUES


@switch
def checking_the_program() -> Steps[None]:
    """Check the block as a program, with the options of the `set_debug` that is on."""
    if Job.current.debug_mode is None or thread.recorder is not None:
        yield
        return
    recorder = ProgramRecorder(Job.current.debug_mode)
    options = Job.current.debug_mode.options
    with ensuring(recorder.close):
        recorder.open_tape()
        if options.mode == "guard":
            error = yield
        else:
            with checking_compiled_functions(), context.recording(recorder, options.out_dir):
                error = yield
        with faults.contained("judge the end of this program"):
            recorder.end(error if Job.current.debug_mode is not None else None)


class ProgramRecorder(LaggingRecorder):
    """Records each step of a program. A traced call goes onto the step's tape, and any other is folded to a node."""

    reporter: StepReporter
    is_between_calls = True

    def __init__(self, debug_mode: DebugMode) -> None:
        super().__init__()
        self._debug_mode = debug_mode
        self._model = CheckedModel(debug_mode.options, "", debug_mode.incidents)
        self._earlier = EarlierPasses()

    def take_call(self, check: Check, invocation: Invocation, run_checked: Callable[[], Any]) -> Any:
        """Record an outermost call. `run_checked` makes it under `check`, as it would be without a program."""
        if Job.current.debug_mode is not self._debug_mode and not self._follow_set_debug():
            return run_checked()
        is_ours = check.incidents is self._model.incidents
        is_inline = is_ours and not check.plan.is_guarded
        check.is_folded = is_ours and not is_inline
        entry = self._begin_call(check, invocation, is_inline)
        to_raise = None
        try:
            self.is_between_calls = False
            if entry is not None:
                result = context.call_unrecorded(run_checked)
            elif is_inline:
                result = self._run_inline(check, invocation)
            else:
                result = self._run_folded(invocation, run_checked)
            self.is_between_calls = True
            with faults.contained("judge this call's output"), compat.no_torch_function():
                if self._record_unless_healthy(entry, result):
                    to_raise = outputs.judge_call(self, self.reporter, check, result, is_inline)
        except Exception as error:
            if entry is not None:  # its replay needs the tape after all
                self._prepare_call(check, invocation.module)
            self._report_call(check, error)
            raise
        finally:
            self.is_between_calls = True
            check.guarded_call = None
        if to_raise is not None:
            raise to_raise
        return result

    def end(self, error: BaseException | None) -> None:
        """Judge what is left now that the program has returned, or has raised this."""
        self.catch_up()
        if isinstance(error, SystemExit) and error.code not in (0, None):  # as a worker does after its exception
            error = error.__context__
            if error is None:
                self._judge_last_read()
        if error is None or not is_failure(error) or publish.has_report(error):
            self._judge_the_rest()
        else:
            self._report_last_exception(error)
        if error is not None:
            unsaved_errors.save(error)

    def start_new_tape(self) -> None:
        self.catch_up()
        self._judge_unread_call()
        if self.reporter.bad_outputs and not self.reporter.has_run_backward:
            outputs.judge_open(self, self.reporter, is_last_word=len(self.tape.ops) <= self.longest)
        super().start_new_tape()

    def note_read(self, read: Op) -> None:
        """Replay a guarded call whose NaN loss is being tested now, before the loop changes what that call reads."""
        super().note_read(read)
        self._judge_unread_call()
        bad_outputs = self.reporter.bad_outputs
        tested = skipped_losses.tested_losses(self.values.tracker, [read]) if bad_outputs else []
        losses = [value for value in tested if not value.shape]
        if not losses or not self.is_training():
            return
        self.reporter.check.is_abandoned = True
        if all(output.leaves_nothing_to_train_on for output in bad_outputs):
            unfold_behind(self, self.reporter.folded, losses)

    def explain_skipped(self, blame: Blame) -> Blame | None:
        folded = self.reporter.folded_behind(blame.red)
        if folded is not None and folded.check.failed and not folded.check.is_folded:
            return None  # it has judged its own output
        blame = self.reporter.explained(blame)
        self.reporter.drop_outputs_from(blame.red)
        return super().explain_skipped(blame)

    def open_tape(self) -> None:
        number = 1
        if hasattr(self, "reporter"):
            number = self.reporter.check.number
            if self.reporter.has_run_backward and not self._calls:  # a program without modules counts its passes
                number += 1
        check = Check.begin(self._model, number, self._model.schedule.plan_trace("no replay repeats a whole program"))
        tape = self._open(StepReporter(check, self), Invocation(lambda: None, None, (), {}, []))
        tape.is_block = tape.is_of_a_program = True
        wants_every_op = check.options.mode == "trace" or check.options.save_tensors or check.options.verbose
        has_to_end = check.presumed_repeat or self._earlier.keeps_any  # a tape that lags may serve for many steps
        self._begin_tape(may_lag=not (wants_every_op or has_to_end))

    def close_tape(self) -> None:
        self.backlog = None
        if hasattr(self, "reporter") and not self.reporter.is_kept:
            self.reporter.let_go()
        super().close_tape()

    def close(self) -> None:
        self._earlier.let_go()
        self.close_tape()

    def _change_tapes(self, carried: Carried) -> None:
        self._earlier.add(self.reporter, self, carried)
        super()._change_tapes(carried)

    def _follow_set_debug(self) -> bool:
        """Take on the options of the program's own call of `set_debug`. False if that has ended the recording."""
        self._judge_the_rest()
        if Job.current.debug_mode is None or Job.current.debug_mode.options.mode == "guard":
            context.drop_recorder()
            return False
        self._debug_mode = Job.current.debug_mode
        self._model = CheckedModel(Job.current.debug_mode.options, "", Job.current.debug_mode.incidents)
        self.start_new_tape()
        return True

    def _begin_call(self, check: Check, invocation: Invocation, is_inline: bool) -> Begun | None:
        """Get ready for a call. Returns its entry, if it is guarded and can wait in the backlog."""
        model, entry = invocation.module, None
        if check.is_folded and not self.reporter.bad_outputs:
            entry = self._entry_for(check, invocation)
        if model is not None and (entry is not None or (is_inline and self._can_lag_through(check, model))):
            self._count_call(check, model)
        else:
            self._prepare_call(check, model)
            self.resume()
        if model is not None:
            note_inputs(self.reporter.check, model, invocation.args, invocation.kwargs)
        return entry

    def _record_unless_healthy(self, entry: Begun | None, result: Any) -> bool:
        """Leave a call in the backlog if its output is finite and not large. Returns whether it is on the tape."""
        if entry is None:
            self._screen_backlog()
            return self.backlog is None
        if self._end_entry(entry, result):
            return False
        self.catch_up()
        return self._record_call(Entry.ended(entry, result, compat.next_sequence_nr())) is not None

    def _prepare_call(self, check: Check, model: nn.Module | None) -> None:
        """Make the tape ready for a call."""
        self.catch_up()
        self._judge_unread_call()
        if self.reporter.bad_outputs:
            with faults.contained("judge this call's output"):
                outputs.judge_open(self, self.reporter, is_last_word=False)
        if model is None:
            return
        self.before_call(model)
        self._count_call(check, model)
        if check.plan.way is Way.SAMPLED:  # for the history of the ops around it too
            self.tape.is_measured = True
        if check.incidents is self._model.incidents:
            check.saved_inputs = self.reporter.check.saved_inputs

    def _count_call(self, check: Check, model: nn.Module) -> None:
        self.reporter.check.calls[id(model)] = check.number, check.plan
        if tree_of(model).has_weights:
            self.reporter.check.number = check.number

    def _record_call(self, entry: Entry) -> Op | None:
        check, model = entry.what.check, entry.what.model()
        if model is None:
            return None
        self._prepare_call(check, model)
        Recorder.run(self, SeparateCall(_give, entry.result), model, entry.args, entry.kwargs or {})
        if self.tape.broken or not self.tape.ops:
            return None
        op = self.tape.ops[-1]
        op.stack, op.scope.stack = [], unflatten(entry.stack)
        op.first_node, op.end_node = entry.first_node, entry.end_node
        self.reporter.folded[op] = FoldedCall(check, op, entry.what.guarded)
        return op

    def _run_inline(self, check: Check, invocation: Invocation) -> Any:
        if self.backlog is not None:  # its ops wait there, so there is no tape to tell the observers of
            return Recorder.run(self, invocation.call, invocation.module, invocation.args, invocation.kwargs)
        if check.plan.reads_at_once and not self.tape.reads_at_once:
            with faults.contained("start recording"), compat.no_torch_function():
                self.values.tracker.settle()
                self.tape.reads_at_once = True
        self.reporter.check.traced_schedules |= {check.model.schedule}
        replay_check = ReplayCheck(self, check, invocation) if check.plan.checks_replay else None
        model, args, kwargs = invocation.module, invocation.args, invocation.kwargs
        first = len(self.tape.ops)
        excerpt = self._begin_excerpt(check, model, args, kwargs)
        result = Recorder.run(self, invocation.call, model, args, kwargs)
        self._end_call(ReturnedCall(check, model, self.tape, first, excerpt), result)
        if replay_check is not None:
            replay_check.finish(result)
        return result

    def _run_folded(self, invocation: Invocation, run_checked: Callable[[], Any]) -> Any:
        call, args, kwargs = SeparateCall(_run_apart, run_checked), invocation.args, invocation.kwargs
        if invocation.module is not None:
            return Recorder.run(self, call, invocation.module, args, kwargs)
        name = getattr(invocation.call, "__name__", "function")
        return self.run_opaque(specs.Spec(name, name, role="opaque", is_folded=True), call, args, kwargs)

    def _report_call(self, check: Check, error: Exception) -> None:
        if check.guarded_call is None or not is_failure(error) or is_reported(error):
            report_exception(self, error)
            return
        with faults.contained("find the failing node"):
            if check.guarded_call.start.has_returned and self.tape.ops[-1].spec.is_folded:
                del self.tape.ops[-1]  # it is the device's error, which came at our read
            if failed_kernel(causes(error)) is None and not is_out_of_memory(error):
                with compat.no_torch_function():
                    self.values.tracker.settle()
                self.tape.reads_at_once = self.tape.is_measured = True
            blame = explanations.explain_exception(check.guarded_call.start, error, self)
            self.reporter.take_exception(blame, error)

    def _judge_unread_call(self) -> None:
        """Screen the output of a call that was left unread. After a backward pass that costs no wait."""
        if (waiting := self.reporter.unread) is None:
            return
        try:
            with compat.no_torch_function():
                self.values.tracker.settle()
        except RuntimeError as error:
            if failed_kernel(causes(error)) is not None:
                self._report_last_exception(error)
            raise
        outputs.judge_late(self, self.reporter, waiting)

    def _judge_the_rest(self) -> None:
        """Judge the open outputs and the skipped losses, since nothing more will be recorded."""
        if self.tape.readable:
            self._judge_unread_call()
            outputs.judge_open(self, self.reporter, is_last_word=True)
            self.report_skipped_losses()

    def _judge_last_read(self) -> None:
        if (blame := blame_last_read(self)) is not None:
            self.reporter.take_nonfinite(blame, None)

    def _report_last_exception(self, error: BaseException) -> None:
        blame = None
        if self.reporter.unread is not None and isinstance(error, Exception):
            if failed_kernel(causes(error)) is not None:
                blame = self.reporter.blame_unread_call(error)
            elif not is_out_of_memory(error):
                self._judge_unread_call()
        blame = blame or blame_for(self, error)
        if not involves_tensors(blame, error):
            self.tape.ops.remove(blame.red)  # type: ignore[arg-type]
            if was_raised_by_hand(error) or OF_VALUES.search(blame.message):
                self._judge_last_read()
            self._judge_the_rest()
            return
        self.reporter.look_behind(blame)
        origin = blame.facts.get("nonfinite_operand_born_in")
        if origin is not None and self.reporter.folded_behind(origin) is None:  # this report explains that value
            self.reporter.drop_outputs_from(origin)
            self.reporter.check.explained |= {id(origin)}
        if blame.tape.readable:
            self._judge_the_rest()
        handler = handlers[blame.tape]
        assert isinstance(handler, Reporter)
        publish.report_failure(handler.check, blame, error)


def _give(result: Any, /, *args: Any, **kwargs: Any) -> Any:
    return result


def _run_apart(run_checked: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    with context.apart():
        return run_checked()
