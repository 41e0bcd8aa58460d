"""Reporting an exception from a DataLoader that has ended the job, as the data's failure."""

import dataclasses
import re
from collections.abc import Callable

from fxdebug import compat_loaders
from fxdebug.blame.blame import error_text
from fxdebug.blame.exception import causes, is_out_of_memory, make_room_for_a_report
from fxdebug.capture import batches
from fxdebug.capture.patching import Patch
from fxdebug.capture.stacks import variables_of
from fxdebug.journal import stacks
from fxdebug.monitor import loading
from fxdebug.monitor.loader_workers import BATCH
from fxdebug.safety import faults, tracebacks
from fxdebug.safety.device_errors import bytes_asked_for
from fxdebug.safety.interrupts import is_interrupt
from fxdebug.schema.data import Run
from fxdebug.schema.journal import Batch, Entry

_A_DEATH = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
_NO_MORE_FILES = re.compile(r"Too many open files|received 0 items of ancdata")
_MAX_DEATHS = 64
_LARGE = 1 << 30  # bytes

_deaths: dict[int, Batch] = {}  # by the worker's pid


def _noting_deaths(original: Callable[[], None]) -> Callable[[], None]:
    """Torch raises for a dead worker from a signal handler, wherever the job is. The loop then drops its iterator."""

    def check() -> None:
        try:
            original()
        except RuntimeError:
            with faults.contained("note a worker's death"):
                if len(_deaths) > _MAX_DEATHS:
                    _deaths.clear()
                for iterator in batches.iterators():
                    _deaths.update(loading.of_dead_workers(iterator))
            raise

    return check


NOTING_DEATHS = Patch(*compat_loaders.WORKER_CHECK, _noting_deaths)


def report_of(error: BaseException, entry: Entry) -> Run | None:
    """None unless the error came out of a DataLoader."""
    make_room_for_a_report(error)
    for cause in causes(error):
        if (batch := _batch_behind(cause, entry)) is not None:
            from fxdebug.analysis import loaders

            frames = tracebacks.frames_left_by(cause)
            outside = max((at + 1 for at, frame in enumerate(frames) if loading.is_of_a_loader(frame)), default=0)
            loop = stacks.users_frames(stacks.places_in_traceback(cause)[outside:], entry)
            if not outside:  # a worker's death has interrupted some innocent line
                loop = ()
            error_type, _, message = batch.error.partition(": ")
            if not batch.error:
                error_type, message = type(cause).__name__, error_text(cause)
            run = loaders.report(entry.name, batch, loop, error_type, message)
            return dataclasses.replace(run, training_step=entry.step)
    return None


def _batch_behind(error: BaseException, entry: Entry) -> Batch | None:
    frames = tracebacks.frames_left_by(error)
    iterator = loading.iterator_in(frames)
    if death := _A_DEATH.match(error_text(error)):
        pid = int(death[1])
        return _deaths.get(pid) or loading.of_dead_workers(iterator).get(pid)
    if iterator is None or is_interrupt(error) or isinstance(error, StopIteration):
        return None
    if (sent := getattr(variables_of(frames[0]).get("self"), "__dict__", {}).get(BATCH)) is not None:
        return sent
    if any(compat_loaders.is_fetch(frame.f_code) for frame in frames):
        # A leak may run out of memory anywhere. Only a request for more than the job has is the sample's own.
        is_the_last_straw = is_out_of_memory(error) and bytes_asked_for(error) <= max(entry.memory.host, _LARGE)
        return None if is_the_last_straw else loading.being_loaded(frames, entry, error)
    if _NO_MORE_FILES.search(error_text(error)):
        return Batch(lacks_files=True)
    if isinstance(error, ConnectionError | EOFError | FileNotFoundError):  # a dying worker's sockets close first
        return loading.of_a_dying_worker(iterator)
    awaited = loading.awaited_worker(iterator)
    return awaited[1] if awaited is not None and "timed out" in error_text(error) else None
