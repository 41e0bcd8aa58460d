"""A recorder that keeps what a re-run needs: real callables, constants, contexts and the values that were read."""

import ast
import copy
import math
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.blame.exception import look_up
from fxdebug.capture import source, specs, stacks
from fxdebug.capture.nonfinite import positions
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.random_state import RandomState
from fxdebug.capture.recorder import SCOPE_CODE
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.tape import Op, RawStack, Tape, Value
from fxdebug.capture.values import Values
from fxdebug.schema import ops
from fxdebug.tensors.containers import Found, Path, find_tensors

_SHOWING = frozenset({"print", "debug", "info", "warning", "warn", "log", "write"})
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip


@dataclass(frozen=True)
class Held:
    """An argument that is neither a tensor nor a literal."""

    item: Any


@dataclass
class Reading:
    """What the model learnt from a value that it took out to Python."""

    outcome: Any
    # If all it did was compare the value with a number: the operator, the number, and whether that came first.
    comparison: tuple[Callable[[Any, Any], Any], float, bool] | None = None


class TraceValues(Values):
    is_lazy_with_parameters = False

    def __init__(self, tape: Tape, *, saves_calls: bool) -> None:
        super().__init__(tape, saves_calls=saves_calls)
        self.held: dict[Value, Tensor] = {}  # each outside tensor
        self.as_met: dict[Value, Tensor] = {}  # and its contents then, if it isn't plainly a module's
        self.twins: dict[Value, Value] = {}  # those that are another value in a new wrapper, as by Variable(x)
        self._by_memory: dict[tuple[Any, ...], tuple[Callable[[], Any], Value]] = {}

    def add_inputs(self, arguments: Sequence[Found]) -> None:
        super().add_inputs(arguments)
        for value in self.tape.inputs:
            self.note_memory(value)

    def literal(self, item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        return Held(copy.deepcopy(item) if isinstance(item, np.ndarray | list | tuple) else item)

    def note_memory(self, value: Value) -> None:
        if (tensor := value.ref()) is not None and (key := _memory_key(tensor)):
            self._by_memory[key] = (weakref.ref(tensor.untyped_storage()), value)

    def _meet(self, tensor: Tensor, op: Op) -> Value:
        value = super()._meet(tensor, op)
        self.held[value] = tensor
        if value.owner is None and (key := _memory_key(tensor)):
            storage, twin = self._by_memory.get(key, (lambda: None, value))
            if storage() is not None and tensor.grad_fn is None:
                self.twins[value] = twin
            elif not value.requires_grad:
                self.as_met[value] = tensor.clone()
        return value


class TraceRecorder(RestoringRecorder):
    keeps_noops = True
    inlines_checkpoints = True
    values_class = TraceValues
    values: TraceValues

    def __init__(self, preserved: Preserved) -> None:
        super().__init__(preserved)
        self.callables: dict[Op, Any] = {}
        self.contexts: dict[Op, tuple[bool, dict[str, torch.dtype]]] = {}
        self.readings: dict[Op, Reading] = {}
        self.result_paths: dict[Op, list[Path]] = {}  # of an op with several results: where each stands
        self.dynamic: set[Value] = set()  # the values whose sizes may differ on inputs of the same sizes
        self.has_read_a_size = self.has_read_a_dtype = False
        self.obstacle = ""  # something that it did which a graph can't repeat
        self._random_state = RandomState()
        self._passed_on: tuple[Op, ast.AST] | None = None  # a float just read, and the expression that takes it

    def size_read(self, spec: specs.Spec, func: Any, args: Any, kwargs: Any) -> None:
        super().size_read(spec, func, args, kwargs)
        if spec.name == "grad":
            if spec.target.endswith("__get__") and any(op.spec.name == "backward" for op in self.tape.ops):
                self.obstacle = "it reads a `.grad` that its own backward filled; use torch.autograd.grad there"
            return
        if spec.name == "dtype":
            self.has_read_a_dtype = True
            return
        self.has_read_a_size = True
        if spec.name not in ("dim", "ndim", "ndimension") and args and self.values.known(args[0]) in self.dynamic:
            read = specs.Spec(spec.name, spec.target, spec.opcode, "read", kind="read")
            # Frame 1 is `__torch_function__`, so frame 2 made the call, as for any other op.
            op = self.begin(read, args, kwargs, stacks.walk(sys._getframe(2), SCOPE_CODE))
            if op is not None:
                self.finish(op, func, args, kwargs, func(*args, **(kwargs or {})))

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: RawStack) -> Op | None:
        if spec.name == "repr" or spec.role == "address":
            return None
        if self._random_state.has_moved():
            self.obstacle = "it seeds or rewinds the random stream"
        op = super().begin(spec, args, kwargs, stack)
        if op is not None:
            self.contexts[op] = torch.is_grad_enabled(), autocast_state()
            self._connect_read_float(op)
        return op

    def finish(self, op: Op, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        self.callables[op] = func
        self._random_state = RandomState()
        super().finish(op, func, args, kwargs, result)
        with compat.no_torch_function():
            for value in op.outputs:
                self.values.note_memory(value)
        if op.several and not op.targets:
            self.result_paths[op] = [found.path for found in find_tensors(result)]
        if op.spec.role == "read" and op.spec.name != "backward":
            self._note_reading(op, result)
        elif _is_sized_by_values(op) or not self.dynamic.isdisjoint(op.inputs):
            self.dynamic.update(op.outputs)

    def _note_reading(self, op: Op, result: Any) -> None:
        place = _user_place(op.stack)
        node = source.expression(*place) if place else None
        if op.spec.name == "format" and node is None and place:  # an f-string's parts have no place of their own
            node = getattr(source.statement(*place), "value", None)
        parent = getattr(node, "parent", None) if _is_the_read_itself(node) else None
        if _is_only_shown(node if op.spec.name == "format" else parent):
            return
        reading = self.readings[op] = Reading(result if type(result) is float else _frozen(op, result))
        if isinstance(parent, ast.Compare) and len(parent.ops) == 1 and type(parent.ops[0]) in _COMPARISONS:
            is_second = parent.left is not node
            number = _number(parent.left if is_second else parent.comparators[0], place[0])  # type: ignore[index]
            if number is not None:
                compare = _COMPARISONS[type(parent.ops[0])]
                reading.comparison = (compare, number, is_second)
                reading.outcome = compare(number, result) if is_second else compare(result, number)
        elif isinstance(parent, ast.BinOp | ast.Call | ast.keyword) and type(result) is float:
            self._passed_on = (op, parent.parent if isinstance(parent, ast.keyword) else parent)  # type: ignore[attr-defined]

    def _connect_read_float(self, op: Op) -> None:
        """In `x / y.item()` the number goes straight into the next op, so it steers nothing and needs no guard."""
        passed_on, self._passed_on = self._passed_on, None
        place = _user_place(op.stack)
        if passed_on is None or place is None or source.expression(*place) is not passed_on[1]:
            return
        read, number = passed_on[0], self.readings[passed_on[0]].outcome
        if any(item is number for item in (*op.args, *(op.kwargs or {}).values())):
            op.args = [read if item is number else item for item in op.args]
            op.kwargs = {key: read if item is number else item for key, item in (op.kwargs or {}).items()}
            del self.readings[read]
            if op.spec.name in ops.SIZED_BY_VALUES or op.spec.name == "interpolate":
                self.readings[read] = Reading(number)


def _user_place(stack: RawStack) -> tuple[CodeType, int] | None:
    """The user's instruction, if it made the call itself."""
    inner = stacks.from_the_caller(stack)
    return inner[0] if inner and stacks.is_users(inner[0][0].co_filename) else None


def _is_the_read_itself(node: ast.AST | None) -> bool:
    callee = getattr(node, "func", None)
    return getattr(callee, "attr", None) == "item" or getattr(callee, "id", None) in ("float", "int")


def _is_only_shown(node: Any) -> bool:
    """Whether the expression is, or is formatted into, a statement that prints or logs."""
    while isinstance(node, ast.FormattedValue | ast.JoinedStr):
        node = node.parent  # type: ignore[union-attr]
    if not isinstance(node, ast.Call):
        return False
    name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
    return name == "print" or (name in _SHOWING and isinstance(getattr(node, "parent", None), ast.Expr))


def _number(node: ast.expr, code: CodeType) -> float | None:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    try:
        found = ast.literal_eval(node)
    except ValueError:
        found = look_up(node, frame.f_globals | dict(frame.f_locals)) if frame else None
    return found if type(found) in (int, float) else None


def _frozen(op: Op, result: Any) -> Any:
    if op.spec.name == "dlpack":
        raise NotImplementedError("trace can't follow a tensor that leaves torch through DLPack")
    return copy.deepcopy(result)


def _memory_key(tensor: Tensor) -> tuple[Any, ...] | None:
    if not positions.is_traceable(tensor) or not tensor.numel():
        return None
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _is_sized_by_values(op: Op) -> bool:
    name, others = op.spec.name, op.inputs[1:]
    if name in ops.SIZED_BY_VALUES or name.startswith("to_sparse") or op.spec.role == "opaque":
        return bool(op.inputs)
    if name == "where":
        return len(op.args) + len(op.kwargs or {}) == 1
    if name in ("getitem", "index") and any(value.dtype in (torch.bool, torch.uint8) for value in others):
        return True
    has_a_count = any(math.prod(v.shape) == 1 and v.dtype in (torch.int64, torch.int32) for v in op.inputs)
    return has_a_count and name not in ops.TAKE_NO_SIZE
