"""Telling what a command's argument names, before torch is imported."""

import os

from fxdebug.commands.errors import BadInput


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
