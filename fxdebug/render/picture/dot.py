"""Write a drawing as DOT text or as a pydot graph."""

from typing import TYPE_CHECKING, Any

import graphviz

from fxdebug.render.picture.drawing import ARROW_DEFAULTS, BOX_DEFAULTS, Attributes, Drawing, Outline
from fxdebug.render.picture.labels import Markup
from fxdebug.render.view.tree import View
from fxdebug.text import dot_tooltip

if TYPE_CHECKING:
    import pydot


def to_dot(drawing: Drawing, *, tooltips: bool = True) -> str:
    """The DOT source."""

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
    top.graph_attr.update(written(drawing.graph.attributes))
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

    top = pydot.Dot(drawing.graph.id, graph_type="digraph", **written(drawing.graph.attributes))
    fill(top, drawing.graph)
    for source, target, attributes in drawing.arrows:
        top.add_edge(pydot.Edge(source, target, **written(ARROW_DEFAULTS | attributes)))
    return top


def _identified(drawing: Drawing, name: str, attributes: Attributes, tooltips: bool = True) -> Attributes:
    identified = attributes | {"id": name}
    if tooltips:
        identified["tooltip"] = dot_tooltip(drawing.tooltips[name])
    return identified


def _quoted(value: str) -> str:
    """The value in quotes. Left to itself, pydot takes one that looks like markup or is in quotes as it is."""
    return '"' + value.replace('"', "&quot;") + '"'
