"""Turn a view into Graphviz's terms: boxes, outlines and arrows, with their attributes."""

from collections import Counter
from dataclasses import dataclass, field

from fxdebug.render import wording
from fxdebug.render.picture import labels, style
from fxdebug.render.picture.tooltips import Tooltips
from fxdebug.render.view.mistakes import AT_THE_CUT, is_a_mistake
from fxdebug.render.view.tree import EDIT_WORDS, Edge, Group, Item, Leaf, View, collapse, state_of, walk
from fxdebug.schema.data import Failure
from fxdebug.schema.wording import is_stored
from fxdebug.text import clip_middle

Attributes = dict[str, str]

PAD = 12  # pixels around the graph

_SMALL = 60  # boxes; in a larger picture, many long edges slow the layout
_LABELLED = 300  # boxes; in a larger picture, an edge's `label` is too likely to break the layout
_FAR = 30  # boxes between an edge's ends
_RED_STAYS = ("color", "fillcolor", "fontcolor", "fontsize", "style", "shape")

BOX_DEFAULTS = {
    "fontname": style.SANS,
    "fontsize": str(style.TEXT_SIZE),
    "shape": "box",
    "style": "rounded,filled",
    "height": "0.3",
    "margin": "0.12,0.05",
}
ARROW_DEFAULTS = {
    "fontname": style.SANS,
    "fontsize": str(style.TEXT_SIZE),
    "color": style.LINE,
    "arrowsize": "0.65",
    "labelfontsize": str(style.SMALL_SIZE),
    "labelfontcolor": style.MUTED,
    "labeldistance": "1.7",
    "labelangle": "-24",
}


@dataclass(slots=True)
class Outline:
    """A cluster, or the whole graph."""

    id: str
    attributes: Attributes
    boxes: dict[str, Attributes] = field(default_factory=dict)
    outlines: "list[Outline]" = field(default_factory=list)


