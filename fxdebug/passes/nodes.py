"""A report's nodes for a graph that a pass has edited: one for each fx node, and one for each that was removed."""

import itertools
from collections.abc import Mapping

from torch import Tensor, nn

from fxdebug.passes.diff import Diff
from fxdebug.passes.listing import Entry
from fxdebug.passes.shapes import Shapes, infos_of
from fxdebug.schema.data import Edit, Kind, ModuleInfo, Node, Opcode, Run
from fxdebug.schema.wording import is_generated

_OPCODES: dict[str, Opcode] = {op: op for op in ("placeholder", "get_attr", "call_method", "call_module", "output")}


def run_of(name: str, diff: Diff, shapes: Shapes, recorded: Mapping[str, Node]) -> Run:
    """The graph with its edits. The nodes that were recorded in a run add their flags and their gradients."""
    paths = _module_paths(diff)
    buffers = {id(buffer) for side in (diff.before, diff.after) for buffer in side.module.buffers()}
    nodes: dict[str, Node] = {}
    edits: dict[str, Edit] = {}
    for entry in diff.entries:
        own_name, label = diff.name_of(entry), entry.label
        ran = None if entry in diff.removed else recorded.get(own_name)
        is_as_it_was = entry in diff.earlier and entry not in diff.edits
        measured = shapes.get(entry.node, shapes.get(diff.earlier[entry].node) if is_as_it_was else None)
        outputs = () if entry.node.op == "output" else infos_of(measured)
        fx_name = entry.origin.name
        if edit := diff.edits.get(entry):
            edits[own_name] = Edit(edit.kind, edit.before, edit.after, tuple(filter(nodes.get, edit.former_inputs)))
        nodes[own_name] = Node(
            own_name,
            _OPCODES.get(entry.node.op, "call_function"),
            label.node.target,
            paths[entry],
            tuple(filter(nodes.get, map(diff.name_of, entry.inputs))),
            () if edit and is_generated(label.frames) else label.frames,  # the edit has that line
            ran.outputs if ran and len(ran.outputs) == len(outputs) else outputs,
            _kind(entry, buffers, has_run=entry.node in shapes, has_tensors=bool(outputs)),
            label.function,
            label=fx_name if fx_name != own_name else "",
            ran=ran is None or ran.ran,
            gradients=ran.gradients if ran else (),
        )
    return Run(name, None, tuple(nodes.values()), _modules(diff, set(paths.values())), edits=edits)


def _kind(entry: Entry, buffers: set[int], *, has_run: bool, has_tensors: bool) -> Kind:
    op, held = entry.node.op, entry.held
    if op == "get_attr" and isinstance(held, nn.Parameter):
        return "parameter"
    if op == "get_attr":
        return "buffer" if id(held) in buffers else "constant"
    if op == "output":
        return "output"
    if op == "placeholder":
        return "input"
    return "number" if has_run and not has_tensors and not isinstance(held, Tensor | nn.Module) else "op"


def _module_paths(diff: Diff) -> dict[Entry, str]:
    """Where each node came from. A new one seldom says, and would cut its neighbours' module in two."""
    paths = {entry: _own_path(entry, diff) for entry in diff.entries}
    waiting: list[Entry] = []
    previous = ""
    for entry in diff.entries:
        if entry in diff.edits and not paths[entry] and entry.node.op.startswith("call_"):
            waiting.append(entry)
        elif entry.node.op != "get_attr":
            paths |= dict.fromkeys(waiting, _around_both(previous, paths[entry]))
            waiting, previous = [], paths[entry]
    return paths


def _around_both(one: str, other: str) -> str:
    pairs = zip(one.split("."), other.split("."), strict=False)
    return ".".join(part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _own_path(entry: Entry, diff: Diff) -> str:
    if entry.inner and entry.node.op == "call_module":
        return entry.path
    if entry.path:
        is_a_layer = entry.node.op == "call_module"
        return f"{entry.path}.{entry.node.target}" if is_a_layer else entry.path
    module = entry.label.module or diff.earlier.get(entry, entry).label.module
    return module[0] if module else ""


def _modules(diff: Diff, paths: set[str]) -> tuple[ModuleInfo, ...]:
    """The modules at these paths and around them. An exported graph holds only shells, and remembers their types."""
    types: dict[str, str] = {}
    for listing in (diff.before, diff.after):
        modules = listing.module.named_modules()
        types |= {path: type(module).__name__ for path, module in modules if type(module) is not nn.Module}
        for entry in listing.entries:
            stack = entry.node.meta.get("nn_module_stack") or {}
            types |= {path: getattr(kind, "__name__", str(kind).rpartition(".")[2]) for path, kind in stack.values()}
    around = {path.rsplit(".", cut)[0] for path in paths for cut in range(path.count(".") + 1)}
    return tuple(ModuleInfo(path, kind) for path, kind in types.items() if path and path in around)
