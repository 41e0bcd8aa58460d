"""The tape: summaries of what ran, kept small and free of tensors, frames and autograd nodes.

The hot path builds these objects, so rarely used fields are class-level defaults that cost nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxdebug import compat, compat_fsdp
from fxdebug.capture.batches import Samples
from fxdebug.capture.modules import Site, Tree
from fxdebug.capture.specs import Spec
from fxdebug.safety.interrupts import let_through
from fxdebug.safety.weak import Ref
from fxdebug.schema.data import BadValues, Frame
from fxdebug.schema.facts import Facts
from fxdebug.tensors.containers import Path
from fxdebug.tensors.reading import shape_of
from fxdebug.tensors.screen import Bounds, Started

RawStack = list[tuple[CodeType, int]]  # code objects and instruction offsets, the innermost first

TAG = "fxdebug"  # the key, in an autograd node's metadata, of the tape that recorded the node's op
PIN = "fxdebug.op"  # likewise, of the tape and op behind a node that was made after that op had ended
SHALLOW = 32  # ops or autograd nodes: so short a chain needs no `compat.free_gently`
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

    source: "Value | None" = None  # whose unscreened contents it still holds, such as an `empty`'s garbage


@dataclass(eq=False)
class Pending:
    """A screen whose result is still on the device."""

    started: Started


UNREAD = Unread()


class Memory:
    """Storage that several tensors view, so that a write through one reaches the others."""

    last_write: "Value | None" = None
    tainted_writes: tuple["Value", ...] = ()
    is_arriving = False  # on the host, from a `non_blocking` copy


class Value:
    """One state of one tensor. An in-place op gives the same tensor a new value."""

    taint: Taint | Unread | Pending | None = None  # None: known to be finite
    bounds: Bounds | None = None  # where they were read
    samples: Samples | None = None  # for a tensor from a DataLoader
    earlier: "tuple[Tape, Value] | None" = None  # for a faulty tensor that an earlier tape of the same code made
    memory: Memory | None = None
    seen_write: "Value | None" = None  # the last write to its memory that it reflects
    kept = False
    overwritten = False
    path: Path | None = None  # for an input: where in the arguments it stood
    owner: tuple[Site, str, bool] | None = None  # for module state: the module, the key, whether a buffer
    is_parameter = False
    gradient_slot: tuple[int, int] | None = None
    note: Note | None = None
    variable = ""
    fx_name = ""
    graph_stack: tuple[Frame, ...] = ()  # for a graph's placeholder or attribute: its line of the generated code
    state_path = ""  # for a parameter or buffer that a graph takes as an input
    bad_values: BadValues | None = None
    stands_for: tuple["Value", ...] = ()  # later origins whose positions were merged with its own
    found_at = 0  # among the faults that came from outside, the rank in which it was noticed
    written_unseen = False  # it went bad through a write that no torch function made
    is_arriving = False  # its data may not have reached the host yet, so its operands' screens stand for its own
    is_by_flags = False  # its taint was judged from bounds alone, once its operands were gone
    same_as: "Value | None" = None  # whose node it shares: a shard's DTensor, or a guarded result's twin in the replay

    def __init__(self, tensor: Tensor, op: int) -> None:
        self.op = op
        self.ref: Callable[[], Tensor | None] = Ref(tensor)
        try:
            self.shape: tuple[int, ...] = tensor.shape
        except RuntimeError as error:
            let_through(error)
            self.shape = shape_of(tensor)  # not called at once, since this is done for every result
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.requires_grad = tensor.requires_grad

    def tensor(self) -> Tensor | None:
        """The tensor, if it is still alive."""
        tensor = self.ref()
        if tensor is None and self.owner is not None and (module := self.owner[0].ref()) is not None:
            return compat.own_parameters(module).get(self.owner[1])
        return tensor

    def forget_screen(self) -> None:
        """Have it screened anew, since its tensor has been written unseen."""
        self.taint, self.overwritten, self.memory, self.bounds = UNREAD, False, None, None

    @property
    def peak(self) -> float | None:
        """Its greatest magnitude, if it was measured and is finite."""
        return None if self.bounds is None or self.bounds.flag else self.bounds.largest

    @property
    def is_floating(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_inexact(self) -> bool:
        """Whether it is floating or complex, and so could take a gradient."""
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def is_stale(self) -> bool:
        """Whether its tensor has been written since."""
        return self.overwritten or (self.memory is not None and self.memory.last_write is not self.seen_write)

    @property
    def faults(self) -> tuple["Value", ...]:
        return self.taint.faults if isinstance(self.taint, Taint) else ()


def ancestors_of(values: Sequence[Value], parents: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """The values, their parents, those parents' parents and so on, the nearest first."""
    found, seen = list(values), set(values)
    for value in found:
        yield value
        for parent in parents(value):
            if parent not in seen:
                seen.add(parent)
                found.append(parent)


