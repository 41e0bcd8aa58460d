"""The numbers of each training step, in bounded memory."""

import dataclasses
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fxdebug.capture.stacks import is_users
from fxdebug.capture.tape import Op, Tape, Value
from fxdebug.schema.data import History
from fxdebug.schema.facts import Curve, as_fact

Entry = TypeVar("Entry")

_MAX_PEAKS = 4096  # nodes of one step
_MAX_PIECES = 8  # of one op


class Thinned(Generic[Entry]):
    """The latest entries in full, and up to as many older ones, evenly spread from the first on."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._recent: deque[Entry] = deque()
        self._older: list[Entry] = []
        self._aged, self._stride = 0, 1

    def append(self, entry: Entry) -> None:
        self._recent.append(entry)
        if len(self._recent) <= self._size:
            return
        oldest = self._recent.popleft()
        if self._aged % self._stride == 0:
            self._older.append(oldest)
        self._aged += 1
        if len(self._older) > self._size:
            self._older, self._stride = self._older[::2], 2 * self._stride

    def __bool__(self) -> bool:
        return bool(self._recent)

    def latest(self, count: int) -> list[Entry]:
        return list(self._recent)[-count:]

    def entries(self) -> list[Entry]:
        return [*self._older, *self._recent]


@dataclass(slots=True)
class Row:
    """One step. `History` lists the series."""

    step: int
    series: dict[str, float]
    parameters: Sequence[int] = ()  # the ids of those that got a gradient
    weight_norms: Sequence[float] = ()
    grad_norms: Sequence[float] = ()
    has_read_weights: bool = True  # or else those norms are a few steps old, and have hardly changed since

    def read_weight_norms(self) -> dict[int, float]:
        return dict(zip(self.parameters, self.weight_norms, strict=True)) if self.has_read_weights else {}


@dataclass
class Log:
    """One optimiser's steps."""

    rows: Thinned[Row] = field(default_factory=lambda: Thinned(128))
    peaks: Thinned[tuple[int, dict[Hashable, float]]] = field(default_factory=lambda: Thinned(12))

    def add(self, row: Row, peaks: dict[Hashable, float]) -> None:
        self.rows.append(row)
        if peaks:
            self.peaks.append((row.step, peaks))

    def of_series(self, names: Sequence[str]) -> History:
        """A history of just these series. Another thread may ask for it."""
        rows = self.rows.entries()
        curves = _curves([row.series for row in rows], {name: name for name in names})
        return History(tuple(row.step for row in rows), curves, None)

    def history(self, unfinished: Row | None, parameters: dict[int, str], nodes: dict[Hashable, str]) -> History:
        """The history as a report has it, but for the onset. `nodes` are named by their `places`."""
        rows = self.rows.entries()
        if unfinished is not None and unfinished.series and unfinished.step > _last_step(rows):
            rows.append(unfinished)
        names = {name: name for row in rows for name in row.series}
        peaks = self.peaks.entries()
        return dataclasses.replace(
            History(tuple(row.step for row in rows), _curves([row.series for row in rows], names), None),
            weight_norms=_curves([row.read_weight_norms() for row in rows], parameters),
            grad_norms=_curves([dict(zip(r.parameters, r.grad_norms, strict=True)) for r in rows], parameters),
            peak_steps=tuple(step for step, _ in peaks),
            peaks=_curves([found for _, found in peaks], nodes),
        )


def places(tape: Tape) -> Iterator[tuple[Hashable, Value]]:
    """Each op's results, under a key that is the same in the next step."""
    seen: Counter[Hashable] = Counter()
    for op in tape.ops:
        if op.outputs:
            seen[place := _place(op)] += 1
            yield from (((place, seen[place], slot), value) for slot, value in enumerate(op.outputs[:_MAX_PIECES]))


def peaks_of(tape: Tape) -> dict[Hashable, float]:
    measured = [(key, value.peak) for key, value in places(tape) if value.peak is not None]
    return dict(measured[:_MAX_PEAKS])


def _place(op: Op) -> Hashable:
    """An op's name, module and line. With the line in it, a loop that turns more often moves no other op's key."""
    line = next((place for place in op.stack if is_users(place[0].co_filename)), None)
    return op.spec.name, id(op.scope.site), line


def _last_step(rows: list[Row]) -> int:
    return rows[-1].step if rows else 0


def _curves(rows: Sequence[dict[Entry, float]], names: dict[Entry, str]) -> dict[str, Curve]:
    wanted = [key for key in dict.fromkeys(key for row in rows for key in row) if names.get(key)]
    return {names[key]: tuple(_rounded(row.get(key)) for row in rows) for key in wanted}


def _rounded(value: float | None) -> float | str | None:
    return None if value is None else as_fact(float(f"{value:.6g}"))
