"""Draw the history's chart as SVG, to stand beside the graph."""

from collections.abc import Iterator

from fxdebug.render.picture import style
from fxdebug.render.view.chart import SIZE, Chart, Plot, Tick
from fxdebug.text import xml

WIDTH = 470

_LEFT, _RIGHT, _TOP = 84, WIDTH - 24, 66  # of the plots
_PLOT, _GAP = 132, 50  # heights
_TEXT = 15
_CURVE = f'fill="none" stroke="{style.BLUE}" stroke-width="2.2" stroke-linecap="round" stroke-linejoin="round"'


def height_of(chart: Chart) -> int:
    return _TOP + len(chart.plots) * (_PLOT + _GAP) + 24


def draw(chart: Chart, left: float) -> str:
    """A group with the class `history`."""
    tops = [_TOP + 26 + index * (_PLOT + _GAP) for index in range(len(chart.plots))]
    bottom = tops[-1] + _PLOT
    parts = [part for plot, top in zip(chart.plots, tops, strict=True) for part in _plot(plot, top)]
    for mark, name, colour, y in ((chart.end, "end", style.RED, 30), (chart.onset, "onset", style.AMBER, 52)):
        if mark is not None:
            parts += [f'<g class="{name}">', *_mark(mark, colour, y, tops, is_dashed=name == "onset"), "</g>"]
    parts += [_text(_x(at), bottom + 20, label, "middle") for at, label in chart.ticks]
    parts.append(_text((_LEFT + _RIGHT) / 2, bottom + 40, chart.axis, "middle"))
    settings = f'transform="translate({left:.2f} 0)" font-family="{style.FAMILIES[style.SANS]}" font-size="{_TEXT}"'
    return "\n".join([f'<g class="history" {settings}>', *parts, "</g>\n"])


def _plot(plot: Plot, top: int) -> Iterator[str]:
    def y(place: int) -> float:
        return top + 8 + (_PLOT - 16) * place / SIZE

    yield f'<rect x="{_LEFT}" y="{top}" width="{_RIGHT - _LEFT}" height="{_PLOT}" fill="#f6f8fb" stroke="#ccd4df"/>'
    yield _text(12, top - 8, plot.title, colour=style.INK, bold=True)
    yield _text(_RIGHT, top - 8, plot.caption, "end", style.INK)
    for place, label in plot.ticks:
        yield f'<path d="M{_LEFT} {y(place):.1f}H{_RIGHT}" stroke="#dde2ea"/>'
        yield _text(_LEFT - 7, y(place) + 5, label, "end")
    for line in plot.lines:
        points = " ".join(f"{_x(across):.1f},{y(down):.1f}" for across, down in (line[0], *line))
        yield f'<polyline points="{points}" {_CURVE}/>'
    for across in plot.gaps:
        yield _text(_x(across), top + 15, "×", "middle", style.VIOLET, bold=True)


def _mark(mark: Tick, colour: str, y: int, tops: list[int], *, is_dashed: bool) -> Iterator[str]:
    place, label = mark
    x = _x(place)
    dashes = ' stroke-dasharray="5 4"' if is_dashed else ""
    path = f"M{x:.1f} {y - 14}V{_TOP}" + "".join(f"M{x:.1f} {top}v{_PLOT}" for top in tops)
    yield f'<path d="{path}" stroke="{colour}" stroke-width="1.8"{dashes}/>'
    if x > 170:
        yield _text(x - 7, y, label, "end", colour, bold=True)
    else:
        yield _text(x + 7, y, label, "start", colour, bold=True)


def _x(place: int) -> float:
    return _LEFT + 8 + (_RIGHT - _LEFT - 16) * place / SIZE


def _text(
    x: float, y: float, text: str, anchor: str = "start", colour: str = style.MUTED, *, bold: bool = False
) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}"{weight}>{xml(text)}</text>'
