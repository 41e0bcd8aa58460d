"""The lines with which a job ends that went on from a failure, whose summary has long scrolled away."""

import sys
from collections.abc import Sequence

from fxdebug.calls import ranks
from fxdebug.job.incidents import Incident
from fxdebug.job.job import Job
from fxdebug.job.observer import Observer, Update
from fxdebug.job.optimiser import TrackedOptimiser, updates_any
from fxdebug.safety.weak import WeakTable
from fxdebug.text import clip, visible

_MAX_LISTED = 5


class ExitSummary(Observer):
    _latest: TrackedOptimiser | None = None  # that has taken a step

    def __init__(self) -> None:
        self._seen: WeakTable[TrackedOptimiser, None] = WeakTable()

    def update_ended(self, update: Update) -> None:
        """Note a new optimiser that goes on with an incident's weights, as after a return to a checkpoint."""
        if update.tracked.is_ignored:
            return
        self._latest = update.tracked
        if update.tracked not in self._seen:
            self._seen[update.tracked] = None
            for incident in Job.current.survived:
                if updates_any(update.optimiser, {id(ref()) for ref in incident.weights}):
                    incident.successor = update.tracked

    def job_ended(self, survived: Sequence[Incident]) -> None:
        if survived and sys.stderr is not None:
            lines = _list(survived)
            if state := self._state_of_the_weights([one for one in survived if not one.is_a_mistake]):
                lines.append(f"  {state}")
            sys.stderr.write("".join(f"{visible(line)}\n" for line in lines))

    def _state_of_the_weights(self, incidents: Sequence[Incident]) -> str:
        """How the weights that had these incidents ended up. Empty if none was ever updated."""
        if not any(map(_optimisers_of, incidents)):
            return ""
        spoiled = [one for one in incidents if any(tracked.has_bad_weights for tracked in _optimisers_of(one))]
        if not spoiled:
            return "the trained weights were finite after the last update"
        if self._latest is None or any(self._latest in _optimisers_of(one) for one in spoiled):
            return "the trained weights held NaN or inf after the last update"
        return (
            f"the weights that failed in {spoiled[0].began} held NaN or inf after their last update,"
            " and the job went on to train others"
        )


def _list(incidents: Sequence[Incident]) -> list[str]:
    count = "1 incident" if len(incidents) == 1 else f"{len(incidents):,} incidents"
    rank = next((incident.rank for incident in incidents if incident.rank is not None), None)
    lines = [f"fxdebug: this job had {count}{ranks.on_rank(rank)}"]
    for incident in incidents[:_MAX_LISTED]:
        lines.append(f"  {incident.span}: {clip(incident.headline, 200)}")
        if incident.picture:
            lines.append(f"    see {incident.picture}")
    if len(incidents) > _MAX_LISTED:
        lines.append(f"  and {len(incidents) - _MAX_LISTED:,} more")
    return lines


def _optimisers_of(incident: Incident) -> list[TrackedOptimiser]:
    """The optimisers that last updated the incident's model, and not whichever model the job trained last."""
    if incident.optimiser is None:
        return []
    latest = max(incident.optimiser, incident.successor or incident.optimiser, key=lambda one: one.stepped_at)
    return [tracked for tracked in latest.partners() if tracked.stepped_at]
