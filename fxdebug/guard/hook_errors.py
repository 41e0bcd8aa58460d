"""Placing the exception of a forward hook in a replay where that hook didn't raise.

It may have raised in a tracker, for which a replay has only a stand-in, or have noted that it has raised already.
"""

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.offending_values import explain_values
from fxdebug.blame.python_reads import reads_behind
from fxdebug.capture import specs, stacks
from fxdebug.capture.tape import Op, Scope, Tape, Value
from fxdebug.safety import tracebacks


def blame_hook(tape: Tape, error: Exception, first_scope: int) -> Blame | None:
    """End the tape where the hook was handed its module's result. None if it is no hook's, or that call isn't known."""
    entries = tracebacks.entries(error.__traceback__)
    modules = [compat.module_after_its_forward(entry.tb_frame) for entry in entries]
    at = max((at for at, module in enumerate(modules) if module is not None), default=None)
    if at is None:
        return None
    calls = [scope for scope in tape.scopes[first_scope:] if scope.site and scope.site.ref() is modules[at]]
    if len(calls) > 1:
        calls = [scope for scope in calls if any(value.faults for value in _results_of(scope))][:1]
    inside = [op for op in tape.ops if calls and calls[0] in op.scope.outwards()]
    if not inside:
        return None
    del tape.ops[tape.ops.index(inside[-1]) + 1 :]
    tape.output, tape.is_partial = None, True
    marker = Op(specs.MARKER, calls[0], stacks.raw(entries[at + 1 :]))
    marker.inputs = _results_of(calls[0])
    marker.args = list(marker.inputs)
    tape.ops.append(marker)
    blame = Blame(tape, "exception", "forward", marker, error_text(error), type(error).__name__)
    blame.reads = reads_behind(tape, error)
    explain_values(blame)
    origins = [fault for value in marker.inputs for fault in value.faults]
    if origins and "nonfinite_link" not in blame.facts:
        blame.related = [origins[0]]
        blame.notes.append("The hook was handed a result that is not finite. That began in the related node.")
    return blame


def _results_of(call: Scope) -> list[Value]:
    return [value for value in (call.result, *call.results) if value is not None]
