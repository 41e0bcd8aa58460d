"""`fxdebug show`: print the summary of a report, or of every report in a folder."""

import argparse
import functools
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fxdebug.commands.ranks import Saved, tell_origin, with_late_receivers
from fxdebug.commands.sources import read_folder, read_report
from fxdebug.console import say
from fxdebug.schema.data import Run
from fxdebug.text import visible

if TYPE_CHECKING:
    from fxdebug.journal.launches import Launch

SUMMARY = "Print the summary of a report, or of a folder: its reports, and the jobs that run or have died."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT", type=Path, help="a .json report, or a folder of them")


def execute(options: argparse.Namespace) -> int:
    path = options.report
    if not os.path.isdir(path):
        _show_summary(Saved(path, read_report(path)))
        return 0
    found, running = read_folder(path)
    explained = {saved.run.world_size for saved in found if _is_of_all_ranks(saved.run)}
    groups = [group for group in _failures(found) if not (group[0].run.world_size in explained and _only_waited(group))]
    parts = [functools.partial(_show_group, group) for group in groups]
    parts += [functools.partial(_show_status, launch) for launch in running]
    for number, show in enumerate(parts):
        if number:
            say("")
        show()
    return 0


def _show_status(launch: "Launch") -> None:
    from fxdebug.commands.journals import status_of

    say("\n".join(map(visible, status_of(launch))))


def _failures(reports: list[Saved]) -> list[list[Saved]]:
    """Group the reports, oldest first, with the ranks' reports of one step together."""
    groups: list[list[Saved]] = []
    latest: dict[object, list[Saved]] = {}
    for saved in sorted(reports, key=_age):
        run = saved.run
        if _stands_alone(run):
            groups.append([saved])
            continue
        key = (run.name, run.step, run.world_size)
        # A rank that comes up again is from a later launch that wrote to the same folder.
        if key not in latest or any(other.run.rank == run.rank for other in latest[key]):
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(saved)
    return with_late_receivers(groups)


def _stands_alone(run: Run) -> bool:
    """Whether no other rank has a report of the same failure."""
    return run.rank is None or run.failure is None or _is_of_all_ranks(run)


def _is_of_all_ranks(run: Run) -> bool:
    return run.failure is not None and run.failure.kind in ("hang", "killed")


def _only_waited(group: list[Saved]) -> bool:
    """Whether these ranks only gave up on another, which the report of a hang or a death says too."""
    return all("lost_peer" in (saved.run.circumstances or {}) for saved in group)


def _age(saved: Saved) -> tuple[object, ...]:
    """The key that sorts reports by time. Where that is equal, `Net`, `Net-2` and `Net-10` stand in that order."""
    natural = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), saved.path.stem if saved.path else "")
    return saved.run.time, saved.run.step or 0, natural


def _show_group(group: list[Saved]) -> None:
    if _stands_alone(group[0].run):
        _show_summary(group[0])
        return
    lines, worth_reading = tell_origin(group)
    say("\n".join(map(visible, lines)))
    for saved in worth_reading:
        say("")
        _show_summary(saved)


def _show_summary(saved: Saved) -> None:
    from fxdebug.render.terminal import print_summary

    if saved.path is None:
        print_summary(saved.run, file=sys.stdout)
        return
    beside = [saved.path.parent / f"{saved.path.stem}{suffix}" for suffix in (".svg", ".html", ".dot")]
    files = [path for path in beside if path != saved.path and os.path.isfile(path)]
    print_summary(saved.run, saved=[*files, saved.path], file=sys.stdout)
