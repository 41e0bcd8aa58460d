"""`compare`: two models on the same inputs, and the candidate's report."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxdebug.capture.context import unrecorded
from fxdebug.checking import patches
from fxdebug.checking.record import with_gradients
from fxdebug.comparing.outcome import outcome_of
from fxdebug.comparing.paired_runs import PairedRuns
from fxdebug.comparing.reporting import report_of
from fxdebug.comparing.sides import side_of
from fxdebug.report import Report


def compare(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    tolerance: float | None = None,
) -> Report:
    """Run both on the same inputs and random streams, and return the candidate's report.

    Its `failure` is None if they agree, and otherwise names the first op or weight that differs. `tolerance` is the
    largest relative error of an output that counts as rounding. Like `record`, it saves nothing and leaves no mark.
    """
    if tolerance is not None and (isinstance(tolerance, bool) or not isinstance(tolerance, int | float)):
        raise TypeError(f"tolerance must be a number, not {type(tolerance).__name__}")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number of 0 or more, not {tolerance}")
    theirs, mine = side_of(reference, args, kwargs), side_of(candidate, args, kwargs)
    with patches.installed():
        runs = PairedRuns(theirs, mine, tolerance)
        if backward and runs.agree_in_values:
            # Only now is it known which outputs both have. The first runs' tensors go before the next ones' come.
            places = runs.places_to_differentiate()
            del runs
            if not (theirs.has_weights_to_train or mine.has_weights_to_train):
                theirs = side_of(reference, *with_gradients(tuple(args), dict(kwargs or {})))
                mine = side_of(candidate, *with_gradients(tuple(args), dict(kwargs or {})))
            runs = PairedRuns(theirs, mine, tolerance, places)
        outcome = outcome_of(runs, tolerance)
        # COMPILED: the sides have run eagerly so far. Here each one's compiled code is held against its eager run.
        with unrecorded():
            return report_of(outcome)
