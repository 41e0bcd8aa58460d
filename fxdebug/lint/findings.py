"""What a rule has found, and the words for the places that it names."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType

from fxdebug.blame.blame import Culprit
from fxdebug.capture import source, stacks
from fxdebug.capture.tape import Op, RawStack, Tape
from fxdebug.lint.symptoms import Symptom
from fxdebug.lint.weights import Watched

_SPELLINGS = {"data": ".data", "tensor": "torch.tensor", "getitem": "the indexing"}


@dataclass
class Finding:
    """A mistake that a rule suspects from one step. One that needs no symptom is certain."""

    wording: str  # its key in analysis/mistakes.py
    red: Op | None  # it needn't be on the tape
    stack: RawStack
    names: dict[str, object] = field(default_factory=dict)  # for the blanks in the wording
    symptom: Symptom | None = None
    times: int = 3  # steps in which it has to be seen
    related: Sequence[Culprit] = ()
    unmoved: Sequence[Watched] = ()  # it is void once one of these changes
    starved: Sequence[Watched] = ()  # or once one of these gets a gradient
    may_be_a_long_start: bool = False  # so a flat loss is no reason to report it early
    is_a_lint: bool = True  # `lint=True` prints it without waiting for the symptom
    is_of_this_rank: bool = False  # no other rank reports it

    @property
    def key(self) -> Hashable:
        return self.wording, *own_line(self.stack)


def found_at(tape: Tape, op: Op, wording: str, **names: object) -> Finding:
    """A finding whose red node is this op. Its wording can name that as `op`."""
    return Finding(wording, op, stack_of(tape, op), {"op": op_name(tape, op), **names})


def stack_of(tape: Tape, op: Op) -> RawStack:
    return [*op.stack, *(place for scope in op.scope.outwards() for place in scope.stack), *tape.caller]


def own_line(stack: RawStack) -> RawStack:
    """The innermost line of the user's own script, or else of a library."""
    visible = [place for place in stack if stacks.is_users(place[0].co_filename)]
    return [place for place in visible if stacks.is_own_script(place[0].co_filename)][:1] or visible[:1]


def is_written_by_the_user(stack: RawStack) -> bool:
    """Whether the innermost line that isn't torch's is in the user's own script, and not in a library."""
    files = (code.co_filename for code, _ in stack if stacks.is_users(code.co_filename))
    return stacks.is_own_script(next(files, "<string>"))


def at(stack: RawStack) -> str:
    """` at net.py:31`, or nothing."""
    return "".join(f" at {_line(*place)}" for place in own_line(stack))


def _line(code: CodeType, offset: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{source.position(code, offset)[0]}"


def op_name(tape: Tape, op: Op) -> str:
    """`detach at net.py:14`, or for one of torch's layers `body.1 (ReLU) at net.py:12`."""
    stack = stack_of(tape, op)
    innermost = next((place for place in stack if stacks.is_users(place[0].co_filename)), None)
    if innermost is None or [innermost] == own_line(stack):
        return layer_of(op) + at(stack)
    return f"{layer_of(op)} at {_line(*innermost)} (called{at(stack)})"


def layer_of(op: Op) -> str:
    """The layer of torch's own that ran the op, or else the op itself."""
    site = op.scope.site
    if site is not None and type(site.ref()).__module__.startswith("torch.nn."):
        return layer_name(site.path, site.type)
    return _SPELLINGS.get(op.spec.name, op.spec.name)


def is_in_a_model(op: Op) -> bool:
    """False for an op of the loop, or of a module without weights, such as a loss."""
    return op.scope.site is not None and op.scope.site.tree.has_weights


def layer_name(path: str, kind: str) -> str:
    """`body.1 (ReLU)`, or `layer 1 (ReLU)`."""
    if not path:
        return kind
    return f"layer {path} ({kind})" if path.isdigit() else f"{path} ({kind})"
