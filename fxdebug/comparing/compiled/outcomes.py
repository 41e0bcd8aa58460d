"""How one call came out."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxdebug import compat
from fxdebug.blame.exception import is_failure
from fxdebug.capture import specs
from fxdebug.capture.random_state import RandomState
from fxdebug.comparing.native_runs import run_natively
from fxdebug.comparing.results import Reach, Results
from fxdebug.comparing.sides import Side


@dataclass
class Outcome:
    results: Results = dataclasses.field(default_factory=dict)
    error: Exception | None = None
    streams: RandomState | None = None  # after the forward pass, if that has drawn from them
    has_returned: bool = False

    def draws_like(self, other: "Outcome") -> bool:
        """Whether it may be held against the other. Code that draws nothing has no excuse."""
        if self.streams is None or other.streams is None:
            return self.streams is None
        mine, theirs = self.streams.as_tensors(), other.streams.as_tensors()
        return mine.keys() == theirs.keys() and all(torch.equal(mine[name], theirs[name]) for name in mine)


def outcome_of(
    side: Side,
    *,
    backward: bool,
    reach: Reach | None = None,
    is_wide: bool = False,
    mode: TorchFunctionMode | None = None,
) -> Outcome:
    outcome = Outcome()

    def call(*args: Any, **kwargs: Any) -> Any:
        before = RandomState()
        with contextlib.nullcontext() if mode is None else compat.with_mode(mode):
            returned = side.model_to_call(*args, **kwargs)
        outcome.streams, outcome.has_returned = RandomState() if before.has_moved() else None, True
        return returned

    try:
        watched = dataclasses.replace(side, model=call)
        outcome.results = run_natively(watched, backward=backward, reach=reach, is_wide=is_wide)
    except Exception as error:  # the model's own, or the compiler's
        if not is_failure(error):
            raise
        outcome.error = error
    return outcome


class OtherRounding(TorchFunctionMode):
    """Moves each computed element by about one rounding, as other kernels would. Whole numbers stay as they are."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        spec = specs.describe(func)
        is_computed = spec.role == "compute" and not spec.inplace and all(result is not item for item in args)
        if not (is_computed and type(result) is Tensor and result.is_floating_point() and compat.has_storage(result)):
            return result
        steps = torch.randint(-1, 2, result.shape, generator=self._generator, device="cpu").to(result.device)
        data = result.detach()
        moved = (data * steps * torch.finfo(result.dtype).eps).nan_to_num(0, 0, 0)
        return result + moved.masked_fill(data == data.round(), 0)
