"""Finding, from an exception's traceback, the op or the line of Python that failed in a forward pass."""

import ast
import dis
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import torch
from torch import nn

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.device import blame_kernel, failed_kernel
from fxdebug.blame.graph_cuts import explain_refusal
from fxdebug.blame.offending_values import explain_values
from fxdebug.blame.python_reads import header, reads_behind
from fxdebug.capture import graph_modules, source, specs, stacks
from fxdebug.capture.evidence.errors import at_error, at_marker
from fxdebug.capture.recorder import CALL_CODES, SCOPE_CODE, BoundModule, Recorder
from fxdebug.capture.tape import Call, Op, Tape, Value
from fxdebug.safety import device_errors, faults, reserve, tracebacks
from fxdebug.safety.interrupts import is_interrupt
from fxdebug.schema.facts import Facts
from fxdebug.tensors.containers import find_tensors

_MAX_CHAIN = 20
_MISSING = object()


def is_failure(error: BaseException) -> bool:
    """Whether it is one. An interrupt, an exit, quitting a debugger and the end of a recomputation are not."""
    return not (isinstance(error, compat.StopRecomputation) or is_interrupt(error))


def is_out_of_memory(error: BaseException) -> bool:
    return any(map(device_errors.is_out_of_memory, causes(error)))


def make_room_for_a_report(error: BaseException) -> None:
    if any(map(device_errors.is_out_of_host_memory, causes(error))):
        reserve.release()


def blame_exception(recorder: Recorder, error: BaseException) -> Blame:
    """Add the failed op, or a marker for the failed line, to the tape, and blame it."""
    make_room_for_a_report(error)
    tape, lost = recorder.tape, failed_kernel(causes(error))
    tape.readable = tape.readable and lost is None and not is_out_of_memory(error)
    if tape.readable:
        recorder.values.tracker.settle()
    blame = Blame(tape, "exception", "forward", None, error_text(error), type(error).__name__)
    with compat.unobserved():
        op = _failed_op(recorder, error, blame) or _marker(recorder, error, blame)
        with faults.contained("read the failed line's source"):
            raised = [cause for cause in causes(error) if cause.__traceback__]
            blame.reads = reads_behind(tape, raised[-1])
        if op not in tape.ops[-1:]:  # our screen of its result may be what raised
            tape.ops.append(op)
        blame.red = op
        graph_modules.explain_failure(recorder, error, op)
        if lost is not None:
            blame_kernel(blame, lost, recorder.values.launches.open())
            _drop_idle_marker(blame, op)
    explain_values(blame)
    explain_refusal(blame)
    if is_out_of_memory(error):
        blame.facts["out_of_memory"] = True
    return blame


def _drop_idle_marker(blame: Blame, op: Op) -> None:
    """Take the marker off the tape if its line only waited for the device."""
    if op.spec is specs.MARKER and op not in blame.related:
        blame.tape.ops = [other for other in blame.tape.ops if other is not op]
        blame.frames = op.stack


def causes(error: BaseException) -> Iterator[BaseException]:
    """The exception, then each one that it re-raises under another name."""
    for _ in range(_MAX_CHAIN):
        yield error
        if error.__cause__ is not None:
            error = error.__cause__
        elif error.__context__ is not None and was_raised_by_hand(error):
            error = error.__context__
        else:
            return


def was_raised_by_hand(error: BaseException) -> bool:
    """Whether a `raise` statement raised it."""
    found = tracebacks.entries(error.__traceback__)
    return bool(found) and dis.opname[found[-1].tb_frame.f_code.co_code[found[-1].tb_lasti]] == "RAISE_VARARGS"


def _own_entry(recorder: Recorder, entry: TracebackType, codes: tuple[Any, ...]) -> dict[str, Any] | None:
    """The variables of one of this recorder's frames. capture/recorder.py lists those that we rely on."""
    frame = entry.tb_frame
    is_ours = any(frame.f_code is code for code in codes) and frame.f_locals.get("self") is recorder
    return dict(frame.f_locals) if is_ours else None


def _failed_op(recorder: Recorder, error: BaseException, blame: Blame) -> Op | None:
    """The op that raised the exception or one of its causes, if any did."""
    for cause in causes(error):
        if (op := _op_in_traceback(recorder, cause, blame)) is not None:
            return op
    return None


def _op_in_traceback(recorder: Recorder, error: BaseException, blame: Blame) -> Op | None:
    found = tracebacks.entries(error.__traceback__)
    for index, entry in enumerate(found):
        local = _own_entry(recorder, entry, CALL_CODES)
        if local is None or local.get("op") is None:
            continue
        op: Op = local["op"]
        if recorder.tape.root not in op.scope.outwards():  # clean-up code has filled a tape since
            return None
        func, args, kwargs = local["func"], tuple(local["args"]), local["kwargs"] or {}
        blame.frames = stacks.raw(found[index:])
        if (own := error_text(error)) != blame.message:
            blame.facts["own_error"] = own
        if recorder.tape.readable:
            callee = func.module if isinstance(func, BoundModule) else func
            blame.call = Call(callee, args, kwargs, *local.get("modes", ({}, True)))
            with faults.contained("read the failed op's operands"):
                op.facts = at_error(op.spec.name, args, kwargs)
        return op
    return None


