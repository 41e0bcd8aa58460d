"""Inside a DataLoader's worker: saying which sample it is stuck on, and which one has raised."""

import dataclasses
import itertools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from fxdebug import compat_loaders
from fxdebug.capture.patching import Patch
from fxdebug.capture.stacks import frames_above
from fxdebug.files import put, remove
from fxdebug.journal import folder
from fxdebug.monitor import loading
from fxdebug.monitor.ticker import Ticker, period_for
from fxdebug.safety import faults, tracebacks
from fxdebug.safety.interrupts import Steps, suppress, switch
from fxdebug.schema import codec
from fxdebug.schema.journal import Batch, Entry

BATCH = "_fxdebug_batch"  # on the wrapper that takes an error from the worker to the loop


@switch
def watching_this_worker(journal: Path, entry: Entry) -> Steps[None]:
    """`journal` and `entry` are those of the process that the worker loads for."""
    worker, ticker = _Worker(journal, entry), None
    with faults.contained("watch a DataLoader's worker"):
        Patch(*compat_loaders.WORKER_ERROR, worker.noting_the_sample).hold(worker)
        ticker = Ticker(worker.look, period_for(entry.stall_after))
    yield
    if ticker is not None:
        ticker.stop()
    worker.write(None)


class _Worker:
    _task: FrameType | None = None  # the frame that the worker's loop had called at the last look
    _written: Batch | None = None

    def __init__(self, journal: Path, entry: Entry) -> None:
        self._journal, self._entry = journal, entry
        self._thread = threading.get_ident()

    def look(self) -> None:
        above = frames_above(sys._current_frames().get(self._thread))
        frames = list(itertools.takewhile(lambda frame: not compat_loaders.is_worker_loop(frame.f_code), above))
        earlier, self._task = self._task, frames[-1] if frames else None
        self.write(self._batch(frames) if earlier is self._task else None)

    def write(self, batch: Batch | None) -> None:
        if batch == self._written:
            return
        self._written = batch
        path = folder.note_of(self._journal, os.getpid())
        if batch is None:
            remove(path)
        elif os.path.exists(self._journal):
            with suppress(OSError):
                put(path, codec.encode(batch))

    def noting_the_sample(self, original: Callable[..., None]) -> Callable[..., None]:
        def __init__(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            original(wrapper, *args, **kwargs)
            with faults.contained("find the sample that raised"):
                if (error := sys.exception()) is not None:
                    setattr(wrapper, BATCH, self._batch(tracebacks.frames_left_by(error), error))

        return __init__

    def _batch(self, frames: list[FrameType], error: BaseException | None = None) -> Batch | None:
        batch, info = loading.being_loaded(frames, self._entry, error), get_worker_info()
        return None if batch is None else dataclasses.replace(batch, worker=None if info is None else info.id)
