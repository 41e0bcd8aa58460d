"""The observer behind `lint=True`. It hands a job's first steps to the lints."""

from fxdebug import compat
from fxdebug.job.observer import Backward, Observer, Observers, ReturnedCall, Update
from fxdebug.lint.eval_mode import EvalInTraining
from fxdebug.lint.findings import Memories
from fxdebug.lint.first_steps import FirstSteps
from fxdebug.lint.graph_lints import GraphLints
from fxdebug.lint.losses import LossLints
from fxdebug.lint.not_optimised import NotOptimised
from fxdebug.lint.stale_gradients import StaleGradients

LINTS = (LossLints, NotOptimised, StaleGradients, EvalInTraining, GraphLints)


class Linter(Observer):
    def __init__(self) -> None:
        self._memories = Memories()
        self._begin_anew()

    def call_ended(self, call: ReturnedCall) -> None:
        if call.check.options.lint:
            with compat.no_torch_function():
                self._lints.call_ended(call)

    def backward_begins(self) -> None:
        if self.first_steps.has_begun:
            self.first_steps.passes += 1
            with compat.unobserved():
                self._lints.backward_begins()
            self._end_if_over()

    def backward_ended(self, backward: Backward) -> None:
        checks = [call.check for call in backward.calls if call.check.options.lint]
        if checks and self.first_steps.add_backward(checks[0], backward):
            with compat.unobserved():
                self._lints.backward_ended(backward)

    def update_ended(self, update: Update) -> None:
        if self.first_steps.has_begun and not update.is_skipped and self.first_steps.add_update(update.optimiser):
            self._lints.update_ended(update)
            self._end_if_over()

    def _end_if_over(self) -> None:
        if self.first_steps.are_over:
            self.first_steps.end()
            self._begin_anew()

    def _begin_anew(self) -> None:
        """Get ready for a model that the job trains later."""
        self.first_steps = FirstSteps(self._memories)
        self._lints = Observers([lint(self.first_steps) for lint in LINTS])
