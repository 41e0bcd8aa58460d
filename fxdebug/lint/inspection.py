"""An inspection: a few steps in a row, whose calls are traced and whose facts go to the rules."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from fxdebug.capture.tape import Op, Tape
from fxdebug.job.check import Check
from fxdebug.job.observer import Backward, Update
from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.job.used_gradients import UsedGradients, gradient_norms
from fxdebug.lint.cases import Scene, Training
from fxdebug.lint.findings import Finding
from fxdebug.lint.op_notes import OpNotes
from fxdebug.lint.rules import cuts, data, labels, left_out, losses, mixing, ranks, updates, zeros
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.lint.weight_table import scene_of
from fxdebug.lint.weights import WatchedWeights
from fxdebug.safety.weak import WeakTable

PassRule = Callable[[Pass, Backward], Iterable[Finding]]
StepRule = Callable[[InspectedStep, Training], Iterable[Finding]]

# These are asked while a pass's autograd graph is still there.
PASS_RULES: Sequence[PassRule] = (
    losses.wrong_losses,
    labels.shifted_labels,
    left_out.layers_made_in_forward,
)
# Where several findings are proved together, the report is of the first, so a cause stands before what it leads to.
STEP_RULES: Sequence[StepRule] = (
    updates.no_step,
    updates.cleared_gradients,
    updates.thrown_away_gradients,
    updates.stale_gradients,
    cuts.cut_gradients,
    left_out.weights_left_out,
    cuts.all_frozen,
    updates.vanished_rate,
    zeros.equal_pairs,
    zeros.saturated_ops,
    zeros.zero_gradients,
    updates.rounded_updates,
    data.same_batch,
    labels.one_class,
    mixing.mixed_samples,
    ranks.ranks_apart,
)

_TRACED_PASSES = 2  # of one step
_TRACED_CALLS = 32  # before one pass, which may never come
_PASSES_WITHOUT_A_STEP = 16  # count as a step of their own
_MAX_PASSES = 256


class Inspection:
    """Call its methods inside `compat.unobserved`."""

    has_long_steps = False  # of more calls than it traces, as an episode has

    def __init__(self, steps: int, weights: WatchedWeights) -> None:
        self.thread = threading.get_ident()
        self.passes: list[Pass] = []  # of the step under way: the first two and the last two
        self._calls = 0  # since the latest pass
        self.stale = UsedGradients()
        self._weights = weights
        self._notes: WeakTable[Tape, OpNotes] = WeakTable()
        self._steps = steps
        self._steps_of: Counter[Training] = Counter()
        self._is_step_over = False  # a second optimiser may still update from the same passes
        self._passes_in_step = self._passes_in_all = 0

    def takes_call(self) -> bool:
        """Whether to trace the call that begins. One without gradients counts only if the last pass had no weights."""
        lacked_weights = bool(self.passes) and not self.passes[-1].has_weights
        if not (torch.is_grad_enabled() or lacked_weights):
            return False
        self._calls += 1
        return self._calls <= _TRACED_CALLS and self._is_early_in_a_step

    @property
    def _is_early_in_a_step(self) -> bool:
        return self._is_step_over or self._passes_in_step < _TRACED_PASSES

    @property
    def is_over(self) -> bool:
        return self._passes_in_all >= _MAX_PASSES or self.steps_done >= self._steps

    @property
    def steps_done(self) -> int:
        return max(self._steps_of.values(), default=0)

    @property
    def lacks_a_step(self) -> bool:
        return self._passes_in_step >= _PASSES_WITHOUT_A_STEP

    def shorten(self, steps: int) -> None:
        self._steps = min(self._steps, steps)

    def prolong(self, steps: int) -> None:
        self._steps = steps
        self._steps_of.clear()
        self._calls = 0
        self._passes_in_all = 0

    def note_op(self, tape: Tape, op: Op) -> None:
        (self._notes.get(tape) or self._notes.setdefault(tape, OpNotes())).take_in(tape, op)

    def before_pass(self) -> None:
        self.stale.before_pass()
        if self.passes and not self._is_step_over:
            self.passes[-1].was_thrown_away = updates.is_thrown_away(self.passes[-1], self._weights)

    def add_pass(self, number: int, in_its_step: int, check: Check, backward: Backward) -> None:
        if self._is_step_over:
            self.passes, self._passes_in_step, self._is_step_over = [], 0, False
        is_early = self._is_early_in_a_step
        self.has_long_steps = self._calls > _TRACED_CALLS
        self._calls = 0
        new = Pass(number, in_its_step, check, backward, self._notes, self._weights)
        leaves = new.leaves()
        for leaf, norm in zip(leaves, gradient_norms(leaves), strict=True):
            self._weights[leaf].arrived = norm or 0.0
        if is_early:
            new.findings = [finding for rule in PASS_RULES for finding in rule(new, backward)]
        self.passes = [*self.passes[:_TRACED_PASSES], *self.passes[_TRACED_PASSES:][-1:], new]
        self._passes_in_step += 1
        self._passes_in_all += 1

    def skip_step(self) -> None:
        self.passes, self._is_step_over = [], True

    def end_step(
        self, update: Update | None, training: Training, rules: Sequence[StepRule]
    ) -> list[tuple[Finding, Scene]] | None:
        """Measure the weights and ask the rules. None if no pass of this step was seen."""
        self._is_step_over = True
        stale = [] if update is None else self.stale.after_step(update.optimiser)
        if not self.passes:
            self._weights.measure([] if update is None else parameters_of(update.optimiser))
            return None
        step = InspectedStep(self.passes, update, self._weights, stale)
        self._weights.measure([*step.held, *step.leaves])
        for model in step.models:
            for parameter in model.parameters():
                self._weights[parameter].was_frozen |= not parameter.requires_grad
        reached = set(map(id, step.leaves))
        for weight in step.held:
            watched = self._weights[weight]
            watched.is_held = True
            if id(weight) not in reached:
                watched.arrived = 0.0
        if update is not None:
            self._steps_of[training] += 1
        elif any(self._weights[leaf].has_moved for leaf in step.leaves):  # so the job updates them by hand
            self._steps_of[training] = self._steps
        findings = [finding for one in self.passes for finding in one.findings]
        findings += [finding for rule in rules for finding in rule(step, training)]
        scenes: dict[Pass, Scene] = {}
        found = []
        for finding in findings:
            shown = next((one for one in self.passes if finding.red and one.shows(finding.red)), step.shown)
            scenes[shown] = scenes.get(shown) or scene_of(step, shown, findings)
            found.append((finding, scenes[shown]))
        return found
