"""The view's data: a tree of groups over the shown nodes, and the edges between those nodes."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from fxdebug.render.view.magnitudes import Magnitude, Norms
from fxdebug.render.view.mistakes import BEHIND_THE_CUT, BY_URGENCY, WORDS, counts
from fxdebug.schema.data import Edit, EditKind, Flag, Lint, ModuleInfo, Node, Run, TensorInfo, WeightState
from fxdebug.text import clip

Role = Literal["failed", "candidate", "related", "operand", ""]
State = WeightState | Literal["unreached"]
GroupKind = Literal["root", "module", "repeat", "stretch", "part"]

EDIT_WORDS: dict[EditKind, str] = {"added": "+ added", "removed": "− removed", "changed": "± changed"}

_NO_NORMS = Norms()
_FLAGS: tuple[Flag, ...] = ("nan", "inf", "-inf")


@dataclass(slots=True, eq=False)
class Leaf:
    """A node that has a box of its own once the groups around it are open."""

    id: str  # made up ("n12"), so it is safe in DOT and HTML
    node: Node
    start: int  # its place among the run's nodes; for a parameter, that of the node it is drawn next to
    stop: int
    title: str
    role: Role = ""
    parameters: tuple[Node, ...] = ()  # drawn inside it
    sources: tuple[str, ...] = ()  # the ids of the leaves that feed it
    owner: ModuleInfo | None = None  # the module it stands for, where it is that module's only op
    flag: Flag | None = None  # the worst among its outputs and its parameters
    gradient_flag: Flag | None = None
    on_path: bool = False  # it carries the non-finite value
    lints: tuple[Lint, ...] = ()
    magnitude: Magnitude | None = None  # where it is on the way to a failure of values
    gradient_magnitude: Magnitude | None = None
    norms: Norms = _NO_NORMS  # of its weights
    weights: dict[str, WeightState] = field(default_factory=dict)  # of a mistake, by their nodes' names
    unreached: bool = False  # it lies behind the node that stops the gradient
    edit: Edit | None = None  # what a pass did to it

    @property
    def failed(self) -> bool:
        return self.role == "failed"

    @property
    def ran(self) -> bool:
        return self.node.ran


@dataclass(slots=True, eq=False)
class Group:
    """Nodes that ran one after another: a module's call, a run of like siblings, a flat stretch, or a step's part."""

    kind: GroupKind
    title: str  # "layers.5", "layers 0–10, ×11", "embed … norm"
    start: int  # it holds run.nodes[start:stop]
    stop: int
    children: "list[Leaf | Group]" = field(default_factory=list)
    subtitle: str = ""  # the module's class, or what the run is made of
    module: ModuleInfo | None = None  # only for a module's call
    period: int = 1  # how many siblings make one round of a repeat
    open: bool = False  # at first; a viewer may open and close any group
    id: str = ""  # made up ("g3")
    outputs: tuple[TensorInfo, ...] = ()  # the last few tensors that leave it
    flag: Flag | None = None  # the worst inside
    gradient_flag: Flag | None = None
    on_path: bool = False
    failed: bool = False  # the red node is inside
    ran: bool = True  # False when nothing inside ran
    lints: tuple[Lint, ...] = ()
    magnitude: Magnitude | None = None  # the largest inside that is far too large, or else the last
    gradient_magnitude: Magnitude | None = None
    norms: Norms = _NO_NORMS
    weights: dict[str, WeightState] = field(default_factory=dict)
    unreached: bool = False  # all of it is
    edits: Counter[EditKind] = field(default_factory=Counter)  # how many of its nodes a pass has touched

    @property
    def count(self) -> int:
        """How many of the run's nodes it holds, with parameters and plumbing."""
        return self.stop - self.start


Item = Leaf | Group


@dataclass(slots=True)
class Edge:
    """A tensor's way from one box to another, always in the forward direction."""

    source: str
    target: str
    position: int | None = None  # among the target's inputs, from 1; None where only one edge goes in
    tensor: TensorInfo | None = None  # as it arrives, after any bridged plumbing
    role: str = ""  # into the red node: "input", "weight"
    dims: tuple[int, ...] = ()  # into the red node: the dimensions that disagree
    on_path: bool = False
    is_removed: bool = False  # by a pass