def weights_of(models: Sequence[nn.Module], outsiders: Iterable[Value]) -> list[Tensor]:
    """The models' parameters, and those of the values that are leaves and take a gradient."""
    leaves = (value.tensor() for value in outsiders if value.requires_grad and not value.gradient_slot)
    held: list[Tensor] = [weight for model in models for weight in model.parameters()]
    held += [weight for model in models for pair in compat_fsdp.shards_and_wholes(model) for weight in pair]
    return list({id(weight): weight for weight in (*held, *leaves) if weight is not None}.values())


def taints_of(values: Iterable[Value]) -> list[Taint]:
    """The taints of those that are known to be non-finite."""
    return [value.taint for value in values if isinstance(value.taint, Taint)]


def masks_of(values: Iterable[Value]) -> tuple[Value, ...]:
    """The values in which their harmless infinities were written, each once."""
    return tuple(dict.fromkeys(mask for taint in taints_of(values) for mask in taint.masks))


class Trainable(Value):
    """A parameter that requires a gradient. There are as many as ops, so nothing is read off it until asked.

    It is the one tensor that a tape holds, and autograd's graph holds it for just as long.
    """

    op = OUTSIDE
    taint = UNREAD
    is_parameter = requires_grad = True

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def ref(self) -> Tensor:
        return self._parameter

    shape = property(lambda self: self._parameter.shape)
    dtype = property(lambda self: self._parameter.dtype)
    device = property(lambda self: self._parameter.device)


class Scope:
    """One call of a module, or the checked call itself."""

    result: Value | None = None
    results: tuple[Value | None, ...] = ()  # if it returned a tuple
    returned_none = False
    is_stock = False  # only torch's own code runs in it, so its ops' stacks have nothing to show

    def __init__(self, parent: "Scope | None", site: Site | None, stack: RawStack) -> None:
        self.parent = parent
        self.site = site
        self.stack = stack  # from the call up to the enclosing scope

    def outwards(self) -> Iterator["Scope"]:
        """This scope and those around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(frozen=True)
class GraphNode:
    """The node of a GraphModule that an op stands for."""

    name: str
    opcode: Any
    target: str
    inputs: tuple[str, ...] = ()
    line: Frame | None = None  # of the generated code, if the user's line is only that of a call around it


class Subgraph(NamedTuple):
    """One call of a subgraph by a higher-order op."""

    caller: "Op"
    path: str  # under the caller's module, such as "cond.true_branch"
    label: str
    type: str = "subgraph"


class Update(NamedTuple):
    """An operand that an op is about to write on the side."""

    parameter: str
    old: Value
    version: int


class Op:
    """One call of a torch function. Its arguments have values in the place of tensors."""

    kwargs: dict[str, Any] | None = None
    outputs: tuple[Value, ...] = ()
    several = False  # it returned a sequence of tensors
    targets: Sequence[Value] = ()  # the operands that it writes in place
    updates: Sequence[Update] = ()  # those that it writes on the side
    counted_writes: Sequence[Value] = ()  # those of them whose version moved, so that autograd knows of the write
    is_non_blocking = False  # it copies from an accelerator, and doesn't wait for that
    suspect = False  # some operand is not known to be finite
    is_tainted = False  # some operand is known not to be
    first_node = end_node = 0  # the sequence numbers of the autograd nodes that it made
    facts: Facts | None = None
    graph_node: GraphNode | None = None
    graph_stack: tuple[Frame, ...] | None = None  # the lines that a graph's node remembers, or its generated one
    graph_module: tuple[str, str] | None = None  # and its module's path and type
    subgraphs: tuple[Subgraph, ...] = ()  # that it lies in, the outermost first
    sources: Sequence[list[Value]] = ()  # of a higher-order op: for each result, the values that it comes from
    places: dict[int, dict[Value, Tensor]] | None = None  # and where each origin's NaN lie in it
    ran = True
    had_grad_mode = True

    def __init__(self, spec: Spec, scope: Scope, stack: RawStack) -> None:
        self.spec = spec
        self.scope = scope
        self.stack = stack
        self.inputs: list[Value] = []
        self.args: list[Any] = []

    @property
    def written_in_place(self) -> Sequence[Value]:
        """Its targets, unless it changes only their shape or flags, as `t_` does."""
        return () if self.spec.role == "view" else self.targets

    def argument(self, position: int, name: str) -> Any:
        """An argument, whether it was passed by position or by name."""
        return self.args[position] if position < len(self.args) else self.keyword(name)

    def keyword(self, name: str) -> Any:
        """An argument that was passed by name, or None."""
        return self.kwargs.get(name) if self.kwargs else None


def restore_requires_grad(ops: Sequence[Op]) -> None:
    """Give the values of a Function's forward the `requires_grad` that they will have in its backward."""
    for op in ops:
        if op.spec.name not in ("detach", "data") and any(value.requires_grad for value in op.inputs):
            for value in op.outputs:
                value.requires_grad = value.is_inexact


