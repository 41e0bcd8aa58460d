"""Telling what a command's argument names, and reading it if it is a report. None of this imports torch."""

import os

from fxdebug.commands.errors import BadInput
from fxdebug.schema import codec
from fxdebug.schema.data import Run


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
