"""The reference's tensors, kept on the host, and the ways to look one up."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.comparing import distance
from fxdebug.comparing.fused_ops import ATTENTIONS, VARIANCE, Attention, arguments_of, attention_steps, norm_steps
from fxdebug.comparing.listening import Listener
from fxdebug.comparing.op_traits import only_passes_on, operands_of, path_of
from fxdebug.schema import ops
from fxdebug.tensors.containers import replace

_WINDOW = 48  # tensors of one size on each side of the latest match, so that a larger model slows no search
_FEW = 4
_SKIPPED = 3  # ops in a row
_VIEWS = "any view"

_Inside = TypeVar("_Inside")


@dataclass(eq=False)
class Entry:
    """One of the reference's tensors."""

    source: Tensor | Callable[[], Tensor]  # a weight stays where it is, and a stage is computed on demand
    value: Value
    op: Op  # that made it, or else its first user
    position: int
    operands: "list[Entry | None]" = field(default_factory=list)
    base: "Entry | None" = None  # the same elements before any reshaping
    stage: str = ""  # for a step inside a fused attention or norm
    is_taken: bool = False
    gradient: Tensor | None = None

    @property
    def data(self) -> Tensor:
        return self.source if isinstance(self.source, Tensor) else self.source()

    @property
    def is_outsider(self) -> bool:
        return self.value.op == OUTSIDE

    @property
    def unreshaped(self) -> "Entry":
        return self.base or self

    @functools.cached_property
    def fingerprint(self) -> distance.Fingerprint:
        return distance.fingerprint(self.data.cpu())


