"""The tape: summaries of what ran, kept small and free of tensors, frames and autograd nodes.

The hot path builds these objects, so rarely used fields are class-level defaults that cost nothing.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from fxdebug.capture import compat
from fxdebug.capture.ops import Spec
from fxdebug.capture.screen import Bounds
from fxdebug.capture.sites import Site
from fxdebug.capture.structure import Path
from fxdebug.schema.data import BadValues, Frame

RawStack = list[tuple[CodeType, int]]  # code objects and instruction offsets, the innermost first

TAG = "fxdebug"  # the key, in an autograd node's metadata, of the tape that recorded the node's op
OUTSIDE = -1  # in place of an op's index, for a tensor that no recorded op made


@dataclass(frozen=True)
class Note:
    """What the user said about a node or a module."""

    name: str = ""
    description: str = ""
    attributes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Taint:
    """Where a tensor's non-finite elements come from."""

    bounds: Bounds
    whole: bool  # infinite throughout
    faults: tuple["Value", ...] = ()  # the values in which its computed ones were born, the earliest first
    masks: tuple["Value", ...] = ()  # the values in which its harmless infinities were written
    exact: bool = True  # False if some of the faults may have been dropped on the way


@dataclass(frozen=True)
class Unread:
    """A tensor that is screened only once a result made from it is non-finite."""

    garbage_of: "Value | None" = None  # the `empty` whose leftover memory it may still hold


@dataclass(eq=False)
class Pending:
    """A screen whose result is still on the device."""

    started: tuple[Tensor, Tensor]


UNREAD = Unread()


class Memory:
    """Storage that several tensors view, so that a write through one reaches the others."""

    last_write: "Value | None" = None
    tainted_writes: tuple["Value", ...] = ()


class Value:
    """One state of one tensor. An in-place op gives the same tensor a new value."""

    taint: Taint | Unread | Pending | None = None  # None: known to be finite
    low: float | None = None  # its least element, where a deferred screen has read it
    memory: Memory | None = None
    seen_write: "Value | None" = None  # the last write to its memory that it reflects
    kept = False
    path: Path | None = None  # for an input: where in the arguments it stood
    owner: tuple[Site, str, bool] | None = None  # for module state: the module, the key, whether a buffer
    is_parameter = False
    gradient_slot: tuple[int, int] | None = None
    note: Note | None = None
    variable = ""
    fx_name = ""
    bad_values: BadValues | None = None
    made_nan_from: tuple["Value", ...] = ()  # the masks that were in its op's operands when it went bad

    def __init__(self, tensor: Tensor, op: int) -> None:
        self.op = op
        self.ref: Callable[[], Tensor | None] = weakref.ref(tensor)
        try:
            self.shape: tuple[int, ...] = tensor.shape
        except RuntimeError:
            self.shape = (tensor.size(0), *[-1] * (tensor.dim() - 1))  # a nested tensor
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.requires_grad = tensor.requires_grad

    def tensor(self) -> Tensor | None:
        """The tensor, if it is still alive."""
        tensor = self.ref()
        if tensor is None and self.owner is not None and (module := self.owner[0].ref()) is not None:
            return compat.own_parameters(module).get(self.owner[1])
        return tensor

    @property
    def faults(self) -> tuple["Value", ...]:
        return self.taint.faults if isinstance(self.taint, Taint) else ()


class Scope:
    """One call of a module, or the checked call itself."""

    result: Value | None = None
    results: tuple[Value | None, ...] = ()  # if it returned a tuple
    returned_none = False
    graph_stack: tuple[Frame, ...] | None = None  # as in Op

    def __init__(self, parent: "Scope | None", site: Site | None, stack: RawStack) -> None:
        self.parent = parent
        self.site = site
        self.stack = stack  # from the call up to the enclosing scope


@dataclass(frozen=True)
class GraphNode:
    """The node of a GraphModule that an op stands for."""

    name: str
    opcode: Any
    target: str
    inputs: tuple[str, ...] = ()
    module: str | None = None


class Op:
    """One call of a torch function. Its arguments have values in the place of tensors."""

    kwargs: dict[str, Any] | None = None
    outputs: tuple[Value, ...] = ()
    several = False  # it returned a sequence of tensors
    inplace = False
    first_node = end_node = 0  # the sequence numbers of the autograd nodes that it made
    facts: dict[str, Any] | None = None
    graph_node: GraphNode | None = None
    graph_stack: tuple[Frame, ...] | None = None  # the source lines that a GraphModule's node remembers
    ran = True

    def __init__(self, spec: Spec, scope: Scope, stack: RawStack) -> None:
        self.spec = spec
        self.scope = scope
        self.stack = stack
        self.inputs: list[Value] = []
        self.args: list[Any] = []


@dataclass(frozen=True)
class Call:
    """A real call, kept only for `save_tensors`."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool


class Tape:
    """What one checked call, or one stretch of a `watch` block, did."""

    check: Any = None  # what the checking layer wants back when a backward pass reaches this tape
    output: Op | None = None
    signature: tuple[CodeType, int] | None = None  # the callable's code, and how many parameters are bound
    outer_frames = 0  # how many frames of a top-level op's stack lie outside a `watch` block
    readable = True  # False once a failure makes it unsafe or costly to read more tensors
    broken = False  # fxdebug failed while recording, so the tape proves nothing

    def __init__(self, root: Scope, caller: RawStack) -> None:
        self.root = root
        self.caller = caller
        self.ops: list[Op] = []
        self.scopes: list[Scope] = []
        self.inputs: list[Value] = []
        self.outsiders: list[Value] = []  # parameters, buffers and constants
        self.pending: list[Value] = []
        self.calls: dict[Value, Call] = {}


with_gradients: "weakref.WeakSet[Tape]" = weakref.WeakSet()  # the tapes that a backward pass may still reach
