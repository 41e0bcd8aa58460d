"""The mode is wrong: training in `eval()`, an evaluation in `train()`, or dropout that `eval()` doesn't reach."""

import ast
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxdebug.calls.invocation import name_of
from fxdebug.capture import source, stacks
from fxdebug.capture.tape import Op, RawStack, Tape
from fxdebug.job.check import Check
from fxdebug.job.observer import ReturnedCall
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Scene, Training
from fxdebug.lint.findings import Finding, at, found_at, layer_name
from fxdebug.lint.rules.evaluations import argument_of, evaluation_in_train_mode, is_of_train_mode
from fxdebug.lint.steps import InspectedStep
from fxdebug.safety.weak import Ref, WeakTable
from fxdebug.schema import ops

_TRIALS = 4  # calls of one model that are traced to see what becomes of them, between two regular inspections


class Mode:
    """How one model has been called."""

    is_new = True
    is_loaded = False  # from a state dict
    trained_at = -1  # the number of the backward pass after its latest call in train mode with gradients
    trials = _TRIALS
    evaluations_in_train_mode = 0
    is_searched = False  # for dropout that stays on
    has_evaluated = False  # since its latest `eval()`
    eval_stack: RawStack = []  # noqa: RUF012 - it is only ever replaced
    is_on_trial = False
    dropout: tuple[Finding, Scene] | None = None  # that was on in its latest call in `eval()`
    _trained_on: Ref | None = None
    evaluated_on: Callable[[], Tensor | None] | None = None  # the input of that call

    def note_call(self, module: nn.Module, args: Sequence[Any], next_pass: int) -> bool:
        """Note a call with gradients. True if the model used to be trained in train mode, and isn't now."""
        if not module.training:
            return 0 <= self.trained_at < next_pass - 1
        self.trained_at = next_pass
        if args and type(args[0]) is Tensor:
            self._trained_on = Ref(args[0])
        return False

    def judge_dropout(self, args: Sequence[Any]) -> tuple[Finding, Scene] | None:
        """That mistake, unless the next call takes the same input, and so draws a second sample on purpose."""
        found, self.dropout = self.dropout, None
        if args and self.evaluated_on is not None and self.evaluated_on() is args[0]:
            return None
        return found

    def was_trained_on(self, args: Sequence[Any]) -> bool:
        return bool(args) and self._trained_on is not None and self._trained_on() is args[0]


class _Trial(NamedTuple):
    """A traced call in train mode without gradients."""

    mode: Mode
    check: Check
    tape: Tape
    ops: Sequence[Op]
    model: str


