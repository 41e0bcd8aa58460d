"""The guard behind "a fault in fxdebug costs one warning, never the user's run or exception"."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

strict = False  # the tests set this, so that the guard can't hide a bug
_warned: set[tuple[str, type]] = set()


def warn(message: str) -> None:
    """Give a one-line warning that can't raise, even under `-W error`."""
    try:
        warnings.warn_explicit(f"fxdebug {message}", RuntimeWarning, "fxdebug", 0)
    except RuntimeWarning:
        with contextlib.suppress(OSError, ValueError):
            print(f"fxdebug {message}", file=sys.stderr)


def contain(fault: Exception, doing: str) -> None:
    """Turn a fault of ours into a warning, once per kind. Hot paths call this from their own `except`."""
    if strict:
        raise fault
    if (doing, type(fault)) not in _warned:
        _warned.add((doing, type(fault)))
        reason = " ".join(str(fault).split())[:200]
        warn(f"could not {doing} ({type(fault).__name__}: {reason}); your run is not affected")


@contextlib.contextmanager
def contained(doing: str) -> Iterator[None]:
    """Run a block of fxdebug's own work; `doing` completes "fxdebug could not ..."."""
    try:
        yield
    except Exception as fault:
        contain(fault, doing)
