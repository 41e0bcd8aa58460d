"""The calls that torch makes past every mode and that `trace` has to know of: `vmap`'s steps, and seeding."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxdebug import compat
from fxdebug.capture.context import thread
from fxdebug.capture.patching import Patch
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.tracing import runtime
from fxdebug.tracing.recorder import TraceRecorder


def _step(stand_in: Callable[..., Any], pick: Callable[..., tuple[Any, ...]]) -> Callable[[Any], Any]:
    """Record one of `vmap`'s steps as a call of `stand_in`, with the arguments that `pick` keeps."""

    def patch(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(*args: Any) -> Any:
            recorder = thread.recorder
            if not isinstance(recorder, TraceRecorder) or recorder.monitor.is_paused:
                return original(*args)
            return recorder.run_as(stand_in, pick(*args), functools.partial(original, *args))

        return step

    return patch


def _seeding(original: Callable[[int], None]) -> Callable[[int], None]:
    """Notice seeding, even where it leaves the stream as it stood. `torch.manual_seed` always calls this."""

    @functools.wraps(original)
    def manual_seed_all(seed: int) -> None:
        if isinstance(recorder := thread.recorder, TraceRecorder):
            recorder.note_seeding()
        original(seed)

    return manual_seed_all


_PATCHES = (
    Patch(*compat.VMAP_ENTER, _step(runtime.enter_vmap, lambda *args: args)),
    Patch(*compat.VMAP_BATCH, _step(runtime.batched, lambda tensor, dim, level: (tensor, dim))),
    Patch(*compat.VMAP_UNBATCH, _step(runtime.unbatched, lambda tensor, level, size, dim: (tensor, dim))),
    Patch(*compat.VMAP_LEAVE, _step(runtime.leave_vmap, lambda: ())),
    Patch(torch.cuda, "manual_seed_all", _seeding),
)


@switch
def installed() -> Steps[None]:
    def release() -> None:
        for patch in _PATCHES:
            patch.release(block)

    block = object()
    with ensuring(release):
        for patch in _PATCHES:
            patch.hold(block)
        yield
