"""A whole program under `fxdebug run`, or a test under pytest: `set_debug`, and all that lies between the calls."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.device import failed_kernel
from fxdebug.blame.exception import causes, is_failure, is_out_of_memory, was_raised_by_hand
from fxdebug.blame.harmless_metrics import metric_slots
from fxdebug.blame.output import bad_results, judge, read_results
from fxdebug.calls.errors import is_reported
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.recording import blame_for, handlers
from fxdebug.capture import context, specs
from fxdebug.capture.backlog import Entry
from fxdebug.capture.context import thread
from fxdebug.capture.modules import tree_of
from fxdebug.capture.recorder import Recorder, SeparateCall
from fxdebug.capture.stacks import unflatten
from fxdebug.capture.tape import Op, Taint, Value
from fxdebug.checking import skipped_losses
from fxdebug.checking.call_inputs import note_inputs
from fxdebug.guard import replay
from fxdebug.guard.doubtful_results import doubtful_results
from fxdebug.guard.replay_check import ReplayCheck
from fxdebug.job.check import Check
from fxdebug.job.job import DebugMode, Job
from fxdebug.job.model import CheckedModel
from fxdebug.job.observer import ReturnedCall
from fxdebug.job.schedule import Way
from fxdebug.program.bad_outputs import BadOutput, Verdict, bad_output
from fxdebug.program.compiled import checking_compiled_functions
from fxdebug.program.folded_calls import FoldedCall, unfold, unfold_behind
from fxdebug.program.lagging import LaggingRecorder
from fxdebug.program.last_exception import blame_last_read, involves_tensors
from fxdebug.program.step_reporter import StepReporter
from fxdebug.program.unread_call import unread
from fxdebug.reporting import publish, unsaved_errors
from fxdebug.reporting.reporter import Reporter, report_exception
from fxdebug.safety import faults
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.schema.wording import OF_VALUES
from fxdebug.tensors.containers import outputs_of


@switch
def checking_the_program() -> Steps[None]:
    """Check the block as a program, with the options of the `set_debug` that is on."""
    if Job.current.debug_mode is None or thread.recorder is not None:
        yield
        return
    recorder = ProgramRecorder(Job.current.debug_mode)
    options = Job.current.debug_mode.options
    with ensuring(recorder.close_tape):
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
        self._bad_outputs: list[BadOutput] = []

    def take_call(self, check: Check, invocation: Invocation, run_checked: Callable[[], Any]) -> Any:
        """Record an outermost call. `run_checked` makes it under `check`, as it would be without a program."""
        if Job.current.debug_mode is not self._debug_mode and not self._follow_set_debug():
            return run_checked()
        is_ours = check.incidents is self._model.incidents
        is_inline = is_ours and not check.plan.is_guarded
        check.is_folded = is_ours and not is_inline
        if check.is_folded and not self._bad_outputs and (entry := self._entry_for(check, invocation)) is not None:
            return self._put_off_call(entry, invocation, run_checked)
        if is_inline and invocation.module is not None and self._can_lag_through(check, invocation.module):
            self._count_call(check, invocation.module)
        else:
            self._prepare_call(check, invocation.module)
            self._begin_call(invocation)
        to_raise = None
        try:
            self.is_between_calls = False
            result = self._run_inline(check, invocation) if is_inline else self._run_folded(invocation, run_checked)
            self.is_between_calls = True
            with faults.contained("judge this call's output"), compat.no_torch_function():
                if not self._stays_behind():
                    to_raise = self._judge_call(check, result, is_inline)
        except Exception as error:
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
        if self._bad_outputs and not self.reporter.has_run_backward:
            self._judge_outputs(is_last_word=len(self.tape.ops) <= self.longest)
        super().start_new_tape()

    def note_read(self, read: Op) -> None:
        """Replay a guarded call whose NaN loss is being tested now, before the loop changes what that call reads."""
        super().note_read(read)
        self._judge_unread_call()
        tested = skipped_losses.tested_losses(self.values.tracker, [read]) if self._bad_outputs else []
        losses = [value for value in tested if not value.shape]
        if not losses or not self.is_training():
            return
        self.reporter.check.is_abandoned = True
        if all(output.leaves_nothing_to_train_on for output in self._bad_outputs):
            unfold_behind(self, self.reporter.folded, losses)

    def explain_skipped(self, blame: Blame) -> Blame | None:
        folded = self.reporter.folded_behind(blame.red)
        if folded is not None and folded.check.failed and not folded.check.is_folded:
            return None  # it has judged its own output
        blame = self.reporter.explained(blame)
        self._drop_outputs_from(blame.red)
        return super().explain_skipped(blame)

    def open_tape(self) -> None:
        number = 1
        if hasattr(self, "reporter"):
            number = self.reporter.check.number
            if self.reporter.has_run_backward and not self._calls:  # a program without modules counts its passes
                number += 1
        check = Check.begin(self._model, number, self._model.schedule.plan_trace("no replay repeats a whole program"))
        self._bad_outputs = []
        tape = self._open(StepReporter(check, self), Invocation(lambda: None, None, (), {}, []))
        tape.is_block = tape.is_of_a_program = True
        wants_every_op = check.options.mode == "trace" or check.options.save_tensors or check.options.verbose
        self._begin_tape(may_lag=not (wants_every_op or check.presumed_repeat))

    def close_tape(self) -> None:
        self.backlog = None
        if hasattr(self, "reporter"):
            self.reporter.unread = None
            for folded in self.reporter.folded.values():
                folded.let_go()
        super().close_tape()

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

    def _prepare_call(self, check: Check, model: nn.Module | None) -> None:
        """Make the tape ready for a call."""
        self.catch_up()
        self._judge_unread_call()
        if self._bad_outputs:
            with faults.contained("judge this call's output"):
                self._judge_outputs(is_last_word=False)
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

    def _begin_call(self, invocation: Invocation) -> None:
        self.resume()
        if invocation.module is not None:
            note_inputs(self.reporter.check, invocation.module, invocation.args, invocation.kwargs)

    def _put_off_call(self, entry: Entry, invocation: Invocation, run_checked: Callable[[], Any]) -> Any:
        """Make a guarded call, and record it only if it raises, if its output is in doubt, or if that is large."""
        check, model = entry.what.check, entry.what.model()
        self._count_call(check, model)
        note_inputs(self.reporter.check, model, invocation.args, invocation.kwargs)
        to_raise = None
        try:
            result = context.call_unrecorded(run_checked)
            with faults.contained("judge this call's output"), compat.no_torch_function():
                if not self._end_entry(entry, result):
                    self.catch_up()
                    entry.result, entry.end_node = result, compat.next_sequence_nr()
                    if self._record_call(entry) is not None:
                        to_raise = self._judge_call(check, result, is_inline=False)
        except Exception as error:
            self._prepare_call(check, model)
            self._report_call(check, error)
            raise
        finally:
            check.guarded_call = None
        if to_raise is not None:
            raise to_raise
        return result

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
            blame = replay.explain_exception(check.guarded_call.start, error, self)
            self.reporter.take_exception(blame, error)

    def _judge_call(self, check: Check, result: Any, is_inline: bool) -> BaseException | None:
        """Screen the call's output. Returns what to raise."""
        reporter, tensors, folded = self.reporter, outputs_of(result), None
        if not is_inline and self.tape.ops:
            folded = reporter.folded[self.tape.ops[-1]] = FoldedCall(check, self.tape.ops[-1])
            if not check.is_folded:  # it has judged its own output
                if check.options.on_nonfinite != "warn" and any(tensor.requires_grad for tensor in tensors):
                    reporter.separate_check = reporter.separate_check or check
                return None
        metrics, call = metric_slots(tensors, check.model), check.guarded_call
        if folded is not None and call is not None:
            reporter.unread = unread(self, folded, call, metrics)
            if reporter.unread is not None:
                folded.keep(call)
                return None
        results = read_results(self, tensors)
        if folded is not None and call is not None:
            call.start.wait()
            folded.keep(call)
        judged = [value for slot, value in enumerate(results) if slot not in metrics]
        if not any(value.taint for value in judged):
            return None
        output = self._bad_output(results, tensors, folded if call is not None else None)
        check.model.schedule.note_output(judged, are_meant=output is None)
        if output is None:
            return None
        if self._model.options.on_nonfinite == "raise" or reporter.check.presumed_repeat:
            return self._report(output, result)
        self._bad_outputs.append(output)
        return None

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
        self.reporter.unread = None
        if any(value.taint for value in waiting.results):
            with faults.contained("judge this call's output"), compat.no_torch_function():
                output = bad_output(self.tape, waiting.results, waiting.end)
                waiting.folded.check.model.schedule.note_output(waiting.results, are_meant=output is None)
                if output is not None and not self.reporter.has_run_backward:
                    waiting.folded.keep(waiting.call)
                    self._bad_outputs.append(output)

    def _bad_output(self, results: list[Value], tensors: list[Tensor], folded: FoldedCall | None) -> BadOutput | None:
        """The output, if it may be a failure. A folded call with +inf is replayed at once, to see if that is a mask."""
        if folded is not None:
            found = {slot: value.taint.bounds for slot, value in enumerate(results) if isinstance(value.taint, Taint)}
            model = folded.check.model
            folded.doubtful = [one for one in doubtful_results(tensors, found, model) if one not in model.guard.meant]
            if not folded.doubtful:
                return None
            if any(one.flag == "inf" for one in folded.doubtful) and self._are_meant(results, folded):
                return None
        return bad_output(self.tape, results, len(self.tape.ops))

    def _are_meant(self, results: Sequence[Value], folded: FoldedCall | None) -> bool:
        """Whether the replay of the node that gave these results finds no failure in them."""
        if (
            folded is None
            or self.reporter.check.presumed_repeat
            or self.reporter.check.failed
            or not unfold(self, folded)
        ):
            return False
        if bad_results(self.tape, results):
            return False
        folded.check.model.schedule.trace_for_a_while("its output has held a harmless NaN or inf")
        if not folded.check.plan.is_automatic:
            folded.check.model.guard.meant.update(folded.doubtful)
        return True

    def _drop_outputs_from(self, origin: Op | Value | None) -> None:
        """Forget the bad outputs with this origin, which another report explains."""
        self._bad_outputs = [o for o in self._bad_outputs if not any(origin in v.faults for v in o.bad)]

    def _judge_the_rest(self) -> None:
        """Judge the open outputs and the skipped losses, since nothing more will be recorded."""
        if self.tape.readable:
            self._judge_unread_call()
            self._judge_outputs(is_last_word=True)
            self.report_skipped_losses()

    def _judge_outputs(self, *, is_last_word: bool) -> None:
        """Report the bad outputs that count by now, and keep those that the caller may yet mask."""
        outputs, self._bad_outputs = self._bad_outputs, []
        with compat.no_torch_function():
            self.values.tracker.settle()
            if self.reporter.has_run_backward:  # the loss has had the last word
                return
            for output in outputs:
                verdict = output.verdict(is_last_word=is_last_word)
                if verdict is Verdict.OPEN:
                    self._bad_outputs.append(output)
                elif verdict is Verdict.COUNTS:
                    self._report(output, None)

    def _report(self, output: BadOutput, result: Any) -> BaseException | None:
        if self._are_meant(output.results, self.reporter.folded_behind(output.bad[0])):
            return None
        blame = judge(self.tape, output.bad, "the model's output", None)
        return None if blame is None else self.reporter.take_nonfinite(blame, result)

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
            self._drop_outputs_from(origin)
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
