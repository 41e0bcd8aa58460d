"""The values that a higher-order op hands to its subgraphs and takes back, and how its results are made of them."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture import specs
from fxdebug.capture.context import ActiveRecorder
from fxdebug.capture.nonfinite.positions import is_traceable
from fxdebug.capture.tape import Op, Value
from fxdebug.schema import ops
from fxdebug.tensors.containers import as_sequence, find_tensors
from fxdebug.tensors.reading import FLOATING
from fxdebug.tensors.screen import read_nonfinite

# The late iterations that are recorded for one flag in one result: with equally many bad elements, and in all
_MAX_ALIKE, _MAX_FLAGGED = 6, 24

Places = dict[Value, Tensor]  # for each origin, a mask of the non-finite elements that come from it


class Flow:
    def __init__(self, recorder: ActiveRecorder, op: Op) -> None:
        self.op, self.first = op, len(recorder.tape.ops)  # the ops from there on are inside it
        self.writes_operands = False  # then an iteration can't be run a second time
        self._recorder, self._name, self._operands = recorder, op.spec.name, list(op.inputs)
        self._can_read = all(map(recorder.values.can_read, op.inputs))
        self._returned: list[list[Value]] = []  # by each recorded call
        self._places: dict[int, list[Places | None]] = {}  # in the same, by the call's number. None if unknown.
        self._flags_seen: Counter[tuple[Any, ...]] = Counter()

    def hand_over(self, tensor: Tensor, slot: int) -> Value:
        """The value of a subgraph's argument. One that the op has made itself gets a node."""
        recorder = self._recorder
        if recorder.values.known(tensor) is None:
            name, sources = self._origin_of(tensor, slot)
            spec = specs.Spec(name, f"{self._name}.{name}", role="opaque", is_glue=True)
            step = Op(spec, self.op.scope, self.op.stack)
            step.inputs, step.first_node = sources, compat.next_sequence_nr()
            recorder.finish(step, None, (), None, tensor)
        return recorder.value_of(tensor)

    def _origin_of(self, tensor: Tensor, slot: int) -> tuple[str, list[Value]]:
        """How the op has made an argument, and from what."""
        if compat.is_transformed(tensor):  # attention's scores come from the query and the key
            return ("scores", self._operands[:2]) if tensor.is_floating_point() else ("positions", [])
        earlier = [*self._operands, *(value for returned in self._returned for value in returned)]
        wholes = [value for value in earlier if (whole := value.ref()) is not None and _is_part_of(tensor, whole)]
        if wholes:
            return "row", wholes[:1]
        carried = self._returned[-1][slot : slot + 1] if self._returned else []
        if carried and (carried[0].shape, carried[0].dtype) == (tensor.shape, tensor.dtype):
            return ops.ITERATIONS_BETWEEN, carried
        return "partial_result", [value for value in earlier if value.dtype == tensor.dtype]

    def take_back(self, number: int, result: Any) -> None:
        """Note what a recorded call has returned."""
        tensors = [found.tensor for found in find_tensors(result)]
        values = list(map(self._recorder.value_of, tensors))
        self._returned.append(values)
        if self._can_read:
            self._places[number] = list(map(self._recorder.values.tracker.places_of, values, tensors))

    def is_worth_recording(self, result: Any) -> bool:
        """Whether a late iteration may have made a NaN or inf. One before it may have had a harmless one."""
        if not self._can_read:
            return False
        items = [item if isinstance(item, Tensor) and item.dtype in FLOATING else None for item in as_sequence(result)]
        is_worth_it = False
        with compat.no_torch_function():
            for slot, bounds in read_nonfinite(items).items():
                flag, item = (slot, bounds.flag), items[slot]
                alike = *flag, int(item.isfinite().sum()) if item is not None and is_traceable(item) else None
                if self._flags_seen[alike] < _MAX_ALIKE and self._flags_seen[flag] < _MAX_FLAGGED:
                    self._flags_seen.update([flag, alike])
                    is_worth_it = True
        return is_worth_it

    def end(self, results: list[Tensor], calls: int, iterations: int) -> None:
        """Make the op's node take what the subgraphs returned, in the place of the operands that they took."""
        op = self.op
        op.sources = [self._sources_of(tensor, slot, len(results), calls) for slot, tensor in enumerate(results)]
        used = {value for step in self._recorder.tape.ops[self.first :] for value in step.inputs}
        returned = [value for values in self._returned for value in values]
        direct = [value for sources in op.sources for value in sources if value.taint or value not in used]
        op.inputs = list(dict.fromkeys([*(v for v in (*self._operands, *returned) if v not in used), *direct]))
        for slot, (result, sources) in enumerate(zip(results, op.sources, strict=True)):
            is_passed_on = self._name in ops.PASS_RESULTS_ON and set(sources) <= set(returned)
            if is_passed_on and any(value.faults for value in sources) and is_traceable(result):
                op.places = (op.places or {}) | {slot: self._places_in(result, slot, iterations)}

    def _places_in(self, result: Tensor, slot: int, iterations: int) -> Places:
        """In the last iteration's result, or in all of them stacked. Nothing if that can't be told."""
        known = {number: places[slot] for number, places in self._places.items() if slot < len(places)}
        shape = self._returned[-1][slot].shape
        if result.shape == shape:
            return known.get(iterations - 1) or {}
        if result.shape != (iterations, *shape) or None in known.values():
            return {}
        found: Places = {}
        bad = ~result.isfinite()
        rows = [number for number, places in known.items() if places]
        for row, following in zip(rows, [*rows[1:], iterations], strict=False):
            for origin, mask in (known[row] or {}).items():
                if origin not in found:
                    found[origin] = torch.zeros_like(bad)
                found[origin][row] = mask
                found[origin][row + 1 : following] = bad[row + 1 : following]  # which were not recorded
        return found

    def _sources_of(self, result: Tensor, slot: int, count: int, calls: int) -> list[Value]:
        """The values whose elements one of the op's `count` results holds, or was computed from."""
        is_followed = self._name in ops.PASS_RESULTS_ON and all(len(values) == count for values in self._returned)
        if calls > self._recorder.first_iterations and (self.writes_operands or not self._can_read):
            is_followed = False  # an operand's NaN may have come in through an iteration that nobody looked at
        if not is_followed:
            return [*self._operands, *(value for values in self._returned for value in values)]
        if not self._returned:  # a loop that never ran
            return self._operands[slot : slot + 1]
        each = [values[slot] for values in self._returned]
        if self._name == "associative_scan":  # which leaves the first row as it is
            return [*self._operands[slot : slot + 1], *each]
        return each[-1:] if each[-1].shape == result.shape else each


def _is_part_of(tensor: Tensor, whole: Tensor) -> bool:
    return whole.ndim >= tensor.ndim and whole.ndim > 0 and compat.shares_memory(whole, tensor)
