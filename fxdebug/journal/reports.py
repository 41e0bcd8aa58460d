"""The reports that journals give: of a job that has died, and of one that hangs."""

import os
import sys
import time
from pathlib import Path

from fxdebug.journal import folder, launches
from fxdebug.journal.launches import Launch
from fxdebug.schema.data import Run
from fxdebug.text import visible

_LONG_SILENCE = 120  # seconds


def worth_telling(found: list[Launch]) -> list[Launch]:
    """The launches that run or have died, but for a process that has only launched others."""
    identities = [process.entry.identity for launch in found for process in launch.journals.values()]
    parents = {(identity.host, identity.parent) for identity in identities}

    def is_a_launcher(launch: Launch) -> bool:
        entry = launch.journals[launch.first_journal].entry
        return entry.rank is None and not entry.passes and (entry.identity.host, entry.identity.pid) in parents

    return [launch for launch in found if (launch.is_running or launch.has_died) and not is_a_launcher(launch)]


def of_a_death(launch: Launch) -> Run:
    from fxdebug.analysis import deaths

    return deaths.report(launch.in_full(deaths.first_to_fail(launch.processes)), launch.processes)


def of_a_hang(launch: Launch) -> Run | None:
    """None unless the job hangs."""
    from fxdebug.analysis import hangs

    processes = launch.processes
    if starved := [process for process in processes if hangs.is_starved(process)]:
        return hangs.of_a_loader(launch.in_full(starved[0]), len(starved))
    return hangs.of_ranks(processes) if hangs.are_stuck(processes) else None


def _is_surely_dead(launch: Launch) -> bool:
    """A process on another host that has only fallen silent may be held up, or have a slow clock."""
    silent = [one for one in launch.processes if one.status == "killed" and one.is_elsewhere and not one.signal]
    return launch.has_died and all(time.time() - one.entry.time > _LONG_SILENCE for one in silent)


def tell_of_earlier_deaths(reports: Path) -> None:
    """Save a report in the place of each dead job's journals, and say so in one line."""
    if os.environ.get("RANK", "0") != "0":
        return
    found, _ = launches.read(reports)
    dead = [launch for launch in found if _is_surely_dead(launch) and folder.claim(launch.first_journal, "death")]
    if not dead:
        return
    from fxdebug.render import wording
    from fxdebug.render.save import save_all

    told = []
    for launch in dead:
        if launch in worth_telling(found):
            run = of_a_death(launch)
            saved = save_all(run, reports).paths
            told.append((run, saved))
            if not saved:
                continue
        folder.remove_journals(launch.journals)
    if told:
        run, saved = told[-1]
        moment = f" ({wording.moment(run)})" if wording.moment(run) else ""
        others = f", as did {len(told) - 1} before it" if len(told) > 1 else ""
        where = saved[0] if saved else f"fxdebug show {reports}"
        line = f"fxdebug: an earlier job died here{others}: {wording.headline(run)}{moment}; see {where}"
        print(visible(line), file=sys.stderr)
