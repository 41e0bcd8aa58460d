"""Looking at the job from another thread: where it stands, and what it waits for."""

import dataclasses
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from fxdebug import compat
from fxdebug.calls import ranks
from fxdebug.capture.stacks import frames_above
from fxdebug.journal import folder, stacks
from fxdebug.journal.stacks import Place
from fxdebug.monitor import loading
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.tracebacks import is_own
from fxdebug.schema.journal import Batch, Entry

_LOOPBACK = ("", "localhost", "127.0.0.1", "::1")
_WAITS_FOR_A_THREAD = ("threading.py", "queue.py")


def frames_of(thread: int) -> list[FrameType]:
    """A thread's frames, the innermost first. If it waits for one that fetches batches ahead, that one's lead."""
    tops = sys._current_frames()
    frames = list(frames_above(tops.get(thread)))
    if frames and frames[0].f_code.co_filename.endswith(_WAITS_FOR_A_THREAD) and not _load(frames):
        others = (list(frames_above(top)) for top in tops.values())
        return next(filter(_load, others), []) + frames
    return frames


def with_ranks(entry: Entry) -> Entry:
    """The entry with this process's rank and its count of collectives, which it keeps once it has left the group."""
    with suppress(RuntimeError, ValueError, AttributeError):  # the job's thread may end the group at any moment
        if ranks.has_peers():
            host, port = compat.meeting_place()
            group = f"{socket.gethostname() if host in _LOOPBACK and port.isdigit() else host}:{port}"
            begun = compat.collectives_begun()
            return dataclasses.replace(
                entry, rank=dist.get_rank(), world_size=dist.get_world_size(), group=group, collectives=begun
            )
    return entry


def standing_at(entry: Entry, places: Sequence[Place]) -> Entry:
    """The entry with what a stack says. In a DataLoader, the line is the one that asks for the batch."""
    activity = stacks.activity_of(places)
    loaders = [at + 1 for at, place in enumerate(places) if place.file == compat.LOADER_FILE]
    stack = stacks.users_frames(places[max(loaders, default=0) :], entry)
    collective = stacks.collective_of(places) if activity == "collective" else ""
    return dataclasses.replace(entry, activity=activity, stack=stack, collective=collective, batch=None)


def unseen_collective(entry: Entry, frames: Sequence[FrameType], *, is_idle: bool) -> str:
    """The collective that a rank which stands still waits for, though its stack doesn't show it."""
    if entry.rank is None or entry.activity not in ("loop", "forward", "backward", "update") or not ranks.has_peers():
        return ""
    is_waiting = compat.has_an_unfinished_collective()
    if is_waiting is None:  # without the Flight Recorder, only a backward pass that does nothing is known to wait
        innermost = next((frame.f_code.co_name for frame in frames if not is_own(frame.f_code)), "")
        is_waiting = is_idle and innermost == compat.ENGINE_CALL[1]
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


def _load(frames: Sequence[FrameType]) -> bool:
    return any(map(loading.is_of_a_loader, frames))
