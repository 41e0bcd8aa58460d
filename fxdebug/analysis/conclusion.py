"""Choosing, from all that the rules found, one cause, what to try, and the hints that go with them."""

import dataclasses
from collections.abc import Iterable

from fxdebug.analysis.finding import Finding, Rank
from fxdebug.schema.data import MAX_HINTS, Run, Verdict


def conclude(run: Run, findings: Iterable[Finding]) -> Run:
    """The run with every finding in its failure's hints, and with the telling ones in its verdict.

    The cause is the first statement of the highest rank. What to try is its advice, or else the next that is given.
    """
    assert run.failure is not None
    by_text = {finding.text: finding for finding in findings if finding.text}
    ranked = sorted(by_text.values(), key=lambda finding: finding.rank)
    if not ranked:
        return run
    cause = next((finding for finding in ranked if finding.hint), Finding())
    advice = next((finding.advice for finding in (cause, *ranked) if finding.advice), "")
    others = [finding for finding in ranked if finding.hint not in ("", cause.hint) and finding.rank != Rank.DETAIL]
    hints = [finding.hint if finding.advice == advice else finding.text for finding in others[:MAX_HINTS]]
    symptom = run.verdict.symptom if run.verdict else ""
    return dataclasses.replace(
        run,
        failure=dataclasses.replace(run.failure, hints=tuple(finding.text for finding in ranked)),
        verdict=Verdict(symptom, cause.hint, advice=advice, hints=tuple(hints)),
    )
