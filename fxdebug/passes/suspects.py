"""The edits that bear on a red node, found along the flow of data."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from fxdebug.passes.diff import Diff
from fxdebug.passes.listing import Entry
from fxdebug.schema import ops

_WRITE = ops.words("setitem iadd isub imul itruediv")
_VIEWS = ops.TRANSPOSES | ops.RESHAPES | ops.SPLITS | ops.words("getitem getattr slice select narrow detach alias")


def nearest_edit(diff: Diff, red: Entry, agreeing: Collection[str], *, has_lost_a_write: bool) -> Entry | None:
    """The edit of the red node, or of the nearest one that it has its values from, if any.

    `agreeing` names the nodes that give what they gave before, behind which the cause can't lie.
    """
    writers: dict[Entry, list[Entry]] = defaultdict(list)
    for edited in diff.edits:
        for written in _written_by(edited):
            writers[diff.current(written)].append(edited)
    if has_lost_a_write:  # the red node is the tensor, or else the output if the graph no longer has that
        stored = [red] if red in writers else [one for one in writers if one.node.op in ("get_attr", "placeholder")]
        if len(stored) == 1:
            return writers[stored[0]][0]
        return None
    waiting, order = [red], {entry: place for place, entry in enumerate(diff.entries)}
    for entry in waiting:
        if entry in diff.edits:
            return entry
        used = entry.inputs if entry is red or entry.name not in agreeing else []
        found = [writer for one in (entry, *used) for writer in writers[one] if order[writer] < order[red]] + used
        waiting += [one for one in found if one not in waiting and (entry is red or one.name not in agreeing)]
    return None


def overwrites_an_operand(diff: Diff, edited: Entry, red: Entry) -> bool:
    """Whether the edit has made a node write in place to a tensor that the red node reads afterwards."""
    is_new = edited not in diff.removed and not (edited in diff.earlier and _writes(diff.earlier[edited]))
    return is_new and edited is not red and any(written in red.inputs for written in _written_by(edited))


def made_with(diff: Diff, edited: list[Entry]) -> list[Entry]:
    """The added and removed nodes that hang together with these, in the graph's order."""
    neighbours: dict[Entry, list[Entry]] = defaultdict(list)
    for entry in diff.edits:
        for used in map(diff.current, (*entry.inputs, *diff.earlier.get(entry, entry).inputs)):
            neighbours[entry].append(used)
            neighbours[used].append(entry)
    left = {entry for entry, edit in diff.edits.items() if edit.kind != "changed"} - set(edited)
    found = list(edited)
    for entry in found:
        found += left.intersection(neighbours[entry])
        left.difference_update(neighbours[entry])
    return list(filter(set(found).__contains__, diff.edits))


def _written_by(entry: Entry) -> Iterator[Entry]:
    """The node whose tensor it changes in place, and those of which that is a view."""
    goes_on = _writes(entry)
    while goes_on and entry.inputs:
        yield (entry := entry.inputs[0])
        goes_on = _writes(entry) or entry.label.function in _VIEWS


def _writes(entry: Entry) -> bool:
    name = entry.label.function
    is_set_to = entry.node.kwargs.get("inplace") or getattr(entry.held, "inplace", False)
    return bool(is_set_to) or name.strip("_") in _WRITE or (name.endswith("_") and not name.endswith("__"))
