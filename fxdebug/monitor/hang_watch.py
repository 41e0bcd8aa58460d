"""Noticing that the job hangs, and seeing to it that one hang gets one report."""

import sys
from pathlib import Path

from fxdebug.calls.options import Options
from fxdebug.journal import folder, launches, reports
from fxdebug.journal.launches import Launch
from fxdebug.monitor.ticker import period_for
from fxdebug.reporting import publish
from fxdebug.schema.journal import Batch, Entry, Process
from fxdebug.text import visible

_LOOKS = 30  # at the other ranks' journals, by rank 0 within the time that makes a hang


class HangWatch:
    _next_look = 0.0  # in seconds of this wait
    _is_told = False  # this wait has had its report, or its line
    _hung: Entry | None = None  # the latest state of such a wait, until the job trains again

    def __init__(self, journal: Path, options: Options) -> None:
        self._journal, self._options = journal, options
        self._seen: set[object] = set()  # the data set's lines at which it has waited
        self._reported: set[object] = set()

    def look(self, entry: Entry) -> None:
        self.note_progress(entry)
        if not entry.has_stalled:
            self._next_look, self._is_told = 0.0, False
        elif self._is_told:
            self._hung = entry
        elif entry.activity == "data":
            self._tell_of_the_loader(entry)
        elif entry.collective:
            self._tell_of_the_ranks(entry)

    def note_progress(self, entry: Entry) -> None:
        """Say so if a job that was reported to hang trains again."""
        hung = self._hung
        if hung is not None and (entry.passes, entry.updates) != (hung.passes, hung.updates):
            self._hung = None
            print(f"fxdebug: the job is training again, after a wait of {hung.waited:.0f} s", file=sys.stderr)

    def look_back(self, entry: Entry) -> None:
        """At the end of a rank whose collective has given up: report whom it waited for, unless that one has failed."""
        launch = launches.launch_of(self._journal) if entry.ending == "lost_peer" else None
        if launch is None or len(launch.journals) != entry.world_size:
            return
        others = [process for process in launch.processes if process.entry.rank != entry.rank]
        if any(process.status == "killed" or process.entry.ending == "raised" for process in others):
            return
        if (entry.has_timed_out or any(one.entry.ending == "returned" for one in others)) and self._claim(launch):
            from fxdebug.analysis import hangs

            publish.publish_run(hangs.of_ranks(launch.processes), self._options)

    def _tell_of_the_loader(self, entry: Entry) -> None:
        """One line of a data set gets one report. If it is slow again, that gets a line."""
        from fxdebug.analysis import loaders, verdicts

        stack = (entry.batch and entry.batch.stack) or entry.stack
        line = tuple((frame.file, frame.line) for frame in stack)
        if line in self._reported:
            self._is_told, self._hung = True, entry
            what = loaders.subject(entry.batch or Batch()) + verdicts.at(stack)
            print(visible(f"fxdebug: the job hangs again, waiting for {what}"), file=sys.stderr)
            return
        if line in self._seen:  # another rank has reported it
            return
        self._seen.add(line)
        launch = launches.launch_of(self._journal) or Launch()
        launch.journals[self._journal] = Process(entry, "running")  # as its journal may not be writable
        if folder.claim(launch.first_journal, ["batch", line]):
            self._reported.add(line)
            self._report(launch, entry)

    def _tell_of_the_ranks(self, entry: Entry) -> None:
        """The higher a rank, the more rarely it looks, so that a thousand don't each read a thousand journals."""
        pause = max(entry.stall_after / _LOOKS, period_for(entry.stall_after))
        rank = entry.rank or 0
        self._next_look = self._next_look or entry.stall_after + pause * rank
        if entry.waited < self._next_look:
            return
        self._next_look += pause * (rank + 1)
        from fxdebug.analysis import hangs

        launch = launches.launch_of(self._journal)
        if launch is not None and hangs.are_stuck(launch.processes):
            self._next_look = float("inf")
            if self._claim(launch):
                self._report(launch, entry)

    def _claim(self, launch: Launch) -> bool:
        return folder.claim(launch.first_journal, ["ranks", max(process.entry.passes for process in launch.processes)])

    def _report(self, launch: Launch, entry: Entry) -> None:
        if (run := reports.of_a_hang(launch)) is not None:
            self._is_told, self._hung = True, entry
            publish.publish_run(run, self._options)
