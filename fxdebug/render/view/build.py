"""Build the view: the one model of what is shown, shared by every output."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from itertools import count
from typing import Any

from fxdebug.render.view import folding, repeats
from fxdebug.render.view.leaves import Wiring, wire
from fxdebug.render.view.magnitudes import Magnitude, together
from fxdebug.render.view.mistakes import is_a_mistake
from fxdebug.render.view.nesting import nest, within
from fxdebug.render.view.tree import Group, Leaf, View, collapse, unfold, walk, worst
from fxdebug.schema.data import Run, TensorInfo
from fxdebug.schema.wording import is_stored

__all__ = ["Group", "Leaf", "build_view", "collapse", "views", "walk"]

_ROW, _RED_ROW, _OUTLINE = 62, 150, 34  # rough heights in the picture
_BRIEF_ROW = 48  # in the picture of a mistake
# These are generous, since the viewer pans and the picture is judged from its real layout.
# Mere context must not cost as much size as the rest.
_HEIGHT_WITH_CONTEXT, _HEIGHT = 1030, 1170
_HEIGHT_WITH_RUNS = 1330  # any smaller view merges a run of like layers with its neighbours
_MAX_BOXES = 40
_MARKED_IN_A_LAST_RESORT = (8, 4, 2, 1, 0)
_MAX_OUTPUTS = 3
_INSIDE = " inside"


def build_view(run: Run, **options: Any) -> View:
    """The most detailed view that fits a screen, or the one that the options of `views` ask for."""
    return next(views(run, **options))


def views(
    run: Run, *, depth: int | None = None, focus: str | None = None, full: bool = False, backward: bool = False
) -> Iterator[View]:
    """The most detailed view that should fit a screen, then ever smaller ones for when it turns out too large.

    `depth` opens modules down to that level, `focus` opens one module (and `depth` then counts from it), and `full`
    opens everything and leaves no node out. Each of those gives just one view. `backward` draws the gradient's flow.
    """
    _check_options(run, depth, focus)
    wiring = wire(run, bridge=not full)
    blank = _unfolded(run, wiring, full=full, backward=backward)
    levels = list(folding.AROUND_A_FAILURE if _has_a_centre(run, wiring) else folding.OVERVIEW)
    if full:
        yield _finish(blank, blank.root, open_all=True)
    elif depth is not None or focus is not None:
        yield _finish(blank, _arrange(blank, wiring, folding.AROUND_A_FAILURE[1], depth, focus))
    else:
        if len(wiring.leaves) <= _MAX_BOXES:
            levels.insert(0, folding.EVERYTHING)
        for detail in levels:
            root = _arrange(blank, wiring, detail)
            if detail is levels[-1] or _fits(replace(blank, root=root), _budget(detail, blank.failed)):
                yield _finish(replace(blank, outlined=detail.outlined), root)
        if blank.failed:
            yield from _last_resorts(run, backward=backward)


def _unfolded(run: Run, wiring: Wiring, *, full: bool = False, backward: bool) -> View:
    calls = nest(run, wiring.leaves, merge_single_ops=not full)
    red = next((leaf for leaf in wiring.leaves if leaf.failed), None)
    return View(run, calls, {leaf.id: leaf for leaf in wiring.leaves}, {}, wiring.edges, wiring.homes, red, backward)


def _last_resorts(run: Run, *, backward: bool) -> Iterator[View]:
    """Views with ever fewer of the red node's related nodes and operands, down to the red node between two folds."""
    for marked in _MARKED_IN_A_LAST_RESORT:
        wiring = wire(run, bridge=True, marked=marked)
        blank = replace(_unfolded(run, wiring, backward=backward), outlined=False, is_a_last_resort=True)
        yield _finish(blank, _arrange(blank, wiring, folding.LAST_RESORT))


def _has_a_centre(run: Run, wiring: Wiring) -> bool:
    """Whether to fold around the marked nodes. A mistake outside the model's layers needs an overview of them all."""
    marked = [leaf.node for leaf in wiring.leaves if leaf.role]
    if is_a_mistake(run):
        return any(node.module and not is_stored(node) for node in marked)
    return bool(marked or run.edits)


def _budget(detail: folding.Detail, red: Leaf | None) -> int:
    """How tall a view at this level of detail may be."""
    if red and (detail.context > 1 or detail.depth):
        return _HEIGHT_WITH_CONTEXT
    return _HEIGHT_WITH_RUNS if detail.far == 2 else _HEIGHT