class Modes:
    def __init__(self) -> None:
        self.trials: list[_Trial] = []
        self.with_dropout: deque[Mode] = deque(maxlen=8)  # which outlive their models
        self._modes: WeakTable[object, Mode] = WeakTable()

    def of(self, model: object) -> Mode:
        return self._modes.get(model) or self._modes.setdefault(model, Mode())

    def allow_new_trials(self) -> None:
        for _, mode in self._modes.items():
            mode.trials = _TRIALS

    def note_eval(self, model: nn.Module) -> None:
        if (mode := self._modes.get(model)) is not None and mode.trained_at >= 0:
            mode.has_evaluated = False
            mode.eval_stack = stacks.nearest_user_frame(sys._getframe())

    def is_on_trial(self, mode: Mode, module: nn.Module, args: Sequence[Any]) -> bool:
        """Note a call without gradients. True if it may be an evaluation in train mode, which a trace would show."""
        mode.is_on_trial = False
        if not module.training:
            mode.has_evaluated = True
        elif mode.trials and (mode.trained_at >= 0 or mode.is_loaded) and not mode.was_trained_on(args):
            mode.is_on_trial = any(layer.training and _effect_of_eval(layer) for layer in module.modules())
            mode.trials = mode.trials - 1 if mode.is_on_trial else 0
        return mode.is_on_trial

    def after_call(self, call: ReturnedCall) -> None:
        """Keep a call that is on trial, and search the first in `eval()` for dropout that is still on."""
        assert call.model is not None
        mode, tape, name = self.of(call.model), call.tape, name_of(call.model)
        if mode.is_on_trial and call.first_op is not None and not torch.is_grad_enabled():
            tape.is_cited = True
            self.trials.append(_Trial(mode, call.check, tape, tape.ops[call.first_op :], name))
        if call.model.training or mode.is_searched or tape.broken:
            return
        mode.is_searched = True
        recorded = tape.ops[call.first_op or 0 :]
        if (op := next(filter(_drops_in_eval, recorded), None)) is not None:
            wording = "attention-dropout-on" if op.spec.name == ops.ATTENTION else "dropout-on"
            tape.is_cited = True
            mode.dropout = found_at(tape, op, wording, model=name), Scene(call.check, tape)
            given = argument_of(recorded)
            mode.evaluated_on = None if given is None else given.ref
            self.with_dropout.append(mode)

    def judge_trials(self) -> tuple[Finding, Scene] | None:
        """The mistake, once a second call in train mode has turned out to be an evaluation."""
        trials, self.trials = self.trials, []
        for trial in trials:
            if (finding := evaluation_in_train_mode(trial.tape, trial.ops, trial.model)) is None:
                continue
            trial.mode.evaluations_in_train_mode += 1
            if trial.mode.evaluations_in_train_mode == 2:
                return finding, Scene(trial.check, trial.tape)
        return None

    def trained_in_eval(self, step: InspectedStep, training: Training) -> Iterator[Finding]:
        """Every weight that the step updates is of a model in `eval()`, though that changes what a layer does."""
        updated = {id(weight) for weight in step.held if weight.grad is not None}
        in_eval = [model for model in step.models if self._is_in_eval(model, step.passes[0].number)]
        if not updated or not updated <= {id(weight) for model in in_eval for weight in model.parameters()}:
            return
        for model in in_eval:
            if (affected := _first_affected(model, updated)) is not None:
                yield self._eval_finding(step, training, model, *affected)
                return

    def _is_in_eval(self, model: nn.Module, first_pass: int) -> bool:
        """A validation may come between a call and its update, so the call's own mode counts too."""
        return self.of(model).trained_at < first_pass and not any(module.training for module in model.modules())

    def _eval_finding(
        self, step: InspectedStep, training: Training, model: nn.Module, path: str, layer: nn.Module
    ) -> Finding:
        mode = self.of(model)
        is_left_on = mode.has_evaluated and mode.trained_at >= training.first_pass
        finding = step.found_in_the_update(
            "eval-left-on" if is_left_on else "trained-in-eval", (), model=name_of(model)
        )
        finding.names |= {"layer": layer_name(path, type(layer).__name__), "effect": _effect_of_eval(layer)}
        finding.names["where"] = at(mode.eval_stack)
        # People do fine-tune in `eval()`, to keep a model's statistics or to do without its dropout.
        is_from_scratch = mode.trained_at < 0 and not training.job.has_loaded and _has_unused_statistics(model)
        if not is_left_on:
            finding.symptom = symptoms.is_stuck if is_from_scratch else symptoms.never
        return finding


def _has_unused_statistics(model: nn.Module) -> bool:
    """Whether it has norms with running statistics, and none of them has ever seen a batch."""
    means = [mean for part in model.modules() if isinstance(mean := getattr(part, "running_mean", None), Tensor)]
    return bool(means) and not any(mean.any() for mean in means)


def _first_affected(model: nn.Module, updated: set[int]) -> tuple[str, nn.Module] | None:
    """The first layer that is updated and that `eval()` changes, with its path."""
    for path, layer in model.named_modules():
        # A layer without weights is as frozen as the module around it.
        part = layer if list(layer.parameters()) else model.get_submodule(path.rpartition(".")[0])
        if _effect_of_eval(layer) and not updated.isdisjoint(map(id, part.parameters())):
            return path, layer
    return None


def _effect_of_eval(layer: nn.Module) -> str:
    settings = vars(layer)
    if settings.get("track_running_stats") is True:
        return "never updates its running statistics"
    rate = settings.get("p" if "Dropout" in type(layer).__name__ else "dropout")
    return "drops nothing" if isinstance(rate, float) and rate > 0 else ""


def _drops_in_eval(op: Op) -> bool:
    """Whether the user's own call drops elements in a module in `eval()`. `training=True` says that this is meant."""
    is_attention = op.spec.name == ops.ATTENTION
    if not (op.argument(4, "dropout_p") if is_attention else op.spec.name in ops.DROPOUTS and is_of_train_mode(op)):
        return False
    module = None if op.scope.site is None else op.scope.site.ref()
    callers = stacks.from_the_caller(op.stack)
    if module is None or module.training or not callers or not stacks.is_own_script(callers[0][0].co_filename):
        return False
    call = source.expression(*callers[0])
    if not isinstance(call, ast.Call):
        return False
    return is_attention or (len(call.args) < 3 and all(word.arg not in ("training", None) for word in call.keywords))