@dataclass(frozen=True)
class Call:
    """A real call, kept only for `save_tensors`."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool


class Tape:
    """What one checked call, or one step of a block or a program, did."""

    output: Op | None = None
    main: Tree | None = None  # the checked module's tree; None for a function or a block
    prefix = ""  # that module's path, if it is a part of a checked model called on its own
    signature: tuple[CodeType, int] | None = None  # the callable's code, and how many parameters are bound
    is_recording = True
    is_retired = False
    is_cited = False  # as the `earlier` of a later tape's value, so it must stay whole
    is_block = False  # of a `watch` or a program
    is_of_a_program = False  # so it holds much that has nothing to do with a failure
    is_partial = False  # it lacks some of what the call did, so it can't show what went unused
    is_screened = True  # False for a call that is expected to repeat an incident: only its results are read
    reads_at_once = True  # also on an accelerator, where its screens otherwise wait for the end of a pass
    has_deferred = False  # one of them has
    is_measured = False  # its values have their `bounds`, and so do their gradients
    outer_frames = 0  # how many frames of a top-level op's stack lie outside the block
    losses: Sequence[Value] = ()  # from which a backward pass has started
    is_of_gradients = False  # it is the run of one of AOTAutograd's backward graphs
    saved_for_backward: Sequence[Value] = ()  # the results of a forward graph that only such a graph takes
    readable = True  # False once a failure makes it unsafe or costly to read more tensors
    broken = False  # fxdebug failed while recording, so the tape proves nothing

    def __init__(self, root: Scope, caller: RawStack) -> None:
        self.root = root
        self.caller = caller
        self.first_node = compat.next_sequence_nr()
        self.ops: list[Op] = []
        self.scopes: list[Scope] = []
        self.trees: dict[Tree, None] = {}  # of the outermost modules that it called
        self.inputs: list[Value] = []
        self.outsiders: list[Value] = []  # parameters, buffers and constants
        self.calls: dict[Value, Call] = {}

    def op_of(self, value: Value) -> Op | None:
        """The op that made a value, or None if it came from outside."""
        return None if value.op == OUTSIDE else self.ops[value.op]

    def inputs_of(self, value: Value) -> list[Value]:
        """The inputs of the op that made a value, or none if it came from outside."""
        return [] if value.op == OUTSIDE else self.ops[value.op].inputs

    def function_of(self, value: Value) -> str:
        """The bare name of the op that made a value, or nothing if it came from outside."""
        return "" if value.op == OUTSIDE else self.ops[value.op].spec.name

    def models(self) -> list[nn.Module]:
        """The outermost modules that it called, if they still live."""
        trees = [self.main] if self.main else self.trees
        return [module for tree in trees if (module := tree.root()) is not None]

    def weights(self) -> list[Tensor]:
        """The parameters of its models, and any other leaf that it used which takes a gradient."""
        return weights_of(self.models(), self.outsiders)

    def end_at(self, failed: Op) -> None:
        """End the tape at an op that has turned out to have failed. Neither its results nor what follows counts."""
        del self.ops[self.ops.index(failed) + 1 :]
        failed.outputs, failed.several, self.output, self.losses = (), False, None, ()

    def retire(self) -> None:
        """Forget everything, though autograd's graph may hold the tape for long yet."""
        self.__dict__ = {"is_retired": True, "is_recording": False, "broken": True, "ops": []}

    def parameter_name(self, key: int | str) -> str:
        """The name of the checked callable's argument at this position, or under this keyword."""
        if isinstance(key, str):
            return key
        names: tuple[str, ...] = ()
        if self.signature is not None:
            code, bound = self.signature
            names = code.co_varnames[bound : code.co_argcount]
        return names[key] if key < len(names) else f"input_{key}"
