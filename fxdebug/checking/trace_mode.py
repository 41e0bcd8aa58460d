"""One checked call in trace mode, from opening its tape to judging its output."""

import sys
from typing import Any

from fxdebug import compat, faults
from fxdebug.blame import exception as raised
from fxdebug.blame import output as escape
from fxdebug.blame.blame import Blame
from fxdebug.capture import tape as tapes
from fxdebug.capture.modules import signature_of, tree_of
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Op, Scope, Taint, Tape
from fxdebug.capture.values import Values
from fxdebug.checking import policy
from fxdebug.checking import publish as outcome
from fxdebug.checking.errors import is_reported
from fxdebug.checking.ledger import Check, Invocation
from fxdebug.schema.data import TensorInfo
from fxdebug.schema.wording import dtype_name
from fxdebug.tensors.containers import find_arguments


def open_tape(invocation: Invocation) -> Tape:
    root = invocation.root
    tree = None if root is None else tree_of(root)
    is_method = tree is not None and invocation.module is None
    tape = Tape(Scope(None, tree.top if tree and is_method else None, []), invocation.caller)
    tape.main, tape.prefix = tree, invocation.prefix
    is_forward = tree is not None and (not is_method or tree.top.is_graph)
    tape.signature = tree.signature if tree and is_forward else signature_of(invocation.call)
    tapes.with_gradients.add(tape)
    return tape


def add_inputs(values: Values, invocation: Invocation) -> None:
    with compat.no_torch_function():
        values.add_inputs(find_arguments(invocation.args, invocation.kwargs))


def run(check: Check, invocation: Invocation) -> Any:
    options = check.ledger.options
    try:
        tape = open_tape(invocation)
        tape.check = check
        recorder = Recorder(tape, Values(tape, saves_calls=options.save_tensors))
        add_inputs(recorder.values, invocation)
    except Exception as fault:
        faults.contain(fault, "start recording")
        return invocation.run()
    if options.verbose:
        recorder.on_op = lambda op: print_op(recorder, op)
    recorder.start()
    try:
        result = recorder.run(invocation.call, invocation.module, invocation.args, invocation.kwargs)
    except BaseException as error:
        recorder.stop()
        report_exception(recorder, error)
        recorder.values.close()
        raise
    recorder.stop()
    to_raise = None
    try:
        if (blame := escape.close_output(recorder, result)) is not None:
            to_raise = policy.forward_failure(blame, result)
        recorder.values.close()
    except Exception as fault:
        faults.contain(fault, "judge this call's output")
    if to_raise is not None:
        raise to_raise
    return result


def blame_for(recorder: Recorder, error: BaseException) -> Blame:
    """The blame for an exception that ended a recording, be it from the forward or a backward within it."""
    earlier: Blame | None = recorder.tape.backward_blame
    if earlier is not None and any(id(cause) == earlier.error_id for cause in raised.causes(error)):
        return earlier
    return raised.blame_exception(recorder, error)


def report_exception(recorder: Recorder, error: BaseException) -> None:
    if raised.is_failure(error) and not is_reported(error):
        with faults.contained("find the failing node"):
            outcome.report_failure(blame_for(recorder, error), error)


def print_op(recorder: Recorder, op: Op) -> None:
    """The line of `verbose=True`."""
    from fxdebug.capture.source import Sources
    from fxdebug.text import visible

    recorder.values.tracker.settle()
    results = []
    for value in op.outputs[:4]:
        flag = value.taint.bounds.flag if isinstance(value.taint, Taint) else None
        info = TensorInfo(tuple(value.shape), dtype_name(value.dtype), "", flag)
        results.append(f"{info} {flag or ''}".rstrip())
    stack = [*op.stack, *(place for scope in op.scope.outwards() for place in scope.stack)]
    frames = Sources().frames(stack) or Sources().frames(recorder.tape.caller)
    place = f"{frames[-1].file}:{frames[-1].line}" if frames else ""
    module = op.scope.site.path if op.scope.site else ""
    name = op.outputs[0].note.name if op.outputs and op.outputs[0].note else op.spec.name
    line = f"{len(recorder.tape.ops):>5}  {module or '-':<28} {name:<18} {', '.join(results):<22} {place}"
    print(visible(line.rstrip()), file=sys.stderr)
