"""Say on which rank a failure was born, from the reports that several ranks saved in one step."""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fxdebug.schema.data import Run


class Saved(NamedTuple):
    """A report, and the file it came from."""

    path: Path
    run: Run


def tell_origin(group: list[Saved]) -> tuple[list[str], list[Saved]]:
    """The lines that say who made the failure and who only received it, and one report for each origin."""
    origins: dict[tuple[str, str], list[Saved]] = defaultdict(list)
    receivers = []
    for saved in sorted(group, key=lambda saved: saved.run.rank or 0):
        assert saved.run.failure is not None
        if saved.run.failure.received:
            receivers.append(saved)
        else:
            origins[_place(saved.run), saved.run.failure.error_type].append(saved)
    run = group[0].run
    title = run.name if run.step is None else f"{run.name}, step {run.step}"
    lines = [f"{title}: born on {_ranks(alike)}{place}" for (place, _), alike in origins.items()]
    if not origins:
        lines = [f"{title}: origin unknown; no report here is from the rank on which it began"]
    if receivers:
        lines.append(f"  {_ranks(receivers)} only received it")
    return lines, [alike[0] for alike in origins.values()] or receivers[:1]


def _place(run: Run) -> str:
    red = next((node for node in run.nodes if run.failure and node.name == run.failure.node), None)
    if red is None:
        return ", at an unknown node"
    module = f" in {red.module}" if red.module else ""
    line = f", {red.stack[-1].file}:{red.stack[-1].line}" if red.stack else ""
    return f", at {red.name}{module}{line}"


def _ranks(reports: list[Saved]) -> str:
    """Such as `rank 1`, or `ranks 0, 2-7`."""
    ranks = [saved.run.rank or 0 for saved in reports]
    words = []
    for _, pairs in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        stretch = [str(rank) for _, rank in pairs]
        words += stretch if len(stretch) < 4 else [f"{stretch[0]}-{stretch[-1]}"]
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(words)}"