class Drawing:
    """A picture before layout. `hurried` trades its looks for a quicker and safer layout."""

    def __init__(self, view: View, *, hurried: bool = False, remark: str = "") -> None:
        self.view, self.remark = view, remark
        self.arrows: list[tuple[str, str, Attributes]] = []
        self.tooltips: dict[str, str] = {}  # by the id of a box or an outline
        self.looks: set[str] = set()  # those that the legend must explain
        self.visible = collapse(view)
        self.size = len(self.visible.boxes)
        self._roomy = self.size <= _LABELLED and not hurried
        self._nodes = {node.name: node for node in view.run.nodes}
        self._describe = Tooltips(view.run, self._nodes).of
        self._homes: dict[str, Outline] = {}
        self.graph = Outline("fxdebug", _graph_attributes(hurried))
        self._fill(self.graph, view.root, 0)
        self._connect(self.visible.boxes, self.visible.edges)

    def _fill(self, outline: Outline, group: Group, level: int, path: str = "") -> None:
        """Put the group's children in the outline, which is that of the module at `path`."""
        for item in group.children:
            if isinstance(item, Leaf) or not item.open:
                outline.boxes[item.id] = self._box(item, path)
                self.tooltips[item.id], self._homes[item.id] = self._describe(item), outline
            elif self._is_outlined(item):
                inner = Outline(f"cluster_{item.id}", self._outline(item, level))
                self.tooltips[inner.id] = self._describe(item)
                outline.outlines.append(inner)
                self._fill(inner, item, level + 1, item.module.path if item.module else "")
            else:
                self._fill(outline, item, level, path)

    def _is_outlined(self, group: Group) -> bool:
        if group.kind == "part":
            return True
        return group.module is not None and (self.view.outlined or self.view.failed in group.children)

    def _outline(self, group: Group, level: int) -> Attributes:
        fills = ("#fff8f7", "#fffdfc") if group.failed else ("#f6f8fb", "#fcfdfe")
        return {
            "class": group.kind,
            "label": labels.outline_label(group, whole_path=not self.view.outlined),
            "style": "rounded,filled,dashed" if group.kind == "part" else "rounded,filled",
            "fillcolor": fills[level % 2],
            "color": "#e3bcb8" if group.failed else "#ccd4df",
            "fontsize": str(style.SMALL_SIZE),
            "margin": "7",
        } | _for_outline(style.user_attributes(group.module.attributes if group.module else {}))

    def _box(self, item: Item, path: str) -> Attributes:
        classes = self._classes(item)
        self.looks.add(classes[0])
        self.looks.update({"large", *EDIT_WORDS} & set(classes))  # their marks show under any look
        look = style.LOOKS[classes[0]]
        about = item.node if isinstance(item, Leaf) else item.module
        own = style.user_attributes(about.attributes if about else {})
        attributes = {"class": " ".join(classes), "fillcolor": look.fill, "color": look.border}
        attributes |= {"fontcolor": look.ink, "penwidth": f"{look.width:g}"}
        if isinstance(item, Group):
            self.looks.add("folded")
            attributes |= {"style": "filled,dashed" if item.unreached else "filled"}
            attributes |= {"shape": "box3d", "margin": "0.14,0.07"}
            return attributes | {"label": self._label(item, look, path)} | own
        attributes["style"] = "rounded,filled,dashed" if look.dashed else "rounded,filled"
        if item.role == "failed" and (failure := self.view.run.failure):
            attributes["label"] = labels.red_label(item, failure, self._nodes, self._verdict(failure))
            attributes |= {"margin": "0.2,0.08"}
            return attributes | {key: value for key, value in own.items() if key not in _RED_STAYS}
        return attributes | {"label": self._label(item, look, path)} | own

    def _label(self, item: Item, look: style.Look, path: str) -> labels.Markup:
        with_module = isinstance(item, Leaf) and _needs_module(item, path)
        if is_a_mistake(self.view.run):
            return labels.brief_label(item, look, with_module=with_module)
        if isinstance(item, Group):
            return labels.fold_label(item, look)
        return labels.leaf_label(item, look, with_module=with_module)

    def _verdict(self, failure: Failure) -> str:
        """What the red node says went wrong."""
        if self.view.has_a_cut:
            return AT_THE_CUT
        if failure.bad_values and (values := wording.bad_values(failure.bad_values, failure.phase, spots=1)):
            return values
        is_said_above = failure.kind in ("hang", "killed")
        return "" if is_said_above else wording.error_line(failure)

    def _classes(self, item: Item) -> list[str]:
        """Every class that applies. The first decides the look."""
        role = item.role if isinstance(item, Leaf) else ""
        is_far = any(size and size.is_far for size in (item.magnitude, item.gradient_magnitude))
        state = state_of(item)
        edit = item.edit.kind if isinstance(item, Leaf) and item.edit else ""
        applies = {
            role: role in ("failed", "candidate", "related"),
            edit: bool(edit),
            "nonfinite": item.on_path or bool({item.flag, item.gradient_flag} & {"nan", "inf"}),
            "large": is_far or item.norms.growth > 0,
            "warning": isinstance(item, Leaf) and bool(item.lints),
            state or "": state is not None,
            "unreached": item.unreached,
            "skipped": not (_has_gradient(item) if self.view.backward else item.ran),
            "folded": isinstance(item, Group),
        }
        classes = [name for name, holds in applies.items() if holds] or ["healthy"]
        return [*classes, "path"] if item.on_path else classes

    def _connect(self, boxes: tuple[Item, ...], edges: tuple[Edge, ...]) -> None:
        places = {box.id: index for index, box in enumerate(boxes)}
        far = [edge for edge in edges if places[edge.target] - places[edge.source] > _FAR]
        fan_out = Counter(edge.source for edge in far)
        fan_in = Counter(edge.target for edge in far)
        stubbed = {(edge.source, edge.target) for edge in far if max(fan_out[edge.source], fan_in[edge.target]) > 2}
        for twins in _bundles(edges, self.view.failed):
            edge = next((twin for twin in twins if twin.on_path), twins[0])
            numbers = [str(twin.position) for twin in twins if twin.position]
            positions = ",".join(numbers) if len(numbers) <= 3 else f"{numbers[0]}…{numbers[-1]}"
            source, attributes = edge.source, self._arrow(edge, positions)
            if self.size > _SMALL and (edge.source, edge.target) in stubbed:
                if fan_out[edge.source] <= 2:  # a gather, such as `stack`: say so at the source instead
                    stub = self._stub(boxes[places[edge.target]], edge.source, "to")
                    self.arrows.append((source, stub, attributes))
                    continue
                source = self._stub(boxes[places[edge.source]], edge.target, "from")
            self.arrows.append((source, edge.target, attributes))

    def _stub(self, distant: Item, beside: str, word: str) -> str:
        """A small local stand-in for a distant box. Many long edges would take minutes to lay out."""
        stub = f"{distant.id}_{beside}"
        text = labels.font(f"{word} {clip_middle(distant.title, 30)}", style.MUTED, style.SMALL_SIZE)
        self._homes[beside].boxes[stub] = {
            "class": "stub",
            "label": labels.Markup(text),
            "style": "rounded,filled,dotted",
            "color": style.FAINT,
            "fillcolor": style.WHITE,
            "height": "0.2",
        }
        self.tooltips[stub] = self.tooltips[distant.id]
        return stub

    def _arrow(self, edge: Edge, positions: str) -> Attributes:
        view, attributes = self.view, {}
        label = labels.operand_label(edge, positions) if view.failed and edge.target == view.failed.id else None
        if label:
            attributes = {"label" if self._roomy else "xlabel": label, "penwidth": "1.6", "weight": "4"}
            attributes["color"] = style.RED if edge.dims else style.INK
            attributes |= self._steering(edge)
        elif positions and not is_a_mistake(view.run):
            attributes["headlabel"] = positions
        if edge.on_path:
            attributes |= {"class": "path", "color": style.VIOLET, "penwidth": "2.4", "weight": "4"}
        is_bad_gradient = edge.on_path and view.run.failure is not None and view.run.failure.phase == "backward"
        is_skipped = any("skipped" in self._homes[end].boxes[end]["class"] for end in (edge.source, edge.target))
        if any("unreached" in self._homes[end].boxes[end]["class"] for end in (edge.source, edge.target)):
            attributes["style"] = "dashed"
        if edge.is_removed:
            attributes |= {"style": "dashed", "color": style.FAINT}
        if view.backward and (is_skipped or self._is_never_sent(edge)):
            attributes |= {"dir": "none", "style": "dotted"}
        elif view.backward or is_bad_gradient:
            attributes["dir"] = "back"
        return attributes

    def _is_never_sent(self, edge: Edge) -> bool:
        """Whether the edge's gradient was due from an op that raised. Its operand may have one from another user."""
        failure, red = self.view.run.failure, self.view.failed
        return failure is not None and failure.kind == "exception" and red is not None and edge.target == red.id

    def _steering(self, edge: Edge) -> Attributes:
        """Keep the data's way into the red node straight, with the parameters off to its side."""
        home = self._homes[edge.target]
        stored = [name for name in home.boxes if name in self.view.leaves and is_stored(self.view.leaves[name].node)]
        if edge.source in stored:
            return {"weight": "1"}
        return {"minlen": "2"} if stored and self._homes[edge.source] is not home else {}


