"""How large each input usually is, and the element that is far outside that."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.batches import samples_in
from fxdebug.job.sample_names import find_sample
from fxdebug.schema.circumstances import OutlierFacts
from fxdebug.tensors import reading

_FAR = 1e3  # times the largest value so far
_FAR_WITHIN = 1e6  # times the tensor's own median, which is all there is to go by at first
_SETTLES = 25  # batches, after which a range that has stopped growing is the usual one
_MAX_INPUTS = 256


@dataclass
class Outlier:
    """A finite value that is far outside what its input had held."""

    facts: OutlierFacts
    step: int = 0


@dataclass(slots=True)
class _Range:
    largest: float
    usual: float  # the largest before a rise that is under way
    batches: int = 0
    rise_began: int = 0  # at this batch; 0 if none is under way
    rose_last: int = 0

    def widen(self, largest: float) -> None:
        self.batches += 1
        if largest > 2 * self.largest > 0:
            self.rise_began, self.rose_last = self.rise_began or self.batches, self.batches
        elif self.batches - self.rose_last > _SETTLES:
            self.rise_began = 0
        self.largest = max(self.largest, largest)
        if not self.rise_began:
            self.usual = self.largest


class InputRanges:
    """The largest magnitude that each input has had."""

    def __init__(self) -> None:
        self._ranges: dict[Hashable, _Range] = {}

    def take_in(self, key: Hashable, name: str, largest: float, tensor: Tensor | None) -> Outlier | None:
        """Widen an input's range, unless it holds an outlier, which is returned."""
        known = self._ranges.get(key)
        is_far = largest > (_FAR_WITHIN if known is None else _FAR * max(known.largest, 1))
        if is_far and tensor is not None and (outlier := _describe(name, tensor, known)) is not None:
            return outlier
        if known is not None:
            known.widen(largest)
        elif len(self._ranges) < _MAX_INPUTS:
            self._ranges[key] = _Range(largest, largest)
        return None


def is_mask(low: float, high: float, dtype: torch.dtype) -> bool:
    """Whether its least element is one of the customary stand-ins for minus infinity."""
    return high in (0, low) and low in (-1e4, -1e9, torch.finfo(dtype).min)


def _describe(name: str, tensor: Tensor, known: _Range | None) -> Outlier | None:
    with compat.unobserved():
        data = reading.real(tensor)
        if data is None or not data.isfinite().all():  # it may have been overwritten since it was measured
            return None
        magnitudes = data.abs()
        place = reading.places(magnitudes == magnitudes.max())[0]
        value = data[place].item()
        typical = magnitudes.median().item()
        if known is None and abs(value) < _FAR_WITHIN * max(typical, 1):
            return None
        sample = find_sample(samples_in(tensor), data.shape, place, value)
    usual = None if known is None else known.usual
    facts = OutlierFacts(name=name, value=value, place=list(place), median=typical, usual=usual, sample=sample)
    if known is not None and known.rise_began:
        facts["rising_for"] = known.batches + 1 - known.rise_began
    return Outlier(facts)
