"""Explaining the failure of a guarded call, by replaying it under the tracer from the state in which it began."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.device import blame_kernel, failed_kernel
from fxdebug.blame.exception import causes, is_out_of_memory
from fxdebug.blame.gradient import blame_history
from fxdebug.blame.output import is_failure
from fxdebug.blame.overwritten_tensors import explain_spoiled
from fxdebug.calls.dry_run import DryRun, Seeds
from fxdebug.capture import source, specs, stacks
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.tape import Op, Scope, Tape
from fxdebug.guard import hooks, meta_replay
from fxdebug.guard.calls import GuardedCall
from fxdebug.guard.hook_errors import blame_hook
from fxdebug.guard.rewinding import replaying
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.safety import device_errors, tracebacks
from fxdebug.safety.interrupts import Steps, switch
from fxdebug.tensors import devices, host_copies
from fxdebug.tensors.containers import outputs_of

Phase = Literal["forward", "backward"]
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


def explain_exception(start: StartingPoint, error: Exception, host: Recorder | None = None) -> Blame:
    """Blame an exception from the call itself. With a host, the replay goes on that one's tape."""
    lost = failed_kernel(causes(error))
    if lost is not None or is_out_of_memory(error):
        return _explain_without_data(start, error, lost, host)
    if device_errors.has_lost_a_peer(error):
        return _by_traceback(start, error, "forward", "")
    first_scope = 0 if host is None else len(host.tape.scopes)
    outcome = attempt(start, host) if host is not None else _find_failure(start, None)
    blame = _if_the_same(start, outcome, error)
    if blame is None and outcome.recorder is not None:
        blame = blame_hook(outcome.recorder.tape, error, first_scope)
    return blame or _by_traceback(start, error, "forward", _why_not(start, outcome))


def explain_backward_exception(start: StartingPoint, error: Exception, gradients: dict[int, Tensor]) -> Blame:
    if is_out_of_memory(error):
        blame = _by_traceback(start, error, "backward", "No replay fits in the memory, so the op is not known.")
        blame.tape = meta_replay.replay(start, None, is_device_lost=False)[0]
        blame.tape.readable, blame.tape.is_partial = False, True
        return blame
    if device_errors.has_lost_a_peer(error):
        return _by_traceback(start, error, "backward", "")
    outcome = _find_failure(start, gradients, is_in_a_backward=True)
    why = f"{outcome.obstacle or 'A replay did not fail in the same way'}, so this shows only the traceback."
    return _if_the_same(start, outcome, error) or _by_traceback(start, error, "backward", why)


def explain_node(start: StartingPoint, error: Exception, node: Any, graph: Sequence[Any]) -> Blame | None:
    """Blame an autograd node that can't have its saved tensor. A replay makes the call's nodes in the same order."""
    if _has_finished_a_backward(start, is_in_a_backward=True):
        return None
    outcome = _replay(start, Run.attempt, needs_same_values=False)
    if outcome.obstacle or outcome.recorder is None:
        return None
    tape, number = outcome.recorder.tape, compat.sequence_nr(node) - start.first_node
    ops = [op for op in tape.ops if op.end_node > op.first_node]
    blame = Blame(tape, "exception", "backward", None, error_text(error), type(error).__name__)
    blame.frames = stacks.raw(tracebacks.entries(error.__traceback__))
    blame.facts["autograd_node"] = node.name()
    tape.is_partial = True  # it has no output
    if number < 0:
        start.restore_histories(tape)
        blame_history(blame, node, graph)
    elif ops and ops[-1].end_node - tape.first_node == start.end_node - start.first_node:
        blame.red = next((op for op in ops if op.first_node <= tape.first_node + number < op.end_node), None)
        explain_spoiled(blame, node)
    else:
        blame.notes.append(f"A replay built another graph than the call did, so the op of {node.name()} is not known.")
    return blame


def explain_nonfinite(
    start: StartingPoint, message: str, phase: Phase, gradients: dict[int, Tensor] | None = None
) -> Blame | None:
    """Blame a NaN or inf. With no message it may be harmless, and only a replay that fails makes it a failure."""
    outcome = Outcome("The call was taken for a repeat")
    if start.check.presumed_repeat is None:
        outcome = _find_failure(start, gradients, is_in_a_backward=True)
    if outcome.blame is not None and outcome.blame.kind == "nonfinite":
        return outcome.blame
    if not message or (phase == "forward" and _has_meant_results(outcome)):
        return None
    blame = Blame(start.bare_tape(), "nonfinite", phase, None, message, replayed=not outcome.obstacle)
    blame.notes.append(f"{outcome.obstacle}, so the origin is not known." if outcome.obstacle else not_repeated(start))
    return blame


def _has_meant_results(outcome: Outcome) -> bool:
    """Whether a replay that didn't fail gave non-finite results too."""
    tape = outcome.recorder.tape if outcome.recorder is not None and outcome.blame is None else None
    return tape is not None and tape.output is not None and any(is_failure(tape, v) for v in tape.output.inputs)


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


def attempt(start: StartingPoint, host: Recorder) -> Outcome:
    """Replay the forward pass onto the end of the host's tape, and judge nothing."""
    return _replay(start, Run.attempt, host=host)


def not_repeated(start: StartingPoint) -> str:
    """What it means that a replay went well."""
    if obstacle := start.check.model.schedule.obstacle:
        return f"A replay did not fail in the same way. This model can't be replayed faithfully: {obstacle}."
    return "An eager replay did not fail in the same way as the compiled call." if is_compiled(start) else _NOT_REPEATED


