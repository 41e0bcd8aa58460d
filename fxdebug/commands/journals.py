"""What `show` and `render` learn from a folder's journals: the jobs that run, that hang, and that have died."""

import time
from pathlib import Path

from fxdebug.analysis import loaders, ranks, verdicts
from fxdebug.commands.errors import complain
from fxdebug.journal import launches, reports
from fxdebug.journal.launches import Launch
from fxdebug.schema.curves import known
from fxdebug.schema.data import Run
from fxdebug.schema.wording import amount, count, rough

_LATE = 10  # seconds since its last word, which a live process leaves every second
_STILL = 3  # seconds


def read(folder: Path) -> tuple[list[Run], list[Launch]]:
    """The reports of the jobs that hang or have died, the oldest first, and the jobs that run."""
    found, problems = launches.read(folder)
    for problem in problems:
        complain(f"skipped {problem}")
    told = reports.worth_telling(found)
    runs = [reports.of_a_death(launch) if launch.has_died else reports.of_a_hang(launch) for launch in told]
    return [run for run in runs if run is not None], [launch for launch in told if launch.is_running]


def status_of(launch: Launch) -> list[str]:
    """The lines that say where a live job stands."""
    process = launch.in_full(next(process for process in launch.processes if process.status == "running"))
    entry, history = process.entry, process.history
    step = f", at training step {entry.step:,}" if entry.step else ""
    where = f"process {entry.identity.pid} on {entry.identity.host}"
    if entry.rank is None:
        rows = [("now", ranks.where(process))]
    else:
        where = count(entry.world_size or 1, "rank")
        rows = ranks.rows(ranks.groups_of(launch.processes))
    if entry.batch is not None:
        rows.append(("batch", loaders.subject(entry.batch) + verdicts.at(entry.batch.stack)))
    if entry.waited >= _STILL:
        rows.append(("still", f"for {verdicts.duration(entry.waited)}"))
    if history is not None and (losses := known(history.steps, history.series.get("loss", ()))):
        rows.append(("loss", rough(losses[-1][1])))
    if entry.memory.host:
        device = f", and {amount(entry.memory.device)} on the device" if entry.memory.device else ""
        rows.append(("memory", f"{amount(entry.memory.host)} on the host{device}"))
    if (silence := time.time() - entry.time) > _LATE:
        rows.append(
            ("note", f"this is {verdicts.duration(silence)} old: the process is stopped, or stuck in native code")
        )
    width = max(len(word) for word, _ in rows)
    return [f"fxdebug: {entry.name} is running{step} ({where})", *(f"  {word:{width}}  {text}" for word, text in rows)]