class Reference(Listener):
    def __init__(self) -> None:
        self.entries: dict[Value, Entry] = {}
        self.inputs: dict[Hashable, Entry] = {}  # by their places among the arguments
        self._lists: dict[Hashable, list[Entry]] = defaultdict(list)
        self._first_free: dict[Hashable, int] = {}  # in each list
        self._by_size: dict[int, list[Entry]] = defaultdict(list)
        self._attentions: list[Entry] = []
        self._attention_steps = _from_an_entry(attention_steps)
        self._norm_steps = _from_an_entry(norm_steps)
        self._stages: dict[Entry, dict[str, Entry]] = defaultdict(dict)

    def on_outsider(self, value: Value, data: Tensor, user: Op) -> None:
        entry = self._add(data if value.is_parameter else _on_the_host(data), value, user)
        if value.path is not None:
            self.inputs[value.path] = entry

    def on_result(self, value: Value, data: Tensor, op: Op) -> None:
        operands = list(map(self.entries.get, operands_of(op)))
        first = operands[0] if operands else None
        if first is not None and only_passes_on(op, value):
            self.entries[value] = first
            return
        entry = self._add(self._kept(data, op, first), value, op)
        entry.operands = operands
        self._lists[path_of(op), op.spec.name].append(entry)
        if first is not None and op.spec.name in ops.RESHAPES:
            entry.base = first.unreshaped
        for operand in filter(None, dict.fromkeys(operands)):
            self._lists[operand, op.spec.name].append(entry)
            self._lists[(operand, _VIEWS) if op.spec.role == "view" else operand.unreshaped].append(entry)

    def on_gradient(self, value: Value, gradient: Tensor) -> None:
        if (entry := self.entries.get(value)) is not None and entry.value is value:
            entry.gradient = _on_the_host(gradient)

    def rewind(self) -> None:
        """Make every tensor free for a match again, for another run of the candidate."""
        self._first_free.clear()
        for entry in self._every_entry():
            entry.is_taken = False

    def forget_tensors(self) -> None:
        """Free the memory, once only the entries' places are of use."""
        nothing = torch.empty(0, device="cpu")
        for entry in self._every_entry():
            entry.source = nothing
            entry.gradient = None if entry.gradient is None else nothing

    def in_module(self, path: str, name: str) -> list[Entry]:
        """The next results of this op in the module at that path."""
        return self._free((path, name))

    def users_of(self, operand: Entry, name: str = "") -> list[Entry]:
        """The next results that this op made from it. With no name, those that any op computed from it."""
        return self._free((operand, name) if name else operand.unreshaped)

    def views_of(self, operand: Entry) -> list[Entry]:
        return self._free((operand, _VIEWS))

    def beyond(self, operand: Entry, name: str) -> list[Entry]:
        """The next results that this op made from it by way of a few others, which the candidate may have left out."""
        found, between = [], [operand]
        for _ in range(_SKIPPED):
            between = [user for entry in between for user in (*self.users_of(entry), *self.views_of(entry))][:_FEW]
            found += [user for entry in between for user in self.users_of(entry, name)]
        return found

    def like(self, data: Tensor, position: int, more: Iterable[Entry] = ()) -> list[Entry]:
        """The few that have as many elements and look most alike, of those near this position."""
        alike = self._by_size[data.numel()]
        at = bisect.bisect_left(alike, position, key=lambda entry: entry.position)
        nearby = [*alike[max(at - _WINDOW, 0) : at + _WINDOW], *more]
        if not nearby:
            return []
        own = distance.fingerprint(data)

        def rank(entry: Entry) -> tuple[float, bool, int]:
            return own.distance(entry.fingerprint), entry.data.shape != data.shape, abs(entry.position - position)

        return sorted((entry for entry in nearby if own.distance(entry.fingerprint) < 2), key=rank)[:_FEW]

    def stages_before(self, position: int, data: Tensor) -> list[Entry]:
        """What the next fused attention has computed inside that has this tensor's size."""
        start = bisect.bisect_left(self._attentions, position - _WINDOW, key=lambda entry: entry.position)
        fused = next((entry for entry in self._attentions[start : start + _FEW] if not entry.is_taken), None)
        attention = self._attention_steps  # a stage that held `self` would keep every tensor alive in a cycle
        if fused is None or None in fused.operands or (inside := attention(fused)) is None:
            return []
        self._add_stages(fused, lambda: cast(Attention, attention(fused)).around)
        if data.numel() == inside.count_scores:
            self._add_stages(fused, lambda: cast(Attention, attention(fused)).scores, is_a_chain=True)
        return self._stages_like(fused, data)

    def stages_after(self, operand: Entry, data: Tensor) -> list[Entry]:
        """The steps of this tensor's size inside a fused norm that takes the operand or a view, or has it as a step."""
        taken = [operand, *self.views_of(operand)]
        users = (
            user for one in taken for name in VARIANCE for user in self.users_of(one, name) if user.operands[0] is one
        )
        fused = self.entries[operand.value] if operand.stage else next(users, None)
        if fused is None or None in fused.operands or fused.op.spec.name not in VARIANCE:
            return []
        self._add_stages(fused, functools.partial(self._norm_steps, fused))
        return self._stages_like(fused, data)

    def _every_entry(self) -> list[Entry]:
        return [*self.entries.values(), *(entry for stages in self._stages.values() for entry in stages.values())]

    def _add(self, data: Tensor, value: Value, op: Op) -> Entry:
        entry = self.entries[value] = Entry(data, value, op, len(self.entries))
        self._by_size[data.numel()].append(entry)
        if op.spec.name in ATTENTIONS and value.op != OUTSIDE and value is op.outputs[0]:
            self._attentions.append(entry)
        return entry

    def _kept(self, data: Tensor, op: Op, base: Entry | None) -> Tensor:
        """The data on the host. A view is made again from the copy of what it views, and so costs no memory."""
        if base is None or op.spec.role != "view" or op.spec.kind == "rewritten":
            return _on_the_host(data)
        viewed = op.inputs[0].tensor()
        if viewed is None or not compat.shares_memory(viewed, data):
            return _on_the_host(data)
        if (base.data.dtype, base.data.stride()) != (data.dtype, viewed.stride()) or op.spec.name == "as_strided":
            return _on_the_host(data)
        offset = base.data.storage_offset() + data.storage_offset() - viewed.storage_offset()
        return base.data.as_strided(data.shape, data.stride(), offset)

    def _free(self, key: Hashable) -> list[Entry]:
        waiting, start = self._lists.get(key, []), self._first_free.get(key, 0)
        while start < len(waiting) and waiting[start].is_taken:
            start += 1
        self._first_free[key] = start
        return [entry for entry in waiting[start : start + _FEW * _FEW] if not entry.is_taken][:_FEW]

    def _add_stages(self, fused: Entry, steps: Callable[[], dict[str, Tensor]], *, is_a_chain: bool = False) -> None:
        """Give each step of a fused op an entry. In a chain, each is the user of the one before."""
        stages, before = self._stages[fused], None
        for stage in [name for name in steps() if name not in stages]:
            source = functools.partial(lambda name: steps()[name], stage)
            entry = stages[stage] = Entry(source, fused.value, fused.op, fused.position, [before], stage=stage)
            if before is not None:
                self._lists[before].append(entry)
            before = entry if is_a_chain else None

    def _stages_like(self, fused: Entry, data: Tensor) -> list[Entry]:
        return [entry for entry in self._stages[fused].values() if entry.data.numel() == data.numel()]


def _from_an_entry(compute: Callable[[str, dict[str, Any]], _Inside]) -> Callable[[Entry], _Inside]:
    """Make `compute` take a fused op's entry. Only the latest result is kept, as all would outweigh the rest."""

    @functools.lru_cache(maxsize=1)
    def inside(fused: Entry) -> _Inside:
        kept = (entry.data.cpu() for entry in filter(None, fused.operands))
        dtype = torch.promote_types(fused.data.dtype, torch.float32)
        widened = (data.to(dtype) if data.is_floating_point() else data for data in kept)
        given = dict(zip(operands_of(fused.op), widened, strict=True))
        return compute(fused.op.spec.name, replace(arguments_of(fused.op), Value, given.__getitem__))

    return inside


def _on_the_host(data: Tensor) -> Tensor:
    return data.to("cpu", copy=True)
