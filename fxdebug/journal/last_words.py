"""The part of a journal that needs no thread: the latest steps as they end, and the stack at a fatal signal.

The file has a ring of records, and after it a stretch for each thing that `faulthandler` may write. It is
written and not mapped into memory, since a mapped file on a full or lost disk would kill the job.
"""

import faulthandler
import math
import os
import re
import signal
import struct
from pathlib import Path
from typing import NamedTuple

from fxdebug.safety.budget import Budget
from fxdebug.safety.interrupts import suppress

SERIES = ("loss", "grad_norm", "lr", "host_memory", "device_memory")

_RECORD = struct.Struct("<3q5d")  # the counts of updates and of backward passes, the training step, and the series
_RING = 256  # records
_STRETCH = 1 << 17  # bytes, which the hundred frames of a dump can't fill
# A dump doesn't name a signal that isn't a crash, so each has its own stretch. A crash's may run on past its end.
_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_DUMPS = (*_SIGNALS, "crash")
_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
    "Aborted": "SIGABRT",
}
_CRASH = re.compile(f"Fatal Python error: ({'|'.join(_CRASHES)})")
_SHARE = 0.001  # of the job's time, that the records may take
_MAX_COUNT = 1 << 40
_MISSING = -math.inf


class Record(NamedTuple):
    updates: int
    passes: int
    step: int
    series: dict[str, float]


class LastWords(NamedTuple):
    records: list[Record]  # the oldest first
    signal: str
    dump: str


# The descriptor for each dump, which leads nowhere until it is pointed at a file. They stay with `faulthandler` for
# good, since to unregister a signal would put back the old handler over the job's own.
_outlets: dict[str, int] = {}


def listen_for_signals() -> None:
    """Call it before the job's first line, so that whatever the job does with a signal has the last word."""
    for name in _SIGNALS:
        if name not in _outlets and hasattr(signal, name):
            listen_for(getattr(signal, name))


def listen_for(number: int) -> None:
    """Have the stack dumped before a signal does what it does by default. To set a handler undoes that."""
    name = next((name for name in _SIGNALS if getattr(signal, name, None) == number), None)
    if name is not None and hasattr(faulthandler, "register") and signal.getsignal(number) == signal.SIG_DFL:
        if name in _outlets:
            faulthandler.unregister(number)
        else:
            _outlets[name] = os.open(os.devnull, os.O_WRONLY)
        faulthandler.register(number, _outlets[name], all_threads=False, chain=True)


def sees_crashes() -> bool:
    return "crash" in _outlets


class Writer:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._written = 0
        self._budget = Budget(_SHARE)
        if not faulthandler.is_enabled():
            _outlets.setdefault("crash", os.open(os.devnull, os.O_WRONLY))
            faulthandler.enable(_outlets["crash"])
        for name, outlet in _outlets.items():
            _point(outlet, path, _STRETCH * (1 + _DUMPS.index(name)))

    def add(self, updates: int, passes: int, step: int, series: dict[str, float]) -> None:
        """Write a step's record, unless the steps are so quick or the disk so slow that it would cost too much."""
        if not self._budget.has_time():
            return
        if self._written % _RING == 0:
            self._file.seek(0)
        self._written += 1
        self._file.write(_RECORD.pack(updates, passes, step, *[series.get(name, _MISSING) for name in SERIES]))
        self._budget.spend()

    def close(self) -> None:
        for outlet in _outlets.values():
            _point(outlet, Path(os.devnull), 0)
        with suppress(OSError):
            self._file.close()


def _point(outlet: int, path: Path, offset: int) -> None:
    with path.open("r+b", buffering=0) as file:
        file.seek(offset)
        os.dup2(file.fileno(), outlet, inheritable=False)


def read(path: Path) -> LastWords:
    """Whatever the file holds, which may be nothing."""
    data = b""
    with suppress(OSError), path.open("rb") as file:
        data = file.read(_STRETCH * (1 + len(_DUMPS)))
    whole = min(len(data) // _RECORD.size, _RING) * _RECORD.size
    records = [_record(*fields) for fields in sorted(_RECORD.iter_unpack(data[:whole])) if _is_a_record(*fields[:3])]
    for number, name in enumerate(_DUMPS, 1):
        if dump := data[number * _STRETCH : (number + 1) * _STRETCH].rstrip(b"\0").decode(errors="replace"):
            return LastWords(records, _crash_in(dump) if name == "crash" else name, dump)
    return LastWords(records, "", "")


def _is_a_record(updates: int, passes: int, step: int) -> bool:
    return 0 < updates < _MAX_COUNT and 0 <= passes < _MAX_COUNT and 0 < step < _MAX_COUNT


def _record(updates: int, passes: int, step: int, *numbers: float) -> Record:
    return Record(updates, passes, step, {name: n for name, n in zip(SERIES, numbers, strict=True) if n != _MISSING})


def _crash_in(dump: str) -> str:
    found = _CRASH.search(dump)
    return _CRASHES[found[1]] if found else "SIGSEGV"  # Windows has words of its own
