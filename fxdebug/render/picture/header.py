"""Word the picture's header: what failed, where, the cause, what to try, and the legend."""

from collections.abc import Iterator
from dataclasses import dataclass

from fxdebug.render import wording
from fxdebug.render.picture import style
from fxdebug.render.picture.drawing import Drawing
from fxdebug.render.picture.shapes import Span, flow
from fxdebug.render.view.mistakes import is_a_mistake, shown_lints, tally
from fxdebug.render.view.tree import Leaf, View
from fxdebug.schema.data import Failure, Frame, Run
from fxdebug.schema.wording import is_a_comparison
from fxdebug.text import clip, lines_of

_HEADLINE_SIZE, _VERDICT_SIZE, _SIZE, _CODE_SIZE = 21, 16, 14, 13
_VERDICT_LOOKS = {"cause": (style.RED, "#fdeeec"), "try": (style.GREEN, "#e6f5ea")}  # the word's colour and the band's
_VERDICT_LINES = 12  # more than any cause needs, unless it quotes a very long name
_MAX_ROWS, _MAX_NOTES = 10, 3
_MARGIN, _WIDEST_MARGIN = 62, 110
_WORD = 22  # characters in the margin
_NARROWEST_LETTER = 0.2  # of its size


@dataclass(frozen=True, slots=True)
class Paragraph:
    """Lines of text, perhaps with a word in their margin and a band of colour behind them."""

    name: str  # its class in the SVG
    lines: list[tuple[Span, ...]]
    word: Span | None = None
    margin: float = 0
    band: str = ""


def lead(view: View, width: float, *, error_lines: int = 4) -> list[Paragraph]:
    """What must be on the first screen. It holds nothing that differs between two runs of the same failure."""
    run, failure = view.run, view.run.failure
    headline = Span(wording.headline(run), _HEADLINE_SIZE, style.RED if failure else style.INK, bold=True)
    moment = wording.moment(run) if run.training_step else wording.rank_of(run)
    paragraphs = [
        Paragraph("headline", _cut(headline, width, 5)),
        Paragraph("moment", _cut(Span(moment, _SIZE, style.MUTED), width, 1)),
    ]
    if failure:
        paragraphs += _failure(view, failure, width, error_lines)
    return [paragraph for paragraph in paragraphs if paragraph.lines]


def _failure(view: View, failure: Failure, width: float, error_lines: int) -> Iterator[Paragraph]:
    stack = (*(view.failed.node.stack if view.failed else ()), *failure.frames)
    yield from (_source(frame, width) for frame in wording.lines_to_show(view.run, stack))
    yield from (_source(frame, width, "reference ") for frame in wording.reference_line(view.run))
    if wording.is_an_error(failure):
        yield Paragraph("error", _cut(Span(wording.error_line(failure), _SIZE, bold=True), width, error_lines))
    for word, text in wording.advice(view.run):
        if word in _VERDICT_LOOKS:
            colour, band = _VERDICT_LOOKS[word]
            lines = _cut(Span(text, _VERDICT_SIZE), width - _MARGIN, _VERDICT_LINES)
            yield Paragraph(word, lines, Span(word, _VERDICT_SIZE, colour, bold=True), _MARGIN, band)


def _source(frame: Frame, width: float, lead: str = "") -> Paragraph:
    """The place and its code, on one line if that has room for both."""
    place = Span(f"{lead}{wording.short_place(frame)}   ", _CODE_SIZE, style.MUTED)
    before, inside, after = wording.code_parts(frame, 110)
    plain = Span("", _CODE_SIZE, mono=True)
    code = [plain.saying(before), Span(inside, _CODE_SIZE, style.RED, bold=True, mono=True), plain.saying(after)]
    together = flow([place, *code], width)
    return Paragraph("source", together if len(together) == 1 else flow([place], width) + flow(code, width))


