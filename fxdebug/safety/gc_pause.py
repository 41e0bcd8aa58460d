"""Pausing the garbage collector while many objects are made that stay: a report's, or an import's."""

import gc

from fxdebug.safety.interrupts import Steps, switch


@switch
def collector_paused() -> Steps[None]:
    """Pause it for a block. A report has no cycles, and the passes over a large one take longer than building it."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()
