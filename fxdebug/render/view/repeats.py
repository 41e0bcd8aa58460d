"""Wrap siblings into runs: repeats of like items, and flat stretches of unlike ones."""

import math
from collections.abc import Sequence

from fxdebug.render.view.tree import Group, Item, Leaf, walk
from fxdebug.schema.data import ModuleInfo
from fxdebug.schema.wording import function_of

FAN_OUT = 24  # the most children that unfolding a group shows
_MAX_PERIOD = 64
_MAX_STRANDS = 4
_CONTENTS_WIDTH = 29  # characters


def module_of(item: Item) -> ModuleInfo | None:
    """The module whose call the item stands for."""
    return item.owner if isinstance(item, Leaf) else item.module


def likeness(item: Item) -> str:
    """A key that like siblings share: a module's class, or an op's name."""
    if module := module_of(item):
        return module.type or "module"
    if isinstance(item, Group):
        return item.subtitle or item.title
    return function_of(item.node) if item.node.kind == "op" else item.node.kind


def with_repeats(items: list[Item]) -> list[Item]:
    """The items, with each run of like siblings, or of like rounds of a loop, in a group."""
    keys = [likeness(item) for item in items]
    result: list[Item] = []
    start = 0
    while start < len(items):
        period, rounds = _longest_repeat(keys, start)
        length = period * rounds
        if rounds > 1 and (length > 3 or all(isinstance(i, Group) for i in items[start : start + length])):
            result.append(repeat(items[start : start + length], period))
            start += length
        else:
            result.append(items[start])
            start += 1
    return result


def _longest_repeat(keys: list[str], start: int) -> tuple[int, int]:
    best_period, best_rounds = 1, 1
    for period in range(1, min(_MAX_PERIOD, (len(keys) - start) // 2) + 1):
        covered = best_period * best_rounds
        if keys[start + period] != keys[start] or (period % best_period == 0 and period < covered):
            continue
        first, rounds = keys[start : start + period], 1
        while keys[start + rounds * period : start + (rounds + 1) * period] == first:
            rounds += 1
        if rounds > 1 and period * rounds > covered:
            best_period, best_rounds = period, rounds
    return best_period, best_rounds


def repeat(items: list[Item], period: int) -> Group:
    """A group of several rounds of `period` siblings."""
    first_round = items[:period]
    called = [item for item in first_round if module_of(item)]
    last = [item for item in items[-period:] if module_of(item)]
    if called and last:
        name = _span(called[0].title, last[-1].title)
    else:
        name = likeness(items[0]) if period == 1 else "loop"
    title = f"{name}, ×{len(items) // period:,}"
    return Group("repeat", title, items[0].start, items[-1].stop, items, _contents(first_round), period=period)


def stretches(items: list[Item]) -> list[Item]:
    """A box for each strand of the items. Many strands, as of a loop over samples, belong together all the same."""
    strands = _strands(items)
    return list(map(stretch, strands)) if len(strands) <= _MAX_STRANDS else [stretch(items)]


def _strands(items: list[Item]) -> list[list[Item]]:
    """The items, cut wherever those before neither feed those after, nor share a source with them, nor are alike."""
    ties = [
        {tie for leaf in walk(item) if isinstance(leaf, Leaf) for tie in (leaf.id, *leaf.sources)} for item in items
    ]
    last_use = {tie: index for index, found in enumerate(ties) for tie in found}
    strands: list[list[Item]] = []
    reach = -1
    for index, item in enumerate(items):
        if index > reach and not (strands and likeness(item) == likeness(items[index - 1])):
            strands.append([])
        strands[-1].append(item)
        reach = max([reach, *(last_use[tie] for tie in ties[index])])
    return strands


def stretch(items: list[Item]) -> Item:
    """One box for the items, whatever they are."""
    if len(items) == 1:
        return items[0]
    named = [item for item in items if _names_a_module(item)]
    ends = [item.title.partition(", ×")[0] for item in named[:1] + named[-1:]]
    is_pair = len(items) == 2 and items[0].title != items[1].title
    if is_pair and not any(isinstance(item, Group) and not item.module for item in items):
        title = f"{items[0].title}, {items[1].title}"
    elif not named:  # bare ops are best known by their result
        last = items[-1]
        title = f"… {(last.children[-1] if isinstance(last, Group) else last).title}"
    elif len(named) == 1:
        before = "" if named[0] is items[0] else "… "
        after = "" if named[0] is items[-1] else " …"
        title = before + ends[0] + after
    else:
        start, end = ends[0].split(" … ")[0], ends[1].split(" … ")[-1]
        title = f"{start.strip('… ')} … {end.strip('… ')}"
    return Group("stretch", title, items[0].start, items[-1].stop, items, _contents(items))


def _names_a_module(item: Item) -> bool:
    if isinstance(item, Group) and item.kind == "repeat":
        return any(map(module_of, item.children[: item.period]))
    return module_of(item) is not None or (isinstance(item, Group) and item.kind == "stretch")


def _span(first: str, last: str) -> str:
    """`layers 0–10` from `layers.0` and `layers.10`."""
    stem, other = first.rstrip("0123456789"), last.rstrip("0123456789")
    if first == last:
        return first
    if stem == other and first != stem and last != stem:
        return f"{stem.rstrip('._')} {first[len(stem) :]}–{last[len(stem) :]}".lstrip()
    return f"{first} … {last}"


def _contents(items: Sequence[Item]) -> str:
    """The first few kinds of thing among the items, modules before ops."""
    ordered = sorted(items[:_MAX_PERIOD], key=lambda item: isinstance(item, Leaf) and not item.owner)
    kinds = list(dict.fromkeys(kind for item in ordered for kind in likeness(item).split(", ") if kind != "…"))
    count = max((n for n in (2, 3) if len(", ".join(kinds[:n])) <= _CONTENTS_WIDTH), default=1)
    return ", ".join(kinds if len(kinds) <= count else [*kinds[:count], "…"])


def subdivided(group: Group) -> list[Item]:
    """The children of a closed group, wrapped so that unfolding it shows a modest number."""
    items = group.children
    if group.kind == "repeat":
        return _in_rounds(items, group.period)
    if group.kind == "module" or len(items) > FAN_OUT:
        shorter = with_repeats(items)
        if len(items) > FAN_OUT // 2 and not (group.kind == "stretch" and len(shorter) == 1):
            items = shorter
    return bounded(items)


def bounded(items: list[Item]) -> list[Item]:
    """The items, in stretches of stretches if there are too many."""
    while len(items) > FAN_OUT:
        size = min(FAN_OUT, max(8, math.ceil(len(items) / FAN_OUT)))
        rows = [items[start : start + size] for start in range(0, len(items), size)]
        has_room = len(rows) * _MAX_STRANDS <= FAN_OUT
        items = [box for row in rows for box in (stretches(row) if has_room else [stretch(row)])]
    return items


def _in_rounds(items: list[Item], period: int) -> list[Item]:
    """Cut a repeat between its rounds, in powers of ten."""
    if len(items) <= FAN_OUT:
        return items
    size = period
    while len(items) > size * FAN_OUT:
        size *= 10
    parts = [items[start : start + size] for start in range(0, len(items), size)]
    return [repeat(part, period) if len(part) > period else stretch(part) for part in parts]
