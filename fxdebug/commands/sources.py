"""Telling what a command's argument names, and reading it if it is a report or a folder. None of this imports torch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fxdebug.commands.errors import BadInput, complain, unreadable
from fxdebug.commands.ranks import Saved
from fxdebug.schema import codec
from fxdebug.schema.data import Run

if TYPE_CHECKING:
    from fxdebug.journal.launches import Launch


def named_model(source: str) -> tuple[str, str] | None:
    """The file or module and the name in it, if the source is of that kind."""
    place, _, name = source.rpartition(":")
    is_name = all(word.isidentifier() for word in name.split(".")) and not name.endswith((".json", ".pt2"))
    if place and is_name and not os.path.exists(source):
        return place, name
    if not is_exported(source) and (source.endswith(".py") or place.endswith(".py")):
        raise BadInput(f"{source}: name the model in it, as in {place or source}:Net")
    return None


def is_exported(source: str) -> bool:
    return source.lower().endswith(".pt2")


def read_report(path: str | os.PathLike[str]) -> Run:
    try:
        return codec.read(path)
    except codec.ReportError as error:
        raise BadInput(str(error)) from None


def read_folder(folder: Path) -> tuple[list[Saved], list["Launch"]]:
    """A folder's reports, also those that its journals give, and the jobs that are running."""
    from fxdebug.commands import journals

    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json" and path.is_file())
        unsaved, running = journals.read(folder)
    except OSError as error:
        raise unreadable(folder, error) from None
    found, problems = [], []
    for path in paths:
        try:
            found.append(Saved(path, read_report(path)))
        except BadInput as error:
            problems.append(error)
    told = set(map(_identity, (saved.run for saved in found)))
    found += [Saved(None, run) for run in unsaved if _identity(run) not in told]
    if not (found or running):
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        reason = f"no readable report: {problems[0]}{more}" if problems else "no .json report"
        raise BadInput(f"{folder}: holds {reason}")
    for problem in problems:
        complain(f"skipped {problem}")
    return found, running


def _identity(run: Run) -> object:
    """What a hang's saved report has in common with the one that its journals give."""
    return run.failure and run.failure.kind, run.launched, run.training_step
