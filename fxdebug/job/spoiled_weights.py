"""Finding the weights, or the optimiser's state, that a step has made non-finite."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.job.torch_optimisers import is_torchs_own, parameters_of
from fxdebug.job.update_norms import UpdateNorms, as_number
from fxdebug.job.weight_reads import WeightReads
from fxdebug.safety.weak import WeakTable
from fxdebug.schema.data import BadValues
from fxdebug.schema.facts import Facts, Number, as_fact
from fxdebug.schema.wording import dtype_name
from fxdebug.tensors import reading, statistics

_STATE_EVERY = 64  # steps
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


@dataclass
class Spoiled:
    """Weights that went non-finite in a step, or else whose optimiser's state did."""

    weights: list[Tensor]
    flag: str
    state: str = ""
    is_the_first = False  # weights that went bad, where none were before
    bad_values: BadValues | None = None
    facts: Facts = field(default_factory=Facts)


class Spoiler(NamedTuple):
    """The update that made a weight non-finite."""

    optimiser: str
    step: int
    version: int  # of the weight after the latest update, so that a later load shows


_spoilers: WeakTable[Tensor, Spoiler] = WeakTable()


def spoiler_of(weight: Tensor | None) -> Spoiler | None:
    """The update that made a weight non-finite, if only updates have written to it since."""
    found = None if weight is None else _spoilers.get(weight)
    return found if weight is not None and found and found.version == compat.version(weight) else None


class _Count(NamedTuple):
    nan: int
    inf: int
    minus_inf: int


class WeightCheck:
    """Counts the non-finite elements of an optimiser's weights. Only new ones matter: a CRF stores -inf."""

    _versions: list[int] | None = None
    _state_versions: list[int] | None = None
    _has_new_state = False  # the job has written to it since the step before
    _has_bad_state = False
    _is_fresh = False  # the counts were taken just before this step
    _has_spoiled = False  # a step has, and nothing has mended the weights since

    def __init__(self) -> None:
        self._counts: dict[int, _Count] = {}  # by the weight's id
        self.first_norms: dict[int, float] = {}  # the same, from before the first step
        self.reads = WeightReads()

    def before_step(self, optimiser: Optimizer) -> None:
        """Count anew if the weights were loaded or changed by hand, since that is not this step's doing."""
        weights = parameters_of(optimiser)
        self._is_fresh = self._versions != compat.versions(weights)
        self._has_new_state = self._state_versions != _state_versions(optimiser)
        if self._is_fresh:
            with compat.unobserved():
                norms = statistics.norms(weights)
                self._counts = {id(w): _count(w) for w, n in zip(weights, norms, strict=True) if not math.isfinite(n)}
            for weight in weights if _spoilers else ():
                if spoiler_of(weight) is None:
                    _spoilers.pop(weight)
            if self._versions is None:
                self.first_norms = {id(w): n for w, n in zip(weights, norms, strict=True) if math.isfinite(n)}

    def after_step(self, update: UpdateNorms, step: int) -> Spoiled | None:
        self._versions = compat.versions(update.held)
        self._state_versions = _state_versions(update.optimiser)
        is_unusual = self._is_fresh or self._has_new_state or step % _STATE_EVERY == 1
        if is_unusual or update.weight_norms or self.reads.is_due(update):
            self.reads.read(update)
        else:
            return None
        if math.isfinite(sum(update.weight_norms)):
            self._counts, self._has_spoiled = {}, False
        else:
            held_nan = self.holds_nan
            weights = self._newly_bad(update)
            _note_spoilers(update, weights, step)
            if weights:
                spoiled = _describe(update, weights, "")
                spoiled.is_the_first = not held_nan
                self._has_spoiled = True
                return spoiled
        if _may_have_bad_state(update, step) and not self._counts:
            return self._look_at_state(update)
        return None

    @property
    def holds_nan(self) -> bool:
        return self._has_spoiled or (bool(self._counts) and any(c.nan or c.inf for c in self._counts.values()))

    def _newly_bad(self, update: UpdateNorms) -> list[Tensor]:
        found = []
        for weight, norm, slope in zip(update.weights, update.weight_norms, update.grad_norms, strict=True):
            before = self._counts.get(id(weight), _Count(0, 0, 0))
            if math.isfinite(norm) or before.nan:
                continue
            now = self._counts[id(weight)] = _count(weight)
            # A write through `.data` leaves no trace, so -inf alone counts only if the step can have made it.
            rate = update.rate or 1
            was_huge = not slope * rate < _LARGEST.get(weight.dtype, math.inf) / 4
            is_likely = was_huge or self._is_fresh or weight.dtype is torch.float16
            if now.nan or now.inf > before.inf or (now.minus_inf > before.minus_inf and is_likely):
                found.append(weight)
        return found

    def _look_at_state(self, update: UpdateNorms) -> Spoiled | None:
        held = [(weight, *entry) for weight in update.weights for entry in _state(update.optimiser, weight).items()]
        norms = statistics.norms([tensor for _, _, tensor in held])
        bad = [(weight, key) for (weight, key, _), norm in zip(held, norms, strict=True) if not math.isfinite(norm)]
        had_bad_state, self._has_bad_state = self._has_bad_state, bool(bad)
        if had_bad_state or not bad:
            return None
        return _describe(update, [weight for weight, key in bad if key == bad[0][1]], bad[0][1])


