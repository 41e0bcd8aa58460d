"""The lines with which a job ends that went on from a failure, whose summary has long scrolled away."""

import atexit
import os
import sys

from fxdebug.calls import ranks
from fxdebug.job.incidents import Incident
from fxdebug.job.optimiser import last_courses
from fxdebug.safety import faults
from fxdebug.text import clip, visible

_MAX_LISTED = 5

_incidents: list[Incident] = []
_rank = ""  # noted early, since the process group is gone by the end


def add(incident: Incident) -> None:
    global _rank
    rank, _ = ranks.place()
    _rank = _rank if rank is None else f" on rank {rank}"
    if incident not in _incidents:
        _incidents.append(incident)


def tell() -> None:
    """Print the lines, once."""
    incidents, _incidents[:] = list(_incidents), []
    if incidents and sys.stderr is not None:
        with faults.contained("print the summary"):
            sys.stderr.write("".join(f"{visible(line)}\n" for line in _lines(incidents)))


def _lines(incidents: list[Incident]) -> list[str]:
    count = len(incidents)
    lines = [f"fxdebug: this job had {count:,} incident{'s' * (count > 1)}{_rank}"]
    for incident in incidents[:_MAX_LISTED]:
        lines.append(f"  {incident.span}: {clip(incident.headline, 200)}")
        lines += [f"    see {incident.picture}"] * bool(incident.picture)
    if count > _MAX_LISTED:
        lines.append(f"  and {count - _MAX_LISTED:,} more")
    if any(incident.course is not None for incident in incidents) and (courses := last_courses()):
        state = "held NaN or inf" if any(course.has_bad_weights for course in courses) else "were finite"
        lines.append(f"  the trained weights {state} after the last update")
    return lines


atexit.register(tell)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_incidents.clear)
