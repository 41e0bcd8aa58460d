"""The observer that keeps a process's journal. The job's own thread only counts, and another does the rest."""

import dataclasses
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import psutil
from torch import nn

from fxdebug.blame.blame import error_text
from fxdebug.blame.exception import causes
from fxdebug.calls.options import Options
from fxdebug.capture.stacks import TORCH_FOLDER
from fxdebug.files import put
from fxdebug.job.history import Log
from fxdebug.job.job import Job
from fxdebug.job.model import CheckedModel
from fxdebug.job.observer import Observer, ReturnedCall, Update
from fxdebug.journal import folder, last_words, launches, processes, stacks
from fxdebug.monitor import whereabouts
from fxdebug.monitor.first_graph import FirstGraph
from fxdebug.monitor.hang_watch import HangWatch
from fxdebug.monitor.ticker import Ticker, period_for
from fxdebug.safety import device_errors, faults
from fxdebug.safety.budget import Budget
from fxdebug.safety.interrupts import holding, let_through, suppress
from fxdebug.schema import codec
from fxdebug.schema.journal import Batch, Ending, Entry, Memory
from fxdebug.text import clip, visible

_SHARE = 0.0004  # of the job's time, that putting its history together may take
_IDLE = 0.2  # of a core
_SET_UP = 20  # seconds, within which a job makes its folders


