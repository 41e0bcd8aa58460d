"""Write files whole and without replacing another by accident, under names made from the user's text."""

import contextlib
import itertools
import os
import re
import secrets
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import BinaryIO

from fxdebug.safety.interrupts import let_through, suppress

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_MAX_STEM_BYTES = 120  # leaves room for counters and suffixes within the usual 255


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


def file_stem(name: str, otherwise: str = "model") -> str:
    """A file name that stays in its folder and that every file system takes."""
    kept = (c if c in "-_." or unicodedata.category(c)[0] in "LMN" else " " for c in name[:1000])
    stem = re.sub(r"\.{2,}", ".", "_".join("".join(kept).split()))
    stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    if stem != name:
        stem = stem.strip("._")
    stem = stem.lstrip(".-").rstrip(".") or otherwise
    return f"_{stem}" if _DEVICES.match(stem) else stem


def claim_stem(folder: Path, name: str, suffixes: Sequence[str]) -> Path:
    """Take the first free stem by making its file of the first suffix, which only one thread or process can do."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem in numbered(folder, name, ""):
        if not any(os.path.lexists(suffixed(stem, suffix)) for suffix in suffixes):
            with contextlib.suppress(FileExistsError):
                suffixed(stem, suffixes[0]).touch(exist_ok=False)
                break
    return stem


def suffixed(stem: Path, suffix: str) -> Path:
    return stem.with_name(stem.name + suffix)  # `with_suffix` would cut a name like "v1.2"


def put(path: Path, content: str | bytes) -> None:
    """Write beside the file and then rename, so that it is whole or untouched."""
    data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # a pipe is written to, never replaced
        path.write_bytes(data)
        return
    partial = target.with_name(f".fxdebug-{secrets.token_hex(6)}.tmp")
    try:
        partial.write_bytes(data)
        with suppress(OSError):
            partial.chmod(target.stat().st_mode & 0o777)
        partial.replace(target)
    except OSError as error:
        let_through(error)
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        remove(partial)


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def report_folder(out_dir: str | None) -> Path:
    return Path(out_dir or os.environ.get("FXDEBUG_DIR") or "fxdebug-reports")


def is_installed(filename: str) -> bool:
    return any(f"{os.sep}{folder}{os.sep}" in filename for folder in ("site-packages", "dist-packages"))


def shareable_path(filename: str, folder: str = "") -> str:
    """A path relative to site-packages or to a folder, by default the working one, where it lies inside one."""
    parts = PurePath(filename).parts
    for index in reversed(range(len(parts))):
        if parts[index] in ("site-packages", "dist-packages"):
            return "/".join(parts[index + 1 :])
    with suppress(ValueError, OSError):
        return PurePath(filename).relative_to(folder or os.getcwd()).as_posix()
    return filename
