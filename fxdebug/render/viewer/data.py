"""Pack a view for the HTML viewer, as short rows that index shared tables. `report.js` unpacks them."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from fxdebug.render import wording
from fxdebug.render.view import chart
from fxdebug.render.view.magnitudes import Magnitude, magnitudes_of
from fxdebug.render.view.mistakes import AT_THE_CUT, BEHIND_THE_CUT, WORDS, is_a_mistake
from fxdebug.render.view.nesting import call_site
from fxdebug.render.view.tree import EDIT_WORDS, Group, Item, Leaf, View, edit_marks, marks_of, state_of, walk
from fxdebug.render.viewer.facts import in_words
from fxdebug.render.viewer.table import table_of
from fxdebug.schema.data import Failure, Frame, ModuleInfo, Node, Operand, TensorInfo, short_dtype, size_text
from fxdebug.schema.wording import is_a_comparison, name_of
from fxdebug.text import clip, lines_of, visible

Key = TypeVar("Key", bound=Hashable)
Call = list[str | int]  # text, and between it the places of tensors among the node's inputs

_CODE, _LINE, _PARAGRAPH = 42, 400, 20_000  # characters
_MAX_ARGUMENTS = 24  # in one list; `stack` may take thousands
_NOWHERE = -1


class _Table(dict[Key, int], Generic[Key]):
    """Numbers each distinct key that is looked up, and makes its row once."""

    def __init__(self, make_row: Callable[[Key], Any]) -> None:
        self.make_row = make_row
        self.rows: list[Any] = []

    def __missing__(self, key: Key) -> int:
        self[key] = len(self.rows)
        self.rows.append(self.make_row(key))
        return self[key]


def pack(view: View) -> dict[str, Any]:
    """Everything that the viewer shows, as JSON values whose text is all visible."""
    return _Packer(view).pack()


class _Packer:
    def __init__(self, view: View) -> None:
        self.view, self.run = view, view.run
        self.items = list(walk(view.root))
        self.item_places = {item.id: index for index, item in enumerate(self.items)}
        self.places = {node.name: index for index, node in enumerate(self.run.nodes)}
        infos = {info.path: info for info in self.run.modules}
        self.tensors: _Table[TensorInfo] = _Table(_tensor_row)
        self.results: _Table[tuple[TensorInfo | None, ...]] = _Table(
            lambda tensors: [self.tensors[tensor] if tensor else _NOWHERE for tensor in tensors]
        )
        self.frames: _Table[Frame] = _Table(_frame_row)
        self.stacks: _Table[tuple[Frame, ...]] = _Table(lambda stack: [self.frames[f] for f in stack])
        self.ops: _Table[tuple[str, ...]] = _Table(lambda op: [clip(part, _LINE) for part in op])
        self.calls: _Table[tuple[str | int, ...]] = _Table(_call_row)
        self.modules: _Table[str] = _Table(lambda path: _module_row(infos.get(path) or ModuleInfo(path, "")))
        self.magnitudes = magnitudes_of(self.run)
        self._stack_ids: dict[int, int] = {}

    def pack(self) -> dict[str, Any]:
        run, places = self.run, self.item_places
        parents = {child.id: places[group.id] for group in self.view.groups.values() for child in group.children}
        data = {
            "heading": {
                "headline": wording.headline(run),
                "context": wording.moment(run),
                "plan": clip(run.plan, _LINE),
                "backward": self.view.backward,
                "chart": _chart_row(chart.of_the_job(run)),
                "farMark": "differs" if is_a_comparison(run) else "far too large",
                "isMistake": is_a_mistake(run),
                "redMark": "cause" if is_a_mistake(run) else "failed",
                "cutMark": AT_THE_CUT if self.view.has_a_cut else "",
                "stateWords": [*WORDS.items(), ("unreached", BEHIND_THE_CUT)],
                "editWords": list(EDIT_WORDS.items()),
                "innerLines": "Raised inside" if run.edits is None else "In the pass",
            },
            "notes": [_text(note) for note in wording.notes(run)],
            "failure": run.failure and self._failure(run.failure),
            "lints": [[self.places.get(lint.node, _NOWHERE), _text(lint.message)] for lint in run.lints],
            "table": table_of(run, lambda name: self.places.get(name, _NOWHERE)),
            "nodes": [self._node(node) for node in run.nodes],
            "items": [[parents.get(item.id, _NOWHERE), *self._item(item)] for item in self.items],
            "edges": [[places[e.source], places[e.target], int(e.on_path), int(e.is_removed)] for e in self.view.edges],
        }
        tables = ("tensors", "results", "frames", "stacks", "ops", "calls", "modules")
        return data | {name: getattr(self, name).rows for name in tables}

    def _indices(self, names: Iterable[str]) -> list[int]:
        return [self.places[name] for name in names if name in self.places]

    def _stack(self, stack: tuple[Frame, ...]) -> int:
        """A stack's row. Nodes often share one tuple, and hashing every frame of it again is the slowest step."""
        if id(stack) not in self._stack_ids:
            self._stack_ids[id(stack)] = self.stacks[stack]
        return self._stack_ids[id(stack)]

    def _node(self, node: Node) -> list[Any]:
        row: list[Any] = [
            clip(node.name, _LINE),
            self.ops[node.op, node.kind, node.target, wording.operation(node)],
            self.modules[node.module],
            self._stack(node.stack),
            self.results[node.outputs],
            [self.places[name] for name in node.inputs],
            self.calls[_call(node)],
            self.item_places.get(self.view.homes.get(node.name, ""), _NOWHERE),
        ]
        rare: dict[str, Any] = {}
        if name_of(node) != node.name:
            rare["title"] = clip(name_of(node), _LINE)
        if node.label:
            rare["isNamed"] = True
        if node.description:
            rare["description"] = _text(node.description)
        if node.gradients:
            rare["gradients"] = self.results[node.gradients]
        facts = in_words(node.facts, self.places)
        measured = {
            "facts": [[clip(title, _LINE), _call_row(tuple(phrase))] for title, phrase in facts],
            "magnitude": _magnitude_row(self.magnitudes.of_value(node)),
            "gradientMagnitude": _magnitude_row(self.magnitudes.of_gradient(node)),
            "chart": _chart_row(chart.of_node(self.run, node)),
        }
        rare |= {name: known for name, known in measured.items() if known}
        return [*row, rare] if rare else row

    def _item(self, item: Item) -> list[Any]:
        details = self._leaf(item) if isinstance(item, Leaf) else self._group(item)
        states = {
            "flag": item.flag,
            "gradientFlag": item.gradient_flag,
            "onPath": item.on_path,
            "linted": bool(item.lints),
            "magnitude": _magnitude_row(item.magnitude),
            "gradientMagnitude": _magnitude_row(item.gradient_magnitude),
            "growth": _growth_row(item.norms.growth),
            "state": state_of(item),
            "marks": marks_of(item),
            "unreached": item.unreached,
            "edits": edit_marks(item),
        }
        details |= {name: state for name, state in states.items() if state}
        node = self.places[item.node.name] if isinstance(item, Leaf) else _NOWHERE
        return [node, details] if details else [node]

    def _leaf(self, leaf: Leaf) -> dict[str, Any]:
        details: dict[str, Any] = {}
        if leaf.title != name_of(leaf.node):
            details["title"] = clip(leaf.title, _LINE)
        if leaf.role:
            details["role"] = leaf.role
        if leaf.parameters:
            details["parameters"] = self._indices(node.name for node in leaf.parameters)
        if leaf.owner:
            details["module"] = self.modules[leaf.owner.path]
        if edit := leaf.edit:
            lines = {"before": clip(edit.before, _LINE), "after": clip(edit.after, _LINE)}
            details["edit"] = {"kind": edit.kind, "code": wording.edit_lines(edit, _CODE), **lines}
        if not leaf.node.ran:
            details["idle"] = True
        return details | _own_words(leaf.node.attributes)

    def _group(self, group: Group) -> dict[str, Any]:
        details: dict[str, Any] = {
            "kind": group.kind,
            "title": clip(group.title, _LINE),
            "subtitle": clip(group.subtitle, _LINE),
            "start": group.start,
            "count": group.count,
            "outputs": self.results[group.outputs],
            "stack": self.stacks[call_site(self.run, group)],
        }
        states = {"open": group.open, "failed": group.failed, "idle": not group.ran}
        details |= {name: True for name, holds in states.items() if holds}
        if group.module:
            details |= {"module": self.modules[group.module.path]} | _own_words(group.module.attributes)
        return details

    def _operands(self, operands: Iterable[Operand]) -> list[list[Any]]:
        known = (operand for operand in operands if operand.node in self.places)
        return [[clip(operand.role, _LINE), self.places[operand.node], operand.dims] for operand in known]

    def _failure(self, failure: Failure) -> dict[str, Any]:
        stack = (*(self.view.failed.node.stack if self.view.failed else ()), *failure.frames)
        bad, nodes = failure.bad_values, {node.name: node for node in self.run.nodes}
        red = nodes.get(failure.node or "")
        boxed, unboxed = wording.operands(failure, red, nodes, wording.OPERANDS_IN_A_BOX) if red else ([], 0)
        return {
            "node": self.places.get(failure.node or "", _NOWHERE),
            "kind": failure.kind,
            "phase": failure.phase,
            "error": _text(wording.error_line(failure)),
            "isError": wording.is_an_error(failure),
            "hints": [[word, _text(hint)] for word, hint in wording.advice(self.run)],
            "moreHints": [_text(hint) for hint in wording.more_hints(self.run)],
            "referenceLine": [self.frames[frame] for frame in wording.reference_line(self.run)],
            "related": self._indices(failure.related),
            "candidates": self._indices(failure.candidates),
            "path": self._indices(failure.path),
            "frames": [self.frames[frame] for frame in failure.frames],
            "places": [self.frames[frame] for frame in wording.lines_to_show(self.run, stack)],
            "operands": self._operands(failure.operands),
            "boxed": self._operands(boxed),
            "unboxed": unboxed,
            "badValues": _text(wording.bad_values(bad, failure.phase)) if bad else "",
            "example": clip(bad.example, _LINE) if bad else "",
        }


