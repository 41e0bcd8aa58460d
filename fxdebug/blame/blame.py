"""A failure in the tape's own terms, before its nodes have names."""

from dataclasses import dataclass, field

from fxdebug.blame.python_reads import Reads
from fxdebug.capture.tape import Call, Op, RawStack, Tape, Value
from fxdebug.safety.interrupts import suppress
from fxdebug.schema.circumstances import Circumstances
from fxdebug.schema.data import BadValues, FailureKind, History, Mistake, Phase
from fxdebug.schema.facts import Facts
from fxdebug.tensors.screen import Bounds

Culprit = Op | Value
Gradients = dict[Value, Bounds | None]  # of the values that a pass reached; None for a finite one that wasn't measured

FLAGS_ONLY = "Only flags were kept on the device for this pass, so the elements could not be followed."


@dataclass
class Blame:
    tape: Tape
    kind: FailureKind
    phase: Phase
    red: Culprit | None
    message: str  # with a `leaf`, only the predicate: "holds NaN"
    error_type: str = "NonFiniteError"
    leaf: Value | None = None  # whose gradient is the message's subject
    related: list[Culprit] = field(default_factory=list)
    path: list[Culprit] = field(default_factory=list)
    # On its own tape, and on each later one that its value was carried to
    bad_results: list[tuple[Tape, list[Value]]] = field(default_factory=list)
    candidates: list[Culprit] = field(default_factory=list)
    sequel: list[Op] = field(default_factory=list)  # nodes for what came after the tape: the loss, the update
    reads: Reads = field(default_factory=Reads)  # of values that led to the exception
    circumstances: Circumstances = field(default_factory=Circumstances)
    notes: list[str] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)  # for the red node; values and ops become names
    bad_values: BadValues | None = None
    frames: RawStack = field(default_factory=list)
    gradients: Gradients = field(default_factory=dict)
    call: Call | None = None
    received: bool = False
    is_incurable: bool = False  # it came under a loss scale, and would have under any other
    is_in_unrecorded_loss: bool = False  # it began after the model, in code that is on no tape
    replayed: bool = False  # a replay of the call ran to its end
    error_id: int | None = None  # of the exception, which the tape must not keep alive

    # Of a mistake, which is reported some steps after the one on its tape
    mistake: Mistake | None = None
    weights: dict[str, Value] = field(default_factory=dict)  # those on the tape, by the names that `mistake` has
    history: History | None = None

    @property
    def complaint(self) -> str:
        """The red op's own message, even if another exception was raised from it."""
        return self.facts.get("own_error", self.message)

    def sentence(self, leaf_name: str = "a leaf") -> str:
        """The whole message. A leaf has no name of its own until the report is built."""
        return self.message if self.leaf is None else f"the gradient of {leaf_name} {self.message}"


def error_text(error: BaseException) -> str:
    """An exception's message, even if its own `__str__` is broken. The `traceback` module would swallow Ctrl-C."""
    with suppress(Exception):
        return str(error)
    return "<exception str() failed>"
