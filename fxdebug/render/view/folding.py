"""Open the groups around what matters, and fold the rest, at several levels of detail."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from fxdebug.render.view import repeats
from fxdebug.render.view.leaves import Wiring
from fxdebug.render.view.nesting import MAX_NESTING, within
from fxdebug.render.view.tree import Group, Item, Leaf
from fxdebug.schema.data import Run
from fxdebug.schema.wording import is_stored

_MAX_SHOWN_INPUTS = 6
_ASKED_FOR = 64  # a module that the user asked to see shows this many children before any of them fold
_MAX_FOCUSED_CALLS = 3
_LEAST_EDITS = 3  # of a pass, that any view shows: such as the red node, the one that it replaces, and their user
_MINOR = 20  # an overview opens no module with less than this part of the nodes, such as a rotary embedding


@dataclass(frozen=True, slots=True)
class Detail:
    """How much to show beyond the red node, its operands and its related nodes."""

    near: int  # the boxes in a row, between two that matter, in the red node's innermost modules
    far: int  # the same elsewhere
    context: int = 0  # how many of the nodes that led to the operands
    path: int = 1  # how many nodes from the start of the non-finite value's path
    marked: int = 0  # how many annotated nodes, and how many with a lint
    depth: int = 0  # modules are open down to this level
    asides: bool = True  # a module that is open only for a related node keeps its outline
    outlined: bool = True
    terse: bool = False  # no module stays open, so that a fold may reach across several


EVERYTHING = Detail(near=_ASKED_FOR, far=_ASKED_FOR, depth=MAX_NESTING + 1)
AROUND_A_FAILURE = (
    Detail(near=5, far=6, context=5, path=8, marked=8),
    Detail(near=5, far=4, context=4, path=5, marked=4),
    Detail(near=4, far=3, context=3, path=4, marked=3),
    Detail(near=3, far=3, context=1, path=3, marked=1),
    Detail(near=3, far=3, context=1, path=2, asides=False),
    Detail(near=1, far=2, path=2, asides=False),
    Detail(near=1, far=1, asides=False),
    Detail(near=1, far=1, asides=False, outlined=False),
)
LAST_RESORT = Detail(near=1, far=1, asides=False, outlined=False, terse=True)
OVERVIEW = (
    Detail(near=14, far=14, marked=8, depth=3),
    Detail(near=14, far=14, marked=8, depth=2),
    Detail(near=8, far=8, marked=8, depth=2),
    Detail(near=14, far=14, marked=8, depth=1),
    Detail(near=8, far=8, marked=8, depth=1),
    Detail(near=14, far=14, marked=8),
    Detail(near=5, far=5, marked=4),
    Detail(near=3, far=3, marked=2),
    Detail(near=3, far=3),
)


def pinned(run: Run, wiring: Wiring, detail: Detail) -> list[Leaf]:
    """The leaves that must be visible."""
    leaves = wiring.leaves
    pins = [leaf for leaf in leaves if leaf.role]
    if detail.terse:
        return pins
    pins += [leaf for leaf in leaves if leaf.lints][: detail.marked]
    pins += [leaf for leaf in leaves if leaf.node.description or leaf.node.attributes][: detail.marked]
    ends = {part.nodes[-1] for part in run.parts if part.nodes}
    pins += [leaf for leaf in leaves if leaf.node.name in ends]
    if run.failure and run.failure.path:
        carriers = {leaf.node.name: leaf for leaf in leaves if leaf.on_path}
        path = [carriers[name] for name in run.failure.path if name in carriers]
        # Pieces and views of a spoilt tensor far from the red node would each open a module of their own.
        near = [leaf for leaf in path[: detail.path] if len(path) <= detail.path or _beside(leaf, path[0])]
        pins += [*near, *path[-1:]]
    if red := next((leaf for leaf in pins if leaf.failed), None):
        pins += _context(wiring, red, detail.context)
    if edited := [leaf for leaf in leaves if leaf.edit]:
        centre = (red or edited[0]).start
        pins += sorted(edited, key=lambda leaf: abs(leaf.start - centre))[: detail.marked + _LEAST_EDITS]
    return pins


def _beside(leaf: Leaf, red: Leaf) -> bool:
    """Whether showing the leaf opens no module that the red node doesn't open."""
    path = leaf.node.module
    return within(red.node.module, path.rpartition(".")[0] if leaf.owner else path)


def _context(wiring: Wiring, red: Leaf, limit: int) -> list[Leaf]:
    """The nearest nodes that fed the red node's operands."""
    if not limit:
        return []
    recent = {leaf.id: leaf for leaf in wiring.leaves if red.start - 200 <= leaf.start <= red.start}
    sources: dict[str, list[Leaf]] = {}
    for edge in wiring.edges:
        if edge.target in recent and edge.source in recent:
            sources.setdefault(edge.target, []).append(recent[edge.source])
    found, seen = [red], {red.id}
    for leaf in found:
        for source in sources.get(leaf.id, ()):
            if source.id not in seen and (source.role or _beside(source, red)):
                seen.add(source.id)
                found.append(source)
    return [leaf for leaf in found if not leaf.role][:limit]


