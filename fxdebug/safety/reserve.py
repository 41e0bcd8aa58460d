"""Address space that is set aside for the report of a job that has used up its own, as under `ulimit -v`.

It is never written to, so it takes no real memory.
"""

import mmap

from fxdebug.safety.interrupts import suppress

_SIZE = 48 << 20  # bytes

_kept: list[mmap.mmap] = []  # at most one


def keep() -> None:
    if not _kept:
        with suppress(OSError):
            _kept.append(mmap.mmap(-1, _SIZE, access=mmap.ACCESS_COPY))


def release() -> None:
    _kept.clear()
