"""Which nodes a pass has added, removed and changed, also where it has built a new graph with other names."""

import bisect
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn

from fxdebug import compat
from fxdebug.passes.listing import Entry, Listing
from fxdebug.passes.snapshot import are_alike, own_tensors
from fxdebug.schema.data import Edit
from fxdebug.schema.wording import listed

_SETTINGS = (bool, int, float, str, tuple, type(None))
_LOOK_AHEAD = 8  # nodes, to choose between two places at which the graphs could be in step again


class Diff:
    def __init__(self, before: Listing, after: Listing) -> None:
        self.before, self.after = before, after
        self.earlier = _pairs(before, after)  # for each node that the pass has kept, its earlier self
        self._later = {old: new for new, old in self.earlier.items()}
        self.entries = list(self._merged())  # those after the pass, and the removed ones where they stood
        self.removed = {entry for entry in before.entries if entry not in self._later}
        self._moved = _moved(after, before, self.earlier)
        taken = after.by_name
        self._names = {old: f"{old.name} (removed)" if old.name in taken else old.name for old in self.removed}
        with compat.unobserved():
            self.edits = {entry: edit for entry in self.entries if (edit := self._edit(entry))}

    def current(self, entry: Entry) -> Entry:
        """What has become of a node. One that was removed stays itself."""
        return self._later.get(entry, entry)

    def name_of(self, entry: Entry) -> str:
        return self._names.get(entry) or self.current(entry).name

    def entry_of(self, node: fx.Node | None) -> Entry | None:
        """The entry for a node that the pass had in hand."""
        found = (entry for listing in (self.after, self.before) for entry in listing.entries if entry.origin is node)
        return next(map(self.current, found), None)

    def replacement(self, added: Entry) -> tuple[Entry, Entry] | None:
        """The removed node that this one helps to replace, and the new node that has taken its users."""
        fed = {added}
        for entry in self.after.entries:
            old = self.earlier.get(entry)
            if old is None and not fed.isdisjoint(entry.inputs):
                fed.add(entry)
            elif old is not None and len(old.inputs) == len(entry.inputs):
                for now, then in zip(entry.inputs, old.inputs, strict=True):
                    if now in fed and then in self.removed:
                        return then, now
        return None

    def _merged(self) -> Iterator[Entry]:
        following: dict[Entry | None, list[Entry]] = defaultdict(list)
        last = None
        for old in self.before.entries:
            if old in self._later:
                last = self._later[old]
            else:
                following[last].append(old)
        yield from following[None]
        for entry in self.after.entries:
            yield from (entry, *following[entry])

    def _edit(self, entry: Entry) -> Edit | None:
        if entry in self.removed:
            return Edit("removed", before=entry.line)
        if (old := self.earlier.get(entry)) is None:
            return Edit("added", after=entry.line)
        then, now = _remarks(old.held, entry.held) if old.node.target == entry.node.target else ("", "")
        if entry in self._moved:
            now = now or "moved"
        if not now and _outline(old) == _outline(entry) and self._has_its_inputs(entry, old):
            return None
        lost = tuple(self.name_of(used) for used in old.inputs if used in self.removed)
        return Edit("changed", _commented(old.line, then), _commented(entry.line, now), lost)

    def _has_its_inputs(self, entry: Entry, old: Entry) -> bool:
        then = [self.current(source) for source in _sources(old, self.before) if source is not None]
        return then == _sources(entry, self.after)


def _sources(entry: Entry, listing: Listing) -> list[Entry | None]:
    """What gives each of its arguments, as often as it is passed. A subgraph's placeholder only passes one on."""
    used: list[fx.Node] = []
    fx.node.map_arg((entry.node.args, entry.node.kwargs), used.append)
    found = [listing.by_node.get(node) for node in used]
    return [item.inputs[0] if item and item.node.op == "placeholder" and item.inputs else item for item in found]


def _outline(entry: Entry) -> tuple[Any, ...]:
    """What a node does, apart from its name and its inputs. A module that moves into a subgraph loses its dots."""
    node = entry.node
    target = node.target.replace(".", "_") if isinstance(node.target, str) else id(node.target)
    return node.op, target, repr(fx.node.map_arg((node.args, node.kwargs), lambda used: "node"))


