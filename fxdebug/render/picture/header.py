"""Write the picture's header: what failed, where, the error, the hints and the legend."""

from collections.abc import Collection

from fxdebug.render import wording
from fxdebug.render.picture import style
from fxdebug.render.picture.labels import Markup, cell, font, line, table
from fxdebug.render.view.mistakes import is_a_mistake, shown_lints, tally
from fxdebug.render.view.tree import Leaf, View, Visible
from fxdebug.schema.data import Failure, Frame
from fxdebug.schema.wording import is_a_comparison
from fxdebug.text import wrap

_WIDTH, _HEADLINE_WIDTH = 124, 82  # characters


def header(view: View, visible: Visible, looks: Collection[str], remark: str = "") -> Markup:
    """The header. It holds nothing that differs between two runs of the same failure."""
    run, failure = view.run, view.run.failure
    headline = wrap(wording.headline(run), _HEADLINE_WIDTH, 4)
    *title, last = (font(text, style.RED if failure else style.INK, 21, bold=True) for text in headline)
    rows = [line(text, align="LEFT") for text in title]
    rows.append(line(last, font(wording.rank_of(run), style.MUTED), align="LEFT"))
    if failure:
        rows += _failure_rows(view, failure)
    for note in wording.notes(run)[:3]:
        rows += _paragraph("note", note, style.MUTED, 2)
    lints, listed = shown_lints(run), 1 if failure else 3
    for lint in lints[:listed]:
        rows += _paragraph("warning", lint.message, style.AMBER, 2)
    if len(lints) > listed:
        more = wording.plural(len(lints) - listed, "more warning")
        rows.append(line(font(f"… and {more}", style.AMBER, style.SMALL_SIZE), align="LEFT"))
    rows += _paragraph("note", remark, style.MUTED, 1)
    rows.append(line(font(_node_counts(view, visible), style.MUTED, style.SMALL_SIZE), align="LEFT"))
    rows += [cell(_legend(view, visible, looks), 'ALIGN="LEFT"'), cell("", 'HEIGHT="4"')]
    return Markup(table(rows, 'BORDER="0" CELLSPACING="0" CELLPADDING="1"'))


def _failure_rows(view: View, failure: Failure) -> list[str]:
    stack = (*(view.failed.node.stack if view.failed else ()), *failure.frames)
    rows = [_source(frame) for frame in wording.lines_to_show(view.run, stack)]
    rows += [_source(frame, "reference ") for frame in wording.reference_line(view.run)]
    if wording.is_an_error(failure):
        rows += [line(font(text, bold=True), align="LEFT") for text in wrap(wording.error_line(failure), _WIDTH - 8, 3)]
    for word, text in wording.advice(view.run)[:10]:
        rows += _paragraph(word, text, style.GREEN if word in ("try", "hint") else style.INK, 3)
    return rows + _paragraph("weights", tally(view.run), style.MUTED, 1)


def _source(frame: Frame, lead: str = "") -> str:
    where = lead + wording.short_place(frame)
    before, inside, after = wording.code_parts(frame, 92 - len(where))
    code = font(before, mono=True) + font(inside, style.RED, bold=True, mono=True) + font(after, mono=True)
    return line(font(where, style.MUTED), code, align="LEFT")


def _paragraph(word: str, text: str, colour: str, limit: int) -> list[str]:
    parts = [font(part, colour) for part in wrap(text, _WIDTH, limit)]
    if not parts:
        return []
    first = line(font(f"{word}:", colour, bold=True), parts[0], align="LEFT")
    return [first, *(line(part, align="LEFT") for part in parts[1:])]


def _legend(view: View, visible: Visible, looks: Collection[str]) -> str:
    texts = {"failed": "× failed"}  # where they aren't the look's own
    if is_a_mistake(view.run):
        texts["failed"] = "× cause"
    if view.backward:
        texts["skipped"] = "no gradient"
    if is_a_comparison(view.run):
        texts["large"] = "▲ differs"
    entries = [(texts.get(name, look.legend), look) for name, look in style.LOOKS.items() if name in looks]
    if any(edge.on_path for edge in visible.edges):
        entries.append((style.PATH.legend, style.PATH))
    widths = [7 * len(text) + 18 for text, _ in entries]
    cells = ""
    for (text, look), width in zip(entries, widths, strict=True):
        settings = f'WIDTH="{width}" BGCOLOR="{look.fill}" BORDER="{min(int(look.width), 2)}" COLOR="{look.border}"'
        if look.dashed:
            settings += ' STYLE="DASHED"'
        cells += cell(font(text, look.ink, style.SMALL_SIZE, bold=look is style.PATH), settings)
    # Without a size of its own, Graphviz would stretch the legend across the whole header.
    fixed = f'FIXEDSIZE="TRUE" WIDTH="{sum(widths) + 16 * len(widths) + 16}" HEIGHT="34" ALIGN="LEFT"'
    return table([cells], f'BORDER="0" CELLSPACING="4" CELLPADDING="1" {fixed}')


def _node_counts(view: View, visible: Visible) -> str:
    """`40 nodes: 9 drawn, 31 folded`. It accounts for every node, so that none is dropped silently."""
    total = len(view.run.nodes)
    drawn = sum(isinstance(box, Leaf) for box in visible.boxes)
    folded = min(sum(box.count for box in visible.boxes if not isinstance(box, Leaf)), total - drawn)
    counts = {"drawn": drawn, "folded": folded, "as parameters or plumbing": total - drawn - folded}
    parts = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    text = wording.plural(total, "node")
    if drawn < total:
        text += f": {parts}"
    if view.backward:
        flowed = any(node.gradients for node in view.run.nodes)
        text += "; arrows follow the gradient" if flowed else "; this run had no backward pass"
    return text
