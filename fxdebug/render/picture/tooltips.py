"""Write what the pointer shows on a box: the source line, the module and the tensors."""

from bisect import bisect_left

from fxdebug.render import wording
from fxdebug.render.view.nesting import call_site
from fxdebug.render.view.tree import Group, Item, Leaf
from fxdebug.schema.data import Frame, Node, Run, TensorInfo
from fxdebug.schema.wording import flag_name, name_of
from fxdebug.text import clip, lines_of

_MAX_LINES, _MAX_WIDTH, _MAX_LISTED = 30, 240, 6


class Tooltips:
    """The tooltips of one run, as visible lines of bounded length."""

    def __init__(self, run: Run, nodes: dict[str, Node]) -> None:
        self.run, self.nodes = run, nodes
        self.placed = [index for index, node in enumerate(run.nodes) if node.stack]

    def of(self, item: Item) -> str:
        """The user's own tooltip, else ours."""
        about = item.node if isinstance(item, Leaf) else item.module
        if about and "tooltip" in about.attributes:
            parts = [about.attributes["tooltip"]]
        else:
            parts = self._of_leaf(item) if isinstance(item, Leaf) else self._of_group(item)
        lines = [line for part in parts if part for line in lines_of(part[: _MAX_LINES * _MAX_WIDTH])]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES - 1 :] = ["…"]
        return "\n".join(clip(line, _MAX_WIDTH) for line in lines)

    def _of_leaf(self, leaf: Leaf) -> list[str]:
        node, failure = leaf.node, self.run.failure
        parts = [f"{name_of(node)}: {node.target if node.kind == 'op' else wording.operation(node)}"]
        if node.kind == "piece" and node.inputs:
            split = self.nodes[node.inputs[0]]
            parts[0] += f" of {wording.operation(split)}, which gave {len(split.outputs):,}"
            parts += _quoted(split.stack or self._nearest_stack(leaf.start), "split at ")
        elif node.stack:
            parts += _quoted(node.stack)
        else:
            parts += _quoted(self._nearest_stack(leaf.start), "near ")
        if edit := leaf.edit:
            parts += [f"{word}: {text}" for word, text in (("before", edit.before), ("after", edit.after)) if text]
        parts += [node.description, f"module {node.module or self.run.name}", f"node {node.name}"]
        for name in node.inputs[:_MAX_LISTED]:
            parts += [f"in {name_of(self.nodes[name])}: {_spelled(t)}" for t in self.nodes[name].outputs[:1]]
        parts += [f"out {_spelled(tensor)}" for tensor in node.outputs[:_MAX_LISTED]]
        parts += [f"grad {_spelled(tensor)}" for tensor in node.gradients[:_MAX_LISTED] if tensor]
        parts += [f"warning: {lint.message}" for lint in leaf.lints]
        if failure and leaf.role == "failed":
            parts.append(wording.error_line(failure))
        return parts if node.ran else [*parts, "did not run"]

    def _of_group(self, group: Group) -> list[str]:
        module = group.module
        name = module.path if module else group.title
        parts = [f"{name}: {group.subtitle}, {wording.plural(group.count, 'node')}"]
        parts += _quoted(call_site(self.run, group) or self._nearest_stack(group.start))
        if module:
            parts.append(module.description)
        parts += [f"out {_spelled(tensor)}" for tensor in group.outputs]
        if group.flag:
            parts.append(f"holds {flag_name(group.flag)}")
        return parts + [f"warning: {lint.message}" for lint in group.lints[:_MAX_LISTED]]

    def _nearest_stack(self, index: int) -> tuple[Frame, ...]:
        """The stack of the op beside a node that has no line of its own, such as an input or a parameter."""
        if not self.placed:
            return ()
        return self.run.nodes[self.placed[min(bisect_left(self.placed, index), len(self.placed) - 1)]].stack


def _quoted(stack: tuple[Frame, ...], lead: str = "") -> list[str]:
    if not stack:
        return []
    frame, caller = stack[-1], wording.caller_outside(stack)
    parts = [f"{lead}{wording.place(frame)} in {frame.function}"]
    if frame.code:
        parts.append(f"    {frame.code}")
    if caller:
        parts.append(f"called from {wording.place(caller)}")
    return parts


def _spelled(tensor: TensorInfo) -> str:
    return f"{wording.flagged_shape(tensor)} on {tensor.device}"
