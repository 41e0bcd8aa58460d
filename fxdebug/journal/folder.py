"""The files of the journals in a report folder: their names and format, and leaving nothing behind.

A journal is `journals/HOST-PID-START.journal`, and the other files of that process have the same stem.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fxdebug.files import file_stem, put, remove
from fxdebug.safety.interrupts import suppress
from fxdebug.schema import codec
from fxdebug.schema.data import History
from fxdebug.schema.journal import Batch, Entry, Identity

FORMAT = "fxdebug-journal"
VERSION = 1
MAX_BYTES = 1 << 20  # of one journal. The longest take a thirtieth of this.
JOURNAL, LAST_WORDS, GRAPH = ".journal", ".last", ".graph"

_FOLDER = "journals"
_UNSEEN = ".gitignore"
_MADE = ".made-"  # with a number: how many folders around this one were made only for it


def path_of(reports: Path, identity: Identity) -> Path:
    host = file_stem(identity.host, "host").replace(".", "_")[:64]
    return reports / _FOLDER / f"{host}-{identity.pid}-{identity.started:.0f}{JOURNAL}"


def note_of(journal: Path, pid: int) -> Path:
    """Where a DataLoader's worker says which sample it is stuck on."""
    return journal.with_suffix(f".worker{pid}")


def journals_in(reports: Path) -> list[Path]:
    return sorted((reports / _FOLDER).glob(f"*{JOURNAL}"))


def make_room(journal: Path) -> None:
    missing = [folder for folder in journal.parent.parents if not folder.exists()]
    journal.parent.mkdir(parents=True, exist_ok=True)
    (journal.parent / _UNSEEN).write_text("*\n", encoding="utf-8")  # a job may insist on a clean working tree
    if missing:
        (journal.parent / f"{_MADE}{len(missing)}").touch()


def write(journal: Path, entry: Entry, history: str) -> None:
    """One line of JSON for the entry, and one for the history, which a file that was cut off loses first."""
    head = {"format": FORMAT, "version": VERSION, "entry": entry}
    put(journal, f"{codec.encode(head)}\n{history}\n")


def read(journal: Path) -> tuple[Entry, str]:
    """The entry, and the text of the history. A `ReportError` says why the file has no entry."""
    first, _, rest = codec.read_bytes(journal, MAX_BYTES).partition(b"\n")
    head = codec.parse(first)
    codec.check_format(head, FORMAT, VERSION)
    return codec.decode(Entry, head.get("entry")), rest.decode(errors="replace")


def history_in(text: str) -> History | None:
    with suppress(codec.ReportError):
        history = codec.decode(History, codec.parse(text.encode()))
        codec.check_lengths(history)
        return history
    return None


def read_note(path: Path) -> Batch | None:
    with suppress(codec.ReportError):
        return codec.decode(Batch, codec.parse(codec.read_bytes(path, MAX_BYTES)))
    return None


def claim(journal: Path, matter: Any) -> bool:
    """Whether this process is the first to take up a matter of that journal's job. It is if no file can be made."""
    digest = hashlib.sha256(json.dumps(matter).encode()).hexdigest()[:12]
    path = journal.with_suffix(f".told{digest}")
    with suppress(OSError):
        path.touch(exist_ok=False)
        return True
    return not os.path.exists(path)


def remove_journals(journals: Iterable[Path]) -> None:
    """Remove them with their other files, and after the last one the folders that were made for them."""
    stems = {journal.stem: journal.parent for journal in journals}
    for folder in set(stems.values()):
        with suppress(OSError):
            for name in os.listdir(folder):
                if name.partition(".")[0] in stems:
                    remove(folder / name)
            _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    names = os.listdir(folder)
    if not all(name.startswith(".") for name in names):  # such as a write that a kill cut short
        return
    for name in names:
        remove(folder / name)
    made = max((int(number) for name in names if (number := name.removeprefix(_MADE)).isdecimal()), default=0)
    for unused in [folder, *folder.parents[:made]]:
        with suppress(FileNotFoundError):  # another rank may be removing them too
            unused.rmdir()  # which refuses a folder that holds anything
