"""How hints and lints name a graph's nodes: in the user's own words where there are any."""

from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.layer_widths import Source
from fxdebug.schema import wording
from fxdebug.schema.ops import MULTI_HEAD, WITH_WEIGHTS

UNNAMED = "tensor"  # the target of a constant that no module holds
_OPERATIONS = {
    "getitem": "indexing",
    "setitem": "indexed assignment",
    "rsub": "sub",
    "rdiv": "div",
    "rpow": "pow",
    "rewritten": "a write through a view",
    MULTI_HEAD: "multi-head attention",
}


def is_named(tensor: Vertex) -> bool:
    return bool(tensor.node.label or (tensor.is_stored and tensor.node.target != UNNAMED))


def name(tensor: Vertex) -> str:
    """What the user calls a tensor: its variable or path, or else the result of its op."""
    node = tensor.node
    if is_named(tensor):
        return node.label or node.target
    if tensor.is_outsider:
        return str(tensor.info)
    if node.kind == "piece" and _is_unpacking(tensor.maker):
        return f"{name(tensor.maker.operands[0])}[{node.piece}]"
    if node.kind == "piece" and len(tensor.maker.node.outputs) > 1 and not is_layer(tensor.maker):
        return f"piece {node.piece} of {subject(tensor.maker)}"
    op = tensor.maker
    return f"the result of {subject(op) if op.node.kind == 'marker' or is_layer(op) else numbered(op)}"


def _is_unpacking(op: Vertex) -> bool:
    """Whether the op takes the rows of a named tensor, as `source, target = edges` does."""
    return op.function == "unbind" and op.number("dim", 0) == 0 and bool(op.operands) and is_named(op.operands[0])


def shaped(tensor: Vertex) -> str:
    """`features f32[8,1568]`, or the shape alone if the user gave the tensor no name."""
    return f"{name(tensor)} {tensor.info}" if is_named(tensor) else str(tensor.info)


def is_layer(op: Vertex) -> bool:
    """Whether the op is what its module is there for, as `linear` in an `nn.Linear`."""
    module, function = op.node.module, op.function.replace("_", "")
    if not (module and function):
        return False
    if op.graph.module_types.get(module, "").lower().startswith(function):
        return True
    weights = (v.inputs[0] if v.function in ("t", "permute") and v.inputs else v for v in op.inputs)
    owned = (f"{module}.{weight}" for weight in ("weight", "in_proj_weight", "weight_ih_l0"))
    return op.function in WITH_WEIGHTS and not {v.node.target for v in weights}.isdisjoint(owned)


def operation(op: Vertex) -> str:
    """The op as the user wrote it: `add_`, `relu` or `indexing`."""
    if op.function in _OPERATIONS:
        return _OPERATIONS[op.function]
    if op.node.inplace and not op.node.kwargs.get("inplace"):
        return f"{op.function}_"
    return op.function or op.node.target


def numbered(op: Vertex) -> str:
    """`transpose_3`, as the picture has it, where `transpose` alone is the name of another node."""
    stem, _, number = wording.name_of(op.node).rpartition("_")
    return op.node.name if not op.node.label and number.isdigit() and stem == operation(op) else operation(op)


def subject(op: Vertex) -> str:
    """`head.fc` for a layer's op, `matmul` for any other."""
    if op.node.kind != "marker" and not is_layer(op):
        return operation(op)
    path = op.node.module or op.graph.name
    return f"layer {path}" if path.isdigit() else path


def place(vertex: Vertex) -> str:
    """` at net.py:31`, or nothing."""
    if not vertex.node.stack:
        return ""
    frame = vertex.node.stack[-1]
    return f" at {wording.file_name(frame)}:{frame.line}"


def source(vertex: Vertex) -> str:
    """`the input x`, `proj (Linear) at net.py:8` or `flatten at net.py:30`."""
    op = vertex.maker
    node = op.node
    if node.kind in ("input", "parameter", "buffer"):
        return f"the {node.kind} {name(op)}"
    if op.is_outsider and node.target != UNNAMED:
        return f"the plain attribute {node.target}"
    if op.is_outsider:
        first_use = f", first used{place(op)}" if node.stack else ""
        return f"{node.label or 'a tensor'} made outside the graph (NumPy, a global){first_use}"
    if is_layer(op):
        return with_class(subject(op), op.graph.module_types.get(node.module)) + place(op)
    if wording.is_generated(node.stack) and not node.inplace and op.code.startswith(f"{wording.name_of(node)} = "):
        return wording.name_of(node) + place(op)
    return numbered(op) + place(op)


def origin(tensor: Vertex, number: float) -> str:
    """`the input x, which holds 7500`, or `div at net.py:8, whose result reaches 7500`."""
    verb = "which holds" if tensor.is_outsider else "whose result reaches"
    is_a_variable = tensor.node.kind == "constant" and tensor.node.label
    return f"{name(tensor) if is_a_variable else source(tensor)}, {verb} {wording.number(number)}"


def with_class(path: str, kind: str | None) -> str:
    """`proj (Linear)`, or the path alone if the module's class is unknown."""
    return f"{path} ({kind})" if kind else path


def descent(found: Source) -> str:
    """`the 3 comes from k_proj (Linear), whose 24 features become 3·8 in view at net.py:9`."""
    first, last = found.resizers[0], found.resizers[-1]
    steps = f"{wording.product(found.pieces or [first.size])} in {source(first.tensor)}"
    if last != first:
        steps += f", then {last.size} in {source(last.tensor)}"
    layer = source(found.layer or found.weight.tensor)
    return f"the {found.side.size} comes from {layer}, whose {found.weight.size} features become {steps}"


def flag(tensor: Vertex) -> str:
    return wording.flag_name(tensor.info.flag)
