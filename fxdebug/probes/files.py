"""Create files that never replace another, under names made from the user's text."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_MAX_STEM_BYTES = 180  # leaves room for counters and suffixes within the usual 255


def safe_stem(text: str) -> str:
    """The text as part of a file name that stays in its folder on every system."""
    plain = "".join(c if c.isprintable() else "_" for c in text)
    plain = re.sub(r'^\.|[<>:"/\\|?*]', "_", plain)
    return plain.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")


def numbered(folder: Path, stem: str, suffix: str) -> Iterator[Path]:
    """`Net.svg`, `Net-2.svg`, `Net-3.svg` and so on."""
    yield folder / f"{stem}{suffix}"
    yield from (folder / f"{stem}-{n}{suffix}" for n in itertools.count(2))


@contextlib.contextmanager
def create_first(candidates: Iterable[Path]) -> Iterator[tuple[Path, BinaryIO]]:
    """Open the first of the paths that is free, and remove it again if the block fails."""
    for path in candidates:
        try:
            file = path.open("xb")
        except FileExistsError:
            continue
        with contextlib.ExitStack() as undo:
            undo.callback(path.unlink, missing_ok=True)
            with file:
                yield path, file
            undo.pop_all()
        return
