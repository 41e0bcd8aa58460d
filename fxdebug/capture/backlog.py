"""The latest ops of a program, which go onto its tape only if something asks for them.

To record a small op costs several times what the op does, and a healthy step's tape is never read. So the op's operands
and results are just held until the step ends, as long as they are small and no op writes in place. NumPy writes unseen,
so an operand in its memory is copied, and a result is screened before it is handed over.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from fxdebug import compat
from fxdebug.capture.specs import Spec
from fxdebug.capture.stacks import FlatStack
from fxdebug.capture.tape import Scope
from fxdebug.capture.values import LITERALS, Unheld
from fxdebug.compat import next_sequence_nr
from fxdebug.safety.interrupts import let_through
from fxdebug.schema import ops
from fxdebug.tensors.containers import replace
from fxdebug.tensors.reading import FLOATING

_ROOM = 16 << 20  # bytes
_ENTRY = 1024  # bytes, for the bookkeeping of an entry, or of a list among its arguments
_PIECE = 1 << 17  # bytes: a tensor in a larger storage may be a small piece of it
_MANY_CALLS, _MANY_ENTRIES = 16, 256  # what is held for longer costs the garbage collector much
_MAX_FILES = 48
_TO_NUMPY = ops.TO_NUMPY | {"dlpack"}
_MAX_ITEMS = 1024  # of one argument
_KEPT_AS_THEY_ARE = LITERALS | {slice, np.float32, np.float64, np.int32, np.int64}
_SCREENABLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_STRIDED = torch.strided
_grad_fn = operator.attrgetter("grad_fn")

Begun = tuple[Any, ...]  # an entry's fields in their order from `what` on, and then each of its arguments


class Entry(NamedTuple):
    """An op, a guarded call or the end of a scope, with all that it takes to record it later."""

    result: Any
    end_node: int
    what: Any
    func: Any
    scope: Scope
    stack: FlatStack
    has_grad: bool
    first_node: int
    kwargs: Any
    copies: Sequence[tuple[Any, Any]]  # of the operands in NumPy's memory
    args: Sequence[Any]

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Entry":
        """The entry whose fields these are, with each argument as a field of its own."""
        args_at = len(cls._fields) - 1
        return cls._make((*fields[:args_at], fields[args_at:]))

    @classmethod
    def ended(cls, begun: Begun, result: Any, end_node: int) -> "Entry":
        return cls.of((result, end_node, *begun))

    def operands(self) -> tuple[Any, Any]:
        """Its arguments, with the copy in the place of each operand that NumPy has written to since."""
        old = {id(operand): copy for operand, copy in self.copies if _bytes_of(operand) != _bytes_of(copy)}
        operands = self.args, self.kwargs
        for kind in (Tensor, np.ndarray) if old else ():
            operands = replace(operands, kind, lambda item: old.get(id(item), item))
        return operands


_FIRST_NODE = Entry._fields.index("first_node") - Entry._fields.index("what")


class Backlog:
    """Call its methods with torch functions disabled. What it turns down has to be recorded at once.

    An object for each entry would keep the garbage collector busy, so all their fields lie in one list.
    """

    running: Begun | None = None  # the op that has begun, and is not held yet
    awaits_backward = False  # the running op is a `backward`
    is_over = False  # a `backward` has ended the step
    _calls = _last_call = 0  # how many entries are guarded calls, and the index of the last
    _holds_pieces = False  # of tensors or arrays, which they keep alive and which may be of any size
    _copies: Sequence[tuple[Any, Any]] = ()  # that `_held` has made of the next op's operands

    def __init__(self, earlier: "Backlog | None" = None) -> None:
        """Of an earlier one it keeps the entries that the next call's inputs are likely to come from."""
        self._fields: list[Any] = []
        self._ends = [0]  # of the entries' fields
        if earlier is not None and earlier._calls:
            start = earlier._ends[earlier._last_call]
            self._fields = earlier._fields[start:]
            self._ends = [end - start for end in earlier._ends[earlier._last_call :]]
        self.cleared = len(self._ends) - 1  # so many entries have had their screen
        self._room = _ROOM
        self._own: set[int] = set()  # the ids of the tensors whose memory is counted, and is torch's alone
        self._with_nodes: list[Tensor] = []  # the results of the entries in which autograd has made a node
        # The results that have had no screen yet, without dimensions and with some
        self._numbers: list[Tensor] = []
        self._arrays: list[Tensor] = []

    def entries(self) -> list[Entry]:
        return [Entry.of(self._fields[start:end]) for start, end in itertools.pairwise(self._ends)]

    def autograd_nodes(self) -> set[Any]:
        """The nodes of its results."""
        return set(map(_grad_fn, self._with_nodes)) - {None}

    @property
    def is_long(self) -> bool:
        """Whether a step that has no backward pass in sight should end."""
        is_long = self._calls >= _MANY_CALLS and len(self._ends) > _MANY_ENTRIES
        return self._holds_pieces or self._room < _ROOM // 2 or is_long

    def begin_op(self, spec: Spec, func: Any, args: Any, kwargs: Any, stack: FlatStack, scope: Scope) -> bool:
        """Make it the running op, unless its operands don't fit."""
        if kwargs and ("out" in kwargs or kwargs.get("inplace") or (kwargs := self._named(kwargs, None)) is None):
            return False
        for item in args:
            if id(item) not in self._own and type(item) not in _KEPT_AS_THEY_ARE:
                args = self._held(args, None)
                if args is None:
                    return False
                break
        if spec.name in _TO_NUMPY:
            self._own.clear()
            if not self.is_clear():
                return False
        self.running = spec, func, scope, stack, is_grad_enabled(), next_sequence_nr(), kwargs, self._copies, *args
        self._copies = ()
        return True

    def end_op(self, spec: Spec, args: Any, result: Any) -> bool:
        """Hold the running op with its result, unless that doesn't fit."""
        begun, role = self.running, spec.role
        if begun is None:
            return False
        if role == "read":
            return self._add(begun, None, ())
        tensors = result if isinstance(result, tuple) else (result,)
        for tensor in tensors:
            if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not _STRIDED:
                return False
            size, dtype = tensor.nbytes, tensor.dtype
            self._room -= size
            if role != "view" or (args and id(args[0]) in self._own):
                self._own.add(id(tensor))
            if dtype in _SCREENABLE:
                if size and (role == "compute" or not _stays_finite(args, dtype)):
                    (self._arrays if tensor.ndim else self._numbers).append(tensor)
            elif dtype in FLOATING:
                return False
        return self._add(begun, result, tensors)

    def begin_call(
        self, what: Any, args: Any, kwargs: Any, stack: FlatStack, scope: Scope, graph_size: float
    ) -> Begun | None:
        """Begin a module's call, to be handed to `end_call`. An object such as a cache is not held."""
        if graph_size > self._room:
            return None
        self._room -= int(graph_size)
        args, kwargs = self._held(args, Unheld), kwargs and self._named(kwargs, Unheld)
        if args is None or kwargs is None:
            return None
        return what, None, scope, stack, is_grad_enabled(), next_sequence_nr(), kwargs, (), *args

    def end_call(self, begun: Begun, result: Any, tensors: list[Tensor]) -> bool:
        """Hold a call with the tensors in its result, which have had their screen, unless they don't fit."""
        if self._held(tensors, Unheld) is None:
            return False
        self._last_call = len(self._ends) - 1
        self._calls += 1
        return self._add(begun, result if type(result) is Tensor else tensors, tensors)

    def end_scope(self, scope: Scope, result: Any) -> bool:
        """Note that a module whose ops are here has returned, unless its result is none of theirs."""
        begun = scope, None, scope, (), is_grad_enabled(), next_sequence_nr(), None, ()
        return id(result) in self._own and self._add(begun, result, ())

    def is_clear(self) -> bool:
        """Whether no result so far holds NaN or +inf, and none is -inf as a loss might be. Any other -inf is a mask."""
        try:
            if self._numbers and not math.isfinite(sum(map(Tensor.item, self._numbers))):
                return False
            if self._arrays and not compat.call_unobserved(_highest, self._arrays) < math.inf:
                return False
        except RuntimeError as error:  # a nested tensor
            let_through(error)
            return False
        self._numbers, self._arrays, self.cleared = [], [], len(self._ends) - 1
        return True

    def _add(self, begun: Begun, result: Any, tensors: Sequence[Tensor]) -> bool:
        self._room -= _ENTRY
        if self._room < 0:
            return False
        fields, end_node = self._fields, next_sequence_nr()
        if end_node != begun[_FIRST_NODE]:
            self._with_nodes += tensors
        fields[self._ends[-1] :] = result, end_node, *begun  # over any that an interrupt has left without an end
        self._ends.append(len(fields))
        self.running = None
        return True

    def _named(self, kwargs: dict[str, Any], stand_in: Callable[[str], Any] | None) -> dict[str, Any] | None:
        if _KEPT_AS_THEY_ARE.issuperset(map(type, kwargs.values())):
            return kwargs.copy()
        held = self._held(kwargs.values(), stand_in)
        return None if held is None else dict(zip(kwargs, held, strict=True))

    def _held(self, items: Iterable[Any], stand_in: Callable[[str], Any] | None) -> list[Any] | None:
        """The items, with copies of the lists among them. None if they don't fit."""
        held = []
        for item in items:
            kind = type(item)
            if kind in _KEPT_AS_THEY_ARE or id(item) in self._own:
                pass
            elif kind is Tensor or kind is Parameter:
                if not item.is_cpu or item.layout is not _STRIDED:
                    return None
                self._room -= item.nbytes
                if not item.requires_grad:
                    self._note_storage(item, is_of_an_op=stand_in is None)
                elif not item.is_leaf:  # as a model's output, which many ops may read
                    self._own.add(id(item))
            elif kind is list or kind is tuple:
                self._room -= _ENTRY
                if len(item) > _MAX_ITEMS or (inside := self._held(item, stand_in)) is None:
                    return None
                item = kind(inside)
            elif kind is np.ndarray:
                self._room -= item.nbytes
                self._hold_foreign(item, is_of_an_op=stand_in is None)
            elif stand_in is None or isinstance(item, Tensor | dict | list | tuple):
                return None
            else:
                item = stand_in(kind.__name__)
            held.append(item)
        return held if self._room >= 0 else None

    def _note_storage(self, tensor: Tensor, *, is_of_an_op: bool) -> None:
        storage = tensor.untyped_storage()
        if not storage.resizable() or storage.is_shared():
            self._hold_foreign(tensor, is_of_an_op=is_of_an_op)
        elif storage.nbytes() > _PIECE:
            self._holds_pieces = True

    def _hold_foreign(self, item: Tensor | np.ndarray, *, is_of_an_op: bool) -> None:
        """Take in what lies in NumPy's memory, or in that of a DataLoader's worker, which holds a file open."""
        self._holds_pieces = True
        if isinstance(item, Tensor) and item.is_shared():
            self._room -= _ROOM // _MAX_FILES
            return
        self._room -= item.nbytes
        if is_of_an_op and self._room >= 0:
            self._copies = [*self._copies, (item, item.clone() if isinstance(item, Tensor) else item.copy())]


def _bytes_of(item: Tensor | np.ndarray) -> bytes:
    if isinstance(item, np.ndarray):
        return item.tobytes()
    return item.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def _stays_finite(args: Sequence[Any], dtype: torch.dtype) -> bool:
    """Whether an op that computes nothing is no cast either, and so needs no screen."""
    return bool(args) and getattr(args[0], "dtype", None) is dtype


def _highest(tensors: list[Tensor]) -> float:
    return compat.flatten_together(tensors).max().item()
