"""`compare`: two models on the same inputs, and the candidate's report."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxdebug import compat_compiler
from fxdebug.capture.context import unrecorded
from fxdebug.capture.patching import held
from fxdebug.capture.tape import Tape
from fxdebug.checking import patches
from fxdebug.checking.record import with_gradients
from fxdebug.comparing.compiled.reporting import report_with_compiled_code
from fxdebug.comparing.error_origin import leading_to
from fxdebug.comparing.judgement import Judgement, judgement_of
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
    check_tolerance(tolerance)
    with patches.installed():
        had_dynamo = compat_compiler.has_dynamo()
        judgement = _judge_eagerly(reference, candidate, args, kwargs, backward, tolerance)
        if not had_dynamo and compat_compiler.has_a_backend():  # a side compiles as it runs, and that wasn't kept eager
            judgement = _judge_eagerly(reference, candidate, args, kwargs, backward, tolerance)
    # Dynamo would guard on the other patches, and compile again without them. This one keeps `.grad` from a `backward`.
    with held(patches.ENGINE_CALL):
        given = functools.partial(side_of, args=args, kwargs=kwargs)
        return report_with_compiled_code(judgement, given, backward, tolerance, _compare_eagerly)


def check_tolerance(tolerance: object) -> None:
    if tolerance is None:
        return
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float):
        raise TypeError(f"tolerance must be a number, not {type(tolerance).__name__}")
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number of 0 or more, not {tolerance}")


def _compare_eagerly(reference: Any, candidate: Any, args: Sequence[Any] = (), backward: bool = False) -> Report:
    """For the graphs of a compiler's stages."""
    with patches.installed():
        judgement = _judge_eagerly(reference, candidate, args, None, backward, None)
    with unrecorded():
        return report_of(judgement)


def _judge_eagerly(
    reference: Any, candidate: Any, args: Any, kwargs: Any, backward: bool, tolerance: float | None
) -> Judgement:
    theirs, mine = side_of(reference, args, kwargs), side_of(candidate, args, kwargs)
    runs = PairedRuns(theirs, mine, tolerance)
    if not (backward and runs.agree_in_values):
        judgement = judgement_of(runs, tolerance)  # which may yet put a difference down to rounding
        if not (backward and judgement.is_rounding and judgement.difference() is None):
            return judgement
        del judgement
    # Only now is it known which outputs both have. The first runs' tensors go before the next ones' come.
    places = runs.places_to_differentiate()
    needs_inputs = _hides_an_inputs_gradient(runs.mine.tape) or _hides_an_inputs_gradient(runs.theirs.tape)
    del runs
    if needs_inputs or not (theirs.has_weights_to_train or mine.has_weights_to_train):
        theirs = side_of(reference, *with_gradients(tuple(args), dict(kwargs or {})))
        mine = side_of(candidate, *with_gradients(tuple(args), dict(kwargs or {})))
    return judgement_of(PairedRuns(theirs, mine, tolerance, places), tolerance)


def _hides_an_inputs_gradient(tape: Tape) -> bool:
    """Whether a custom backward would be asked for no gradient of an operand that comes from the inputs."""
    operands = [value for op in tape.ops if op.spec.hides_kernels for value in op.inputs]
    unasked = [value for value in operands if value.is_inexact and not value.requires_grad]
    return any(value.is_inexact for value in leading_to(tape, unasked) if value.path is not None)
