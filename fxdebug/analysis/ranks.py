"""Where the ranks of a job stand: in groups of those that are alike, and which is the odd one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fxdebug.analysis.verdicts import Row, at, doing
from fxdebug.schema.journal import Entry, Process
from fxdebug.schema.wording import count, rank_list

_MAX_ROWS = 6


@dataclass(frozen=True)
class Group:
    """Ranks that stand at one place, with the same counts."""

    processes: list[Process]

    @property
    def entry(self) -> Entry:
        return self.processes[0].entry

    @property
    def name(self) -> str:
        return rank_list([process.entry.rank or 0 for process in self.processes])

    @property
    def is_waiting(self) -> bool:
        return bool(self.entry.collective) or self.entry.ending == "lost_peer"

    def verb(self, one: str, several: str) -> str:
        return one if len(self.processes) == 1 else several


def groups_of(processes: Sequence[Process]) -> list[Group]:
    """The groups, the smallest first, and of equal ones that which is furthest behind."""
    alike: dict[object, list[Process]] = defaultdict(list)
    for process in processes:
        alike[where(process), counts(process.entry)].append(process)
    groups = map(Group, alike.values())
    return sorted(groups, key=lambda group: (len(group.processes), group.entry.passes, group.entry.collectives or 0))


def odd_one(groups: Sequence[Group]) -> Group | None:
    """The group that keeps the others waiting. None if nothing sets one apart."""
    absent = [group for group in groups if not group.is_waiting]
    if absent and len(absent) < len(groups):
        return absent[0]
    if len(groups) < 2:
        return None
    if 2 * len(groups[-1].processes) > sum(len(group.processes) for group in groups):
        return groups[0]
    behind, *others = sorted(groups, key=lambda group: group.entry.passes)
    if behind.entry.passes < others[0].entry.passes:
        return behind
    outside = [group for group in groups if group.entry.activity != "backward"]  # whose collectives are DDP's own
    return outside[0] if len(outside) == 1 else None


def rows(groups: Sequence[Group], first: Group | None = None) -> list[Row]:
    """A line for each group, and one for the ranks that have no journal here."""
    listed = sorted(groups, key=lambda group: group is not first)
    if len(listed) > _MAX_ROWS:
        *kept, largest = [*listed[: _MAX_ROWS - 2], listed[-1]]
        rest = sum(len(group.processes) for group in listed[_MAX_ROWS - 2 : -1])
        found = [*map(_row, kept), _row(largest), ("others", f"{count(rest, 'rank')} at other places")]
    else:
        found = list(map(_row, listed))
    missing = (groups[0].entry.world_size or 0) - sum(len(group.processes) for group in groups)
    if missing > 0:
        found.append(("unknown", f"{count(missing, 'rank')} with no journal in this folder"))
    return found


def counts(entry: Entry) -> str:
    """`99 backward passes, 104 collectives`."""
    if entry.activity == "backward" and entry.passes:
        passes = f"in backward pass {entry.passes:,}"
    else:
        passes = count(entry.passes, "backward pass")
    return passes if entry.collectives is None else f"{passes}, {count(entry.collectives, 'collective')}"


def where(process: Process) -> str:
    """Such as `waiting in barrier at train.py:41`."""
    entry = process.entry
    place = doing(entry) + at(entry.stack)
    if process.status == "killed":
        how = f"killed by {process.signal}" if process.signal else "killed"
        if not entry.stack:
            return how
        return f"{how}, {place}" if process.is_stack_exact else f"{how}, last seen {place}"
    if entry.ending == "lost_peer":
        return f"gave up {place}"
    if entry.ending == "raised":
        return f"ended by {entry.error.partition(':')[0]}{at(entry.stack)}"
    return "reached the end of its program" if entry.ending else place


def _row(group: Group) -> Row:
    return group.name, f"{counts(group.entry)}; {where(group.processes[0])}"