class Folding:
    """One arrangement of the tree of module calls. The tree itself is left as it is. It holds `size` nodes."""

    def __init__(self, pins: Iterable[Leaf], detail: Detail, depth: int | None, focus: str | None, size: int) -> None:
        self.pins, self.size = set(pins), size
        self.places = sorted(leaf.start for leaf in self.pins)
        self.red = next((leaf for leaf in self.pins if leaf.failed), None)
        self.detail, self.depth, self.focus = detail, depth, focus
        self.focused_calls: Counter[str] = Counter()

    def arrange(self, group: Group, level: int = 0, below_focus: int | None = None) -> Group:
        """An open copy of the group, whose children are open where they matter and folded elsewhere."""
        path = group.module.path if group.module else ""
        if below_focus is None and self.focus is not None and within(path, self.focus):
            below_focus = 0
        asked = below_focus is not None or (self.depth is not None and self.focus is None)
        children: list[Item] = []
        gap: list[Item] = []
        room = _ASKED_FOR if asked else self._room(group)
        items = group.children if self.detail.asides else self._without_asides(group.children)
        for child in items:
            if self._is_wanted(child, below_focus) or (asked and self._is_asked_for(child, level, below_focus)):
                inner = None if below_focus is None else below_focus + 1
                shown = child if isinstance(child, Leaf) else self.arrange(child, level + 1, inner)
                children += [*self._fold(gap, room, level), shown]
                gap = []
            else:
                gap.append(child)
        return replace(group, open=True, children=children + self._fold(gap, room, level))

    def _without_asides(self, items: list[Item]) -> Iterator[Item]:
        """The items, with the contents of each module that must open, but doesn't hold the red node."""
        for item in items:
            holds_red = self.red is not None and item.start <= self.red.start < item.stop
            if isinstance(item, Leaf) or item.kind == "part" or not self._is_wanted(item, None):
                yield item
            elif holds_red:
                yield from self._without_asides(item.children) if self.detail.terse else [item]
            else:
                for inner in self._without_asides(item.children):
                    yield inner if isinstance(inner, Leaf) else replace(inner, title=f"{item.title}.{inner.title}")

    def _is_wanted(self, item: Item, below_focus: int | None) -> bool:
        if self.focus is not None and below_focus is None and self._leads_to_focus(item, self.focus):
            return True
        if isinstance(item, Leaf):
            return item in self.pins
        first = bisect_left(self.places, item.start)
        return first < len(self.places) and self.places[first] < item.stop

    def _leads_to_focus(self, item: Item, focus: str) -> bool:
        module = repeats.module_of(item)
        if module is None or not (within(focus, module.path) or within(module.path, focus)):
            return False
        self.focused_calls[module.path] += 1
        return self.focused_calls[module.path] <= _MAX_FOCUSED_CALLS

    def _is_asked_for(self, item: Item, level: int, below_focus: int | None) -> bool:
        if isinstance(item, Leaf) or item.module is None:
            return False
        self.focused_calls[item.module.path] += 1
        if self.focused_calls[item.module.path] > _MAX_FOCUSED_CALLS:  # the rounds of an unrolled loop
            return False
        if self.depth is None:
            return item.count <= _ASKED_FOR
        return (level if below_focus is None else below_focus) < self.depth

    def _room(self, group: Group) -> int:
        """How many boxes may stand in a row between two that matter."""
        if self.red is None or self.detail.depth:
            return self.detail.far
        if not group.start <= self.red.start < group.stop:
            return 1 if self.detail.far <= 4 else 3
        inner = self.red.node.module.removeprefix(group.module.path if group.module else "").strip(".")
        return self.detail.near if "." not in inner else self.detail.far

    def _fold(self, gap: list[Item], room: int, level: int) -> list[Item]:
        """Fit a row of items that don't matter into `room` boxes, losing as little as possible."""
        if self.detail.terse and gap:
            return repeats.stretches(gap) if len(self.pins) > 1 else [repeats.stretch(gap)]
        inputs = next((i for i, item in enumerate(gap) if not _is_input(item)), len(gap))
        # Inputs stand side by side, so they take one box's height between them.
        front = gap[:inputs] if inputs <= _MAX_SHOWN_INPUTS else repeats.with_repeats(gap[:inputs])
        items = gap[inputs:]
        if len(items) > room or room < _ASKED_FOR:
            items = _shorten(items, room)
        if level < self.detail.depth:
            items = [self._opened(item, level) for item in items]
        return front + items

    def _opened(self, item: Item, level: int) -> Item:
        if isinstance(item, Leaf) or item.module is None:
            return item
        is_minor = self.detail is not EVERYTHING and item.count * _MINOR < self.size
        return item if is_minor else self.arrange(item, level + 1)


def _is_input(item: Item) -> bool:
    return isinstance(item, Leaf) and item.node.op == "placeholder"


def _is_bare(item: Item) -> bool:
    """An op that no module of its own names, or a short repeat of such ops."""
    if isinstance(item, Leaf):
        return item.owner is None and item.node.op != "output" and not is_stored(item.node)
    return item.kind == "repeat" and len(item.children) < 12 and all(map(_is_bare, item.children))


def _shorten(items: list[Item], room: int) -> list[Item]:
    if len(items) <= min(room, 3) and all(isinstance(item, Leaf) for item in items):
        return items
    if len(items) > room or any(isinstance(item, Group) for item in items):
        items = repeats.with_repeats(items)
    if len(items) <= room:
        return items
    # The boxes of one part stand side by side, so they take one box's height between them.
    return [box for part in _parts(items, room) for box in repeats.stretches(part)]


def _parts(items: list[Item], room: int) -> list[list[Item]]:
    """At most `room` parts: each module and the ops between them, or else the largest and what lies around it."""
    parts: list[list[Item]] = []
    for is_bare, found in groupby(items, _is_bare):
        row = list(found)
        parts += [row] if is_bare else [[item] for item in row]
    if len(parts) <= room:
        return parts
    largest = max(range(len(items)), key=lambda index: items[index].stop - items[index].start)
    parts = [part for part in (items[:largest], items[largest : largest + 1], items[largest + 1 :]) if part]
    return parts if isinstance(items[largest], Group) and len(parts) <= room else [items]
