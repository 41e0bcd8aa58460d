"""Write a drawing as DOT text or as a pydot graph."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import graphviz

from fxdebug.render.picture import header, labels, style
from fxdebug.render.picture.drawing import ARROW_DEFAULTS, BOX_DEFAULTS, Attributes, Drawing, Outline
from fxdebug.render.picture.labels import Markup
from fxdebug.render.picture.shapes import Span
from fxdebug.render.view.tree import View
from fxdebug.text import dot_tooltip

if TYPE_CHECKING:
    import pydot

_HEADER_WIDTH = 800


def to_dot(drawing: Drawing) -> str:
    """The DOT source, with the header as the graph's label."""
    return _source(drawing, {"label": _header(drawing)}, tooltips=True)


def to_bare_dot(drawing: Drawing) -> str:
    """The graph alone, to be laid out and set beside the header."""
    return _source(drawing, {}, tooltips=False)


def _source(drawing: Drawing, label: Attributes, *, tooltips: bool) -> str:
    def written(attributes: Attributes) -> Attributes:
        return {k: f"<{v}>" if isinstance(v, Markup) else graphviz.nohtml(v) for k, v in attributes.items()}

    def fill(graph: graphviz.Digraph, outline: Outline) -> graphviz.Digraph:
        for name, attributes in outline.boxes.items():
            graph.node(name, **written(_identified(drawing, name, attributes, tooltips)))
        for inner in outline.outlines:
            settings = written(_identified(drawing, inner.id, inner.attributes, tooltips))
            graph.subgraph(fill(graphviz.Digraph(inner.id, graph_attr=settings), inner))
        return graph

    top = graphviz.Digraph(drawing.graph.id, node_attr=BOX_DEFAULTS, edge_attr=ARROW_DEFAULTS)
    top.graph_attr.update(written(drawing.graph.attributes | label))
    fill(top, drawing.graph)
    for source, target, attributes in drawing.arrows:
        top.edge(source, target, **written(attributes))
    return top.source


def to_pydot(view: View) -> "pydot.Dot":
    """The same graph as pydot objects. Parsing the DOT instead would take pydot many seconds."""
    import pydot

    drawing = Drawing(view)

    def written(attributes: Attributes) -> dict[str, Any]:
        return {k: f"<{v}>" if isinstance(v, Markup) else _quoted(v) for k, v in attributes.items()}

    def fill(graph: pydot.Graph, outline: Outline) -> None:
        for name, attributes in outline.boxes.items():
            graph.add_node(pydot.Node(name, **written(_identified(drawing, name, BOX_DEFAULTS | attributes))))
        for inner in outline.outlines:
            settings = written(_identified(drawing, inner.id, inner.attributes))
            cluster = pydot.Subgraph(inner.id, **settings)
            fill(cluster, inner)
            graph.add_subgraph(cluster)

    attributes = drawing.graph.attributes | {"label": _header(drawing)}
    top = pydot.Dot(drawing.graph.id, graph_type="digraph", **written(attributes))
    fill(top, drawing.graph)
    for source, target, attributes in drawing.arrows:
        top.add_edge(pydot.Edge(source, target, **written(ARROW_DEFAULTS | attributes)))
    return top


def markup_of(spans: Iterable[Span]) -> str:
    return "".join(labels.font(span.text, span.colour, span.size, bold=span.bold, mono=span.mono) for span in spans)


def _header(drawing: Drawing) -> Markup:
    paragraphs = [*header.lead(drawing.view, _HEADER_WIDTH), *header.details(drawing, _HEADER_WIDTH)]
    rows = []
    for paragraph in [*paragraphs, header.node_counts(drawing, _HEADER_WIDTH)]:
        word = markup_of([paragraph.word] if paragraph.word else [])
        first, *others = map(markup_of, paragraph.lines)
        rows += [labels.line(word, first, align="LEFT"), *(labels.line(line, align="LEFT") for line in others)]
    rows += [labels.cell(_legend(drawing), 'ALIGN="LEFT"'), labels.cell("", 'HEIGHT="4"')]
    return Markup(labels.table(rows, 'BORDER="0" CELLSPACING="0" CELLPADDING="1"'))


def _legend(drawing: Drawing) -> str:
    entries = header.legend(drawing)
    widths = [7 * len(text) + 18 for text, _ in entries]
    cells = ""
    for (text, look), width in zip(entries, widths, strict=True):
        settings = f'WIDTH="{width}" BGCOLOR="{look.fill}" BORDER="{min(int(look.width), 2)}" COLOR="{look.border}"'
        if look.dashed:
            settings += ' STYLE="DASHED"'
        cells += labels.cell(labels.font(text, look.ink, style.SMALL_SIZE, bold=look is style.PATH), settings)
    # Without a size of its own, Graphviz would stretch the legend across the whole header.
    fixed = f'FIXEDSIZE="TRUE" WIDTH="{sum(widths) + 16 * len(widths) + 16}" HEIGHT="34" ALIGN="LEFT"'
    return labels.table([cells], f'BORDER="0" CELLSPACING="4" CELLPADDING="1" {fixed}')


def _identified(drawing: Drawing, name: str, attributes: Attributes, tooltips: bool = True) -> Attributes:
    identified = attributes | {"id": name}
    if tooltips:
        identified["tooltip"] = dot_tooltip(drawing.tooltips[name])
    return identified


def _quoted(value: str) -> str:
    """The value in quotes. Left to itself, pydot takes one that looks like markup or is in quotes as it is."""
    return '"' + value.replace('"', "&quot;") + '"'
