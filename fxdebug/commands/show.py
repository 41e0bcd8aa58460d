"""`fxdebug show`: print the summary of a report, or of every report in a folder."""

import argparse
import os
import re
import sys
from pathlib import Path

from fxdebug.commands.errors import BadInput, complain, unreadable
from fxdebug.commands.ranks import Saved, tell_origin, with_late_receivers
from fxdebug.commands.sources import read_report
from fxdebug.console import say
from fxdebug.text import visible

SUMMARY = "Print the summary of a report, or of a folder of them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT", type=Path, help="a .json report, or a folder of them")


def execute(options: argparse.Namespace) -> int:
    path = options.report
    if os.path.isdir(path):
        for number, group in enumerate(_failures(_read_folder(path))):
            if number:
                say("")
            _show_group(group)
    else:
        _show_summary(Saved(path, read_report(path)))
    return 0


def _read_folder(folder: Path) -> list[Saved]:
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json" and path.is_file())
    except OSError as error:
        raise unreadable(folder, error) from None
    found, problems = [], []
    for path in paths:
        try:
            found.append(Saved(path, read_report(path)))
        except BadInput as error:
            problems.append(error)
    if not found:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        reason = f"no readable report: {problems[0]}{more}" if problems else "no .json report"
        raise BadInput(f"{folder}: holds {reason}")
    for problem in problems:
        complain(f"skipped {problem}")
    return found


def _failures(reports: list[Saved]) -> list[list[Saved]]:
    """Group the reports, oldest first, with the ranks' reports of one step together."""
    groups: list[list[Saved]] = []
    latest: dict[object, list[Saved]] = {}
    for saved in sorted(reports, key=_age):
        run = saved.run
        if run.rank is None or run.failure is None:
            groups.append([saved])
            continue
        key = (run.name, run.step, run.world_size)
        # A rank that comes up again is from a later launch that wrote to the same folder.
        if key not in latest or any(other.run.rank == run.rank for other in latest[key]):
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(saved)
    return with_late_receivers(groups)


def _age(saved: Saved) -> tuple[object, ...]:
    """The key that sorts reports by time. Where that is equal, `Net`, `Net-2` and `Net-10` stand in that order."""
    natural = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), saved.path.stem)
    return saved.run.time, saved.run.step or 0, natural


def _show_group(group: list[Saved]) -> None:
    if group[0].run.rank is None or group[0].run.failure is None:
        _show_summary(group[0])
        return
    lines, worth_reading = tell_origin(group)
    say("\n".join(map(visible, lines)))
    for saved in worth_reading:
        say("")
        _show_summary(saved)


def _show_summary(saved: Saved) -> None:
    from fxdebug.render.terminal import print_summary

    beside = [saved.path.parent / f"{saved.path.stem}{suffix}" for suffix in (".svg", ".html", ".dot")]
    files = [path for path in beside if path != saved.path and os.path.isfile(path)]
    print_summary(saved.run, saved=[*files, saved.path], file=sys.stdout)
