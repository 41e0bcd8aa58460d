"""The latest ops of a program, which go onto its tape only if something asks for them.

To record a small op costs several times what the op does, and a healthy step's tape is never read. So the op's operands
and results are just held until the step ends, as long as they are small and no op writes in place. NumPy writes unseen,
so an operand in its memory is copied, and a result is screened before it is handed over.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from fxdebug import compat
from fxdebug.capture.specs import Spec
from fxdebug.capture.stacks import FlatStack
from fxdebug.capture.tape import Op, Scope
from fxdebug.capture.values import LITERALS, Unheld
from fxdebug.compat import next_sequence_nr
from fxdebug.safety.interrupts import let_through
from fxdebug.schema import ops
from fxdebug.tensors.containers import replace
from fxdebug.tensors.reading import FLOATING

_ROOM = 16 << 20  # bytes
_ENTRY = 1024  # bytes, for the bookkeeping of each list of arguments
_PIECE = 1 << 17  # bytes: a tensor in a larger storage may be a small piece of it
_MANY_CALLS, _LONG = 16, 256  # and entries. What is held for longer costs the garbage collector much.
_MAX_FILES = 48
_TO_NUMPY = ops.TO_NUMPY | {"dlpack"}
_MAX_ITEMS = 1024  # of one argument
_KEPT_AS_THEY_ARE = LITERALS | {slice, np.float32, np.float64, np.int32, np.int64}
_SCREENABLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_STRIDED = torch.strided
_UNFINISHED = object()


class Entry:
    """An op, a guarded call or the end of a scope, with all that it takes to record it later."""

    __slots__ = (
        "args", "copies", "end_node", "first_node", "func", "has_grad", "kwargs", "op", "result", "scope", "stack",
        "what",
    )  # fmt: skip

    def __init__(self, what: Any, func: Any, args: Sequence[Any], kwargs: Any, stack: FlatStack, scope: Scope) -> None:
        self.what, self.func = what, func
        self.args, self.kwargs = args, kwargs
        self.stack, self.scope = stack, scope
        self.has_grad = is_grad_enabled()
        self.first_node = self.end_node = next_sequence_nr()
        self.result: Any = _UNFINISHED
        self.copies: Sequence[tuple[Any, Any]] = ()  # of the operands in NumPy's memory
        self.op: Op | None = None  # if it was recorded while it still ran

    @property
    def has_returned(self) -> bool:
        return self.result is not _UNFINISHED

    def restore_operands(self) -> None:
        """Put its copy in the place of each operand that NumPy has written to since."""
        old = {id(operand): copy for operand, copy in self.copies if _bytes_of(operand) != _bytes_of(copy)}
        for kind in (Tensor, np.ndarray) if old else ():
            self.args, self.kwargs = replace((self.args, self.kwargs), kind, lambda item: old.get(id(item), item))


class Backlog:
    """Call its methods with torch functions disabled. What it turns down has to be recorded at once."""

    awaits_backward = False  # its last entry is a `backward` that is running
    is_over = False  # that has ended its step
    _calls = _last_call = 0  # how many are guarded calls, and the index of the last
    _holds_pieces = False  # of tensors or arrays, which they keep alive and which may be of any size

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = list(entries)
        self.cleared = len(self.entries)  # so many have had their screen
        self._copies: list[tuple[Any, Any]] = []  # for the entry that is being made
        self._room = _ROOM
        self._own: set[int] = set()  # the ids of the results that lie in memory which is counted, and is torch's alone
        self._numbers: list[Tensor] = []  # the results that have had no screen yet: those without dimensions,
        self._arrays: list[Tensor] = []  # and the others

    @property
    def is_long(self) -> bool:
        """Whether a step that has no backward pass in sight should end."""
        is_long = self._calls >= _MANY_CALLS and len(self.entries) > _LONG
        return self._holds_pieces or self._room < _ROOM // 2 or is_long

    def since_the_last_call(self) -> list[Entry]:
        """The entries that the next call's inputs are likely to come from."""
        return self.entries[self._last_call :] if self._calls else []

    def autograd_nodes(self) -> set[Any]:
        """The nodes of its results."""
        nodes = set()
        for entry in self.entries:
            if entry.end_node != entry.first_node:
                for tensor in (entry.result,) if type(entry.result) is Tensor else entry.result:
                    nodes.add(tensor.grad_fn)
        return nodes - {None}

    def begin_op(self, spec: Spec, func: Any, args: Any, kwargs: Any, stack: FlatStack, scope: Scope) -> Entry | None:
        if kwargs and ("out" in kwargs or kwargs.get("inplace") or (kwargs := self._named(kwargs, None)) is None):
            return None
        if (args := self._held(args, None)) is None:
            return None
        if spec.name in _TO_NUMPY:
            self._own.clear()
            if not self.is_clear():
                return None
        self.entries.append(entry := Entry(spec, func, args, kwargs, stack, scope))
        if self._copies:
            entry.copies, self._copies = self._copies, []
        return entry

    def end_op(self, entry: Entry, result: Any) -> bool:
        """Hold an op's result, unless it doesn't fit."""
        role = entry.what.role
        if role == "read":
            entry.result = None
            return True
        for tensor in result if isinstance(result, tuple) else (result,):
            if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not _STRIDED:
                return False
            size, dtype = tensor.nbytes, tensor.dtype
            self._room -= size
            if role != "view" or (entry.args and id(entry.args[0]) in self._own):
                self._own.add(id(tensor))
            if dtype not in _SCREENABLE:
                if dtype in FLOATING:
                    return False
            elif size and (role == "compute" or not _stays_finite(entry.args, dtype)):
                (self._arrays if tensor.ndim else self._numbers).append(tensor)
        if self._room < 0:
            return False
        entry.result, entry.end_node = result, next_sequence_nr()
        return True

    def begin_call(
        self, what: Any, args: Any, kwargs: Any, stack: FlatStack, scope: Scope, graph_size: float
    ) -> Entry | None:
        """The entry of a module's call, to be handed to `end_call`. An object such as a cache is not held."""
        if graph_size > self._room:
            return None
        self._room -= int(graph_size)
        args, kwargs = self._held(args, Unheld), kwargs and self._named(kwargs, Unheld)
        return None if args is None or kwargs is None else Entry(what, None, args, kwargs, stack, scope)

    def end_call(self, entry: Entry, result: Tensor | Sequence[Tensor]) -> bool:
        """Hold a call's results, which have had their screen, unless they don't fit."""
        if self._held([result], Unheld) is None:
            return False
        entry.result, entry.end_node = result, next_sequence_nr()
        self._last_call = len(self.entries)
        self.entries.append(entry)
        self._calls += 1
        return True

    def end_scope(self, scope: Scope, result: Any) -> bool:
        """Note that a module whose ops are here has returned, unless its result is none of theirs."""
        if id(result) not in self._own:
            return False
        self.entries.append(Entry(scope, None, (), None, (), scope))
        self.entries[-1].result = result
        return True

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
        self._numbers, self._arrays, self.cleared = [], [], len(self.entries)
        return True

    def _named(self, kwargs: dict[str, Any], stand_in: Callable[[str], Any] | None) -> dict[str, Any] | None:
        if _KEPT_AS_THEY_ARE.issuperset(map(type, kwargs.values())):
            return kwargs.copy()
        held = self._held(kwargs.values(), stand_in)
        return None if held is None else dict(zip(kwargs, held, strict=True))

    def _held(self, items: Iterable[Any], stand_in: Callable[[str], Any] | None) -> list[Any] | None:
        """The items, with copies of the lists among them. None if they don't fit."""
        held = []
        self._room -= _ENTRY
        for item in items:
            kind = type(item)
            if kind in _KEPT_AS_THEY_ARE or id(item) in self._own:
                pass
            elif kind is Tensor or kind is Parameter:
                if not item.is_cpu or item.layout is not _STRIDED:
                    return None
                self._room -= item.nbytes
                if not item.requires_grad:
                    storage = item.untyped_storage()
                    if not storage.resizable() or storage.is_shared():
                        self._hold_foreign(item, is_of_an_op=stand_in is None)
                    elif storage.nbytes() > _PIECE:
                        self._holds_pieces = True
            elif kind is list or kind is tuple:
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

    def _hold_foreign(self, item: Tensor | np.ndarray, *, is_of_an_op: bool) -> None:
        """Take in what lies in NumPy's memory, or in that of a DataLoader's worker, which holds a file open."""
        self._holds_pieces = True
        if isinstance(item, Tensor) and item.is_shared():
            self._room -= _ROOM // _MAX_FILES
            return
        self._room -= item.nbytes
        if is_of_an_op and self._room >= 0:
            self._copies.append((item, item.clone() if isinstance(item, Tensor) else item.copy()))


def _bytes_of(item: Tensor | np.ndarray) -> bytes:
    if isinstance(item, np.ndarray):
        return item.tobytes()
    return item.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def _stays_finite(args: Sequence[Any], dtype: torch.dtype) -> bool:
    """Whether an op that computes nothing is no cast either, and so needs no screen."""
    return bool(args) and getattr(args[0], "dtype", None) is dtype


def _highest(tensors: list[Tensor]) -> float:
    return compat.flatten_together(tensors).max().item()
