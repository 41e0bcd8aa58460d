"""Reading a folder's journals, and sorting them into launches: the processes that ran as one job."""

import dataclasses
import time
from dataclasses import dataclass, field
from pathlib import Path

from fxdebug.journal import folder, last_words, processes, stacks
from fxdebug.safety.interrupts import suppress
from fxdebug.schema import codec
from fxdebug.schema.data import History
from fxdebug.schema.facts import as_fact
from fxdebug.schema.journal import Entry, Process

SILENCE = 30  # seconds without a word, after which a process on another host is taken for dead
_HEARTBEAT = 2  # seconds, within which a live process has written
_CLOCKS_APART = 60  # seconds, between two hosts


@dataclass
class Launch:
    """The ranks of one job by their journals, or else its one process."""

    journals: dict[Path, Process] = field(default_factory=dict)

    @property
    def processes(self) -> list[Process]:
        return sorted(self.journals.values(), key=lambda process: process.entry.rank or 0)

    @property
    def first_journal(self) -> Path:
        return next(iter(self.journals))

    @property
    def is_running(self) -> bool:
        return any(process.status == "running" for process in self.journals.values())

    @property
    def has_died(self) -> bool:
        return not self.is_running and any(process.status == "killed" for process in self.journals.values())

    def in_full(self, process: Process) -> Process:
        """One of its processes, with the history and the graph, which are too slow to read of every rank."""
        journal = next(path for path, other in self.journals.items() if other is process)
        history = graph = None
        with suppress(codec.ReportError):
            entry, text = folder.read(journal)
            records = last_words.read(journal.with_suffix(folder.LAST_WORDS)).records
            later = [record for record in records if record.updates > entry.updates_in_history]
            history = _extended(folder.history_in(text), later)
        with suppress(codec.ReportError):
            graph = codec.read(journal.with_suffix(folder.GRAPH))
        return dataclasses.replace(process, history=history, graph=graph)


def read(reports: Path) -> tuple[list[Launch], list[str]]:
    """The launches, the oldest first, and what is wrong with each journal that can't be read."""
    found, problems = {}, []
    for journal in folder.journals_in(reports):
        try:
            found[journal] = _process(journal, folder.read(journal)[0])
        except codec.ReportError as error:
            if journal.exists():  # or else its job has just ended
                problems.append(f"{journal}: {error}")
    return _sorted_into_launches(found), problems


def launch_of(journal: Path) -> Launch | None:
    launches, _ = read(journal.parents[1])
    return next((launch for launch in launches if journal in launch.journals), None)


def if_all_have_ended(journal: Path, entry: Entry) -> list[Path]:
    """The journals of a rank's launch, if every rank has ended in good order. Most ranks need read only a few."""
    for other in folder.journals_in(journal.parents[1]):
        with suppress(codec.ReportError):
            found = folder.read(other)[0]
            if found.group == entry.group and not found.ending and found.time > entry.time - _HEARTBEAT:
                return []
    launch = launch_of(journal)
    if launch is None:
        return [journal]
    return list(launch.journals) if all(process.status == "ended" for process in launch.processes) else []


def _sorted_into_launches(found: dict[Path, Process]) -> list[Launch]:
    launches: list[Launch] = []
    latest: dict[object, tuple[Launch, set[int]]] = {}
    for journal, process in sorted(found.items(), key=lambda pair: pair[1].entry.identity.started):
        entry = process.entry
        key = journal if entry.rank is None else (entry.group, entry.world_size)
        if key not in latest or _is_of_a_later_launch(entry, *latest[key]):
            latest[key] = Launch(), set()
            launches.append(latest[key][0])
        launch, ranks = latest[key]
        launch.journals[journal] = process
        ranks.add(entry.rank or 0)
    return launches


def _is_of_a_later_launch(entry: Entry, launch: Launch, ranks: set[int]) -> bool:
    """Its rank is taken, or it began after the launch's first process had fallen silent."""
    first = launch.journals[launch.first_journal].entry
    return entry.rank in ranks or entry.identity.started > first.time + _CLOCKS_APART


def _process(journal: Path, entry: Entry) -> Process:
    if entry.ending and entry.ending != "exited":
        return Process(entry, "ended")
    is_elsewhere = not processes.is_on_this_host(entry.identity)
    if not is_elsewhere and processes.is_alive(entry.identity):
        return Process(entry, "running")
    words = last_words.read(journal.with_suffix(folder.LAST_WORDS))
    if is_elsewhere and not (words.signal or entry.ending) and time.time() - entry.time < SILENCE:
        return Process(entry, "running", is_elsewhere=True)
    places = stacks.places_in_dump(words.dump)
    is_exact = bool(places or entry.ending)
    return Process(_at_its_death(entry, words.records, places), "killed", words.signal, is_exact, is_elsewhere)


def _at_its_death(entry: Entry, records: list[last_words.Record], places: list[stacks.Place]) -> Entry:
    """The entry, with what the process has written since."""
    activity = stacks.activity_of(places)
    if records and records[-1].updates > entry.updates:
        passes = records[-1].passes + 1 if activity in ("backward", "update") else records[-1].passes
        entry = dataclasses.replace(
            entry, step=records[-1].step + 1, passes=passes, collectives=None, collective="", batch=None, waited=0.0
        )
        if not entry.updates:  # a line from before the first update says nothing of the training
            entry = dataclasses.replace(entry, activity="loop", stack=())
    if not places:
        return entry
    if activity != entry.activity and not (activity == "backward" and entry.collective):
        entry = dataclasses.replace(entry, collective=stacks.collective_of(places), batch=None, waited=0.0)
    stack = stacks.users_frames(places, entry)
    if entry.batch is not None and entry.batch.worker is None:  # the dump has the data set's line, not the loop's
        return dataclasses.replace(entry, batch=dataclasses.replace(entry.batch, stack=stack))
    return dataclasses.replace(entry, activity=activity, stack=stack)


def _extended(history: History | None, records: list[last_words.Record]) -> History | None:
    """The history, and after it the steps that have ended since it was written."""
    rows: dict[int, dict[str, object]] = {}
    if history is not None:
        rows = {
            step: {name: curve[at] for name, curve in history.series.items()} for at, step in enumerate(history.steps)
        }
    for record in records:
        if rows and record.step < next(reversed(rows)):  # another training has begun
            rows = {}
        rows[record.step] = {name: as_fact(number) for name, number in record.series.items()}
    names = dict.fromkeys(name for row in rows.values() for name in row)
    series = {name: tuple(row.get(name) for row in rows.values()) for name in names}
    return History(tuple(rows), series, None) if rows else None  # type: ignore[arg-type]
