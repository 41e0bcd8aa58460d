"""Lay a run out so that it fits a screen, and finish the SVG that Graphviz gives."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fxdebug.render.picture import history, style
from fxdebug.render.picture.dot import to_dot
from fxdebug.render.picture.drawing import Drawing
from fxdebug.render.picture.run_graphviz import LayoutError, LayoutTimeout, NoGraphviz, lay_out
from fxdebug.render.picture.svg_cleanup import finish
from fxdebug.render.view.build import views
from fxdebug.render.view.chart import Chart, of_the_job
from fxdebug.render.view.mistakes import is_a_mistake
from fxdebug.render.view.tree import View
from fxdebug.schema.data import Run

SCREEN = (1440, 900)
TIMEOUT = 10.0  # seconds for a picture that fits a screen; a larger one gets up to six times as long
_GOOD_SCALE = 0.63  # at which the names of the ordinary nodes are still about 9 px high
_GOOD_SCALE_OF_A_MISTAKE = 11 / style.SMALL_SIZE  # its picture is read from the small words in every box
_WORTH_IT = 1.08  # times the scale, for which a view that shows less is taken
_RED_PIXELS = 9.5
_MAX_PIXELS = 16_000  # along one side of a PNG; cairo stops at twice that

_ROOT = re.compile(r"<svg\b[^>]*>")
_VIEW_BOX = re.compile(r'viewBox="[-\d.]+ [-\d.]+ ([\d.]+) ([\d.]+)"')


@dataclass(frozen=True, slots=True)
class _Picture:
    drawing: Drawing
    svg: str
    size: tuple[float, float]  # of the graph
    chart: Chart | None  # which only the SVG has

    @property
    def whole_size(self) -> tuple[float, float]:
        if self.chart is None:
            return self.size
        return self.size[0] + history.WIDTH, max(self.size[1], history.height_of(self.chart))

    @property
    def scale(self) -> float:
        """By how much it shrinks to fit the screen."""
        return min(SCREEN[0] / self.whole_size[0], SCREEN[1] / self.whole_size[1])


def to_svg(run: Run, **view_options: Any) -> str:
    """The picture. It takes the options of `build_view`."""
    return svg_of(views(run, **view_options), fit=not _asks_for_more(view_options))


def svg_of(choices: Iterator[View], *, fit: bool = True) -> str:
    """The picture of the first of these ever smaller views that fits the screen."""
    picture = _choose(choices, fit)
    svg = finish(picture.svg, picture.drawing.tooltips)
    width, height = picture.whole_size
    css = f"background:{style.WHITE}"
    if fit:
        css += ";max-width:100vw;max-height:100vh;margin:auto"
    root = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.2f} {height:.2f}" style="{css}">'
    )
    beside = history.draw(picture.chart, picture.size[0]) if picture.chart else ""
    graph = _ROOT.sub(root, svg[: svg.rindex("</svg>")], count=1)
    return f"{graph}{beside}</svg>\n"


def to_image(run: Run, format: str, **view_options: Any) -> bytes:
    """The same picture as png or pdf."""
    picture = _choose(views(run, **view_options), fit=not _asks_for_more(view_options))
    if format == "png":
        picture.drawing.graph.attributes["dpi"] = f"{min(144, 72 * _MAX_PIXELS / max(picture.size)):.3f}"
    return lay_out(to_dot(picture.drawing, tooltips=False), format, 2 * _timeout(picture.drawing))


def _asks_for_more(options: dict[str, Any]) -> bool:
    return bool(options.get("full")) or options.get("depth") is not None or options.get("focus") is not None


def _timeout(drawing: Drawing) -> float:
    return TIMEOUT * min(1 + drawing.size // 500, 6)


def _choose(choices: Iterator[View], fit: bool) -> _Picture:
    best = _draw_with_retries(next(choices), fit)
    if not fit:
        return best
    good = _GOOD_SCALE_OF_A_MISTAKE if is_a_mistake(best.drawing.view.run) else _GOOD_SCALE
    with contextlib.suppress(LayoutError):  # a picture that is too large is better than none
        while best.scale < good and (view := next(choices, None)):
            smaller = _draw(Drawing(view))
            if smaller.scale >= min(_WORTH_IT * best.scale, good):
                best = smaller
        for _ in range(3):  # a larger red node makes a larger picture, so this takes more than one round
            if best.drawing.view.failed and best.drawing.red_size * best.scale < _RED_PIXELS:
                size = min(math.ceil(1.1 * _RED_PIXELS / best.scale), 60)
                best = _draw(Drawing(best.drawing.view, red_size=size))
    return best


def _draw_with_retries(view: View, fit: bool) -> _Picture:
    """Lay the view out; failing that, in a hurry; and if even that takes too long, with fewer nodes."""
    try:
        return _draw(Drawing(view))
    except NoGraphviz:
        raise
    except LayoutError:
        hurried = Drawing(view, hurried=True)
    try:
        return _draw(hurried, share=0.5)
    except LayoutTimeout:
        usual = views(view.run, backward=view.backward)
    smaller = list(usual)[-1] if fit else next(usual)
    remark = "the larger view took too long to lay out, so this one is folded"
    return _draw(Drawing(smaller, hurried=True, remark=remark), share=0.5)


def _draw(drawing: Drawing, share: float = 1) -> _Picture:
    svg = lay_out(to_dot(drawing, tooltips=False), "svg", share * _timeout(drawing)).decode(errors="replace")
    if not (box := _VIEW_BOX.search(svg)):
        raise LayoutError("Graphviz wrote an SVG without a size")
    return _Picture(drawing, svg, (max(float(box[1]), 1), max(float(box[2]), 1)), of_the_job(drawing.view.run))
