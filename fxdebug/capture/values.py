"""Which value of the tape each live tensor is, through views and in-place writes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from fxdebug import compat
from fxdebug.capture import specs
from fxdebug.capture.batches import samples_in, samples_of
from fxdebug.capture.hidden_writes import HiddenWrites
from fxdebug.capture.kernels.asserts import Launches
from fxdebug.capture.kernels.raw import RawKernel
from fxdebug.capture.nonfinite.positions import RealCall
from fxdebug.capture.nonfinite.taint import IdleTracker, Tracker
from fxdebug.capture.tape import (
    OUTSIDE,
    SHALLOW,
    TAG,
    UNREAD,
    Memory,
    Op,
    Pending,
    Taint,
    Tape,
    Trainable,
    Unread,
    Update,
    Value,
)
from fxdebug.tensors import devices
from fxdebug.tensors.containers import ATOMS, Found, find_tensors
from fxdebug.tensors.reading import FLOATING
from fxdebug.tensors.screen import is_surely_finite, read_nonfinite

LITERALS = ATOMS | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, range}
_SAFE_ROLES = frozenset({"view", "closed"})
_MAX_TAINTED_WRITES = 4
_MAX_LITERAL_ITEMS = 32

# By a tensor's id: its last value on an earlier tape of the same code, and that value's `earlier`.
Carried = dict[int, tuple[Value, Tape, Value]]


@dataclass(frozen=True)
class Unheld:
    """What stands for an argument that the tape must not keep alive, such as a NumPy array."""

    type_name: str


class Values:
    """Turns tensors into values. Call its methods with torch functions disabled."""

    is_lazy_with_parameters = True
    may_be_sharded = False
    has_copies_arriving = False
    kernel: RawKernel | None = None  # whose results aren't screened yet

    def __init__(self, tape: Tape, *, saves_calls: bool) -> None:
        self.tape = tape
        tracker_class = Tracker if tape.is_screened else IdleTracker
        self.tracker = tracker_class(tape, saves_calls=saves_calls)
        self.by_id: dict[int, Value] = {}  # ids are reused, so a hit counts only if its weak reference agrees
        self.carried: Carried = {}
        self.launches = Launches()

    def known(self, item: Any) -> Value | None:
        """The item's current value, if it is a tensor that this tape has met."""
        value = self.by_id.get(id(item))
        return value if value is not None and value.ref() is item and item is not None else None

    def can_read(self, value: Value) -> bool:
        """Whether it is to be screened now, and not at the end of the pass or never."""
        return self.tape.is_screened and (self.tape.reads_at_once or not devices.is_accelerator(value.device))

    def add_inputs(self, arguments: Sequence[Found]) -> None:
        for path, tensor, _ in arguments:
            if self.known(tensor) is None:
                value = self._outsider(tensor)
                value.path = path
                self.tape.inputs.append(value)

    def convert(self, items: Iterable[Any], op: Op) -> list[Any]:
        """Arguments with values in the place of tensors. The values become the op's inputs."""
        converted = []
        for item in items:
            kind = type(item)
            if kind in LITERALS:
                converted.append(item)
            elif kind is Tensor or kind is Parameter or isinstance(item, Tensor):
                value = self.by_id.get(id(item))
                if value is None or value.ref() is not item:
                    if kind is Parameter and self.is_lazy_with_parameters and item.requires_grad:
                        value = self.by_id[id(item)] = Trainable(item)
                        self.tape.outsiders.append(value)
                    else:
                        value = self._meet(item, op)
                elif value.memory is not None and value.memory.last_write is not value.seen_write:
                    value = self._catch_up(value, item)  # type: ignore[arg-type]
                if value.taint is not None:
                    op.suspect = True
                    if type(value.taint) is Taint:
                        op.is_tainted = True
                op.inputs.append(value)
                converted.append(value)
            else:
                converted.append(self._convert_other(item, op))
        return converted

    def made(self, op: Op, tensor: Tensor, call: RealCall, slot: int = 0) -> Value:
        """The value of a result, screened unless it can't be non-finite."""
        value = self.by_id[id(tensor)] = Value(tensor, len(self.tape.ops))
        role = op.spec.role
        # Without grad mode no node was made, and asking a view that was written to raises.
        node = None
        if value.requires_grad and (value.op > SHALLOW or role not in _SAFE_ROLES) and is_grad_enabled():
            node = tensor.grad_fn
        if not (value.requires_grad or is_grad_enabled()):
            op.had_grad_mode = False
        if role == "view" and op.inputs:
            self._share_memory(op.inputs[0], value, tensor)
        elif role != "closed" and node is not None:
            notes: Any = node.metadata
            if role != "opaque" or TAG not in notes:  # a check of its own has tagged it
                notes[TAG] = self.tape
        if node is not None and value.op > SHALLOW:
            compat.free_gently(node)
        if not tensor.is_cpu:
            devices.note_stream(value.device)
        elif self.has_copies_arriving and self._is_arriving(op, value, slot):
            self.tracker.screen_by_operands(op, value)
            return value
        if value.dtype not in FLOATING:
            return value
        if role in _SAFE_ROLES:
            # A cast can overflow, and a view of nothing that the tape knows may hold anything.
            stays_finite = op.inputs[0].dtype is value.dtype if op.inputs else role == "closed"
            if stays_finite and not (op.suspect or self.tape.is_measured):
                return value
            if stays_finite and op.suspect and self._inherit_unscreened(op, value):
                return value
        elif role == "empty":
            value.taint = Unread(value)
            return value
        elif role == "opaque" and devices.may_be_arriving(tensor):
            value.taint = UNREAD
            return value
        self.tracker.screen(op, value, tensor, call, slot)
        return value

    def made_several(self, op: Op, tensors: Sequence[Tensor], call: RealCall) -> tuple[Value, ...]:
        """The values of several results, each with the place where its gradient will enter autograd's graph."""
        values = tuple(self.made(op, tensor, call, slot) for slot, tensor in enumerate(tensors))
        for value, tensor in zip(values, tensors, strict=True):
            value.gradient_slot = compat.gradient_slot(tensor) if value.requires_grad else None
        return values

    def name_parts(self, value: Value, wrapper: Tensor) -> None:
        """Let the tensors inside a result stand for it."""
        for part in compat.parts_inside(wrapper):
            twin = self.by_id[id(part)] = Value(part, value.op)
            twin.same_as = value
            self.tracker.hand_on(value, twin)

    def alias(self, op: Op, tensor: Tensor) -> Value:
        """A new value for a tensor that `op` hands on untouched."""
        old = op.inputs[0]
        value = self.by_id[id(tensor)] = Value(tensor, len(self.tape.ops))
        value.memory, value.seen_write = old.memory, old.seen_write
        self.tracker.hand_on(old, value)
        return value

    def prepare_write(self, op: Op) -> None:
        """Find what an in-place op will write, while the old contents can still be read."""
        kwargs = op.kwargs or {}
        written = kwargs.get("out")
        if written is None and (op.spec.inplace or kwargs.get("inplace")):
            written = op.args[0] if op.args else op.inputs[:1]
        items = written if isinstance(written, list | tuple) else [written]
        op.targets = [item for item in items if isinstance(item, Value)]
        is_floating = any(target.dtype in FLOATING for target in op.targets)
        if is_floating and op.spec.role != "view" and not self._is_plain_store(op):
            self.tracker.before_write(op)

    def prepare_transfer(self, op: Op) -> None:
        """Find out whether a copy from an accelerator will return before its data has reached the host."""
        sources = [value for value in op.inputs if devices.is_accelerator(value.device)]
        if not sources:
            return
        devices.note_stream(sources[-1].device)
        if op.keyword("non_blocking") or any(item is True for item in op.args):
            op.is_non_blocking = self.has_copies_arriving = True
            for target in op.targets:
                if target.device.type == "cpu":
                    target.memory = target.memory or Memory()
                    target.memory.is_arriving = True

    def written(self, op: Op, call: RealCall) -> tuple[Value, ...]:
        """The new values of the tensors that an in-place op wrote."""
        op.several = len(op.targets) > 1
        outputs = []
        for slot, old in enumerate(op.targets):
            tensor = _tensor_of(old)
            if op.spec.role == "view":
                outputs.append(self.alias(op, tensor))
                continue
            if self._is_plain_store(op):
                value = self.alias(op, tensor)
                if op.spec.overwrites:
                    value.taint = None
            else:
                value = self.made(op, tensor, call, slot)
                value.memory = old.memory
            _succeed(old, value)
            outputs.append(value)
        self.tracker.after_write()
        return tuple(outputs)

    def prepare_updates(self, op: Op, writes: HiddenWrites) -> None:
        """Find what an op will write on the side, while the old contents can still be read."""
        operands = {old: name for name, old in writes.operands(op.args, op.kwargs) if isinstance(old, Value)}
        op.updates = [Update(name, old, compat.version(_tensor_of(old))) for old, name in operands.items()]
        for old in operands:
            if writes.reason == "max_norm" or not isinstance(old.taint, Unread):
                continue
            if self._is_garbage(old) or (self.can_read(old) and is_surely_finite(_tensor_of(old))):
                old.taint = None
            elif self.can_read(old):
                self.tracker.resolve(old)

    def updated(self, op: Op) -> Sequence[Update]:
        """An op's writes on the side that make new values. A layer's routine upkeep of its own state makes none."""
        assert op.spec.hidden_writes is not None
        op.counted_writes = [old for _, old, version in op.updates if compat.version(_tensor_of(old)) != version]
        if op.spec.hidden_writes.reason == "statistics":
            return [update for update in op.updates if self._may_have_gone_bad(update.old)]
        return op.updates if op.spec.hidden_writes.reason == "declared" else ()

    def made_and_updated(self, op: Op, result: Any, updates: Sequence[Update], call: RealCall) -> tuple[Value, ...]:
        """The values of an op's results, and after them the new ones of the operands that it wrote."""
        written = [_tensor_of(update.old) for update in updates]
        results = [found.tensor for found in find_tensors(result) if id(found.tensor) not in map(id, written)]
        for update in updates:
            update.old.overwritten = True  # before a result is examined, which looks at the operands again
        outputs = self.made_several(op, results + written, call)
        op.several = len(outputs) > 1
        for update, value in zip(updates, outputs[len(results) :], strict=True):
            value.memory = update.old.memory
            value.variable = update.parameter if op.several else ""
            _succeed(update.old, value)
        return outputs

    def addressed(self, op: Op) -> None:
        """Take in an op that has handed out a tensor's address, as for a raw kernel."""
        self.kernel = self.kernel or RawKernel(op, self.tape)
        if not op.inputs:
            return
        if (result := self.kernel.take(op.inputs[0])) is not None:
            self.by_id[id(result.ref())] = result
        if devices.is_accelerator(op.inputs[0].device):
            self.launches.note(self.kernel.op)

    def end_kernel(self) -> None:
        """Screen a raw kernel's results. It has been launched, on any stream, by the time something else is done."""
        devices.join_streams()
        kernel, self.kernel = self.kernel, None
        if kernel is None:
            return
        for slot, value in enumerate(kernel.op.outputs):
            if (tensor := value.ref()) is not None:
                value.taint = None
                self.tracker.screen(kernel.op, value, tensor, (None, (), None), slot)

    def close(self) -> None:
        self.by_id.clear()
        self.carried = {}
        self.tape.is_recording = False

    def literal(self, item: Any) -> Any:
        """What the tape keeps of an argument that is neither a tensor nor plain data."""
        return item.item() if isinstance(item, np.number | np.bool_) else Unheld(type(item).__name__)

    def _convert_other(self, item: Any, op: Op) -> Any:
        if isinstance(item, list | tuple) and len(item) > _MAX_LITERAL_ITEMS and _is_data(item):
            return self.literal(item)
        if isinstance(item, list):
            return self.convert(item, op)
        if isinstance(item, tuple):
            return tuple(self.convert(item, op))
        if isinstance(item, slice):
            return slice(*self.convert((item.start, item.stop, item.step), op))
        if type(item) is dict:
            return dict(zip(item, self.convert(item.values(), op), strict=True))
        return self.literal(item)

    def _outsider(self, tensor: Tensor) -> Value:
        """The value of a tensor that no recorded op made."""
        value = self.by_id[id(tensor)] = Value(tensor, OUTSIDE)
        if value.dtype in FLOATING:
            value.taint = UNREAD
        if isinstance(tensor, Parameter):
            value.is_parameter = True
            if self.may_be_sharded and value.taint is UNREAD:  # its storage is freed after its layer
                self.tracker.screen_outsider(value, tensor)
            return value
        if value.requires_grad:
            value.gradient_slot = compat.gradient_slot(tensor)
        if samples_of:
            value.samples = samples_in(tensor)
        if self.carried and id(tensor) in self.carried:
            last, tape, earlier = self.carried[id(tensor)]
            if last.ref() is tensor:
                value.earlier = tape, earlier
        if value.taint is UNREAD:
            self.tracker.screen_outsider(value, tensor)
        return value

    def _meet(self, tensor: Tensor, op: Op) -> Value:
        """The value of an outside tensor that an op uses, with the running module as its owner if that holds it."""
        value = self._outsider(tensor)
        self.tape.outsiders.append(value)
        site = op.scope.site
        if site is not None and (module := site.ref()) is not None:
            is_buffer = not value.is_parameter
            state = compat.own_buffers(module) if is_buffer else compat.own_parameters(module)
            if self.may_be_sharded and is_buffer and value.requires_grad:  # FSDP makes a weight a plain attribute
                state, is_buffer = vars(module), False
            for key, held in state.items():
                if held is tensor:
                    value.owner = (site, key, is_buffer)
                    break
        return value

    def _share_memory(self, base: Value, value: Value, tensor: Tensor) -> None:
        base_tensor = base.ref()
        if base_tensor is tensor or (base_tensor is not None and compat.shares_memory(base_tensor, tensor)):
            if base.memory is None:
                base.memory = Memory()
            value.memory, value.seen_write = base.memory, base.memory.last_write

    def _catch_up(self, old: Value, tensor: Tensor) -> Value:
        """A new value for a tensor whose memory was written through another view."""
        memory = old.memory
        assert memory is not None and memory.last_write is not None
        write = self.tape.ops[memory.last_write.op]
        op = Op(specs.REWRITTEN, write.scope, write.stack)
        op.graph_stack = write.graph_stack
        op.inputs = list(dict.fromkeys([old, *memory.tainted_writes, memory.last_write]))
        op.args = list(op.inputs)
        value = Value(tensor, len(self.tape.ops))
        value.memory, value.seen_write = memory, memory.last_write
        if value.dtype in FLOATING:
            if memory.is_arriving and (memory.last_write.is_arriving or memory.last_write.taint is None):
                self.tracker.screen_by_operands(op, value)
            elif any(isinstance(v.taint, Taint | Pending) for v in op.inputs):
                self.tracker.screen(op, value, tensor, (None, (), None), 0)
            else:
                self.tracker.hand_on(old, value)
        op.outputs = (value,)
        self.tape.ops.append(op)
        self.by_id[id(tensor)] = value
        return value

    def _is_arriving(self, op: Op, value: Value, slot: int) -> bool:
        """Whether a result on the host is a `non_blocking` copy of floats, or a view of one.

        Any other op reads the data, so the job has waited for it.
        """
        if value.dtype not in FLOATING:
            return False
        if op.is_non_blocking and not op.targets and value.memory is None:
            value.memory = Memory()
            value.memory.is_arriving = True
        memory = op.targets[slot].memory if op.targets else value.memory
        return memory is not None and memory.is_arriving and (op.is_non_blocking or op.spec.role == "view")

    def _is_plain_store(self, op: Op) -> bool:
        """Whether the op copies finite values, unconverted, into a tensor that has no known taint."""
        if op.spec.role != "store" or not op.targets or len(op.args) < 2:
            return False
        target, source = op.targets[0], op.args[-1 if op.spec.name == "setitem" else 1]
        if isinstance(target.taint, Taint | Pending):
            return False
        if isinstance(source, Value):
            return source.taint is None and source.dtype is target.dtype
        return type(source) in (int, bool, float) and math.fabs(source) < 6e4  # within float16's range

    def _is_garbage(self, value: Value) -> bool:
        """Whether it still holds an `empty`'s leftover memory, which whoever is handed it to fill won't read."""
        source = value.taint.source if isinstance(value.taint, Unread) else None
        maker = None if source is None else self.tape.op_of(source)
        return maker is not None and maker.spec.role == "empty"

    def _may_have_gone_bad(self, old: Value) -> bool:
        """Whether an op may have made a statistic non-finite. A module's buffer that can't be read now is left out."""
        if isinstance(old.taint, Taint):
            return False
        if not self.can_read(old):
            return old.op != OUTSIDE
        tensor = _tensor_of(old)
        return not is_surely_finite(tensor) and bool(read_nonfinite([tensor]))

    def _inherit_unscreened(self, op: Op, value: Value) -> bool:
        """Spare a view its screen where its base's verdict, whenever that comes, is its own too."""
        base = op.inputs[0]
        if op.spec.role != "view":
            return False
        is_garbage = isinstance(base.taint, Unread) and base.taint.source is not None
        is_whole_view = False
        if isinstance(base.taint, Pending) and op.spec.name != "getitem":
            is_whole_view = math.prod(base.shape) == math.prod(value.shape)
        if is_garbage or is_whole_view:
            self.tracker.hand_on(base, value)
        return is_garbage or is_whole_view


def _tensor_of(operand: Value) -> Tensor:
    """The tensor of a running call's operand, which the call's arguments keep alive."""
    tensor = operand.ref()
    assert tensor is not None
    return tensor


def _succeed(old: Value, value: Value) -> None:
    """Let a write's new value take the old one's place, also for the other views of its memory."""
    old.overwritten = True
    if (memory := value.memory) is not None:
        memory.last_write = value.seen_write = value
        if isinstance(value.taint, Taint | Pending):
            memory.tainted_writes = (*memory.tainted_writes[-_MAX_TAINTED_WRITES:], value)


def _is_data(items: Sequence[Any]) -> bool:
    """Whether a long sequence is nested numbers, as `torch.tensor` takes, rather than tensors."""
    for end in (items[0], items[-1]):
        is_nested = isinstance(end, list | tuple) and len(end) > 0
        if not (_is_data(end) if is_nested else type(end) in ATOMS):
            return False
    return True
