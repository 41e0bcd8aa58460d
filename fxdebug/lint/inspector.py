"""The observer that looks for mistakes. It inspects a few steps now and then, and only counts the others."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxdebug import compat
from fxdebug.capture.modules import tree_of
from fxdebug.job.check import Check
from fxdebug.job.history import Log, Row
from fxdebug.job.incidents import Incident
from fxdebug.job.job import Job, latest_step
from fxdebug.job.model import CheckedModel
from fxdebug.job.observer import Backward, Load, Observer, ReturnedCall, Update
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.lint import cases
from fxdebug.lint.cases import Scene, Training
from fxdebug.lint.findings import Finding
from fxdebug.lint.inspection import STEP_RULES, Inspection, StepRule
from fxdebug.lint.job_facts import JobFacts
from fxdebug.lint.lint_lines import LintLines
from fxdebug.lint.rules.loaders import Loaders
from fxdebug.lint.rules.loading import Loads
from fxdebug.lint.rules.modes import Modes
from fxdebug.lint.symptoms import VANISHED, Progress
from fxdebug.lint.weights import WatchedWeights
from fxdebug.safety.weak import WeakTable

FIRST_STEPS = 10  # of a model, which are inspected
_LATER_STEPS = 3  # of each later inspection
_LEAST_STEPS = 2  # from which every rule can tell
_FIRST_GAP = 32  # backward passes
_LONGEST_GAP = 4096
MAX_MODELS = 64  # whose first steps are inspected. A job may make a new one in each step.
_MAX_OPEN = 16  # trainings


class Inspector(Observer):
    _inspection: Inspection | None = None
    _passes = 0
    _due = 0  # the pass after which the next inspection begins
    _gap = _FIRST_GAP
    _has_had_a_second = True  # inspection, since the latest new model
    _models = 0
    _since_update = 0  # passes

    def __init__(self) -> None:
        self._job = JobFacts()
        self._weights = WatchedWeights()
        self._lines = LintLines()
        self._modes = Modes()
        self._loads = Loads()
        self._loaders = Loaders(self._job)
        self._rules: Sequence[StepRule] = (*STEP_RULES, self._modes.trained_in_eval, self._loaders.same_draws)
        self._trainings: WeakTable[TrackedOptimiser, Training] = WeakTable()
        self._open: dict[TrackedOptimiser, Training] = {}  # those with cases, which outlive their optimisers
        self._signs: set[str] = set()  # that have had an inspection of their own since the latest regular one
        self._unstepped = Training(self._job, 0)  # the passes since the latest update

    def call_begins(self, model: CheckedModel, module: nn.Module | None, args: Sequence[Any]) -> None:
        if not (model.options.lint or Job.current.seeks_mistakes):
            return
        if self._loads.doubtful and module is not None:
            self._report_now(self._loads.used_by(model, module))
        mode = self._modes.of(model if module is None else module)
        if mode.dropout is not None:
            self._report_now(mode.judge_dropout(args))
        if torch.is_grad_enabled():
            if mode.is_new:
                mode.is_new = False
                self._meet(module)
            if module is not None and mode.note_call(module, args, self._passes):
                self._inspect_for("a model has left train mode")
        elif module is not None and self._modes.is_on_trial(mode, module, args):
            model.schedule.trace_next_call("it may be an evaluation in train mode")
        Job.current.op_listener = None
        if self._inspection is not None and self._inspection.takes_call():
            Job.current.op_listener = self._inspection.note_op
            model.schedule.trace_next_call("its step is inspected for mistakes")

    def call_ended(self, call: ReturnedCall) -> None:
        if call.model is not None and (call.check.options.lint or Job.current.seeks_mistakes):
            self._modes.after_call(call)

    def backward_begins(self) -> None:
        if self._inspection is not None:
            with compat.unobserved():
                self._inspection.before_pass()

    def backward_ended(self, backward: Backward) -> None:
        check = _check_of(backward)
        if not (check.options.lint or Job.current.seeks_mistakes):
            return
        if check.failed:  # and its device may be beyond reading
            if self._inspection is not None:
                self._inspection.skip_step()
            return
        if self._modes.trials:
            self._report_now(self._modes.judge_trials())
        if self._since_update or not self._passes:
            self._unstepped.log.add(Row(self._passes + 1, {"loss": latest_step().latest_loss()}), {})
        self._since_update += 1
        self._passes += 1
        inspection = self._inspection
        if inspection is None:
            if self._passes >= self._due:
                self._when_due()
        elif inspection.thread != threading.get_ident():  # several threads train, so no step can be told apart
            self._inspection = Job.current.op_listener = None
        else:
            with compat.unobserved():
                inspection.add_pass(self._passes - 1, self._since_update, check, backward)
                for finding in inspection.passes[-1].findings:
                    if finding.times == 1:
                        cases.tell_lint(finding, check, self._lines)
                if inspection.lacks_a_step:
                    self._end_step(inspection, None, self._unstepped)
            self._end_if_over(inspection)

    def update_ended(self, update: Update) -> None:
        if not self._passes:
            return
        if self._unstepped.log.rows:
            self._unstepped = Training(self._job, self._passes)
        self._since_update = 0
        training = self._trainings.get(update.tracked)
        if training is None and self._inspection is not None:
            training = self._trainings[update.tracked] = Training(self._job, self._passes - 1)
        if training is not None and update.tracked.is_ignored:  # it holds none of the weights that are trained
            training.log.add(Row(update.tracked.steps + 1, {"loss": update.step.latest_loss()}), {})
        inspection = self._inspection
        if inspection is None:
            if sign := _sign_in(update, training):
                self._inspect_for(sign)
        elif training is not None and inspection.thread == threading.get_ident():
            if update.is_skipped or update.follows_a_failure:
                inspection.skip_step()
            else:
                _sign_in(update, training)  # which keeps the numbers that later steps are held against
                self._end_step(inspection, update, training)
                self._keep_if_open(update.tracked, training)
                self._shorten_if_dear(inspection)
            self._end_if_over(inspection)

    def batch_loaded(self, loader: Any, batch: Any) -> None:
        is_wanted = Job.current.seeks_mistakes or self._models > 0  # the second with `lint=True`
        if is_wanted and self._loaders.take_in(loader, batch):
            self._inspect_for("a loader's workers are alike")

    def state_loaded(self, load: Load) -> None:
        self._job.has_loaded = True
        self._modes.of(load.module).is_loaded = True
        self._loads.take_in(load)

    def eval_called(self, model: nn.Module) -> None:
        self._modes.note_eval(model)

    def job_ended(self, reported: Sequence[Incident]) -> None:
        self._report_now(self._modes.judge_trials())
        for mode in self._modes.with_dropout:
            self._report_now(mode.judge_dropout(()))
        inspection, self._inspection = self._inspection, None
        Job.current.op_listener = None
        if latest_step().has_raised:  # that is why it has ended, and its device may be beyond reading
            return
        with compat.unobserved():
            if inspection is not None and inspection.passes and self._since_update:
                self._end_step(inspection, None, self._unstepped)
            self._judge(is_over=True)

    def _meet(self, module: nn.Module | None) -> None:
        """Inspect the first steps of a model or a function."""
        if (module is None or tree_of(module).has_weights) and self._models < MAX_MODELS:
            self._models += 1
            self._gap = _FIRST_GAP
            self._has_had_a_second = False
            self._begin_regular(FIRST_STEPS)

    def _when_due(self) -> None:
        """The second inspection comes soon after the first, and is only to tell a suspect from a start-up."""
        if self._has_had_a_second or self._open or self._unstepped.cases:
            self._begin_regular(_LATER_STEPS)
        else:
            self._schedule_the_next()
        self._has_had_a_second = True

    def _begin_regular(self, steps: int) -> None:
        self._schedule_the_next()
        self._signs.clear()
        self._modes.allow_new_trials()
        if self._inspection is None:
            self._inspection = Inspection(steps, self._weights)
        else:
            self._inspection.prolong(steps)

    def _schedule_the_next(self) -> None:
        self._due = self._passes + self._gap
        self._gap = min(4 * self._gap, _LONGEST_GAP)

    def _inspect_for(self, sign: str) -> None:
        """Begin an inspection out of turn. A sign that healthy jobs may show at each step gets only a few."""
        if self._inspection is None and sign not in self._signs:
            self._signs.add(sign)
            self._inspection = Inspection(_LATER_STEPS, self._weights)

    def _shorten_if_dear(self, inspection: Inspection) -> None:
        """Long steps cost much to inspect. If two show nothing, the second inspection takes the place of the others."""
        if inspection.has_long_steps and inspection.steps_done == _LEAST_STEPS and not self._open:
            inspection.shorten(_LEAST_STEPS)
            self._has_had_a_second = True

    def _end_if_over(self, inspection: Inspection) -> None:
        if inspection.is_over:
            self._inspection = Job.current.op_listener = None
            with compat.unobserved():
                self._judge(is_over=False)

    def _end_step(self, inspection: Inspection, update: Update | None, training: Training) -> None:
        if (found := inspection.end_step(update, training, self._rules)) is not None:
            training.add_step(found, self._lines)

    def _keep_if_open(self, tracked: TrackedOptimiser, training: Training) -> None:
        self._open.pop(tracked, None)
        if training.cases:
            self._open[tracked] = training
        if len(self._open) > _MAX_OPEN:
            del self._open[next(iter(self._open))]

    def _judge(self, *, is_over: bool) -> None:
        for tracked, training in list(self._open.items()):
            is_gone = tracked.ref() is None
            training.judge(tracked, self._weights, is_over=is_over or is_gone)
            if is_gone:
                del self._open[tracked]
        self._unstepped.judge(None, self._weights, is_over=is_over)

    def _report_now(self, found: tuple[Finding, Scene] | None) -> None:
        """Report a mistake that is proved as soon as it is seen."""
        if found is not None:
            finding, scene = found
            tracked = Job.current.loop.optimiser
            log = Log() if tracked is None else tracked.log
            cases.tell_lint(finding, scene.check, self._lines)
            cases.report([finding], scene, tracked, log, Progress(log.rows.entries()))


def _check_of(backward: Backward) -> Check:
    """The check that a pass's findings are reported under: one with `lint=True`, or else the nearest to the loss."""
    for call in backward.calls:
        if call.check.options.lint:
            return call.check
    return backward.calls[0].check


def _sign_in(update: Update, training: Training | None) -> str:
    """What calls for an inspection, of the numbers that every step is measured by. Empty if nothing does."""
    if training is None:
        return "a new optimiser"
    if update.norms is None:
        return ""
    fed = len(update.norms.grad_norms) - update.norms.grad_norms.count(0)
    if fed < training.fewest_fed:
        training.fewest_fed = fed
        return "fewer weights get a gradient"
    rate = update.series.get("lr", 0.0)
    if rate > training.peak_rate:
        training.peak_rate = rate
    return "the rate has vanished" if rate < VANISHED * training.peak_rate else ""
