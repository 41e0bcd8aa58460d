"""Have Graphviz draw the SVG's page as PNG or PDF."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fxdebug.render.picture import labels, style
from fxdebug.render.picture.dot import markup_of, to_bare_dot
from fxdebug.render.picture.drawing import PAD
from fxdebug.render.picture.fitting import first_that_fits, timeout_of
from fxdebug.render.picture.page import page_of
from fxdebug.render.picture.run_graphviz import lay_out
from fxdebug.render.picture.shapes import Part, Point, Shape, Span, Stroke, Text
from fxdebug.render.view.build import views
from fxdebug.schema.data import Run

_MAX_PIXELS = 16_000  # along one side of a PNG; cairo stops at twice that
_BOUNDS = re.compile(r'bb="0,0,([\d.]+),')
_CLOSE_ENOUGH = 0.96
_CELL = 2000  # wider than any line, so that its text starts or ends at a known place
_ALIGNMENTS = {"start": ("LEFT", _CELL / 2), "middle": ("CENTER", 0), "end": ("RIGHT", -_CELL / 2)}


def to_image(run: Run, format: str, **view_options: Any) -> bytes:
    """Graphviz first says where the graph's parts lie. The page's shapes are added to that, and it draws them all."""
    layout = first_that_fits(views(run, **view_options))
    page, timeout = page_of(layout.drawing, layout.size), timeout_of(layout.drawing)
    placed = lay_out(to_bare_dot(layout.drawing), "dot", timeout).decode(errors="replace")
    origin = (page.graph_left + PAD, layout.size[1] - PAD)
    shapes = list(_flattened(page.shapes))
    x, y = _from(origin, (page.width / 2, page.height / 2))
    dpi = min(144, 72 * _MAX_PIXELS / max(page.width, page.height)) if format == "png" else 72
    background = " ".join(_stroke(shape, origin) for shape in shapes if isinstance(shape, Stroke))
    scale = _font_scale(timeout)
    statements = [
        f"graph [layout=nop2, notranslate=true, margin=0, dpi={dpi:.3f}]",
        f'graph [viewport="{page.width},{page.height},1,{x},{y}"]',
        f'graph [_background="{background}"]',  # text in a background crashes Graphviz, so each line is a node
        *(f"text{n} [{_text(shape, origin, scale)}]" for n, shape in enumerate(shapes) if isinstance(shape, Text)),
    ]
    return lay_out("\n".join([placed[: placed.rindex("}")], *statements, "}"]), format, 2 * timeout)


def _font_scale(timeout: float) -> float:
    """By how much the page's text must shrink to keep to its column, where Graphviz has only a wider font."""
    sample = Span("the quick brown fox jumps over the lazy dog, 0123456789", 16)
    source = f"digraph {{ sample [shape=plain, fontname={style.SANS}, label=<{markup_of([sample])}>] }}"
    box = _BOUNDS.search(lay_out(source, "dot", timeout).decode(errors="replace"))
    ratio = sample.width / float(box[1]) if box else 1
    return 1 if ratio > _CLOSE_ENOUGH else ratio


def _flattened(shapes: Iterable[Shape]) -> Iterator[Text | Stroke]:
    for shape in shapes:
        yield from _flattened(shape.shapes) if isinstance(shape, Part) else [shape]


def _from(origin: Point, point: Point) -> Point:
    """A place on the page as Graphviz counts: from the graph's bottom left corner, and upwards."""
    return round(point[0] - origin[0], 1), round(origin[1] - point[1], 1)


def _stroke(stroke: Stroke, origin: Point) -> str:
    """The stroke in the xdot language."""

    def setting(letter: str, value: str) -> str:
        return f"{letter} {len(value)} -{value}"

    points = " ".join("{} {}".format(*_from(origin, point)) for point in stroke.points)
    pen = [setting("S", f"setlinewidth({stroke.width:g})"), setting("S", "dashed" if stroke.dashed else "solid")]
    outline = f"{setting('C', stroke.fill)} P" if stroke.fill else "L"
    return f"{' '.join(pen)} {setting('c', stroke.colour)} {outline} {len(stroke.points)} {points}"


def _text(text: Text, origin: Point, scale: float) -> str:
    align, to_the_middle = _ALIGNMENTS[text.anchor]
    x, y = _from(origin, (text.x + to_the_middle, text.y - text.spans[0].size / 3))
    spans = [span if span.mono else replace(span, size=int(span.size * scale)) for span in text.spans]
    label = labels.table([labels.cell(markup_of(spans), f'ALIGN="{align}" WIDTH="{_CELL}"')])
    return f'pos="{x},{y}", shape=plain, style=solid, fontname={style.SANS}, label=<{label}>'
