"""One model's call on a tape that holds more, as that of a block or a program does."""

import copy
from typing import Any

from torch import nn

from fxdebug import compat
from fxdebug.capture import specs
from fxdebug.capture.modules import tree_of
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.tensors.containers import find_arguments, outputs_of


class Excerpt:
    """Make it as the call begins, and call `end` when that returns."""

    def __init__(self, recorder: Recorder, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.whole = recorder.tape
        self._recorder = recorder
        self._model = model
        self._first_op = len(self.whole.ops)
        self._first_scope = len(self.whole.scopes)
        self._results: list[Value] = []
        with compat.no_torch_function():
            self.arguments = {recorder.value_of(found.tensor): found for found in find_arguments(args, kwargs)}

    def end(self, result: Any) -> None:
        with compat.no_torch_function():
            self._results = list(map(self._recorder.value_of, outputs_of(result)))

    def as_tape(self) -> Tape:
        """The call as if it had been recorded by itself. Call this before anything more is recorded."""
        tape = copy.copy(self.whole)
        tape.ops = tape.ops[self._first_op :]
        tape.scopes = tape.scopes[self._first_scope :]
        tape.output = Op(specs.OUTPUT, tape.root, [])
        tape.output.inputs = self._results
        tape.main = tree_of(self._model)
        tape.signature = tape.main.signature
        tape.caller = tape.scopes[-1].stack
        tape.is_of_a_program = False
        used = dict.fromkeys(value for op in (*tape.ops, tape.output) for value in op.inputs)
        tape.outsiders = [value for value in used if value.op == OUTSIDE]
        tape.inputs = []
        for value, (path, tensor, _) in self.arguments.items():
            if value not in used and not value.kept:
                unused = Value(tensor, OUTSIDE)
                unused.path = path
                tape.inputs.append(unused)
        return tape
