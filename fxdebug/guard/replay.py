"""Replaying a guarded call under the tracer, from the state in which it began."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.calls.dry_run import DryRun, Seeds
from fxdebug.capture import stacks
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.tape import Tape
from fxdebug.guard import hooks
from fxdebug.guard.calls import GuardedCall
from fxdebug.guard.rewinding import replaying
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.safety import device_errors, tracebacks
from fxdebug.safety.interrupts import Steps, switch
from fxdebug.tensors import devices
from fxdebug.tensors.containers import outputs_of

Run = DryRun[RestoringRecorder]

_NOT_REPEATED = (
    "A replay from the same inputs and state did not fail in the same way. That points at a kernel that isn't"
    " deterministic, at the hardware, or at state outside the model that has changed."
)
_WOULD_NOT_FIT = "A replay did not fit in the memory that was left"


@dataclass
class Outcome:
    """What came of a replay."""

    obstacle: str = ""  # why there was none, or why it proves nothing
    blame: Blame | None = None
    result: Any = None
    recorder: Recorder | None = None


def on_demand(call: GuardedCall) -> Callable[[], Tape | None]:
    """The tape of a replay, should it be asked for. A model with nothing to train keeps no inputs for that."""
    start = call.start
    if start.invocation.module is None or not any(weight.requires_grad for weight in start.parameters):
        return lambda: None
    revive = call.kept_until_the_next()

    def tape() -> Tape | None:
        again = revive()
        if again is None:
            return None
        outcome = _replay(again.start, lambda run: (None, run.find_failure(None)), needs_same_values=False)
        if outcome.recorder is None or outcome.blame is not None:
            return None
        recorded = outcome.recorder.tape
        results = recorded.output.inputs if recorded.output else []
        return None if any(value.requires_grad for value in results) else recorded

    return tape


def attempt(start: StartingPoint, host: Recorder | None = None, *, needs_same_values: bool = True) -> Outcome:
    """Replay the forward pass, onto the end of the host's tape if there is one, and judge nothing."""
    return _replay(start, Run.attempt, host=host, needs_same_values=needs_same_values)


def not_repeated(start: StartingPoint) -> str:
    """What it means that a replay went well."""
    if obstacle := start.check.model.schedule.obstacle:
        return f"A replay did not fail in the same way. This model can't be replayed faithfully: {obstacle}."
    return "An eager replay did not fail in the same way as the compiled call." if is_compiled(start) else _NOT_REPEATED


def is_compiled(start: StartingPoint) -> bool:
    wrapped = any(compat.compiled_original(m) or compat.is_compiled_in_place(m) for m in start.modules)
    return wrapped or start.check.plan.is_compiled


def find_failure(
    start: StartingPoint, gradients: dict[int, Tensor] | None, *, is_in_a_backward: bool = False
) -> Outcome:
    if has_finished_a_backward(start, is_in_a_backward=is_in_a_backward):
        return Outcome("The call was not replayed: it had finished a backward pass, and may have updated its weights")
    seeds = _seeds(gradients) if gradients else None
    outcome = _replay(start, lambda run: (None, run.find_failure(seeds)), saves=bool(gradients or start.backwards))
    if outcome.obstacle == _WOULD_NOT_FIT:
        gc.collect()  # the error and its frames hold each other, and with that all the memory that was left
    return outcome


def has_finished_a_backward(start: StartingPoint, *, is_in_a_backward: bool) -> bool:
    under_way = 1 if is_in_a_backward and not start.has_returned else 0  # within the call, and counted already
    return start.backwards > under_way


def _replay(
    start: StartingPoint,
    go: Callable[[Run], tuple[Any, Blame | None]],
    *,
    host: Recorder | None = None,
    saves: bool = False,
    needs_same_values: bool = True,
) -> Outcome:
    """Replay the call with `go`. Unless it `saves` tensors for a backward pass, that takes little memory."""
    if needs_same_values and (what := start.overwritten()):
        return Outcome(f"The call could not be replayed: {what} was overwritten in place")
    try:
        with replaying(start, RestoringRecorder, needs_values=needs_same_values) as run:
            if run.obstacle:
                return Outcome(run.obstacle)
            run.options = start.check.options
            run.backwards_left = start.backwards
            run.host = host
            run.accumulates = _has_harmless_accumulation_hooks(start)
            failed_hooks = hooks.note_failures(start.parameters)
            with _modes(start, saves):
                result, blame = go(run)
            if failed_hooks and blame is not None and blame.kind == "exception":
                blame = _blame_weights_hook(blame.tape, *failed_hooks.pop())
            obstacle = run.obstacle or _what_it_wrote(start, run)
    except Exception as error:
        if not device_errors.is_out_of_memory(error):
            raise
        return Outcome(_WOULD_NOT_FIT)
    if blame is not None and blame.facts.get("out_of_memory"):
        return Outcome(_WOULD_NOT_FIT)
    if blame is not None and not saves and compat.NEEDS_SAVED_TENSORS in blame.message:
        return _replay(start, go, host=host, saves=True, needs_same_values=needs_same_values)
    return Outcome(obstacle) if obstacle else Outcome("", blame, result, run.recorder)


def _blame_weights_hook(tape: Tape, weight: Tensor, error: Exception) -> Blame:
    red = next((value for value in tape.outsiders if value.tensor() is weight), None)
    blame = Blame(tape, "exception", "backward", red, error_text(error), type(error).__name__)
    blame.frames = stacks.raw(tracebacks.entries(error.__traceback__))
    return blame


def _has_harmless_accumulation_hooks(start: StartingPoint) -> bool:
    """Whether a weight has a hook for its accumulated gradient, and the default mode has found nothing against that."""
    is_cleared = start.check.plan.is_automatic and not (start.check.model.schedule.obstacle or devices.is_distributed())
    return is_cleared and any(map(compat.hooks_after_accumulation, start.parameters))


def _what_it_wrote(start: StartingPoint, run: Run) -> str:
    """The obstacle, if the replay wrote what the call must have too. Inference tensors and `.data` count no writes."""
    was_written = run.preserved.was_written
    if any(map(was_written, start.uncopied())):
        return "The call could not be replayed: it overwrites an input or a large buffer in place"
    if any(map(was_written, start.parameters)):
        return "The call could not be replayed: it writes to its own parameters"
    return ""


@switch
def _modes(start: StartingPoint, saves: bool) -> Steps[None]:
    with compat.grad_mode(has_grad=start.has_grad, is_inference=start.is_inference), contextlib.ExitStack() as stack:
        for device in {*start.autocast, *autocast_state()}:
            dtype = start.autocast.get(device)
            # A cast that the replay cached would tie the next real call to the replay's graph.
            stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
        with contextlib.nullcontext() if saves else compat.saving_nothing():
            yield


def _seeds(gradients: dict[int, Tensor]) -> Seeds:
    def seeds(result: Any) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for index, tensor in enumerate(outputs_of(result)):
            # After a write to a view, its gradient arrives at its base instead.
            start = tensor if index in gradients else compat.base_of(tensor)
            given = gradients.get(index, gradients.get(~index))
            if start is not None and given is not None and given.shape == start.shape:
                pairs.append((start, given))
        return pairs

    return seeds
