"""Pausing the garbage collector while many objects are made that stay: a report's, an import's or a backward pass's."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from fxdebug.safety.interrupts import Steps, switch

Result = TypeVar("Result")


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


def call_without_collector(function: Callable[..., Result], *args: Any) -> Result:
    """`collector_paused` for the paths of a healthy step."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        return function(*args)
    finally:
        if was_on:
            gc.enable()
