"""A failure in the tape's own terms, before its nodes have names."""

from dataclasses import dataclass, field
from typing import Literal

from fxdebug.capture.tape import Call, Op, RawStack, Tape, Value
from fxdebug.interrupts import suppress
from fxdebug.schema.data import BadValues, Flag
from fxdebug.schema.facts import Facts

Culprit = Op | Value


@dataclass
class Blame:
    tape: Tape
    kind: Literal["exception", "nonfinite"]
    phase: Literal["forward", "backward"]
    red: Culprit | None
    message: str  # with a `leaf`, only the predicate: "holds NaN"
    error_type: str = "NonFiniteError"
    leaf: Value | None = None  # whose gradient is the message's subject
    related: list[Culprit] = field(default_factory=list)
    path: list[Culprit] = field(default_factory=list)
    candidates: list[Culprit] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)  # for the red node; values and ops become names
    bad_values: BadValues | None = None
    frames: RawStack = field(default_factory=list)
    gradients: dict[Value, Flag | None] = field(default_factory=dict)
    call: Call | None = None
    received: bool = False
    replayed: bool = False  # a replay of the call ran to its end
    error_id: int | None = None  # of the exception, which the tape must not keep alive

    def sentence(self, leaf_name: str = "a leaf") -> str:
        """The whole message. A leaf has no name of its own until the report is built."""
        return self.message if self.leaf is None else f"the gradient of {leaf_name} {self.message}"


def error_text(error: BaseException) -> str:
    """An exception's message, even if its own `__str__` is broken. The `traceback` module would swallow Ctrl-C."""
    with suppress(Exception):
        return str(error)
    return "<exception str() failed>"
