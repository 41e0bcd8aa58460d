"""Following each weight from one inspected step to the next, by its norm and a sample of its elements."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fxdebug.job.used_gradients import gradient_norms
from fxdebug.safety.weak import Ref, WeakTable
from fxdebug.tensors import reading, statistics

_SAMPLE = 512  # elements


class Watched:
    """What is known of one weight. It outlives the weight, and holds no more of it than the sample."""

    has_moved = False  # ever
    was_frozen = False  # in some inspected step
    is_held: bool | None = None  # by an optimiser; None until that has been looked for
    norm: float | None = None
    arrived = 0.0  # the norm of its gradient as the step's latest backward pass left it
    grad_norm: float | None = None  # at the update
    # Since the step before, if that was inspected too
    update_norm: float | None = None  # estimated from the sample
    pushed = moved = 0  # the sampled elements that have a gradient, and those of them that have changed
    sample: np.ndarray | None = None

    def __init__(self, weight: Tensor) -> None:
        self.ref = Ref(weight)
        self.id = id(weight)

    def take_in(self, weight: Tensor, norm: float, sample: np.ndarray, gradient: np.ndarray | None) -> None:
        """Note how the weight stands now."""
        before, self.sample = self.sample, sample
        norm_before, self.norm = self.norm, norm
        if before is None or before.shape != sample.shape or norm_before is None:
            return
        has_changed = sample != before
        self.has_moved |= bool(has_changed.any()) or not math.isclose(norm, norm_before, rel_tol=1e-6)
        with np.errstate(all="ignore"):
            self.update_norm = float(np.linalg.norm(sample - before)) * math.sqrt(weight.numel() / max(sample.size, 1))
        self.pushed = self.moved = 0
        if gradient is not None and gradient.shape == sample.shape:
            self.pushed = int(np.count_nonzero(gradient))
            self.moved = int(np.count_nonzero(gradient[has_changed]))


class WatchedWeights:
    """A job's weights. Call its methods inside `compat.unobserved`."""

    def __init__(self) -> None:
        self._watched: WeakTable[Tensor, Watched] = WeakTable()

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._watched

    def __getitem__(self, weight: Tensor) -> Watched:
        return self._watched.get(weight) or self._watched.setdefault(weight, Watched(weight))

    def measure(self, weights: Iterable[Tensor]) -> None:
        """Read these weights and their gradients."""
        distinct = list({id(weight): weight for weight in weights if not torch.nn.parameter.is_lazy(weight)}.values())
        if not distinct:
            return
        gradients = [weight.grad for weight in distinct]
        found = zip(distinct, statistics.norms(distinct), samples(distinct), samples(gradients), strict=True)
        for weight, norm, sample, gradient in found:
            if sample is not None:
                self[weight].take_in(weight, norm, sample, gradient)
        for weight, grad_norm in zip(distinct, gradient_norms(distinct), strict=True):
            self[weight].grad_norm = grad_norm


def samples(tensors: Sequence[Tensor | None]) -> list[np.ndarray | None]:
    """Evenly spread elements of each floating tensor, with one read for each device and dtype."""
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if tensor is not None and (data := reading.elements(tensor, widens=False)) is not None:
            groups[data.device, data.dtype][index] = spread(data, _SAMPLE)
    found: dict[int, np.ndarray] = {}
    for group in groups.values():
        pieces = torch.cat(list(group.values())).cpu().double().split([len(piece) for piece in group.values()])
        found |= zip(group, (piece.numpy() for piece in pieces), strict=True)
    return [found.get(index) for index in range(len(tensors))]


def spread(data: Tensor, count: int) -> Tensor:
    """About so many of its elements. The stride is odd, so that they don't all lie in one column."""
    return data.reshape(-1)[:: (data.numel() // count) | 1].clone()