def _text(text: str) -> str:
    """Text that may have several lines."""
    ellipsis = "…" if len(text) > _PARAGRAPH else ""
    return "\n".join(lines_of(text[:_PARAGRAPH])) + ellipsis


def _own_words(attributes: Mapping[str, str]) -> dict[str, str]:
    """Of a user's Graphviz attributes, those that are text."""
    if not attributes:
        return {}
    words = {
        "title": clip(attributes.get("label", ""), _LINE),
        "tooltip": _text(attributes.get("tooltip", "")),
    }
    return {name: text for name, text in words.items() if text}


def _tensor_row(tensor: TensorInfo) -> list[Any]:
    names = [clip(name, 40) for name in (short_dtype(tensor.dtype), tensor.dtype, tensor.device)]
    return [
        *names,
        list(map(size_text, tensor.shape)),
        tensor.flag,
        tensor.requires_grad,
    ]


def _magnitude_row(magnitude: Magnitude | None) -> dict[str, Any] | None:
    return {"text": magnitude.text, "isFar": magnitude.is_far} if magnitude else None


def _chart_row(found: chart.Chart | None) -> dict[str, Any] | None:
    return {**vars(found), "plots": list(map(vars, found.plots))} if found else None


def _growth_row(growth: float | None) -> dict[str, Any] | None:
    if not growth:
        return None
    tint = min(math.ceil(math.log(min(growth, 1e9), 100)), 4)  # from 1 to 4, one for each hundredfold
    return {"text": wording.growth(growth), "tint": tint}


