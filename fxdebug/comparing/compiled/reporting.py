"""The report of a comparison, once each side's compiled code has been held against its eager run."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fxdebug.blame.blame import Blame
from fxdebug.blame.build import Builder
from fxdebug.capture.context import unrecorded
from fxdebug.comparing.compiled.check import CompiledVerdict, check_compiled
from fxdebug.comparing.compiled.parting import Compare
from fxdebug.comparing.judgement import Judgement
from fxdebug.comparing.reporting import report_of
from fxdebug.comparing.sides import Side
from fxdebug.report import Report
from fxdebug.reporting.describe import with_hints
from fxdebug.schema.data import Comparison, Verdict

_OF_THE_REFERENCE = Verdict("is the reference, and its compiled code differs from its own eager code", "")


def report_with_compiled_code(
    judgement: Judgement, as_given: Callable[[Any], Side], backward: bool, tolerance: float | None, compare: Compare
) -> Report:
    """`as_given` gives a model the user's own inputs, for which it may have been compiled already."""
    with unrecorded():
        report = report_of(judgement)
    runs = judgement.real
    for word, side, ran in (("candidate", runs.candidate, runs.mine), ("reference", runs.reference, runs.theirs)):
        if not ran.is_compiled:
            continue
        if report.failure is not None:
            note = f"The {word}'s compiled code was not run, as this shows in eager code already."
            report = _with_verdict(report, CompiledVerdict(notes=(note,)))
            continue
        if any(value.requires_grad for value in ran.tape.outsiders):  # so its inputs need take no gradient
            side = as_given(side.model)
        verdict = check_compiled(side, ran, backward=backward, tolerance=tolerance, compare=compare)
        if verdict.blame is not None:
            comparison = Comparison(runs.reference.name, verdict.error, verdict.tolerance, stage=verdict.stage)
            return _report_of_a_fault(side.name, verdict.blame, comparison, is_reference=word == "reference")
        report = _with_verdict(report, verdict)
    return report


def _with_verdict(report: Report, verdict: CompiledVerdict) -> Report:
    """Add its notes, and its error if that is the worse for its tolerance."""
    comparison = report.comparison
    assert comparison is not None
    comparison = dataclasses.replace(comparison, notes=tuple(dict.fromkeys((*comparison.notes, *verdict.notes))))
    if _share(verdict.error, verdict.tolerance) > _share(comparison.error, comparison.tolerance):
        comparison = dataclasses.replace(comparison, error=verdict.error, tolerance=verdict.tolerance)
    return dataclasses.replace(report, comparison=comparison)


def _share(error: Any, tolerance: Any) -> float:
    return float(error or 0) / float(tolerance or 1)


def _report_of_a_fault(name: str, blame: Blame, comparison: Comparison, *, is_reference: bool) -> Report:
    """It shows the graph of that side's eager run."""
    with unrecorded():
        builder = Builder(blame.tape, blame, {}, {})
        verdict = _OF_THE_REFERENCE if is_reference else None
        run = dataclasses.replace(builder.build(name), comparison=comparison, verdict=verdict)
        return with_hints(run, blame.tape, builder.paths)