def _pairs(before: Listing, after: Listing) -> dict[Entry, Entry]:
    """Pair the nodes that are the same objects, then those of new graphs that do the same, then namesakes."""
    by_origin = {entry.origin: entry for entry in before.entries}
    pairs = {entry: by_origin[entry.origin] for entry in after.entries if entry.origin in by_origin}
    edited = {entry.owner for pair in pairs.items() for entry in pair}  # in place, so what else they hold is no pair

    def unpaired() -> tuple[list[Entry], list[Entry]]:
        paired = {entry for pair in pairs.items() for entry in pair}
        old, new = ([e for e in side.entries if e not in paired and e.owner not in edited] for side in (before, after))
        return old, new

    old, new = unpaired()
    sources = {_outline(entry): entry for entry in reversed(old) if _may_stand_anywhere(entry)}
    for entry in filter(_may_stand_anywhere, new):
        if _outline(entry) in sources:
            pairs[entry] = sources.pop(_outline(entry))
    old, new = ([entry for entry in side if entry.node.op.startswith("call_")] for side in (old, new))
    pairs |= {new[mine]: old[theirs] for theirs, mine in _in_step(list(map(_outline, old)), list(map(_outline, new)))}
    old, new = unpaired()
    namesakes = {(entry.path, entry.node.name): entry for entry in old}
    for entry in new:
        if (entry.path, entry.node.name) in namesakes:
            pairs[entry] = namesakes.pop((entry.path, entry.node.name))
    return pairs


def _may_stand_anywhere(entry: Entry) -> bool:
    return entry.node.op == "get_attr" or (entry.node.op == "placeholder" and not entry.inputs)


def _in_step(old: list[Any], new: list[Any]) -> Iterator[tuple[int, int]]:
    """The places of equal items, going on after each difference at the nearest two that are equal.

    difflib would take quadratic time, and pair the wrong rounds of a graph that repeats itself.
    """
    places: dict[Any, list[int]] = defaultdict(list)
    for place, item in enumerate(old):
        places[item].append(place)

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        """The fewer items a pair skips the better, and then the more of the following ones are equal."""
        ahead = zip(old[pair[0] : pair[0] + _LOOK_AHEAD], new[pair[1] : pair[1] + _LOOK_AHEAD], strict=False)
        return sum(pair), -sum(one == other for one, other in ahead)

    def next_pair(old_start: int, new_start: int) -> tuple[int, int] | None:
        best = None
        for in_new in range(new_start, len(new)):
            if best is not None and old_start + in_new > sum(best):
                break  # any further pair would skip more
            equals = places.get(new[in_new], [])
            if (index := bisect.bisect_left(equals, old_start)) < len(equals):
                pair = equals[index], in_new
                best = pair if best is None else min(pair, best, key=cost)
        return best

    pair = next_pair(0, 0)
    while pair is not None:
        yield pair
        pair = next_pair(pair[0] + 1, pair[1] + 1)


def _moved(after: Listing, before: Listing, earlier: dict[Entry, Entry]) -> set[Entry]:
    """The calls that have left their place among the others."""
    new = [entry for entry in after.entries if entry in earlier and entry.node.op.startswith("call_")]
    kept = {earlier[entry] for entry in new}
    old = [entry for entry in before.entries if entry in kept]
    return set(new) - {new[mine] for _, mine in _in_step(old, [earlier[entry] for entry in new])}


def _remarks(old: Any, new: Any) -> tuple[str, str]:
    """How a submodule or an attribute has changed, as a remark for the line before and one for the line after."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if old.requires_grad != new.requires_grad:
            return f"requires_grad={old.requires_grad}", f"requires_grad={new.requires_grad}"
        return "", "" if are_alike(old, new) else "another tensor"
    if not isinstance(old, nn.Module) or not isinstance(new, nn.Module) or isinstance(new, fx.GraphModule):
        return "", ""
    if type(old) is not type(new):
        return type(old).__name__, type(new).__name__
    then, now = _state(old), _state(new)
    differing = [name for name in then | now if not _is_same(then.get(name), now.get(name))]
    if settings := [name for name in differing if not any(isinstance(side.get(name), Tensor) for side in (then, now))]:
        before, after = (", ".join(f"{name}={side.get(name)!r}" for name in settings) for side in (then, now))
        return before, after
    return "", f"with another {listed(differing)}" if differing else ""


def _state(root: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for path, module in root.named_modules():
        settings = {name: item for name, item in vars(module).items() if type(item) in _SETTINGS}
        if not _heeds_its_mode(type(module)):
            settings.pop("training", None)
        state |= {f"{path}.{name}".lstrip("."): item for name, item in (settings | own_tensors(module)).items()}
    return state


def _heeds_its_mode(kind: type) -> bool:
    """Whether a method of the layer reads `training`. `eval()` sets that on every layer, and changes only these."""
    methods = (item for base in kind.__mro__ if base is not nn.Module for item in vars(base).values())
    return any("training" in method.__code__.co_names for method in methods if inspect.isfunction(method))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return are_alike(one, other)
    return repr(one) == repr(other)


def _commented(line: str, remark: str) -> str:
    return f"{line}  # {remark}" if remark else line
