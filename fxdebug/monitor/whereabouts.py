"""Looking at the job from another thread: where it stands, and what it waits for."""

import dataclasses
import queue
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from fxdebug import compat, compat_distributed, compat_loaders
from fxdebug.calls import ranks
from fxdebug.capture.stacks import TORCH_FOLDER, frames_above
from fxdebug.job.job import Job
from fxdebug.journal import folder, stacks
from fxdebug.journal.stacks import Place
from fxdebug.monitor import loading
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.tracebacks import is_own
from fxdebug.schema.journal import Batch, Entry

_LOOPBACK = ("", "localhost", "127.0.0.1", "::1")


def frames_of(thread: int) -> list[FrameType]:
    """A thread's frames, the innermost first. If it waits for one that fetches batches ahead, that one's lead."""
    tops = sys._current_frames()
    frames = list(frames_above(tops.get(thread)))
    if any(frame.f_code is queue.Queue.get.__code__ for frame in frames[:2]) and not _is_loading(frames):
        others = (list(frames_above(top)) for top in tops.values())
        return next(filter(_is_loading, others), []) + frames
    return frames


def with_ranks(entry: Entry) -> Entry:
    """The entry with this process's rank and its count of collectives, which it keeps once it has left the group."""
    with suppress(RuntimeError, ValueError, AttributeError):  # the job's thread may end the group at any moment
        if ranks.has_peers():
            host, port = compat_distributed.meeting_place()
            group = f"{socket.gethostname() if host in _LOOPBACK and port.isdigit() else host}:{port}"
            begun = compat_distributed.collectives_begun()
            return dataclasses.replace(
                entry, rank=dist.get_rank(), world_size=dist.get_world_size(), group=group, collectives=begun
            )
    return entry


def standing_at(entry: Entry, places: Sequence[Place]) -> Entry:
    """The entry with what a stack says. In a DataLoader, the line is the one that asks for the batch."""
    activity = stacks.activity_of(places)
    loaders = [at + 1 for at, place in enumerate(places) if place.file == compat_loaders.LOADER_FILE]
    stack = stacks.users_frames(places[max(loaders, default=0) :], entry)
    collective = stacks.collective_of(places) if activity == "collective" else ""
    return dataclasses.replace(entry, activity=activity, stack=stack, collective=collective, batch=None)


def unseen_collective(entry: Entry, frames: Sequence[FrameType], *, is_idle: bool) -> str:
    """The collective that a rank which stands still waits for, though its stack doesn't show it."""
    if entry.rank is None or entry.activity not in ("loop", "forward", "backward", "update") or not ranks.has_peers():
        return ""
    innermost = next((frame.f_code for frame in frames if not is_own(frame.f_code)), None)
    is_in_the_engine = innermost is not None and innermost.co_name == compat.ENGINE_CALL[1]
    # On an accelerator any line may wait for a collective. On the host, one may run beside other work.
    is_in_torch = innermost is not None and innermost.co_filename.startswith(TORCH_FOLDER + "distributed")
    calls_wait = any("wait(" in frame.code for frame in entry.stack)  # `work.wait()` has no frame of its own
    may_wait = is_in_the_engine or is_in_torch or calls_wait
    if not (may_wait or "device_memory" in Job.current.memory.series):
        return ""
    is_waiting = compat_distributed.has_an_unfinished_collective()
    if is_waiting is None:  # without the Flight Recorder, only a backward pass that does nothing is known to wait
        is_waiting = is_idle and is_in_the_engine
    return collective_behind(entry) if is_waiting else ""


def collective_behind(entry: Entry) -> str:
    return "the gradients' all-reduce" if entry.activity == "backward" else "a collective"


def awaited_batch(entry: Entry, frames: Sequence[FrameType], journal: Path) -> Batch | None:
    awaited = loading.awaited_worker(loading.iterator_in(frames))
    if awaited is None:
        inside = next(at for at, frame in enumerate(frames) if loading.is_of_a_loader(frame))
        return loading.being_loaded(frames[:inside], entry)
    pid, in_flight = awaited
    return folder.read_note(folder.note_of(journal, pid)) or in_flight


def _is_loading(frames: Sequence[FrameType]) -> bool:
    return any(map(loading.is_of_a_loader, frames))