def details(drawing: Drawing, width: float) -> list[Paragraph]:
    """The hints, the evidence, the notes and the warnings."""
    run = drawing.view.run
    rows = [(clip(word, _WORD), text) for word, text in [*_rows(run), ("note", drawing.remark)] if text]
    colours = {"hint": style.GREEN, "warning": style.AMBER}
    words = {word: Span(word, _SIZE, colours.get(word, style.MUTED), bold=True) for word, _ in rows}
    shared = max([_MARGIN, *(word.width + 10 for word in words.values() if word.width < _WIDEST_MARGIN)])
    paragraphs = []
    for word, text in rows:
        margin = max(shared, words[word].width + 10)
        lines = _cut(Span(text, _SIZE, style.MUTED if word == "note" else style.INK), width - margin, 4)
        paragraphs.append(Paragraph("detail", lines, words[word], margin))
    return [paragraph for paragraph in paragraphs if paragraph.lines]


def _rows(run: Run) -> list[tuple[str, str]]:
    return [
        *_first([row for row in wording.advice(run) if row[0] not in _VERDICT_LOOKS], _MAX_ROWS, "line"),
        ("weights", tally(run)),
        *_first([("note", note) for note in wording.notes(run)], _MAX_NOTES, "note"),
        *_first([("warning", lint.message) for lint in shown_lints(run)], 1 if run.failure else 3, "warning"),
    ]


def _first(rows: list[tuple[str, str]], limit: int, noun: str) -> list[tuple[str, str]]:
    """The first rows, and one that counts the others."""
    if len(rows) <= limit:
        return rows
    return [*rows[:limit], ("", f"… and {wording.plural(len(rows) - limit, f'more {noun}')}")]


def _cut(span: Span, width: float, limit: int) -> list[tuple[Span, ...]]:
    """Any text in at most `limit` lines. If some of it is left out, the last ends in an ellipsis."""
    kept = span.text[: int(limit * width / (span.size * _NARROWEST_LETTER))]
    lines = [line for text in lines_of(kept) for line in flow([span.saying(text)], width)]
    if not lines or (len(lines) <= limit and kept == span.text):
        return lines
    *whole, last = lines[:limit]
    (start,) = flow(last, width - span.saying(" …").width)[0] if last[0].text else last
    return [*whole, (span.saying(f"{start.text} …"),)]


def legend(drawing: Drawing) -> list[tuple[str, style.Look]]:
    """Each look that the drawing uses, with what it means."""
    view = drawing.view
    texts = {"failed": "× failed"}  # where they aren't the look's own
    if is_a_mistake(view.run):
        texts["failed"] = "× cause"
    if view.backward:
        texts["skipped"] = "no gradient"
    if is_a_comparison(view.run):
        texts["large"] = "▲ differs"
    entries = [(texts.get(name, look.legend), look) for name, look in style.LOOKS.items() if name in drawing.looks]
    if any(edge.on_path for edge in drawing.visible.edges):
        entries.append((style.PATH.legend, style.PATH))
    return entries


def node_counts(drawing: Drawing, width: float) -> Paragraph:
    """`40 nodes: 9 drawn, 31 folded`. It accounts for every node, so that none is dropped silently."""
    view, boxes = drawing.view, drawing.visible.boxes
    total = len(view.run.nodes)
    drawn = sum(isinstance(box, Leaf) for box in boxes)
    folded = min(sum(box.count for box in boxes if not isinstance(box, Leaf)), total - drawn)
    counts = {"drawn": drawn, "folded": folded, "as parameters or plumbing": total - drawn - folded}
    parts = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    text = wording.plural(total, "node")
    if drawn < total:
        text += f": {parts}"
    if view.backward:
        flowed = any(node.gradients for node in view.run.nodes)
        text += "; arrows follow the gradient" if flowed else "; this run had no backward pass"
    return Paragraph("counts", flow([Span(text, style.SMALL_SIZE, style.MUTED)], width))