def _frame_row(frame: Frame) -> list[Any]:
    places = [wording.place(frame), wording.short_place(frame)]
    lines = [visible(frame.file), frame.line, frame.last_line or frame.line]
    return [*places, clip(frame.function, _LINE), wording.code_parts(frame, _LINE), *lines]


def _module_row(info: ModuleInfo) -> list[str]:
    return [visible(info.path), clip(info.type, _LINE), clip(info.label, _LINE), _text(info.description)]


def _call(node: Node) -> tuple[str | int, ...]:
    """The node's arguments. Tensors stand by their place, so that like calls are equal."""
    if not (node.args or node.kwargs):
        return ()
    inputs = {name: place for place, name in enumerate(node.inputs)}
    parts: Call = []
    named = [(f"{name}=", value) for name, value in node.kwargs.items()]
    _write_all([*(("", value) for value in node.args), *named], inputs, parts)
    return tuple(parts)


def _write_all(arguments: list[tuple[str, Any]], inputs: dict[str, int], parts: Call) -> None:
    for index, (prefix, value) in enumerate(arguments[:_MAX_ARGUMENTS]):
        parts.append(f", {prefix}" if index else prefix)
        _write(value, inputs, parts)
    if len(arguments) > _MAX_ARGUMENTS:
        parts.append(f", … {len(arguments) - _MAX_ARGUMENTS:,} more")


def _write(value: Any, inputs: dict[str, int], parts: Call) -> None:
    match value:
        case {"node": str(name)}:
            parts.append(inputs.get(name, name))
        case {"text": str(text)}:
            parts.append(text)
        case {"slice": [start, stop, step]}:
            for index, bound in enumerate([start, stop] if step is None else [start, stop, step]):
                parts.append(":" if index else "")
                if bound is not None:
                    _write(bound, inputs, parts)
        case list() | tuple():
            parts.append("[")
            _write_all([("", item) for item in value], inputs, parts)
            parts.append("]")
        case {"dict": dict(entries)}:
            parts.append("{")
            _write_all([(f"{key!r}: ", item) for key, item in entries.items()], inputs, parts)
            parts.append("}")
        case _:
            parts.append(repr(value))


def _call_row(call: tuple[str | int, ...]) -> Call:
    return [clip(part, _LINE) if isinstance(part, str) else part for part in call if part != ""]
