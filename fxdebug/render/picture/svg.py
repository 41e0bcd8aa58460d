"""Write the picture as SVG."""

from collections.abc import Iterator
from typing import Any

from fxdebug.render.picture import style
from fxdebug.render.picture.fitting import first_that_fits
from fxdebug.render.picture.page import page_of
from fxdebug.render.picture.shapes import Part, Shape, Span, Stroke
from fxdebug.render.picture.svg_cleanup import finish
from fxdebug.render.view.build import views
from fxdebug.render.view.tree import View
from fxdebug.schema.data import Run
from fxdebug.text import xml


def to_svg(run: Run, **view_options: Any) -> str:
    """The picture. It takes the options of `views`."""
    return svg_of(views(run, **view_options))


def svg_of(choices: Iterator[View]) -> str:
    """The picture of the first of these ever smaller views that fits the screen."""
    layout = first_that_fits(choices)
    page = page_of(layout.drawing, layout.size)
    return "\n".join(
        [
            '<?xml version="1.0" encoding="UTF-8"?>',
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{page.width}" height="{page.height}" '
            f'viewBox="0 0 {page.width} {page.height}" font-family="{style.FAMILIES[style.SANS]}" '
            f'style="background:{style.WHITE};margin:0 auto">',
            f'<rect width="{page.width}" height="{page.height}" fill="{style.WHITE}"/>',
            *map(_written, page.shapes),
            f'<g transform="translate({page.graph_left:g} 0)">{finish(layout.svg, layout.drawing.tooltips)}</g>',
            "</svg>\n",
        ]
    )


def _written(shape: Shape) -> str:
    if isinstance(shape, Part):
        return "\n".join([f'<g class="{shape.name}">', *map(_written, shape.shapes), "</g>"])
    if isinstance(shape, Stroke):
        return _stroke(shape)
    first, *others = shape.spans
    rest = "".join(f"<tspan {_font(span)}>{xml(span.text)}</tspan>" for span in others)
    place = f'x="{shape.x:.1f}" y="{shape.y:.1f}" text-anchor="{shape.anchor}"'
    return f'<text {place} {_font(first)} xml:space="preserve">{xml(first.text)}{rest}</text>'


def _stroke(stroke: Stroke) -> str:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in stroke.points)
    pen = f'stroke="{stroke.colour}" stroke-width="{stroke.width:g}" stroke-linejoin="round"'
    pen += ' stroke-dasharray="5 3"' if stroke.dashed else ' stroke-linecap="round"'
    if stroke.fill:
        return f'<polygon points="{points}" fill="{stroke.fill}" {pen}/>'
    return f'<polyline points="{points}" fill="none" {pen}/>'


def _font(span: Span) -> str:
    font = f'font-size="{span.size:g}" font-weight="{"bold" if span.bold else "normal"}" fill="{span.colour}"'
    return f'{font} font-family="{style.FAMILIES[style.MONO]}"' if span.mono else font