def is_compiled(start: StartingPoint) -> bool:
    wrapped = any(compat.compiled_original(m) or compat.is_compiled_in_place(m) for m in start.modules)
    return wrapped or start.check.plan.is_compiled


def _find_failure(
    start: StartingPoint, gradients: dict[int, Tensor] | None, *, is_in_a_backward: bool = False
) -> Outcome:
    if _has_finished_a_backward(start, is_in_a_backward=is_in_a_backward):
        return Outcome("The call was not replayed: it had finished a backward pass, and may have updated its weights")
    seeds = _seeds(gradients) if gradients else None
    outcome = _replay(start, lambda run: (None, run.find_failure(seeds)), saves=bool(gradients or start.backwards))
    if outcome.obstacle == _WOULD_NOT_FIT:
        gc.collect()  # the error and its frames hold each other, and with that all the memory that was left
    return outcome


def _has_finished_a_backward(start: StartingPoint, *, is_in_a_backward: bool) -> bool:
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


def _if_the_same(start: StartingPoint, outcome: Outcome, error: Exception) -> Blame | None:
    """The replay's blame, if the replay failed as the call did."""
    replayed, kind = outcome.blame, type(error).__name__
    if replayed is None or replayed.kind != "exception":
        return None
    if (replayed.error_type, replayed.message) == (kind, error_text(error)):
        return replayed
    if is_compiled(start):
        replayed.notes.append(f"This is the error of an eager replay. The compiled call raised {kind}.")
        return replayed
    line = _failed_line(error)
    is_there = _is_in(replayed.red, _failed_module(error)) if line is None else _has_line(replayed.red, line)
    replayed.message = error_text(error)  # which may hold an address or a time
    return replayed if replayed.error_type == kind and is_there else None


def _why_not(start: StartingPoint, outcome: Outcome) -> str:
    start.check.model.schedule.trace_for_a_while()
    return f"{outcome.obstacle}, so this shows only the traceback." if outcome.obstacle else not_repeated(start)


def _explain_without_data(
    start: StartingPoint, error: Exception, lost: BaseException | None, host: Recorder | None
) -> Blame:
    first = 0 if host is None else len(host.tape.ops)
    earlier = [] if host is None else host.values.launches.open()
    blame = Blame(start.bare_tape(), "exception", "forward", None, error_text(error), type(error).__name__)
    if lost is not None:
        blame.frames = stacks.raw(tracebacks.entries(error.__traceback__))
    if lost is not None and not all(map(host_copies.has_arrived, start.on_the_host.values())):
        if host is not None:
            blame.tape = host.tape
        blame_kernel(blame, lost, earlier, "" if earlier else "The kernel was launched before this call.")
        return blame
    tape, launches, is_whole = meta_replay.replay(start, host, is_device_lost=lost is not None)
    if tape.ops and tape.ops[-1].spec is specs.MARKER:
        del tape.ops[-1]  # where it needed real data
    blame.tape = tape
    if lost is not None:
        doubt = "The call's course depends on values that were on the device, so not all its indices could be checked."
        blame_kernel(blame, lost, [*earlier, *launches], "" if is_whole else doubt)
        return blame
    module, line = _failed_module(error), _failed_line(error)
    inside = (op for op in tape.ops[first:] if _is_in(op, module))
    if (red := next((op for op in inside if op.scope.is_stock or _has_line(op, line)), None)) is None:
        return _by_traceback(start, error, "forward", "No replay fits in the memory, so this shows only the traceback.")
    tape.end_at(red)
    blame.red = red
    blame.facts["out_of_memory"] = True
    return blame


def _running_modules(error: BaseException) -> list[nn.Module]:
    """The modules whose calls the traceback passes through, the innermost first."""
    selves = (entry.tb_frame.f_locals.get("self") for entry in reversed(tracebacks.entries(error.__traceback__)))
    return [item for item in selves if isinstance(item, nn.Module)]


def _failed_module(error: BaseException) -> nn.Module | None:
    return next(iter(_running_modules(error)), None)


def _is_in(op: Any, module: nn.Module | None) -> bool:
    return isinstance(op, Op) and (op.scope.site and op.scope.site.ref()) is module


def _failed_line(error: BaseException) -> TracebackType | None:
    entries = reversed(tracebacks.entries(error.__traceback__))
    return next((entry for entry in entries if stacks.is_users(entry.tb_frame.f_code.co_filename)), None)


def _has_line(op: Any, line: TracebackType | None) -> bool:
    """Whether the op was made by this very expression of the user's."""
    own = [place for place in op.stack if stacks.is_users(place[0].co_filename)] if isinstance(op, Op) else []
    if line is None or not own or own[0][0] is not line.tb_frame.f_code:
        return False
    return source.position(*own[0]) == source.position(line.tb_frame.f_code, line.tb_lasti)


def _by_traceback(start: StartingPoint, error: Exception, phase: Phase, why: str) -> Blame:
    """The blame that the traceback alone proves."""
    tape: Tape = start.bare_tape()
    blame = Blame(tape, "exception", phase, None, error_text(error), type(error).__name__, notes=[why] if why else [])
    found = stacks.raw(tracebacks.entries(error.__traceback__))
    if phase == "backward":
        blame.frames = found  # where it was noticed, which proves nothing about a node
        return blame
    sites = (tape.main.find(module) for module in _running_modules(error) if tape.main)
    blame.red = Op(specs.MARKER, Scope(tape.root, next(filter(None, sites), None), []), found)
    tape.ops.append(blame.red)
    return blame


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
