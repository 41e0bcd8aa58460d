"""What a thread gathers between two updates: the losses, the clipping and the size of the inputs."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.tape import RawStack
from fxdebug.tensors import screen
from fxdebug.training.inputs import Outlier, Usual, is_mask
from fxdebug.weak import Ref

_MAX_WAITING = 64  # numbers that are left on a device, in a job that never updates


@dataclass(frozen=True)
class Clipping:
    """A call of `clip_grad_norm_`."""

    norm: Tensor  # of the gradients before it
    max_norm: float
    stack: RawStack


class Step:
    """On an accelerator its numbers stay on the device until the update."""

    clipping: Clipping | None = None
    outlier: Outlier | None = None
    latest_loss = 0.0  # that has been read
    closure_passes: int | None = None  # an optimiser such as LBFGS runs many, and only the first gives the loss
    is_over = False  # a second optimiser may still be updating from the same loss

    def __init__(self) -> None:
        self.peaks: dict[Hashable, float] = {}
        self._series: dict[str, float] = {}
        self._losses: list[tuple[Tensor, float]] = []
        self._inputs: screen.Queue[tuple[Usual, Hashable, str, torch.dtype, Ref, bool]] = screen.Queue()

    def add_loss(self, loss: Tensor, scale: float | None) -> None:
        """The gradients of several passes add up, and so do their losses."""
        self.latest_loss = 0.0
        if self.closure_passes is not None:
            self.closure_passes += 1
        if scale is not None:
            self._series["loss_scale"] = scale
        data = compat.plain_data(loss) if (self.closure_passes or 0) <= 1 else None
        may_have_overflowed = scale is not None and loss.dtype is torch.float16  # through the scale alone
        if data is not None and data.numel() == 1 and data.is_floating_point() and not may_have_overflowed:
            self._losses.append((data.detach(), scale or 1))
            if screen.reads_at_once(data.device) or len(self._losses) > _MAX_WAITING:
                self._read_losses()

    def add_input(self, usual: Usual, key: Hashable, name: str, tensor: Tensor) -> None:
        """Only what is trained on goes into the series, but any input can be an outlier."""
        is_training = torch.is_grad_enabled()
        if is_training:
            self._series["input_elements"] = max(self._series.get("input_elements", 0), tensor.numel())
        if tensor.is_floating_point() and len(self._inputs.waiting) < _MAX_WAITING:
            if not screen.reads_at_once(tensor.device):
                self._inputs.put((usual, key, name, tensor.dtype, Ref(tensor), is_training), tensor)
            elif (bounds := screen.read(tensor)) is not None:
                self._take_in(bounds, usual, key, name, tensor.dtype, tensor, is_training)

    def series(self) -> dict[str, float]:
        """The step's numbers so far."""
        with compat.no_torch_function():
            self._read_losses()
            for (usual, key, name, dtype, ref, is_training), bounds in self._inputs.settle():
                self._take_in(bounds, usual, key, name, dtype, ref(), is_training)
        return dict(self._series)

    def _read_losses(self) -> None:
        losses, self._losses = self._losses, []
        for loss, scale in losses:
            self.latest_loss = loss.item() / scale
            self._series["loss"] = self._series.get("loss", 0) + self.latest_loss

    def _take_in(
        self,
        bounds: screen.Bounds,
        usual: Usual,
        key: Hashable,
        name: str,
        dtype: torch.dtype,
        tensor: Tensor | None,
        is_training: bool,
    ) -> None:
        if bounds.flag or is_mask(bounds, dtype):
            return
        self.outlier = usual.take_in(key, name, bounds, tensor) or self.outlier
        if is_training:
            self._series["input_max"] = max(self._series.get("input_max", 0), bounds.largest)


class _Current(threading.local):
    def __init__(self) -> None:
        self.step = Step()


_current = _Current()


def latest_step() -> Step:
    return _current.step


def open_step() -> Step:
    """The step that is under way, which is a new one after an update."""
    if _current.step.is_over:
        _current.step = Step()
    return _current.step
