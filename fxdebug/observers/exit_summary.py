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
    def __init__(self) -> None:
        self._seen: WeakTable[TrackedOptimiser, None] = WeakTable()
        self._successors: WeakTable[Incident, TrackedOptimiser] = WeakTable()

    def update_ended(self, update: Update) -> None:
        """Note a new optimiser that goes on with an incident's weights, as after a return to a checkpoint."""
        if update.tracked in self._seen or update.tracked.is_ignored:
            return
        self._seen[update.tracked] = None
        for incident in Job.current.survived:
            if updates_any(update.optimiser, {id(ref()) for ref in incident.weights}):
                self._successors[incident] = update.tracked

    def job_ended(self, survived: Sequence[Incident]) -> None:
        if survived and sys.stderr is not None:
            sys.stderr.write("".join(f"{visible(line)}\n" for line in self._lines(survived)))

    def _lines(self, incidents: Sequence[Incident]) -> list[str]:
        count = "1 incident" if len(incidents) == 1 else f"{len(incidents):,} incidents"
        rank = next((incident.rank for incident in incidents if incident.rank is not None), None)
        lines = [f"fxdebug: this job had {count}{ranks.on_rank(rank)}"]
        for incident in incidents[:_MAX_LISTED]:
            lines.append(f"  {incident.span}: {clip(incident.headline, 200)}")
            if incident.picture:
                lines.append(f"    see {incident.picture}")
        if len(incidents) > _MAX_LISTED:
            lines.append(f"  and {len(incidents) - _MAX_LISTED:,} more")
        if optimisers := [tracked for incident in incidents for tracked in self._optimisers_of(incident)]:
            state = "held NaN or inf" if any(tracked.has_bad_weights for tracked in optimisers) else "were finite"
            lines.append(f"  the trained weights {state} after the last update")
        return lines

    def _optimisers_of(self, incident: Incident) -> list[TrackedOptimiser]:
        """The optimisers that last updated the incident's model, and not whichever model the job trained last."""
        if incident.optimiser is None:
            return []
        successor = self._successors.get(incident) or incident.optimiser
        latest = max(incident.optimiser, successor, key=lambda tracked: tracked.stepped_at)
        return [tracked for tracked in latest.partners() if tracked.stepped_at]
