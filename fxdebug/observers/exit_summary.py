"""The lines with which a job ends that went on from a failure, whose summary has long scrolled away."""

import sys
from collections.abc import Sequence

from fxdebug.calls import ranks
from fxdebug.job.incidents import Incident
from fxdebug.job.job import MAX_REPORTED, Job
from fxdebug.job.observer import Observer, Update
from fxdebug.job.optimiser import TrackedOptimiser, updates_any
from fxdebug.safety.weak import WeakTable
from fxdebug.schema.wording import count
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
            for incident in Job.current.reported:
                if updates_any(update.optimiser, {id(ref()) for ref in incident.weights}):
                    incident.successor = update.tracked

    def job_ended(self, reported: Sequence[Incident]) -> None:
        survived = [incident for incident in reported if incident.is_survived]
        if survived and sys.stderr is not None:
            lines = _list(Job.current.reported)  # with the mistakes that only the job's end has proved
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
    """A line for each report that the user has seen."""
    rank = next((incident.rank for incident in incidents if incident.rank is not None), None)
    saved = sum(bool(incident.picture) for incident in incidents)
    share = f" ({saved:,} saved)" if saved < len(incidents) else ""
    at_least = "at least " if len(incidents) >= MAX_REPORTED else ""
    lines = [f"fxdebug: this job had {at_least}{count(len(incidents), 'report')}{ranks.on_rank(rank)}{share}"]
    for incident in incidents[:_MAX_LISTED]:
        when = f"{incident.span}: " if incident.first else ""
        where = f"; see {incident.picture}" if incident.picture else ""
        lines.append(f"  {when}{clip(incident.headline, 200)}{where}")
    if len(incidents) > _MAX_LISTED:
        lines.append(f"  and {len(incidents) - _MAX_LISTED:,} more")
    return lines


def _optimisers_of(incident: Incident) -> list[TrackedOptimiser]:
    """The optimisers that last updated the incident's model, and not whichever model the job trained last."""
    if incident.optimiser is None:
        return []
    latest = max(incident.optimiser, incident.successor or incident.optimiser, key=lambda one: one.stepped_at)
    return [tracked for tracked in latest.partners() if tracked.stepped_at]
