"""The lines that `verbose=True` prints: how each call is checked, and each op as it runs."""

import sys

from fxdebug.capture.recorder import Recorder
from fxdebug.capture.source import Sources
from fxdebug.capture.tape import Op, Taint, Value
from fxdebug.safety import faults
from fxdebug.schema.data import TensorInfo
from fxdebug.schema.wording import dtype_name
from fxdebug.tensors.reading import known_sizes
from fxdebug.text import visible


def print_op(recorder: Recorder, op: Op) -> None:
    recorder.values.tracker.settle()
    results = ", ".join(map(_describe, op.outputs[:4]))
    stack = [*op.stack, *(place for scope in op.scope.outwards() for place in scope.stack)]
    frames = Sources().frames(stack) or Sources().frames(recorder.tape.caller)
    place = f"{frames[-1].file}:{frames[-1].line}" if frames else ""
    module = op.scope.site.path if op.scope.site else ""
    name = op.outputs[0].note.name if op.outputs and op.outputs[0].note else op.spec.name
    line = f"{len(recorder.tape.ops):>5}  {module or '-':<28} {name:<18} {results:<22} {place}"
    print_line(line)


def print_line(line: str) -> None:
    with faults.contained("print a verbose line"):
        sys.stderr.write(visible(line.rstrip()) + "\n")  # a replay's `print` is muted


def _describe(value: Value) -> str:
    flag = value.taint.bounds.flag if isinstance(value.taint, Taint) else None
    info = TensorInfo(known_sizes(value.shape), dtype_name(value.dtype), "", flag)
    return f"{info} {flag or ''}".rstrip()