def _bundles(edges: tuple[Edge, ...], red: Leaf | None) -> list[list[Edge]]:
    """Edges that would look alike but for their numbers, such as attention's query, key and value."""
    bundles: dict[tuple[object, ...], list[Edge]] = {}
    for edge in edges:
        label = (edge.tensor, edge.dims) if red and edge.target == red.id else None
        bundles.setdefault((edge.source, edge.target, label), []).append(edge)
    return list(bundles.values())


def _has_gradient(item: Item) -> bool:
    nodes = (leaf.node for leaf in walk(item) if isinstance(leaf, Leaf))
    return any(node.op == "output" or any(node.gradients) for node in nodes)


def _needs_module(leaf: Leaf, path: str) -> bool:
    """Whether neither its title nor the outline around it says which module the node ran in."""
    module = leaf.node.module
    if leaf.owner:
        return leaf.node.kind != "probe" and not leaf.title.endswith(module.removeprefix(f"{path}." if path else ""))
    return module != path and not is_stored(leaf.node)


def _graph_attributes(hurried: bool) -> Attributes:
    attributes = {
        "fontname": style.SANS,
        "fontsize": str(style.TEXT_SIZE),
        "fontcolor": style.INK,
        "labelloc": "t",
        "labeljust": "l",
        "bgcolor": style.WHITE,
        "pad": f"{PAD / 72:g}",
        "ranksep": "0.25",
        "nodesep": "0.2",
    }
    if hurried:
        attributes |= {"nslimit": "1", "nslimit1": "1", "mclimit": "0.1", "splines": "line"}
    return attributes


def _for_outline(attributes: Attributes) -> Attributes:
    """The attributes that suit an outline. It has no shape or size of its own, and its fill would hide a `bgcolor`."""
    kept = {key: value for key, value in attributes.items() if key not in ("shape", "width", "height", "margin")}
    return {"fillcolor": kept["bgcolor"], **kept} if "bgcolor" in kept else kept
