"""The blame for the failure of a guarded call: from its replay, or else from what the traceback shows."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any, Literal

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.device import blame_kernel, failed_kernel
from fxdebug.blame.exception import causes, is_out_of_memory
from fxdebug.blame.gradient import blame_history
from fxdebug.blame.output import is_failure
from fxdebug.blame.overwritten_tensors import explain_spoiled
from fxdebug.capture import source, specs, stacks
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Op, Scope, Tape
from fxdebug.guard import meta_replay, replay
from fxdebug.guard.hook_errors import blame_hook
from fxdebug.guard.replay import Outcome
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.safety import device_errors, tracebacks
from fxdebug.tensors import host_copies

Phase = Literal["forward", "backward"]


def explain_exception(start: StartingPoint, error: Exception, host: Recorder | None = None) -> Blame:
    """Blame an exception from the call itself. With a host, the replay goes on that one's tape."""
    lost = failed_kernel(causes(error))
    if lost is not None or is_out_of_memory(error):
        return _explain_without_data(start, error, lost, host)
    if device_errors.has_lost_a_peer(error):
        return _by_traceback(start, error, "forward", "")
    first_scope = 0 if host is None else len(host.tape.scopes)
    outcome = replay.attempt(start, host) if host is not None else replay.find_failure(start, None)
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
    outcome = replay.find_failure(start, gradients, is_in_a_backward=True)
    why = f"{outcome.obstacle or 'A replay did not fail in the same way'}, so this shows only the traceback."
    return _if_the_same(start, outcome, error) or _by_traceback(start, error, "backward", why)


def explain_node(start: StartingPoint, error: Exception, node: Any, graph: Sequence[Any]) -> Blame | None:
    """Blame an autograd node that can't have its saved tensor. A replay makes the call's nodes in the same order."""
    if replay.has_finished_a_backward(start, is_in_a_backward=True):
        return None
    outcome = replay.attempt(start, needs_same_values=False)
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
        outcome = replay.find_failure(start, gradients, is_in_a_backward=True)
    if outcome.blame is not None and outcome.blame.kind == "nonfinite":
        return outcome.blame
    if not message or (phase == "forward" and _has_meant_results(outcome)):
        return None
    blame = Blame(start.bare_tape(), "nonfinite", phase, None, message, replayed=not outcome.obstacle)
    blame.notes.append(
        f"{outcome.obstacle}, so the origin is not known." if outcome.obstacle else replay.not_repeated(start)
    )
    return blame


def _has_meant_results(outcome: Outcome) -> bool:
    """Whether a replay that didn't fail gave non-finite results too."""
    tape = outcome.recorder.tape if outcome.recorder is not None and outcome.blame is None else None
    return tape is not None and tape.output is not None and any(is_failure(tape, v) for v in tape.output.inputs)


def _if_the_same(start: StartingPoint, outcome: Outcome, error: Exception) -> Blame | None:
    """The replay's blame, if the replay failed as the call did."""
    replayed, kind = outcome.blame, type(error).__name__
    if replayed is None or replayed.kind != "exception":
        return None
    if (replayed.error_type, replayed.message) == (kind, error_text(error)):
        return replayed
    if replay.is_compiled(start):
        replayed.notes.append(f"This is the error of an eager replay. The compiled call raised {kind}.")
        return replayed
    line = _failed_line(error)
    is_there = _is_in(replayed.red, _failed_module(error)) if line is None else _has_line(replayed.red, line)
    replayed.message = error_text(error)  # which may hold an address or a time
    return replayed if replayed.error_type == kind and is_there else None


def _why_not(start: StartingPoint, outcome: Outcome) -> str:
    start.check.model.schedule.trace_for_a_while()
    return f"{outcome.obstacle}, so this shows only the traceback." if outcome.obstacle else replay.not_repeated(start)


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
