"""What stands beside the graph, as plain shapes that each format draws. Places are pixels from the left and the top."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from fxdebug.render.picture import style

Point = tuple[float, float]
Anchor = Literal["start", "middle", "end"]

# Helvetica's widths as shares of its size, rounded up. Arial and Liberation Sans have the same.
_WIDTHS = {
    character: width
    for characters, width in {
        "ijl'|": 0.23,
        " ft!,./:;I[]\\": 0.28,
        'r()-`{}"': 0.35,
        "cksvxyzJ*^": 0.5,
        "abdeghnopquL0123456789#$?_": 0.56,
        "FTZ+<=>~×·±−–": 0.61,
        "ABEKPSVXY&": 0.67,
        "wCDGHNOQRU": 0.78,
        "mM": 0.84,
    }.items()
    for character in characters
}
_OTHER_LETTER, _MONO, _BOLDER = 0.7, 0.605, 1.09
_WORD = re.compile(r"[^ ]+ *| +")
_TOKEN = re.compile(r"[^ ,(]*[,(] *|[^ ]+ *| +")  # code may also break after a comma or a bracket


@dataclass(frozen=True, slots=True)
class Span:
    """Visible text in one style."""

    text: str
    size: float
    colour: str = style.INK
    bold: bool = False
    mono: bool = False

    def saying(self, text: str) -> "Span":
        return replace(self, text=text)

    @property
    def width(self) -> float:
        """About how wide it is drawn. No font is asked, so that the same failure gives the same bytes."""
        return self.size * sum(map(self._share, self.text))

    def _share(self, character: str) -> float:
        if unicodedata.east_asian_width(character) in "WF":
            return 1.1
        if self.mono:
            return _MONO
        share = _WIDTHS.get(character, _OTHER_LETTER if character.islower() else 1)
        return share * _BOLDER if self.bold else share


@dataclass(frozen=True, slots=True)
class Text:
    """One line. `y` is its baseline."""

    x: float
    y: float
    spans: tuple[Span, ...]
    anchor: Anchor = "start"


@dataclass(frozen=True, slots=True)
class Stroke:
    """A line through the points. If it has a fill, it is closed."""

    points: tuple[Point, ...]
    colour: str
    width: float = 1
    dashed: bool = False
    fill: str = ""


@dataclass(frozen=True, slots=True)
class Part:
    """Shapes that belong together. The name is their class in the SVG."""

    name: str
    shapes: "tuple[Shape, ...]"


Shape = Text | Stroke | Part


def corners(x: float, y: float, width: float, height: float) -> tuple[Point, ...]:
    return (x, y), (x + width, y), (x + width, y + height), (x, y + height)


def flow(spans: Iterable[Span], width: float) -> list[tuple[Span, ...]]:
    """The spans in lines that are no wider than `width`."""
    lines: list[list[Span]] = []
    used = width
    for piece in _pieces(spans, width):
        if not lines or used + piece.saying(piece.text.rstrip()).width > width:
            lines.append([])
            used = 0
        lines[-1].append(piece)
        used += piece.width
    return [tuple(_joined(line)) for line in lines]


def _pieces(spans: Iterable[Span], width: float) -> Iterator[Span]:
    """The words. One that fills more than a line comes letter by letter."""
    for span in spans:
        for text in (_TOKEN if span.mono else _WORD).findall(span.text):
            word = span.saying(text)
            yield from [word] if word.width <= width else map(span.saying, text)


def _joined(pieces: list[Span]) -> Iterator[Span]:
    pieces[-1] = pieces[-1].saying(pieces[-1].text.rstrip())
    for blank, row in groupby(pieces, lambda piece: piece.saying("")):
        yield blank.saying("".join(piece.text for piece in row))
