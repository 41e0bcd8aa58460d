"""What a lint has found, and printing it once."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import nn

from fxdebug.calls import ranks
from fxdebug.capture import stacks
from fxdebug.capture.tape import Op, RawStack, Tape
from fxdebug.job.check import Check
from fxdebug.safety.weak import WeakTable
from fxdebug.schema.data import Frame
from fxdebug.text import clip, clip_middle

_MAX_MODELS = 64  # of one check. A job may make a new one in each step.


@dataclass(frozen=True)
class Finding:
    kind: str
    place: str
    message: str
    cause: Hashable = None  # tells apart those of one kind at one place
    is_placed: bool = True  # False if the place only stands for code that wasn't recorded


@dataclass
class Memory:
    """What is remembered about a model, or about a check. A `watch` in a loop is a new check in each step."""

    told: set[Hashable] = field(default_factory=set)
    calls: set[bool] = field(default_factory=set)  # the grad modes in which a call has been linted
    is_done: bool = False  # its first steps are over
    models: int = 0  # that this check has met


class Memories:
    """What a job's lints remember, for as long as each model or check lives."""

    def __init__(self) -> None:
        self.called_in_training: WeakTable[nn.Module, None] = WeakTable()  # since their latest update
        self._memories: WeakTable[object, Memory] = WeakTable()

    def of_check(self, check: Check) -> Memory:
        """The memory that all calls under the same `checked`, `watch` or `set_debug` share."""
        return self._memories.setdefault(check.incidents, Memory())

    def of_model(self, model: object, check: Check) -> Memory:
        """A model's memory. Its first steps are over from the start if the check has met too many models."""
        if model not in self._memories:
            of_check = self.of_check(check)
            of_check.models += 1
            is_too_many = of_check.models > _MAX_MODELS
            self._memories[model] = Memory(calls={False, True}, is_done=True) if is_too_many else Memory()
        return self._memories[model]


def tell(findings: Iterable[Finding], memories: Sequence[Memory]) -> None:
    """Print those that are new to all of these memories."""
    for finding in findings:
        key = finding.kind, finding.place, finding.cause
        is_known = any((key if finding.is_placed else finding.kind) in memory.told for memory in memories)
        for memory in memories:
            memory.told |= {key, finding.kind}
        if not is_known and sys.stderr is not None:
            where = f" at {clip_middle(finding.place, 200)}" if finding.place else ""
            where += ranks.on_rank(ranks.place()[0])
            sys.stderr.write(f"fxdebug: {finding.kind}{where}: {clip(finding.message, 400)}\n")


def stack_of(tape: Tape, op: Op) -> RawStack:
    return [*op.stack, *(place for scope in op.scope.outwards() for place in scope.stack), *tape.caller]


def place_of(stack: RawStack) -> str:
    """The innermost line of the user's own script, or else of a library."""
    from fxdebug.capture.source import Sources  # which a job without findings never loads

    own = [place for place in stack if stacks.is_own_script(place[0].co_filename)]
    return spelled(Sources().frames(own or stack))


def spelled(frames: Sequence[Frame]) -> str:
    return f"{frames[-1].file}:{frames[-1].line}" if frames else ""
