"""Say on which rank a failure was born, from the reports that several ranks saved in one step."""

from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

from fxdebug.schema.data import Run
from fxdebug.schema.wording import is_a_victim, rank_list

_MAX_ACCUMULATED = 256  # calls between two reductions


class Saved(NamedTuple):
    """A report, and the file it came from."""

    path: Path | None  # None for one that a journal has given
    run: Run


def with_late_receivers(groups: list[list[Saved]]) -> list[list[Saved]]:
    """Join the steps' groups that gradient accumulation set apart: a NaN is received some calls after its birth."""
    joined: list[list[Saved]] = []
    latest: dict[object, list[Saved]] = {}
    for group in groups:
        key = (group[0].run.name, group[0].run.world_size)
        if key in latest and _explains(latest[key], group):
            latest[key] += group
        else:
            joined.append(group)
            latest[key] = group
    return joined


def _explains(earlier: list[Saved], later: list[Saved]) -> bool:
    """Whether a NaN born in the earlier group was still on its way when the later one's ranks met theirs."""
    born, met = earlier[0].run.step, later[0].run.step
    return (
        born is not None
        and met is not None
        and 0 < met - born < _MAX_ACCUMULATED
        and all(_part(saved.run) == "made" and _is_nonfinite(saved.run) for saved in earlier)
        and all(_part(saved.run) != "made" for saved in later)
        and {saved.run.rank for saved in earlier}.isdisjoint(saved.run.rank for saved in later)
    )


def _is_nonfinite(run: Run) -> bool:
    return run.failure is not None and run.failure.kind == "nonfinite"


def _part(run: Run) -> Literal["made", "received", "undecided"]:
    """The rank's part in the failure. Without a replay, a guarded one can't tell whose a bad gradient is."""
    failure = run.failure
    if is_a_victim(run):
        return "received"
    if failure is None or failure.kind != "nonfinite":
        return "made"
    return "undecided" if failure.node is None and failure.phase == "backward" else "made"


def tell_origin(group: list[Saved]) -> tuple[list[str], list[Saved]]:
    """The lines that say who made the failure and who only received it, and one report for each origin."""
    parts: dict[str, list[Saved]] = defaultdict(list)
    for saved in sorted(group, key=lambda saved: saved.run.rank or 0):
        parts[_part(saved.run)].append(saved)
    origins: dict[tuple[str, str], list[Saved]] = defaultdict(list)
    for saved in parts["made"]:
        assert saved.run.failure is not None
        origins[_place(saved.run), saved.run.failure.error_type].append(saved)
    run, receivers, undecided = group[0].run, parts["received"], parts["undecided"]
    title = run.name if run.step is None else f"{run.name}, step {run.step}"
    lines = [f"{title}: born on {_ranks(alike)}{place}" for (place, _), alike in origins.items()]
    if not origins:
        reason = "" if undecided else "; no report here is from the rank on which it began"
        lines = [f"{title}: origin unknown{reason}"]
    met = "only received it" if all(_is_nonfinite(saved.run) for saved in receivers) else "only waited for another rank"
    for reports, verb in ((undecided, "may have made it or received it"), (receivers, met)):
        if reports:
            step = reports[0].run.step
            when = "" if step == run.step else f", at step {step}"
            lines.append(f"  {_ranks(reports)} {verb}{when}")
    if origins:
        return lines, [alike[0] for alike in origins.values()]
    return lines, [*undecided, *receivers][:1]


def _place(run: Run) -> str:
    red = next((node for node in run.nodes if run.failure and node.name == run.failure.node), None)
    if red is None:
        return ", at an unknown node"
    module = f" in {red.module}" if red.module else ""
    line = f", {red.stack[-1].file}:{red.stack[-1].line}" if red.stack else ""
    return f", at {red.name}{module}{line}"


def _ranks(reports: list[Saved]) -> str:
    return rank_list([saved.run.rank or 0 for saved in reports])
