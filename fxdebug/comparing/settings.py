"""The arguments in which two calls of one op differ, though one may be spelled as in an exported graph."""

import operator
from typing import Any

import torch

from fxdebug import compat
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import ops
from fxdebug.schema.facts import Argument, as_text, encode, part

_NO_SETTINGS = ops.words(
    "dtype device layout pin_memory inplace requires_grad _stacklevel out cudnn_enable cudnn_enabled enable_gqa"
)


def other_settings(mine: Vertex, theirs: Vertex) -> list[list[Argument]]:
    """Each that differs: its name, and both values. None stands for the default."""
    schemas = [_schema_of(mine), _schema_of(theirs)]
    own, their = (settings_of(op, schema) for op, schema in zip((mine, theirs), schemas, strict=True))
    names = list(own | their)
    if mine.node.target != theirs.node.target and any(schemas):  # two spellings share only some of their names
        defaults = next(filter(None, schemas))
        own, their = defaults | own, defaults | their
        is_placed = not any(name.startswith("argument ") for name in names)
        given = own if schemas[1] else their  # by the call that has no schema
        names = [name for name in names if name in defaults and (is_placed or given[name] is not defaults[name])]
    return [
        [name, own.get(name), their.get(name)] for name in names if _plain(own.get(name)) != _plain(their.get(name))
    ]


def settings_of(op: Vertex, schema: dict[str, Argument] | None = None) -> dict[str, Argument]:
    """The op's arguments that are no tensors, by name. A dim counts from the front."""
    names = list(schema or ops.parameters_of(op.node))
    names += _more_names(op, len(names))
    given = {names[at] if at < len(names) else f"argument {at + 1}": item for at, item in enumerate(op.node.args)}
    found = {}
    for name, item in (given | op.node.kwargs).items():
        is_a_type = str(part(item, "text", "")).startswith("torch.")
        if item is None or name in _NO_SETTINGS or is_a_type or any(op.graph.tensors_in(item)):
            continue
        if name == "dim" and type(item) is int and op.operands and op.operands[0].rank:
            new_dims = 1 if op.function in ("unsqueeze", "stack") else 0
            item %= op.operands[0].rank + new_dims
        found[name] = item
    return found


def _schema_of(op: Vertex) -> dict[str, Argument]:
    """An ATen op's parameters with their defaults. Any other op has none."""
    if not op.node.target.startswith("aten.") or op.node.target.count(".") != 2:
        return {}
    (schema,) = compat.schemas_of(operator.attrgetter(op.node.target)(torch.ops))
    return {each.name: encode(each.default_value, lambda item: as_text(str(item))) for each in schema.arguments}


def _more_names(op: Vertex, known: int) -> list[str]:
    """Those of a built-in function's later parameters, which ATen has if it knows just one op of that name."""
    is_built_in = op.node.target.startswith("torch.") and op.function.isidentifier()
    schemas = compat.schemas_of(getattr(torch.ops.aten, op.function, None)) if is_built_in else []
    plain = [schema for schema in schemas if not any(each.is_out for each in schema.arguments)]
    return [each.name for each in plain[0].arguments[known:]] if len(plain) == 1 else []


def _plain(item: Any) -> Any:
    """A size that is given for each dimension equals one that is given once."""
    if isinstance(item, list) and all(each == item[0] for each in item):
        return item[0] if item else None
    return item
