"""What a thread gathers between two updates: the losses, the clipping and the size of the inputs."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import CodeType

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.backward.scale import Multiplier, is_a_usual_scale
from fxdebug.capture.tape import RawStack
from fxdebug.job.input_ranges import InputRanges, Outlier, is_mask
from fxdebug.job.trained_models import TrainedModels
from fxdebug.safety.weak import Ref
from fxdebug.tensors import screen
from fxdebug.tensors.fetching import Later
from fxdebug.tensors.statistics import Measured

_LARGEST_LOSS = torch.finfo(torch.float16).max  # that a healthy job may have


@dataclass(frozen=True)
class Clipping:
    """A call of `clip_grad_norm_`."""

    norm: Callable[[], float]  # of the gradients before it. Asking may read the device.
    dtype: torch.dtype  # of that norm
    max_norm: float
    stack: RawStack


class Step:
    """One training step. On an accelerator its numbers wait for a read that has to be made anyway."""

    clipping: Clipping | None = None
    outlier: Outlier | None = None
    backward_line: Sequence[tuple[CodeType, int]] = ()  # the user's, of the latest `backward`
    gradients: Measured | None = None  # as a guard has just read them, which spares the update a read
    total_norm: tuple[Ref, int, float] | None = None  # a result of `get_total_norm`, its version, and its value
    _latest_loss = 0.0
    _is_scaled = False
    closure_passes: int | None = None  # an optimiser such as LBFGS runs many, and only the first gives the loss
    has_overflowed_in_grad = False  # the latest `grad` has, under a scale, and a penalty on its results is NaN
    report_overflow: Callable[[], None] | None = None  # for one under a scale by hand, if the step isn't skipped
    has_raised = False  # so the job may have ended in the middle of it
    is_over = False  # a second optimiser may still be updating from the same loss

    def __init__(self) -> None:
        self.trained = TrainedModels()
        self.peaks: dict[Hashable, float] = {}
        self._series: dict[str, float] = {}
        self._waiting: list[tuple[Later, Callable[..., None]]] = []  # each with what takes its numbers in

    def add_loss(self, loss: Tensor, scale: Later | None, multipliers: Sequence[Multiplier]) -> None:
        """Add a backward pass's loss to the step's, as its gradients are added. A multiplier may be a scale by hand."""
        self._latest_loss = 0.0
        self._is_scaled = scale is not None
        self.gradients = None
        if self.closure_passes is not None:
            self.closure_passes += 1
        if scale is not None:
            self._await(scale, functools.partial(self._series.__setitem__, "loss_scale"))
        elif multipliers and (by_hand := [one.constant for one in multipliers if not one.divides]):
            scale = Later(by_hand[0])
        if (self.closure_passes or 0) > 1 or self.has_overflowed_in_grad:
            return
        data = loss if screen.is_simple(loss) else compat.plain_data(loss)
        if data is None or data.numel() != 1 or not data.is_floating_point():
            return
        if data.is_cpu and not self._waiting:
            self._take_loss(scale, self._is_scaled, data.dtype, data.item())
        else:
            self._await(Later(data), functools.partial(self._take_loss, scale, self._is_scaled, data.dtype))

    def add_input(self, ranges: InputRanges, key: Hashable, name: str, tensor: Tensor) -> None:
        """Measure a model's input. Only what is trained on goes into the series, but any can be an outlier."""
        is_training = torch.is_grad_enabled()
        if is_training:
            self._series["input_elements"] = max(self._series.get("input_elements", 0), tensor.numel())
        if not tensor.is_floating_point():
            return
        if screen.is_simple(tensor) and not self._waiting:
            self._take_input(ranges, key, name, tensor.dtype, Ref(tensor), is_training, *screen.read_simple(tensor))
        elif (bounds := screen.read_later(tensor)) is not None:
            take = functools.partial(self._take_input, ranges, key, name, tensor.dtype, Ref(tensor), is_training)
            self._await(bounds, take)

    def note_gradients(self, measured: Measured | None) -> None:
        """Keep the norms that a guard has read, unless a GradScaler will divide the gradients."""
        self.gradients = None if self._is_scaled else measured

    def latest_loss(self) -> float:
        if self._waiting:
            self.catch_up()
        return self._latest_loss

    def series(self) -> dict[str, float]:
        """The step's numbers so far."""
        self.catch_up()
        return dict(self._series)

    def catch_up(self, *, reads: bool = True) -> None:
        """Take in the numbers that have come, and with `reads` the others too."""
        while self._waiting and (reads or self._waiting[0][0].numbers is not None):
            later, take = self._waiting.pop(0)
            take(*later.get())

    def abandon_unread(self) -> None:
        """Give up the numbers that are still on a device which can't be read."""
        self._waiting = []

    def _await(self, later: Later, take: Callable[..., None]) -> None:
        self._waiting.append((later, take))
        self.catch_up(reads=False)

    def _take_loss(self, scale: Later | None, is_a_scalers: bool, dtype: torch.dtype, loss: float) -> None:
        if scale is not None:
            factor = scale.get()[0]
            if math.isinf(loss) and factor * _LARGEST_LOSS > torch.finfo(dtype).max:  # perhaps through the scale alone
                return
            if factor and (is_a_scalers or is_a_usual_scale(factor)):
                loss /= factor
        self._latest_loss = loss
        self._series["loss"] = self._series.get("loss", 0) + loss

    def _take_input(
        self,
        ranges: InputRanges,
        key: Hashable,
        name: str,
        dtype: torch.dtype,
        ref: Ref,
        is_training: bool,
        low: float,
        high: float,
    ) -> None:
        if not (math.isfinite(low) and math.isfinite(high)) or is_mask(low, high, dtype):
            return
        largest = max(-low, high)
        self.outlier = ranges.take_in(key, name, largest, ref()) or self.outlier
        if is_training:
            self._series["input_max"] = max(self._series.get("input_max", 0), largest)
