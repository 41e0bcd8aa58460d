"""The guard behind "a fault in fxdebug costs one warning, never the user's run or exception"."""

import sys
import warnings

from fxdebug.safety.interrupts import is_interrupt, let_through, suppress

strict = False  # the tests set this, so that the guard can't hide a bug
_warned: set[tuple[str, type]] = set()


def warn(message: str) -> None:
    """Give a one-line warning that can't raise, even under `-W error` or with stderr closed."""
    with suppress(OSError, ValueError):
        try:
            warnings.warn_explicit(f"fxdebug {message}", RuntimeWarning, "fxdebug", 0)
        except RuntimeWarning:
            print(f"fxdebug {message}", file=sys.stderr)


def contain(fault: BaseException, doing: str) -> None:
    """Turn a fault of ours into a warning, once per kind. Hot paths call this from their own `except`."""
    let_through(fault)
    if strict:
        raise fault
    if (doing, type(fault)) not in _warned:
        _warned.add((doing, type(fault)))
        reason = " ".join(str(fault).split())[:200]
        warn(f"could not {doing} ({type(fault).__name__}: {reason}); your run is not affected")


class contained:
    """Runs a block of fxdebug's own work. `doing` completes "fxdebug could not ..."."""

    def __init__(self, doing: str) -> None:
        self.doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, fault: BaseException | None, traceback: object) -> bool:
        if fault is None or is_interrupt(fault):
            return False
        contain(fault, self.doing)
        return True