def _state_versions(optimiser: Optimizer) -> list[int]:
    states = [state for state in optimiser.state.values() if type(state) is dict]
    return compat.versions([item for state in states for item in state.values() if isinstance(item, Tensor)])


def _note_spoilers(update: UpdateNorms, newly_bad: list[Tensor], step: int) -> None:
    for weight in newly_bad:
        _spoilers.setdefault(weight, Spoiler(type(update.optimiser).__name__, step, 0))
    for weight in update.weights:
        if (spoiler := _spoilers.get(weight)) is not None:
            _spoilers[weight] = spoiler._replace(version=compat.version(weight))


def _may_have_bad_state(update: UpdateNorms, step: int) -> bool:
    """Whether the state needs a look. Torch's own sum gradients and their squares, so only huge ones can spoil it."""
    if step % _STATE_EVERY == 1 or not is_torchs_own(update.optimiser):
        return True
    squares = update.grad_norm * update.grad_norm * step
    is_large = squares > _LARGEST[torch.float16] / 4
    return is_large and any(squares > _LARGEST.get(weight.dtype, math.inf) / 4 for weight in update.weights)


def _state(optimiser: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """The tensors with an element for each of the weight's. A lone number, such as a best loss, may be inf."""
    state = optimiser.state.get(weight)
    entries = state.items() if isinstance(state, dict) else ()
    return {str(k): t for k, t in entries if isinstance(t, Tensor) and t.is_floating_point() and t.ndim}


def _count(weight: Tensor) -> _Count:
    data = reading.elements(weight)
    assert data is not None
    return _Count(*torch.stack([data.isnan().sum(), data.isposinf().sum(), data.isneginf().sum()]).tolist())


def _describe(update: UpdateNorms, weights: list[Tensor], bad_state: str) -> Spoiled:
    optimiser, first = update.optimiser, weights[0]
    state = _state(optimiser, first)
    bad = state[bad_state] if bad_state else first
    group = next(group for group in optimiser.param_groups if any(weight is first for weight in group["params"]))
    settings = {key: as_fact(number) for key, item in group.items() if (number := as_number(item)) is not None}
    counts = [_count(tensor) for tensor in ([bad] if bad_state else weights)]
    flags = []
    if any(count.nan for count in counts):
        flags.append("NaN")
    if any(count.inf or count.minus_inf for count in counts):
        flags.append("inf")
    spoiled = Spoiled(weights, " and ".join(flags), bad_state, bad_values=reading.bad_values(bad))
    spoiled.facts = {
        "optimiser": type(optimiser).__name__,
        "weight_dtype": dtype_name(bad.dtype),
        "settings": settings,
        "gradient_norm": as_fact(next(n for w, n in zip(update.weights, update.grad_norms, strict=True) if w is first)),
    }
    if bad_state:
        spoiled.facts["bad_state"] = bad_state
    if spoiled.bad_values and spoiled.bad_values.coordinates:
        place = spoiled.bad_values.coordinates[0]

        def at_place(tensor: Tensor | None) -> Number:
            if tensor is None or tensor.shape != bad.shape:
                return None
            return as_fact(reading.value_at(tensor, place))

        spoiled.facts |= {"made": at_place(bad), "gradient_at": at_place(first.grad)}
        spoiled.facts["state_at"] = {key: at_place(tensor) for key, tensor in state.items()}
    return spoiled
