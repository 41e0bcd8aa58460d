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

    norm: Later  # of the gradients before it
    dtype: torch.dtype  # of that norm
    max_norm: float
    stack: RawStack


class Step:
    """One training step. On an accelerator its numbers wait for a read that has to be made anyway."""

    clipping: Clipping | None = None
    outlier: Outlier | None = None
    backward_line: Sequence[tuple[CodeType, int]] = ()  # the user's, of the latest `backward`
    gradients: Measured | None = None  # as a guard has just read them, which spares the update a read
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
        elif by_hand := [multiplier.constant for multiplier in multipliers if not multiplier.divides]:
            scale = Later(by_hand[0])
        if (self.closure_passes or 0) > 1 or self.has_overflowed_in_grad:
            return
        data = compat.plain_data(loss)
        if data is not None and data.numel() == 1 and data.is_floating_point():
            self._await(Later(data), functools.partial(self._take_loss, scale, self._is_scaled, data.dtype))

    def add_input(self, ranges: InputRanges, key: Hashable, name: str, tensor: Tensor) -> None:
        """Measure a model's input. Only what is trained on goes into the series, but any can be an outlier."""
        is_training = torch.is_grad_enabled()
        if is_training:
            self._series["input_elements"] = max(self._series.get("input_elements", 0), tensor.numel())
        if tensor.is_floating_point() and (bounds := screen.read_later(tensor)) is not None:
            take = functools.partial(self._take_input, ranges, key, name, tensor.dtype, Ref(tensor), is_training)
            self._await(bounds, take)

    def known_gradients(self) -> Measured | None:
        """The gradients' norms as a guard read them, unless a GradScaler may have divided them since."""
        return None if self._is_scaled else self.gradients

    def latest_loss(self) -> float:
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
        factor = 1 if scale is None else scale.get()[0]
        if math.isinf(loss) and factor * _LARGEST_LOSS > torch.finfo(dtype).max:  # perhaps through the scale alone
            return
        is_a_scale = is_a_scalers or is_a_usual_scale(factor)
        self._latest_loss = loss / factor if is_a_scale and factor else loss
        self._series["loss"] = self._series.get("loss", 0) + self._latest_loss

    def _take_input(
        self,
        ranges: InputRanges,
        key: Hashable,
        name: str,
        dtype: torch.dtype,
        ref: Ref,
        is_training: bool,
        *ends: float,
    ) -> None:
        bounds = screen.Bounds(*ends)
        if bounds.flag or is_mask(bounds, dtype):
            return
        self.outlier = ranges.take_in(key, name, bounds, ref()) or self.outlier
        if is_training:
            self._series["input_max"] = max(self._series.get("input_max", 0), bounds.largest)
