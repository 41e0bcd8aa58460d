"""How large each input usually is, and the element that is far outside that."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.batches import samples_in
from fxdebug.job.sample_names import find_sample
from fxdebug.schema.circumstances import OutlierFacts
from fxdebug.tensors import reading
from fxdebug.tensors.screen import Bounds

_FAR = 1e3  # times the largest value so far
_FAR_WITHIN = 1e6  # times the tensor's own median, which is all there is to go by at first
_MAX_INPUTS = 256


@dataclass
class Outlier:
    """A finite value that is far outside what its input had held."""

    facts: OutlierFacts
    step: int = 0


class InputRanges:
    """The largest magnitude that each input has had."""

    def __init__(self) -> None:
        self._largest: dict[Hashable, float] = {}

    def take_in(self, key: Hashable, name: str, bounds: Bounds, tensor: Tensor | None) -> Outlier | None:
        """Widen an input's range, unless it holds an outlier, which is returned."""
        largest, usual = bounds.largest, self._largest.get(key)
        is_far = largest > (_FAR_WITHIN if usual is None else _FAR * max(usual, 1))
        outlier = _describe(name, tensor, usual) if is_far and tensor is not None else None
        if outlier is None and (usual is not None or len(self._largest) < _MAX_INPUTS):
            self._largest[key] = max(largest, usual or 0)
        return outlier


def is_mask(bounds: Bounds, dtype: torch.dtype) -> bool:
    """Whether its least element is one of the customary stand-ins for minus infinity."""
    return bounds.high in (0, bounds.low) and bounds.low in (-1e4, -1e9, torch.finfo(dtype).min, -math.inf)


def _describe(name: str, tensor: Tensor, usual: float | None) -> Outlier | None:
    with compat.unobserved():
        data = reading.real(tensor)
        if data is None or not data.isfinite().all():  # it may have been overwritten since it was measured
            return None
        magnitudes = data.abs()
        place = reading.places(magnitudes == magnitudes.max())[0]
        value = data[place].item()
        typical = magnitudes.median().item()
        if usual is None and abs(value) < _FAR_WITHIN * max(typical, 1):
            return None
        sample = find_sample(samples_in(tensor), data.shape, place, value)
    facts = OutlierFacts(name=name, value=value, place=list(place), median=typical, usual=usual, sample=sample)
    return Outlier(facts)