def _check_options(run: Run, depth: int | None, focus: str | None) -> None:
    if depth is not None and depth < 0:
        raise ValueError(f"depth must be 0 or more, not {depth}")
    paths = {node.module for node in run.nodes}
    if focus and not any(within(path, focus) for path in paths):
        known = sorted((paths | {info.path for info in run.modules}) - {"", focus})
        close = [path for path in known if path.endswith(f".{focus}")][:3] or get_close_matches(focus, known)
        advice = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ValueError(f"no module {focus!r} ran in {run.name!r}{advice}")


def _arrange(
    view: View, wiring: Wiring, detail: folding.Detail, depth: int | None = None, focus: str | None = None
) -> Group:
    pins = folding.pinned(view.run, wiring, detail)
    return folding.Folding(pins, detail, depth, focus, view.root.count).arrange(view.root)


def _fits(view: View, budget: int) -> bool:
    """Estimate the picture's height from its longest chain of boxes."""
    boxes, outlines = unfold(view.root)
    if len(boxes) > _MAX_BOXES:
        return False
    owners = {inner.id: index for index, box in enumerate(boxes) for inner in walk(box)}
    rows = [1] * len(boxes)
    for source, target in sorted({(owners[edge.source], owners[edge.target]) for edge in view.edges}):
        if source != target:
            rows[target] = max(rows[target], rows[source] + 1)
    extra = _RED_ROW - _ROW if view.failed else 0
    row = _BRIEF_ROW if is_a_mistake(view.run) else _ROW
    return max(rows, default=0) * row + outlines * _OUTLINE + extra <= budget


def _finish(view: View, root: Group, *, open_all: bool = False) -> View:
    """Subdivide the closed groups, and give every group its id and a summary of what it holds."""
    nodes = view.run.nodes
    places = {node.name: index for index, node in enumerate(nodes) if not is_stored(node)}
    last_use = {places[n]: index for index, node in enumerate(nodes) for n in node.inputs if n in places}
    numbers = count()

    def leaving(group: Group) -> tuple[TensorInfo, ...]:
        found: list[TensorInfo] = []
        for index in range(group.stop - 1, group.start - 1, -1):
            if last_use.get(index, 0) >= group.stop:
                found += [tensor for tensor in nodes[index].outputs[:_MAX_OUTPUTS] if tensor not in found]
                if len(found) >= _MAX_OUTPUTS:
                    break
        if group.count and not found:
            return nodes[group.stop - 1].outputs[:1]
        return tuple(found[:_MAX_OUTPUTS])

    def finish(group: Group) -> Group:
        children = group.children if group.open and not open_all else repeats.subdivided(group)
        done = replace(group, id=f"g{next(numbers)}", open=group.open or open_all, outputs=leaving(group))
        done.children = [finish(child) if isinstance(child, Group) else child for child in children]
        _summarise(done)
        return done

    root = finish(root)
    return replace(view, root=root, groups={item.id: item for item in walk(root) if isinstance(item, Group)})


def _summarise(group: Group) -> None:
    children = group.children
    group.flag = worst([child.flag for child in children])
    group.gradient_flag = worst([child.gradient_flag for child in children])
    group.on_path = any(child.on_path for child in children)
    group.failed = any(child.failed for child in children)
    group.ran = any(child.ran for child in children)
    group.lints = tuple(lint for child in children for lint in child.lints)
    group.magnitude = _telling([child.magnitude for child in children])
    group.gradient_magnitude = _telling([child.gradient_magnitude for child in reversed(children)])
    group.norms = together(child.norms for child in children if any(child.norms))
    group.weights = {name: state for child in children for name, state in child.weights.items()}
    group.unreached = bool(children) and all(child.unreached for child in children)
    group.edits = Counter(child.edit.kind for child in children if isinstance(child, Leaf) and child.edit)
    for child in children:
        if isinstance(child, Group) and child.edits:
            group.edits += child.edits


def _telling(magnitudes: list[Magnitude | None]) -> Magnitude | None:
    """The magnitude to show for a group: the largest of those that are far too large, or else the last."""
    known = [magnitude for magnitude in reversed(magnitudes) if magnitude]
    if not known:
        return None
    found = max(known, key=lambda magnitude: magnitude.peak if magnitude.is_far else 0)
    if found is known[0]:
        return found
    return replace(found, text=found.text.removesuffix(_INSIDE) + _INSIDE)
