"""Tracking, for each non-finite tensor, the values in which its bad elements were born."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.evidence.first_nonfinite import LOST, at_birth
from fxdebug.capture.evidence.magnitudes import way_of_the_largest
from fxdebug.capture.nonfinite import masks, positions
from fxdebug.capture.nonfinite.positions import RealCall
from fxdebug.capture.nonfinite.waiting_calls import HeldCalls
from fxdebug.capture.tape import OUTSIDE, UNREAD, Call, Op, Pending, Taint, Tape, Unread, Value, masks_of, taints_of
from fxdebug.safety import faults
from fxdebug.safety.weak import WeakTable
from fxdebug.schema import ops
from fxdebug.tensors import reading, screen
from fxdebug.tensors.containers import replace
from fxdebug.tensors.devices import is_accelerator
from fxdebug.tensors.screen import Bounds, is_fresh_result_surely_finite, is_surely_finite

_MAX_FAULTS = 5
_MAX_SAVED_CALLS = 16
_MAX_MEASURED = 2  # births, since a healthy model may have harmless ones in every layer


class Tracker:
    """Screens results and gives each non-finite one its taint."""

    # For a tensor whose faults' positions aren't implied: its value, and a mask per fault.
    places: WeakTable[Tensor, tuple[Value, dict[Value, Tensor]]] | None = None

    read_out: Value | None = None  # the last faulty value that was taken out to Python, as by `item`

    def __init__(self, tape: Tape, *, saves_calls: bool) -> None:
        self.tape = tape
        self.queue: screen.Queue[Value] = screen.Queue()
        self._held = HeldCalls()
        self.saves_calls = saves_calls
        self._finds, self._births = itertools.count(1), itertools.count()
        self._before: dict[int, Tensor] = {}  # copies of what the running in-place op overwrites

    def screen(self, op: Op, value: Value, tensor: Tensor, call: RealCall, slot: int) -> None:
        """Look whether an op's result is finite, and if it isn't, work out where that comes from."""
        if self._defers(value):
            self._defer(value, tensor)
            self._held.add(op, value, tensor, call, slot)
            return
        clears = is_fresh_result_surely_finite if op.spec.allocates and not op.targets else is_surely_finite
        if not (op.is_tainted or self.tape.is_measured) and clears(tensor):
            return
        bounds = value.bounds = screen.read(tensor)
        if bounds is not None and bounds.flag:
            with compat.unobserved():
                self._examine(op, value, tensor, bounds, call, slot)

    def screen_by_operands(self, op: Op, value: Value) -> None:
        """Judge a tensor on the host that can't be read yet, because its copy from a device may not have arrived."""
        value.is_arriving = True
        pending = next((v.taint for v in self._operands(op) if isinstance(v.taint, Pending)), None)
        if pending is None:
            self._inherit(op, value)
        else:
            value.taint = pending
            self.queue.put_again(value, pending.started)  # for its place in the order

    def screen_outsider(self, value: Value, tensor: Tensor) -> None:
        """Start the screen of an outside tensor on an accelerator, where a later look would cost a read of its own."""
        if not self.tape.reads_at_once and is_accelerator(value.device) and self.tape.readable:
            value.taint = None
            self._defer(value, tensor)

    def hand_on(self, old: Value, value: Value) -> None:
        """Give `value` the taint of `old`, whose elements it has."""
        value.taint = Unread(old.taint.source or old) if isinstance(old.taint, Unread) else old.taint
        if isinstance(old.taint, Pending):
            self.queue.put_again(value, old.taint.started)
        elif self.places is not None and (tensor := value.ref()) is not None and tensor in self.places:
            self.places[tensor] = (value, self.places[tensor][1])

    def before_write(self, op: Op) -> None:
        """Screen an in-place op's operands, and copy what it overwrites if that may be needed to explain a NaN."""
        if self._defers(op.targets[0]):
            return
        for value in self._operands(op):
            if value in op.targets or not value.is_parameter:
                self.resolve(value)
        if self.saves_calls or op.spec.has_a_domain or any(v.faults for v in op.inputs):
            with compat.unobserved():
                tensors = [tensor for value in op.targets if (tensor := value.ref()) is not None]
                self._before = {id(t): t.detach().clone() for t in tensors if positions.is_traceable(t)}

    def after_write(self) -> None:
        if self._before:
            self._before = {}

    def resolve(self, value: Value) -> None:
        """Screen a value that was left unread."""
        unread = value.taint
        if not isinstance(unread, Unread) or value.is_stale:
            return
        tensor = value.tensor()
        if tensor is None:
            return
        bounds = value.bounds = screen.read(tensor)
        value.taint = None
        if bounds is not None and bounds.flag:
            source = unread.source or value
            self._brought_in(source, value, tensor, bounds)
            if isinstance(source.taint, Unread):
                source.taint, source.bad_values = value.taint, value.bad_values

    def recheck(self, value: Value, tensor: Tensor, bounds: Bounds) -> None:
        """Take in a later screen of a tensor, which something unseen may have written."""
        self.resolve(value)
        if value.taint is None or (bounds.flag == "nan" and not value.faults):
            value.written_unseen = value.op != OUTSIDE and not value.is_arriving
            self._brought_in(value, value, tensor, bounds)

    def note_read(self, value: Value) -> None:
        """Note a value that the code has taken out to Python, and so has waited for already."""
        if isinstance(value.taint, Pending):
            self.settle()
        if value.faults and value.is_arriving and not screen.read_nonfinite([value.ref()]):
            value.taint = None  # it is a finite part of the copy
        if value.faults:
            self.read_out = value

    def judge_again(self, op: Op, value: Value) -> None:
        """Renew a value's taint, now that more is known of where its operands' bad elements come from."""
        old = value.taint
        if not isinstance(old, Taint):
            return
        new = self._by_flags(op, value, None, old.bounds, self._operands(op))
        origins = list(new.faults)
        if value in old.faults and len(old.faults) > 1:  # positions had proved it an origin beside the others
            origins.append(value)
        value.taint = dataclasses.replace(new, whole=old.whole, faults=_in_order(origins))

    def settle(self) -> None:
        """Fetch the screens that were left on the device, and judge them in order."""
        if not self.queue.waiting:
            return
        held, self._held = self._held, HeldCalls()
        for value, bounds in self.queue.settle():
            if not isinstance(value.taint, Pending):
                continue
            if value.is_arriving:
                self._inherit(self.tape.ops[value.op], value)
                continue
            value.taint, value.bounds = None, bounds
            if not bounds.flag:
                continue
            if value.op == OUTSIDE:
                self._brought_in(value, value, None if value.is_stale else value.tensor(), bounds)
                continue
            op = self.tape.ops[value.op]
            with compat.unobserved():
                if (found := held.get(op, value)) is not None:
                    tensor, call, slot = found
                    self._examine(op, value, tensor, bounds, call, slot)
                else:
                    slot = op.outputs.index(value) if op.sources and value in op.outputs else 0
                    value.taint = self._by_flags(op, value, None, bounds, self._resolved_operands(op, slot))
                    value.is_by_flags = op.spec.role != "view" or op.spec.name in ops.DROP_ELEMENTS

    def _inherit(self, op: Op, value: Value) -> None:
        """Give a value the taints of all its operands, though it may hold only some of their elements."""
        operands = self._operands(op)
        taints = taints_of(operands)
        unread = [v for v in operands if isinstance(v.taint, Unread)]
        value.taint = None
        if taints:
            worst = max(taints, key=lambda taint: bool(taint.faults))
            origins = _in_order([fault for taint in taints for fault in taint.faults])
            value.taint = dataclasses.replace(worst, whole=worst.whole and len(operands) == 1, faults=origins)
        elif unread:
            self.hand_on(unread[-1], value)

    def _defers(self, value: Value) -> bool:
        """Whether its screen is left on the device. Once one waits all later ones do, since each builds on the last."""
        return not self.tape.reads_at_once and (bool(self.queue.waiting) or is_accelerator(value.device))

    def _defer(self, value: Value, tensor: Tensor) -> None:
        if (started := self.queue.put(value, tensor)) is not None:
            value.taint, self.tape.has_deferred = Pending(started), True

    def _brought_in(self, source: Value, value: Value, tensor: Tensor | None, bounds: Bounds) -> None:
        """Taint a value whose bad elements no op computed. They came in with `source`, as a mask or as a fault."""
        whole = screen.is_infinite_throughout(tensor, bounds)
        if bounds.flag == "-inf" or (bounds.flag == "inf" and masks.is_stored_mask(source, source.tensor())):
            value.taint = Taint(bounds, whole, masks=(source,))
            return
        value.taint = Taint(bounds, whole, faults=(source,))
        source.found_at = source.found_at or next(self._finds)
        if tensor is not None:
            with faults.contained("describe a non-finite tensor"), compat.unobserved():
                value.bad_values = reading.bad_values(tensor)
            if value.bad_values is not None and not value.bad_values.count:  # another stream was still writing it
                value.taint = value.bounds = value.bad_values = None

    def _operands(self, op: Op) -> list[Value]:
        """The inputs whose values can reach the result."""
        if op.kwargs and op.kwargs.get("out") is not None:
            read = [v for v in op.args if isinstance(v, Value)]
            return [v for v in op.inputs if v not in op.targets or v in read]
        if op.spec.overwrites:
            return [v for v in op.inputs if v not in op.targets]
        if op.updates and op.spec.hidden_writes and op.spec.hidden_writes.reason == "statistics":  # only written
            return [v for v in op.inputs if not any(v is update.old for update in op.updates)]
        return op.inputs[:1] if op.spec.name.endswith("_as") else op.inputs

    def _resolved_operands(self, op: Op, slot: int) -> list[Value]:
        operands = op.sources[slot] if op.sources else self._operands(op)
        if op.spec.kind == "rewritten":  # the old value's tensor already holds what was written
            return [v for v in operands if isinstance(v.taint, Taint)]
        for value in operands:
            if value not in op.targets:
                self.resolve(value)
        return operands

    def _examine(self, op: Op, value: Value, tensor: Tensor, bounds: Bounds, call: RealCall, slot: int) -> None:
        """Give a non-finite result its taint: by positions where they can be followed, and else by flags."""
        operands = self._resolved_operands(op, slot)
        if not any(v.faults for v in operands) and not masks.sources(op, value, bounds, operands):
            self._look_again(op, operands)
        call = self._as_before(call)
        operands = _without_needless_weights(op, operands)
        if self.read_out is not None and masks.takes_number_like(op, self.read_out):
            op.inputs.append(self.read_out)
            value.taint = self._by_flags(op, value, tensor, bounds, [*operands, self.read_out])
            return
        beside = self._overflow_beside_a_mask(op, value, tensor, bounds, operands)
        if beside is not None:
            self._note_birth(op, value, beside, call)
            return
        split = self._split(op, operands, tensor, call, slot)
        if split is None:
            value.taint = self._by_flags(op, value, tensor, bounds, operands)
        else:
            value.taint = self._by_places(op, value, tensor, bounds, operands, split)
        if value in value.faults:
            self._note_birth(op, value, tensor if split is None else split.own, call)

    def _overflow_beside_a_mask(
        self, op: Op, value: Value, tensor: Tensor, bounds: Bounds, operands: Sequence[Value]
    ) -> Tensor | None:
        """The infinities that a scaling op made at positions where no operand had one, which flags can't show."""
        masked = [v for v in operands if isinstance(v.taint, Taint)]
        if op.spec.name not in ops.SCALING or not masked or any(v.faults for v in masked) or bounds.flag == "nan":
            return None
        sources = masks.sources(op, value, bounds, operands)
        if not sources or sources[0] is value or not positions.is_traceable(tensor):
            return None
        new = tensor.isinf()
        for operand in masked:
            before = self._tensor_before(op, operand)
            if before is None or not positions.is_traceable(before):
                return None
            new &= ~before.isinf()
        if not new.any():
            return None
        self._keep_places(tensor, value, {value: new})
        value.taint = Taint(bounds, screen.is_infinite_throughout(tensor, bounds), (value,), sources)
        return tensor.masked_fill(~new, 0)

    def _tensor_before(self, op: Op, operand: Value) -> Tensor | None:
        """An operand's tensor as the op found it. None if the op has overwritten it, and there is no copy."""
        live = operand.tensor()
        if id(live) in self._before:
            return self._before[id(live)]
        return None if operand in op.targets else live

    def _keep_places(self, tensor: Tensor, value: Value, found: dict[Value, Tensor]) -> None:
        if self.places is None:
            self.places = WeakTable()
        self.places[tensor] = (value, found)

    def _look_again(self, op: Op, operands: Sequence[Value]) -> None:
        """Read an op's operands again before it is blamed: one may be a `finfo.min` mask, or written unseen."""
        for value in operands:
            tensor = value.tensor()
            if tensor is not None and value in op.targets:
                tensor = self._before.get(id(tensor))
            if tensor is None or value.taint is not None or value.overwritten:
                continue
            if (bounds := screen.read(tensor)) is not None:
                value.bounds = bounds
                if bounds.flag and not op.targets:
                    self.recheck(value, tensor, bounds)

    def _as_before(self, call: RealCall) -> RealCall:
        """The call with the copies of what it has overwritten."""
        if not self._before:
            return call
        func, args, kwargs = call
        args, kwargs = replace((tuple(args), kwargs), Tensor, lambda t: self._before.get(id(t), t))
        return func, args, kwargs

    def _by_flags(
        self, op: Op, value: Value, tensor: Tensor | None, bounds: Bounds, operands: Sequence[Value]
    ) -> Taint:
        """The taint of a result that may hold the bad elements of any operand. If none has a fault, it is an origin."""
        whole = screen.is_infinite_throughout(tensor, bounds)
        taints = taints_of(operands)
        inherited_masks = masks_of(operands)[: masks.MAX_MASKS]
        origins = _in_order([fault for taint in taints for fault in taint.faults])
        if origins:
            exact = len(origins) == 1 and all(taint.exact for taint in taints)
            return Taint(bounds, whole, origins, inherited_masks, exact)
        if sources := masks.sources(op, value, bounds, operands):
            return Taint(bounds, whole, masks=sources)
        return Taint(bounds, whole, (value,), inherited_masks)

    def _by_places(
        self,
        op: Op,
        value: Value,
        tensor: Tensor,
        bounds: Bounds,
        operands: Sequence[Value],
        split: positions.Split[Value],
    ) -> Taint:
        """The taint of a result whose bad elements have been told apart by origin."""
        found = dict(split.inherited)
        if len(found) > 1:
            first = _by_age(found)[0]
            if first.is_parameter and found[first].all():
                found = {first: found[first]}  # whichever element escapes, that weight is blamed
        sources: tuple[Value, ...] = ()
        own = screen.read(split.own)
        if own is not None and own.flag:
            sources = masks.sources(op, value, own, operands)
            if not sources:
                found[value] = ~split.own.isfinite()
        self._keep_places(tensor, value, found)
        exact = all(taint.exact for taint in taints_of(operands))
        return Taint(bounds, screen.is_infinite_throughout(tensor, bounds), _in_order(list(found)), sources, exact)

    def _split(
        self, op: Op, operands: Sequence[Value], result: Tensor, call: RealCall, slot: int
    ) -> positions.Split[Value] | None:
        """Tell the result's bad elements apart by position, where that can change the verdict."""
        if op.places and (known := op.places.pop(slot, None)):
            return positions.Split(known, result.detach().masked_fill(torch.stack(list(known.values())).any(0), 0))
        faulty = [v for v in operands if v.faults]
        if not faulty or not op.spec.repeatable or not positions.is_traceable(result):
            return None
        if op.several and len(faulty) > positions.MAX_ORIGINS:
            return None  # each result of a `_foreach` op, such as GradScaler's unscaling, would copy every operand
        is_alone = len({fault for v in faulty for fault in v.faults}) == 1
        has_masks = bool(masks_of(operands))
        if is_alone and not has_masks and (op.spec.role == "view" or op.spec.keeps_positions):
            return None
        found: dict[int, dict[Value, Tensor]] = {}
        for value in faulty:
            live, tensor = value.tensor(), self._tensor_before(op, value)
            own = None if live is None or tensor is None else self._places_in(value, live, tensor)
            if own is None:
                return None
            if is_alone and all(mask.all() for mask in own.values()) and op.spec.role == "compute":
                return None  # nothing finite is left to make a new fault from
            found[id(tensor)] = own
        if op.spec.keeps_positions:
            inherited = next(iter(found.values()))
            explained = torch.stack(list(inherited.values())).any(0)
            return positions.Split(inherited, result.masked_fill(explained, 0))
        return positions.split(op, call, slot, result, _with_few_origins(found))

    def places_of(self, value: Value, tensor: Tensor) -> dict[Value, Tensor] | None:
        """Like `_places_in`, for any value whose tensor is as it was made."""
        self.resolve(value)
        return self._places_in(value, tensor, tensor) if value.faults else {}

    def _places_in(self, value: Value, live: Tensor, tensor: Tensor) -> dict[Value, Tensor] | None:
        """A mask for each of the value's faults, if their positions are known."""
        stored = self.places.get(live) if self.places is not None else None
        if stored is not None and stored[0] is value:
            return stored[1]
        taint = value.taint
        assert isinstance(taint, Taint)
        if len(taint.faults) > 1 or not positions.is_traceable(tensor):
            return None
        if not taint.masks:
            return {taint.faults[0]: ~tensor.isfinite()}
        return {taint.faults[0]: tensor.isnan() if taint.bounds.flag == "nan" else tensor == math.inf}

    def _note_birth(self, op: Op, value: Value, own: Tensor, call: RealCall) -> None:
        """Read what a report needs of an op that made a fault, while its tensors are alive."""
        func, args, kwargs = call
        lost = {id(v.ref()) for v in op.targets} - self._before.keys()
        with faults.contained("describe a non-finite result"):
            real = tuple(args), kwargs or {}
            args, kwargs = replace(real, Tensor, lambda tensor: LOST if id(tensor) in lost else tensor)
            value.bad_values, facts = at_birth(op.spec.name, args, kwargs, own)
            op.facts = facts | (op.facts or {})
            if not op.is_tainted and next(self._births) < _MAX_MEASURED:
                way_of_the_largest(self.tape, op)
            if self.saves_calls and func is not None and len(self.tape.calls) < _MAX_SAVED_CALLS:
                args, kwargs = replace(real, Tensor, _copy)
                self.tape.calls[value] = Call(func, args, kwargs, autocast_state(), value.requires_grad)


