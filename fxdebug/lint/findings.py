"""What a lint has found, and printing it once."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from fxdebug.calls import ranks
from fxdebug.capture import stacks
from fxdebug.capture.tape import Op, RawStack, Tape
from fxdebug.job.model import Check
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


_memories: WeakTable[object, Memory] = WeakTable()


def memory_of(owner: object) -> Memory:
    return _memories.get(owner) or _memories.setdefault(owner, Memory())


def memory_under(model: object, check: Check) -> Memory:
    """A model's, which is over from the start if the check has met too many."""
    if model not in _memories:
        job = memory_of(check.ledger.incidents)
        job.models += 1
        _memories[model] = Memory() if job.models <= _MAX_MODELS else Memory(calls={False, True}, is_done=True)
    return _memories[model]


def tell(findings: Iterable[Finding], memories: Sequence[Memory]) -> None:
    """Print those that are new to all of these memories."""
    for finding in findings:
        key = finding.kind, finding.place, finding.cause
        is_known = any((key if finding.is_placed else finding.kind) in memory.told for memory in memories)
        for memory in memories:
            memory.told |= {key, finding.kind}
        if not is_known and sys.stderr is not None:
            rank, _ = ranks.place()
            where = f" at {clip_middle(finding.place, 200)}" * bool(finding.place)
            where += "" if rank is None else f" on rank {rank}"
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
