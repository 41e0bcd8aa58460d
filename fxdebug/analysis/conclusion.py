"""Choosing, from all that the rules found, one cause, what to try, and the hints that go with them."""

import dataclasses
from collections.abc import Iterable

from fxdebug.analysis.finding import Finding, Rank
from fxdebug.schema.data import MAX_HINTS, Run, Verdict


def conclude(run: Run, findings: Iterable[Finding]) -> Run:
    """The run with every finding in its failure's hints, and with the telling ones in its verdict.

    The cause is the first statement of the highest rank. What to try is its advice, or else that of the next
    statement that has some. Advice that comes without a statement is the last resort.
    """
    assert run.failure is not None
    ranked = sorted({finding.text: finding for finding in findings}.values(), key=lambda finding: finding.rank)
    statements = [finding for finding in ranked if finding.hint]
    adviser = next((finding for finding in (*statements, *ranked) if finding.advice), Finding())
    if not (statements or adviser.advice):
        return run
    cause = statements[0] if statements else Finding()
    others = [finding for finding in statements if finding.hint != cause.hint and finding.rank != Rank.DETAIL]
    others.sort(key=lambda finding: finding is not adviser)  # the reason for the advice is never left out
    hints = [finding.hint if finding.advice == adviser.advice else finding.text for finding in others[:MAX_HINTS]]
    every = [finding.text for finding in ranked if finding.hint or finding is adviser]
    symptom = run.verdict.symptom if run.verdict else ""
    return dataclasses.replace(
        run,
        failure=dataclasses.replace(run.failure, hints=tuple(every)),
        verdict=Verdict(symptom, cause.hint, advice=adviser.advice, hints=tuple(hints)),
    )