def _marker(recorder: Recorder, error: BaseException, blame: Blame) -> Op:
    """A node for the line of Python that raised, in the innermost module's scope, with its tensors as inputs."""
    found = tracebacks.entries(error.__traceback__)
    local: dict[str, Any] = {}
    for index, entry in reversed(list(enumerate(found))):
        if (candidate := _own_entry(recorder, entry, (SCOPE_CODE,))) and "scope" in candidate:
            local, found = candidate, found[index + 1 :]
            break
    op = Op(specs.MARKER, local.get("scope", recorder.tape.root), stacks.raw(found))
    module, args, kwargs = local.get("module"), local.get("args", ()), local.get("kwargs", {})
    line = next((e for e in reversed(found) if stacks.is_users(e.tb_frame.f_code.co_filename)), None)
    if line is not None:
        _mention(recorder, op, line)
    if not op.inputs or line is None:
        op.args = recorder.values.convert(args, op)
        passed = dict(zip(kwargs, recorder.values.convert(kwargs.values(), op), strict=True))
        op.kwargs = passed | (op.kwargs or {})
    op.inputs = list(dict.fromkeys(op.inputs))
    blame.facts |= _what_returned_none(recorder.tape)
    if recorder.tape.is_of_a_program and op.scope is recorder.tape.root:
        blame.facts["outside_the_models"] = True
    if recorder.tape.readable:
        if line is None and type(module).__module__.startswith("torch.nn."):
            blame.call = Call(module, args, kwargs, *local.get("modes", ({}, True)))
        with faults.contained("read the failed line's variables"):
            op.facts = at_marker(line, module)
    return op


def _what_returned_none(tape: Tape) -> Facts:
    """The innermost of the modules that have just returned None, with the last op that it ran."""
    last = None
    for scope in reversed(tape.scopes):
        if not scope.returned_none or (last is not None and scope.parent is not last):
            break
        last = scope
    if last is None or last.site is None:
        return {}
    return {"returned_none": last, "last_op_before_none": tape.ops[-1] if tape.ops else None}


def _mention(recorder: Recorder, marker: Op, entry: TracebackType) -> None:
    """Make inputs of the tensors that the failed statement names, and of what it had computed so far."""
    frame = entry.tb_frame
    statement = source.statement(frame.f_code, entry.tb_lasti)
    if statement is None:
        return
    parent = getattr(statement, "parent", None)
    parts = header(statement)
    if isinstance(statement, ast.Raise) and isinstance(parent, ast.If):
        parts += header(parent)
    marker.kwargs = {}
    for node in sorted(_references(parts), key=lambda node: (node.lineno, node.col_offset)):
        item = look_up(node, frame.f_locals)
        if item is None or _holds_tensors(item):
            marker.kwargs[ast.unparse(node)] = recorder.values.convert((item,), marker)[0]
    marker.inputs += _computed_by(recorder.tape, marker, statement, frame.f_code)


def _references(parts: list[ast.AST]) -> list[ast.Name | ast.Attribute]:
    nodes = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name | ast.Attribute)]
    return [node for node in nodes if isinstance(node.ctx, ast.Load)]


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, torch.Tensor | tuple | list | dict) and bool(find_tensors(item))


def look_up(node: ast.AST, variables: Any) -> Any:
    """The object behind `name` or `name.attribute`, found without running any of the user's code."""
    if isinstance(node, ast.Name):
        return variables.get(node.id, _MISSING)
    if not isinstance(node, ast.Attribute):
        return _MISSING
    holder = look_up(node.value, variables)
    if isinstance(holder, torch.Tensor):
        return _MISSING
    held = dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, nn.Module):
        held |= compat.own_parameters(holder) | compat.own_buffers(holder) | compat.own_children(holder)
    return held.get(node.attr, _MISSING)


def _computed_by(tape: Tape, marker: Op, statement: ast.stmt, code: Any) -> list[Value]:
    """The results of the last op, if it ran within this statement, as the split of a failed unpacking did."""
    if not tape.ops:
        return []
    last = tape.ops[-1]
    stack = last.stack
    for scope in last.scope.outwards():
        if scope is marker.scope:
            break
        stack = scope.stack
    else:
        return []
    lines = [source.position(other, offset)[0] for other, offset in stack if other is code]
    end = max((getattr(part, "end_lineno", 0) or 0 for part in header(statement)), default=0)
    if not lines or not statement.lineno <= lines[0] <= end:
        return []
    return list(last.outputs or last.inputs)
