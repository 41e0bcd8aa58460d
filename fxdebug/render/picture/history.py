"""Draw the history's chart, in the room that the header leaves."""

from collections.abc import Callable, Iterator

from fxdebug.render.picture import style
from fxdebug.render.picture.shapes import Anchor, Part, Shape, Span, Stroke, Text, corners
from fxdebug.render.view.chart import SIZE, Chart, Plot

_TEXT = 12
_TICKS, _MARKS, _TITLE, _AXIS = 62, 20, 22, 34  # the room left of the plots, above them all, above each and below
_LOWEST, _HIGHEST = 44, 130  # a plot
_INSET = 6


def height_of(chart: Chart, room: float = 0) -> float:
    """How much of that room the chart takes. It may need more."""
    return _MARKS + len(chart.plots) * (_TITLE + _plot_height(chart, room)) + _AXIS


def _plot_height(chart: Chart, room: float) -> float:
    return min(max((room - _MARKS - _AXIS) // len(chart.plots) - _TITLE, _LOWEST), _HIGHEST)


def draw(chart: Chart, left: float, top: float, width: float, room: float) -> Part:
    """The plots above one another, with the onset and the end marked across them all."""
    start, right, height = left + _TICKS, left + width, _plot_height(chart, room)
    tops = [top + _MARKS + _TITLE + index * (_TITLE + height) for index in range(len(chart.plots))]
    bottom = tops[-1] + height

    def x(place: int) -> float:
        return start + _INSET + (right - start - 2 * _INSET) * place / SIZE

    shapes: list[Shape] = []
    for plot, y in zip(chart.plots, tops, strict=True):
        shapes += [_text(left, y - 6, plot.title, "start", style.INK, bold=True)]
        shapes += [_text(right, y - 6, plot.caption, "end", style.INK), *_plot(plot, x, y, height)]
    edge = right  # a mark's label ends before this, where that of the later mark begins
    for mark, name, colour in ((chart.end, "end", style.RED), (chart.onset, "onset", style.AMBER)):
        if mark is not None:
            at, label = x(mark[0]), Span(mark[1], _TEXT + 1, colour, bold=True)
            begin = max(min(at - label.width / 2, edge - label.width), left)
            lines = [Stroke(((at, y), (at, y + height)), colour, 1.8, dashed=name == "onset") for y in tops]
            shapes.append(Part(name, (Text(begin, top + _MARKS - 4, (label,)), *lines)))
            edge = begin - 14
    shapes += [_text(x(at), bottom + 15, label, "middle") for at, label in chart.ticks]
    shapes.append(_text((start + right) / 2, bottom + 30, chart.axis, "middle"))
    return Part("history", tuple(shapes))


def _plot(plot: Plot, x: Callable[[int], float], top: float, height: float) -> Iterator[Shape]:
    def y(place: int) -> float:
        return top + _INSET + (height - 2 * _INSET) * place / SIZE

    left, right = x(0) - _INSET, x(SIZE) + _INSET
    yield Stroke(corners(left, top, right - left, height), "#ccd4df", fill="#f6f8fb")
    labelled = top - _TEXT
    for place, label in sorted(plot.ticks):
        if y(place) - labelled > _TEXT:  # a low plot has no room for them all
            labelled = y(place)
            yield Stroke(((left, labelled), (right, labelled)), "#dde2ea")
            yield _text(left - 6, labelled + 4, label, "end")
    for line in plot.lines:
        yield Stroke(tuple((x(across), y(down)) for across, down in (line[0], *line)), style.BLUE, 2)
    for across in plot.gaps:
        yield _text(x(across), top + _TEXT, "×", "middle", style.VIOLET, bold=True)


def _text(x: float, y: float, text: str, anchor: Anchor, colour: str = style.MUTED, *, bold: bool = False) -> Text:
    return Text(x, y, (Span(text, _TEXT, colour, bold),), anchor)
