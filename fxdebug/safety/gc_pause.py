"""Pausing the garbage collector while a report is built or drawn."""

import gc

from fxdebug.safety.interrupts import Steps, switch


@switch
def collector_paused() -> Steps[None]:
    """A report has no cycles, and the collector's passes over a large one make the time grow faster than it."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()
