"""The plain data of a report: frozen dataclasses that hold no tensor."""

from dataclasses import dataclass, field
from typing import Literal

from fxdebug.schema.circumstances import Circumstances
from fxdebug.schema.facts import Argument, Curve, Facts, Number

Flag = Literal["nan", "inf", "-inf"]
FailureKind = Literal["exception", "nonfinite", "divergence", "mismatch", "mistake", "hang", "killed"]
Phase = Literal["forward", "backward", "update", "data", "loop"]  # the last is any other code of the job's
Opcode = Literal["placeholder", "get_attr", "call_function", "call_method", "call_module", "output"]
PartKind = Literal["batch", "loss", "update"]
EditKind = Literal["added", "removed", "changed"]
Kind = Literal[
    "op",
    "input",
    "parameter",
    "buffer",
    "constant",  # any other tensor that no recorded op made: an attribute, a global, one from NumPy
    "piece",  # one result of an op with several; its only input is that op
    "rewritten",  # a tensor after a write through another view of it; inputs: its old self, then the writes
    "read",  # values taken out to Python (item, bool, tolist), or a backward call
    "number",  # a GraphModule's node that makes no tensor, such as size arithmetic
    "marker",  # plain Python that failed between ops; inputs: the tensors that the line mentions
    "probe",
    "output",
]
WeightState = Literal[
    "learning",
    "frozen",  # it has requires_grad=False
    "cut_off",  # the step uses it, and its gradient doesn't arrive or arrives as zero
    "outside",  # it gets a gradient, and no optimiser holds it
    "stuck",  # it gets a gradient and an optimiser holds it, but it doesn't change
    "unused",  # the step doesn't use it
]

MAX_HINTS = 2  # in a summary, after the cause and what to try

_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


@dataclass(frozen=True, slots=True)
class Frame:
    """One line of the user's code."""

    file: str
    line: int
    function: str
    code: str = ""  # the source line, without its indentation
    span: tuple[int, ...] = ()  # start and end, within `code`, of the running expression; empty if unknown
    last_line: int = 0  # of that expression, if it goes on past `line`


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A summary of one tensor. A ragged dimension has size -1."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    flag: Flag | None
    requires_grad: bool = False

    def __str__(self) -> str:
        """The short form, such as `f32[2,3]`."""
        return f"{short_dtype(self.dtype)}[{','.join(map(size_text, self.shape))}]"


@dataclass(frozen=True, slots=True)
class Node:
    """One node of the graph. A report lists them in the order in which they ran."""

    name: str  # unique within the report
    op: Opcode
    target: str
    module: str
    inputs: tuple[str, ...]  # in the order of the arguments; a tensor passed twice stands twice
    stack: tuple[Frame, ...]
    outputs: tuple[TensorInfo, ...]
    kind: Kind = "op"
    # The op's bare name, the same for every spelling: "add" for x + y, torch.add, x.add_ and aten.add.Tensor.
    function: str = ""
    inplace: bool = False
    label: str = ""  # the user's own name for it, from a variable or `annotate`; not unique
    description: str = ""
    attributes: dict[str, str] = field(default_factory=dict)  # the user's Graphviz attributes
    piece: int | None = None  # for a piece: which of its input's outputs it is
    ran: bool = True
    kept: bool = False  # used outside the graph: its size was read, or it outlived the call
    # One per output once a backward pass has reached the node; None for an output that got no gradient.
    gradients: tuple[TensorInfo | None, ...] = ()
    args: tuple[Argument, ...] = ()  # facts.py describes these three
    kwargs: dict[str, Argument] = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)


@dataclass(frozen=True, slots=True)
class ModuleInfo:
    """A module that ran, or that holds one that did."""

    path: str
    type: str
    label: str = ""
    description: str = ""
    attributes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Operand:
    """One tensor that went into the red node."""

    role: str  # "input", "weight", "tensors[1]"
    node: str
    dims: tuple[int, ...] = ()  # its dimensions that disagree with another operand's, counted from 0


@dataclass(frozen=True, slots=True)
class BadValues:
    """The non-finite elements that the red node made, in its result or in a gradient."""

    count: int
    total: int
    coordinates: tuple[tuple[int, ...], ...] = ()  # the first few
    example: str = ""  # the op at the first of them, such as "log(-0.37) = nan"


@dataclass(frozen=True, slots=True)
class Failure:
    """What went wrong, and where."""

    kind: FailureKind
    phase: Phase
    node: str | None  # None when fxdebug doesn't know
    related: tuple[str, ...]
    error_type: str
    message: str
    hints: tuple[str, ...]
    operands: tuple[Operand, ...] = ()
    bad_values: BadValues | None = None
    # The nodes that carry the non-finite value, in the order of its travel: from the red node to the
    # output, or in backward from the red node to the leaf.
    path: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()  # other possible origins, where positions couldn't tell them apart
    frames: tuple[Frame, ...] = ()  # the user's frames inside the red node, such as a custom backward
    notes: tuple[str, ...] = ()  # limits of this report: what fxdebug couldn't see or prove
    received: bool = False  # this rank's own pass was clean; the value came through a collective