@dataclass(frozen=True, slots=True)
class View:
    """What is shown of a run, what is folded and what is emphasised."""

    run: Run
    root: Group
    leaves: dict[str, Leaf]  # by id, in drawing order
    groups: dict[str, Group]  # by id, outer before inner, with the root
    edges: tuple[Edge, ...]  # between leaves
    homes: dict[str, str]  # for a node's name, the id of its own leaf or of the one that took it in
    failed: Leaf | None
    backward: bool = False  # draw the gradient's flow
    outlined: bool = True  # False when there is room to outline only the red node's own module
    is_a_last_resort: bool = False  # it may fold the red node's operands and related nodes

    @property
    def has_a_cut(self) -> bool:
        """Whether the red node stops the gradient."""
        return any(leaf.unreached for leaf in self.leaves.values())


@dataclass(frozen=True, slots=True)
class Visible:
    """A view with its closed groups collapsed."""

    boxes: tuple[Item, ...]  # leaves and closed groups; every edge goes from an earlier one to a later one
    edges: tuple[Edge, ...]


def worst(flags: Iterable[Flag | None]) -> Flag | None:
    """The worst of the flags: NaN, then inf, then -inf."""
    found = set(flags)
    for flag in _FLAGS:
        if flag in found:
            return flag
    return None


def state_of(item: Item) -> State | None:
    """What colours a box in a mistake's picture: the most urgent state among its weights."""
    found = set(item.weights.values())
    if item.unreached and "cut_off" not in found:
        return "unreached"
    return next((state for state in BY_URGENCY if state in found), None)


def marks_of(item: Item) -> dict[State, str]:
    """Each of its states in words. A fold counts its weights, and a layer whose two weights differ names them."""
    counted = counts(item.weights.values())
    marks: dict[State, str] = {}
    if isinstance(item, Leaf) and len(counted) == 1:
        marks = {state: WORDS[state] for state in counted}
    elif isinstance(item, Leaf) and len(item.weights) == 2:
        for node in item.parameters:
            if state := item.weights.get(node.name):
                marks[state] = f"{clip(node.target.rpartition('.')[2], 20)} {WORDS[state]}"
    else:
        marks.update(counted.items())
    if state_of(item) == "unreached":
        marks["unreached"] = BEHIND_THE_CUT
    return marks


def edit_marks(item: Item) -> dict[EditKind, str]:
    """What a pass did to a node, such as `+ added`, or to the nodes in a fold, such as `+ 3 added`."""
    if isinstance(item, Leaf):
        return {item.edit.kind: EDIT_WORDS[item.edit.kind]} if item.edit else {}
    return {
        kind: words.replace(" ", f" {item.edits[kind]:,} ") for kind, words in EDIT_WORDS.items() if item.edits[kind]
    }


def walk(top: Item) -> Iterator[Item]:
    """The item and everything in it, in drawing order."""
    pending = [top]
    while pending:
        item = pending.pop()
        yield item
        if isinstance(item, Group):
            pending += reversed(item.children)


def unfold(root: Group, opened: Container[str] | None = None) -> tuple[list[Item], int]:
    """The leaves and closed groups that the open groups show, in drawing order, and the number of open groups."""
    boxes, open_count = [], 0
    pending = root.children[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, Group) and (item.open if opened is None else item.id in opened):
            open_count += 1
            pending += reversed(item.children)
        else:
            boxes.append(item)
    return boxes, open_count


def collapse(view: View, opened: Container[str] | None = None) -> Visible:
    """The boxes and edges to draw. `opened` holds the ids of the open groups, if not the view's own."""
    boxes, _ = unfold(view.root, opened)
    folds = {inner.id: box.id for box in boxes if isinstance(box, Group) for inner in walk(box)}
    edges: dict[tuple[str, str, int | None], Edge] = {}
    for edge in view.edges:
        source, target = folds.get(edge.source, edge.source), folds.get(edge.target, edge.target)
        if source == target:
            continue
        key = (source, target, edge.position if target == edge.target else None)
        if key not in edges:
            edges[key] = replace(edge, source=source, target=target, position=key[2])
        else:
            edges[key].on_path |= edge.on_path
            edges[key].is_removed &= edge.is_removed
    return Visible(tuple(boxes), tuple(edges.values()))
