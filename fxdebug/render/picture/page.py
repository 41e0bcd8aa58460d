"""Arrange the page: a column with the header and the chart, and the graph beside it."""

from collections.abc import Iterable
from dataclasses import dataclass

from fxdebug.render.picture import header, history, style
from fxdebug.render.picture.drawing import Drawing
from fxdebug.render.picture.header import Paragraph
from fxdebug.render.picture.shapes import Part, Point, Shape, Span, Stroke, Text, corners
from fxdebug.render.view.chart import of_the_job
from fxdebug.schema.data import Run

# Windows of 1280 by 720 and of 1440 by 900, less a scroll bar. The page is never scaled, so the browser's zoom works.
SMALL_SCREEN, SCREEN = (1264, 704), (1424, 884)

_EDGE, _GUTTER = 20, 16
_NARROWEST, _NARROWEST_WITH_A_CHART, _WIDEST = 410, 500, 720  # the column
_LEADING, _GAP, _BAND = 1.3, 7, 8
_CHIP = 20  # an entry of the legend is this high


@dataclass(frozen=True, slots=True)
class Page:
    """All but the graph, and the place that is left for it."""

    width: float
    height: float
    shapes: tuple[Shape, ...]
    graph_left: float


def graph_left(run: Run, graph_width: float) -> float:
    """Where the graph begins. It is in the middle of what the column leaves."""
    left = _EDGE + _column_width(run, graph_width) + _GUTTER
    return left + max(SMALL_SCREEN[0] - left - graph_width, 0) // 2


def _column_width(run: Run, graph_width: float) -> float:
    if run.failure is None:
        return _NARROWEST
    least = _NARROWEST_WITH_A_CHART if of_the_job(run) else _NARROWEST
    return min(max(SMALL_SCREEN[0] - _EDGE - _GUTTER - graph_width, least), _WIDEST)


def page_of(drawing: Drawing, graph_size: Point) -> Page:
    """The chart gets the room that is left on a small screen. If that is too little, the details come after it."""
    run = drawing.view.run
    column, chart = _Column(_column_width(run, graph_size[0])), of_the_job(run)
    text_width = column.width - 2 * _BAND
    column.write(header.lead(drawing.view, text_width, error_lines=2 if chart else 6))
    details = header.details(drawing, text_width)
    if chart:
        if column.y + sum(map(_height, details)) + history.height_of(chart) <= SMALL_SCREEN[1]:
            column.write(details)
            details = []
        room = SMALL_SCREEN[1] - column.y - sum(map(_height, details))
        column.shapes.append(history.draw(chart, _EDGE + _BAND, column.y, text_width, room))
        column.y += history.height_of(chart, room) + _GAP
    column.write(details)
    column.add_legend(header.legend(drawing))
    column.write([header.node_counts(drawing, text_width)])
    left = graph_left(run, graph_size[0])
    width, height = max(SMALL_SCREEN[0], left + graph_size[0]), max(column.y + _GAP, graph_size[1])
    return Page(round(width), round(height), (Part("header", tuple(column.shapes)),), left)


def _line_height(paragraph: Paragraph) -> int:
    return round(paragraph.lines[0][0].size * _LEADING)


def _height(paragraph: Paragraph) -> float:
    return len(paragraph.lines) * _line_height(paragraph) + _GAP + (2 * _BAND if paragraph.band else 0)


class _Column:
    """Shapes that are added from the top down."""

    def __init__(self, width: float) -> None:
        self.width, self.y = width, 14.0
        self.shapes: list[Shape] = []

    def write(self, paragraphs: Iterable[Paragraph]) -> None:
        for paragraph in paragraphs:
            shapes: list[Shape] = []
            left, baseline = _EDGE + _BAND, self.y + paragraph.lines[0][0].size
            if paragraph.band:
                band = corners(_EDGE, self.y, self.width, _height(paragraph) - _GAP)
                shapes.append(Stroke(band, paragraph.band, fill=paragraph.band))
                baseline += _BAND
            if paragraph.word and paragraph.word.text:
                shapes.append(Text(left, baseline, (paragraph.word,)))
            for index, line in enumerate(paragraph.lines):
                shapes.append(Text(left + paragraph.margin, baseline + index * _line_height(paragraph), line))
            self.shapes.append(Part(paragraph.name, tuple(shapes)))
            self.y += _height(paragraph)

    def add_legend(self, entries: list[tuple[str, style.Look]]) -> None:
        shapes: list[Shape] = []
        x, self.y = float(_EDGE + _BAND), self.y + _GAP
        for text, look in entries:
            span = Span(text, style.SMALL_SIZE, look.ink, bold=look is style.PATH)
            width = round(span.width) + 16
            if x + width > _EDGE + self.width:
                x, self.y = _EDGE + _BAND, self.y + _CHIP + _GAP
            outline = corners(x, self.y, width, _CHIP)
            shapes.append(Stroke(outline, look.border, min(look.width, 2), look.dashed, look.fill))
            shapes.append(Text(x + width / 2, self.y + 14, (span,), "middle"))
            x += width + _GAP
        self.shapes.append(Part("legend", tuple(shapes)))
        self.y += _CHIP + _GAP