@dataclass(frozen=True, slots=True)
class Lint:
    """A warning about the graph's structure."""

    kind: str
    node: str
    message: str
    related: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class History:
    """One optimiser's training steps up to a report: the recent ones in full, and the older ones thinned."""

    steps: tuple[int, ...]
    # Each curve has a number per step. The series are those of "loss", "grad_norm", "lr", "loss_scale",
    # "max_norm" (of the clipping), "input_max" (the largest magnitude), "input_elements", "host_memory",
    # "device_memory" (in bytes) and "piled_up" (the steps whose gradients an update used) that the job has.
    series: dict[str, Curve]
    onset: int | None  # the step at which the numbers left their course; None if they never did
    weight_norms: dict[str, Curve] = field(default_factory=dict)  # by the parameter's path
    grad_norms: dict[str, Curve] = field(default_factory=dict)
    peak_steps: tuple[int, ...] = ()  # the steps in which each node's largest magnitude was measured
    peaks: dict[str, Curve] = field(default_factory=dict)  # by the node's name
    first_weight_norms: dict[str, float] = field(default_factory=dict)  # from before the first step
    calm_until: int | None = None  # the last step before any sign of trouble, or 0; None if there was no sign
    optimiser: str = ""  # its class
    param_groups: tuple[
        dict[str, float], ...
    ] = ()  # its "lr", "momentum" and the like, at the report; a flag is 0 or 1


@dataclass(frozen=True, slots=True)
class Ranges:
    """The least and the greatest element of the finite tensors that were measured, by their nodes' names."""

    values: dict[str, Curve]
    gradients: dict[str, Curve] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Part:
    """The nodes of a training step that lie before or after its models."""

    kind: PartKind
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Comparison:
    """How a run stands to that of a reference. An error is the norm of the difference over that of the tensor."""

    reference: str  # its name
    error: Number = None  # the largest of the outputs' or of the leaves' gradients'; None if nothing was compared
    tolerance: Number = None
    errors: dict[str, Number] = field(default_factory=dict)  # by name, of the nodes that the reference has too
    gradient_errors: dict[str, Number] = field(default_factory=dict)
    line: Frame | None = None  # the reference's own, for the red node
    notes: tuple[str, ...] = ()  # what could not be compared
    own_errors: dict[str, Number] = field(default_factory=dict)  # each op's, when it is given the reference's inputs
    stage: str | None = None  # the first wrong pass, or the stage of torch.compile at which the difference begins


@dataclass(frozen=True, slots=True)
class Weight:
    """How one weight fared in a training step. A norm is None where there was nothing to measure."""

    name: str
    state: WeightState
    node: str = ""  # if the graph has one for it
    norm: Number = None
    grad_norm: Number = None
    update_norm: Number = None  # of what the step added to it


@dataclass(frozen=True, slots=True)
class Mistake:
    """A mistake that raised nothing. The failure's message is its cause, and the first hint is what to try."""

    rule: str  # such as "no-gradient"
    symptom: str  # follows the model's name in the headline, such as "is not learning: its loss hasn't fallen"
    weights: tuple[Weight, ...] = ()


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a summary says of a failure: one cause, what to try, and the hints that add to them."""

    symptom: str  # follows the job's name in the headline, such as "was killed by SIGTERM"; empty for the usual one
    cause: str
    evidence: tuple[tuple[str, ...], ...] = ()  # lines, each a word for the margin and its text
    advice: str = ""
    hints: tuple[str, ...] = ()  # at most MAX_HINTS. The failure has them all.


@dataclass(frozen=True, slots=True)
class Edit:
    """What a pass did to one node, with the node's line of generated code before and after."""

    kind: EditKind
    before: str = ""
    after: str = ""
    former_inputs: tuple[str, ...] = ()  # the removed nodes that it used


@dataclass(frozen=True, repr=False)
class Run:
    """Everything known about one run of a model.

    New fields go here, with a default. The classes above have slots, so an older pickle would leave theirs unset.
    """

    name: str
    failure: Failure | None
    nodes: tuple[Node, ...]
    modules: tuple[ModuleInfo, ...] = ()
    lints: tuple[Lint, ...] = ()
    step: int | None = None  # which call of the model this was, counting from 1
    rank: int | None = None  # None outside torch.distributed
    world_size: int | None = None
    time: str = ""  # ISO 8601, in UTC
    training_step: int | None = None  # the one under way, counting from 1; None where nothing is trained
    history: History | None = None
    variable: str = ""  # what the program calls the model, if it has several of that class
    script_line: Frame | None = None  # the last line of the user's own script on the way to the red node
    ranges: Ranges | None = None
    parts: tuple[Part, ...] = ()
    comparison: Comparison | None = None  # in a report from `compare`
    circumstances: Circumstances | None = None  # of the failure
    plan: str = ""  # how the model's call was checked, such as "traced, because it has collectives"
    mistake: Mistake | None = None  # for a failure of that kind
    verdict: Verdict | None = None
    launched: str = ""  # when its process began, in the form of `time`
    edits: dict[str, Edit] | None = None  # by the node's name, in a report from `check_passes`


# A pickle lists the fields in order, and an older one lacks the last. Python 3.11.0 would replace a method.
for _grown in (Frame, History, Comparison):
    _grown.__setstate__ = lambda self, state: self.__init__(*state)  # type: ignore[union-attr]


def short_dtype(dtype: str) -> str:
    """`f32` for `float32`, `bf16` for `bfloat16`, and so on."""
    for long, short in _SHORT_DTYPES.items():
        if dtype.startswith(long):
            return short + dtype.removeprefix(long)
    return dtype


def size_text(size: int) -> str:
    """A dimension's size, or `?` for a ragged one."""
    return str(size) if size >= 0 else "?"