class IdleTracker(Tracker):
    """The tracker of a tape that is not screened. It leaves each result to be read if anyone asks."""

    def screen(self, op: Op, value: Value, tensor: Tensor, call: RealCall, slot: int) -> None:
        value.taint = UNREAD

    def before_write(self, op: Op) -> None:
        pass


def _without_needless_weights(op: Op, operands: list[Value]) -> list[Value]:
    """Leave out bad weights beside an operand that is bad throughout. After a bad update, each would be an origin."""
    weights = [value for value in operands if value.is_parameter and value.faults]
    if weights and op.spec.role == "compute":
        others = (value.ref() for value in operands if value.faults and not value.is_parameter and not value.is_stale)
        if any(t is not None and positions.is_traceable(t) and not t.isfinite().any() for t in others):
            return [value for value in operands if value not in weights]
    return operands


def _with_few_origins(found: dict[int, dict[Value, Tensor]]) -> dict[int, dict[Value, Tensor]]:
    """Merge the latest origins into one. The earliest that escapes is blamed, so the early ones stay apart."""
    origins = _by_age(origin for masks in found.values() for origin in masks)
    if len(origins) <= positions.MAX_ORIGINS:
        return found
    last, *later = origins[positions.MAX_ORIGINS - 1 :]
    last.stands_for = (*last.stands_for, *later)[:_MAX_FAULTS]
    merged: dict[int, dict[Value, Tensor]] = {key: {} for key in found}
    for key, own in found.items():
        for origin, mask in own.items():
            origin = last if origin in later else origin
            merged[key][origin] = merged[key][origin] | mask if origin in merged[key] else mask
    return merged


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def autocast_state() -> dict[str, torch.dtype]:
    """The dtype of each device type for which autocast is on."""
    if not compat.is_any_autocast_on():
        return {}
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


def _by_age(origins: Iterable[Value]) -> list[Value]:
    """The origins, earliest first. Those from outside come first, in the order in which they were used."""
    return sorted(dict.fromkeys(origins), key=lambda value: (value.op, value.found_at))


def _in_order(origins: list[Value]) -> tuple[Value, ...]:
    return tuple(_by_age(origins))[:_MAX_FAULTS]