class Keeper(Observer):
    _events = _passes = _updates = 0
    _step: int | None = None
    _log: Log | None = None
    _history = "null"  # as JSON
    _words: last_words.Writer | None = None
    _has_warned = False
    _advanced_at = 0.0  # seconds into the wait for a batch, at which it last went on to another sample

    def __init__(self, name: str, options: Options, stall_after: float, *, is_a_child: bool) -> None:
        """A child process keeps a journal only as a rank. Its parent may end any other as a matter of course.

        A folder that the user has named may be for the job to make, so the journal waits until the job is at work.
        """
        identity, hidden = processes.own_identity(), stacks.hidden_paths(TORCH_FOLDER)
        self.entry = Entry(name, identity, os.getcwd(), hidden, stall_after, time.time())
        self.journal = folder.path_of(options.folder.absolute(), identity)
        self._is_a_child = is_a_child
        self._thread = threading.get_ident()
        self._lock = threading.RLock()
        self._is_held_back = options.out_dir is not None and not options.folder.exists()
        self._graph = FirstGraph()
        self._budget = Budget(_SHARE)
        self._hangs = HangWatch(self.journal, options)
        self._period = period_for(stall_after)
        self._began = time.time()
        self._progress: object = None
        self._looked = time.monotonic(), time.process_time()
        self._write()
        self._ticker = Ticker(self._tick, self._period)

    # On the job's thread

    def call_begins(self, model: CheckedModel, module: nn.Module | None, args: Sequence[Any]) -> None:
        self._events += 1
        if self._is_held_back:
            self._is_held_back = False
            self._write()

    def call_ended(self, call: ReturnedCall) -> None:
        if self._words is not None and (text := self._graph.if_better(call)):
            with suppress(OSError):
                put(self.journal.with_suffix(folder.GRAPH), text)

    def batch_loaded(self, loader: Any, batch: Any) -> None:
        self._events += 1

    def backward_begins(self) -> None:
        self._passes += 1
        if self._passes == 1:
            self._thread = threading.get_ident()
            self._ticker.tick_now()  # by now it has its rank

    def update_ended(self, update: Update) -> None:
        if update.tracked.is_ignored:
            return
        self._updates += 1
        self._step, self._log = update.number + 1, update.tracked.log
        try:
            if (words := self._words) is not None:
                words.add(self._updates, self._passes, update.number, update.series)
        except (OSError, ValueError) as error:  # ValueError: the other thread has just closed it
            let_through(error)

    def counted(self) -> Entry:
        """The latest entry, with the counts of this moment."""
        entry = whereabouts.with_ranks(self.entry)
        return dataclasses.replace(entry, updates=self._updates, step=self._step, passes=self._passes, time=time.time())

    def close(self, error: BaseException | None) -> None:
        """End in good order. A rank's journal stays until the last rank has ended, since the others may need it."""
        self._ticker.stop()
        self._hangs.note_progress(self.counted())
        if self.counted().rank is not None:
            self._end(*_ending_by(error))
            self._hangs.look_back(self.entry)
        self.let_go()
        is_alone = self.entry.rank is None
        folder.remove_journals([self.journal] if is_alone else launches.if_all_have_ended(self.journal, self.entry))

    def note_exit(self, call: str, places: list[stacks.Place]) -> None:
        """The process is about to end at once, and not in good order."""
        self._ticker.stop()
        self._end("exited", call, places)

    def let_go(self) -> None:
        """Write no more to the file of last words. A forked child has to, since that is its parent's."""
        words, self._words = self._words, None
        if words is not None:
            words.close()

    def _end(self, ending: Ending, error: str, places: list[stacks.Place]) -> None:
        entry = whereabouts.standing_at(self.counted(), places)
        if ending == "lost_peer":
            entry = dataclasses.replace(entry, collective=entry.collective or whereabouts.collective_behind(entry))
        else:
            entry = dataclasses.replace(entry, waited=0.0)
        self.entry, self._is_held_back = dataclasses.replace(entry, ending=ending, error=error), False
        self._write()

    # On the other thread

    def _tick(self) -> None:
        self.entry = self._look()
        if self._events or time.time() - self._began > min(_SET_UP, self.entry.stall_after / 2):
            self._is_held_back = False
        self._write()
        self._hangs.look(self.entry)

    def _look(self) -> Entry:
        events = self._events
        frames = whereabouts.frames_of(self._thread)
        places = stacks.places_of(frames)
        entry = whereabouts.standing_at(self.counted(), places)
        (then, used_then), self._looked = self._looked, (time.monotonic(), time.process_time())
        passed, used = self._looked[0] - then, self._looked[1] - used_then

        where = "in a loader" if entry.activity == "data" else places
        before, self._progress = self._progress, (events, entry.passes, entry.updates, entry.collectives, where)
        # The time for which the whole process was suspended doesn't count.
        waited = entry.waited + min(passed, 2 * self._period) if before == self._progress else 0.0
        if waited and entry.activity == "data":
            batch = whereabouts.awaited_batch(entry, frames, self.journal)
            entry = dataclasses.replace(entry, batch=batch and self._with_its_pace(batch, waited))
        elif waited and not entry.collective:
            collective = whereabouts.unseen_collective(entry, frames, is_idle=used < _IDLE * passed)
            entry = dataclasses.replace(entry, collective=collective)
        return dataclasses.replace(entry, waited=waited, memory=_memory())

    def _with_its_pace(self, batch: Batch, waited: float) -> Batch:
        """Tell a batch whose samples are all slow from one that is stuck on a sample."""
        before = self.entry.batch
        if before is None:
            self._advanced_at = 0.0
        elif before.sample and before.sample != batch.sample:
            self._advanced_at = waited
        return dataclasses.replace(batch, is_advancing=self._advanced_at > 0.75 * waited)

    def _write(self) -> None:
        if not (self._is_held_back or (self._is_a_child and self.entry.rank is None)):
            with holding(self._lock):
                self._write_now()

    def _write_now(self) -> None:
        words = self.journal.with_suffix(folder.LAST_WORDS)
        try:
            if self._words is None or not words.exists():  # the job may clear its folder
                self.let_go()
                folder.make_room(self.journal)
                self._words = last_words.Writer(words)
                self.entry = dataclasses.replace(self.entry, sees_crashes=last_words.sees_crashes())
            self._renew_the_history()
            folder.write(self.journal, self.entry, self._history)
        except (OSError, ValueError) as error:  # ValueError: a null byte in the path
            let_through(error)
            if not (self._has_warned or isinstance(error, FileNotFoundError) or self.entry.rank):
                self._has_warned = True
                reason = getattr(error, "strerror", None) or error
                where = visible(str(self.journal.parents[1]))
                faults.warn(f"can't keep its journal in {where} ({reason}), so a job that is killed leaves no report")

    def _renew_the_history(self) -> None:
        """It is slow to put together, and the file of last words has the steps since."""
        if self._log is not None and self._updates > self.entry.updates_in_history and self._budget.has_time():
            self._history = codec.encode(self._log.of_series(last_words.SERIES))
            self.entry = dataclasses.replace(self.entry, updates_in_history=self._updates)
            self._budget.spend()


def _memory() -> Memory:
    machine, device = psutil.virtual_memory(), Job.current.memory.series.get("device_memory", 0)
    return Memory(psutil.Process().memory_info().rss, int(device), machine.total, machine.available)


def _ending_by(error: BaseException | None) -> tuple[Ending, str, list[stacks.Place]]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "returned", "", []
    lost = next(filter(device_errors.has_lost_a_peer, causes(error)), None)
    text = clip(f"{type(error).__name__}: {error_text(error)}".partition("\n")[0], 300)
    return "raised" if lost is None else "lost_peer", text, stacks.places_in_traceback(lost or error)
