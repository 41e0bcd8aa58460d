"""Lay out ever smaller views, until one has its red node on the first screen."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fxdebug.render.picture.dot import to_bare_dot
from fxdebug.render.picture.drawing import PAD, Drawing
from fxdebug.render.picture.page import SCREEN, SMALL_SCREEN, graph_left
from fxdebug.render.picture.run_graphviz import LayoutError, LayoutTimeout, NoGraphviz, lay_out
from fxdebug.render.picture.shapes import Point
from fxdebug.render.picture.svg_cleanup import red_corner
from fxdebug.render.view.build import views
from fxdebug.render.view.tree import View, collapse

TIMEOUT = 10.0  # seconds for a picture that fits a screen; a larger one gets up to six times as long

_VIEW_BOX = re.compile(r'viewBox="[-\d.]+ [-\d.]+ ([\d.]+) ([\d.]+)"')


class Overflow(NamedTuple):
    """By how many pixels the red node misses the small screen, and the graph the larger one. The worst comes first."""

    red: float
    right: float
    below: float  # which only costs a turn of the wheel


@dataclass(frozen=True, slots=True)
class Layout:
    """A graph as Graphviz has drawn it."""

    drawing: Drawing
    svg: str
    size: Point

    def overflow(self) -> Overflow:
        left, (x, y) = graph_left(self.drawing.view.run, self.size[0]), red_corner(self.svg)
        red = max(left + x - PAD - SMALL_SCREEN[0], 0) + max(y - SMALL_SCREEN[1], 0)
        return Overflow(red, max(left + self.size[0] - SCREEN[0], 0), max(self.size[1] - SCREEN[1], 0))


def first_that_fits(choices: Iterator[View]) -> Layout:
    """The first of these ever smaller views that fits, or else the one that comes closest."""
    best = tried = _lay_out_with_retries(next(choices))
    with contextlib.suppress(LayoutError):  # a picture that is too large is better than none
        while any(best.overflow()) and (view := next(choices, None)):
            if view.is_a_last_resort and not (best.overflow().red or best.overflow().right):
                break
            drawing = Drawing(view)
            if drawing.graph != tried.drawing.graph:
                tried = _lay_out(drawing)
                best = min(best, tried, key=Layout.overflow)
    return best


def timeout_of(drawing: Drawing) -> float:
    return TIMEOUT * min(1 + drawing.size // 500, 6)


def _lay_out_with_retries(view: View) -> Layout:
    """Lay the view out; failing that, in a hurry; and if even that takes too long, with fewer nodes."""
    try:
        return _lay_out(Drawing(view))
    except NoGraphviz:
        raise
    except LayoutError:
        hurried = Drawing(view, hurried=True)
    try:
        return _lay_out(hurried, share=0.5)
    except LayoutTimeout:
        usual = [other for other in views(view.run, backward=view.backward) if not other.is_a_last_resort]
    smaller = usual[0] if len(collapse(usual[0]).boxes) < hurried.size else usual[-1]
    remark = "the larger view took too long to lay out, so this one is folded"
    return _lay_out(Drawing(smaller, hurried=True, remark=remark), share=0.5)


def _lay_out(drawing: Drawing, share: float = 1) -> Layout:
    svg = lay_out(to_bare_dot(drawing), "svg", share * timeout_of(drawing)).decode(errors="replace")
    if not (box := _VIEW_BOX.search(svg)):
        raise LayoutError("Graphviz wrote an SVG without a size")
    return Layout(drawing, svg, (max(float(box[1]), 1), max(float(box[2]), 1)))
