"""Finding, in the source between a call and its backward pass, the line that writes to a given tensor in place."""

import ast
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame import python_reads
from fxdebug.capture import source, stacks
from fxdebug.capture.tape import RawStack

_WRITE_NO_VALUES = ("requires_grad_", "detach_", "share_memory_")


def find_write(tensor: Tensor, frame: FrameType, call: RawStack) -> tuple[int, str] | None:
    """The line and the name of the one such write in this frame, which made that call and now runs the backward."""
    now = source.statement(frame.f_code, frame.f_lasti)
    then = next((source.statement(*place) for place in call if place[0] is frame.f_code), None)
    if now is None or then is None:
        return None
    # What precedes the call in a loop follows it too, unless the backward comes first.
    loops = [node for node in python_reads.around(then) if isinstance(node, ast.For | ast.While)]
    ended = [loop.lineno for loop in loops if loop not in python_reads.around(now)]
    between = [one for one in python_reads.earlier_statements(now) if one.lineno >= min(ended, default=then.lineno)]
    variables = frame.f_globals | stacks.variables_of(frame)
    found = {}
    for statement in between:
        since = [one for one in between if one.lineno >= statement.lineno or statement.lineno < then.lineno]
        for target in map(_before_detach, _targets(statement)):
            items = _stands_for(target, variables)
            is_it = any(isinstance(item, Tensor) and compat.shares_memory(item, tensor) for item in items)
            if is_it and statement is not then and not _is_assigned(target, since):
                found[statement.lineno] = ast.unparse(target)
    return found.popitem() if len(found) == 1 else None


def _targets(statement: ast.stmt) -> Iterator[ast.expr]:
    """What it writes to in place, if that is a tensor: `y` for `y += 1`, `y[0] = 1` and `y.mul_(2)`."""
    if isinstance(statement, ast.AugAssign):
        yield statement.target
    for node in (node for part in python_reads.header(statement) for node in ast.walk(part)):
        match node:
            case ast.Subscript(ctx=ast.Store()):
                yield node.value
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if _is_in_place(name):
                yield owner
                if ast.unparse(owner).rpartition(".")[2] in ("torch", "F", "init"):
                    yield from node.args[:1]
            case ast.keyword(arg="out"):
                yield node.value


def _before_detach(target: ast.expr) -> ast.expr:
    """A write to `y.detach()` counts as one to `y`. One to `y.data` doesn't."""
    match target:
        case ast.Call(func=ast.Attribute(value=owner, attr="detach")):
            return owner
    return target


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _WRITE_NO_VALUES


def _stands_for(target: ast.expr, variables: dict[str, Any]) -> list[Any]:
    """Its present value, or in `for p in model.parameters()` each that it had."""
    for loop in python_reads.around(target):
        match loop:
            case ast.For(target=ast.Name(id=name), iter=ast.Call(func=ast.Attribute(value=owner, attr="parameters"))):
                module = _look_up(owner, variables)
                if name == ast.unparse(target) and isinstance(module, nn.Module):
                    return list(nn.Module.parameters(module))
    return [_look_up(target, variables)]


def _look_up(node: ast.expr, variables: dict[str, Any]) -> Any:
    """What `model.layers[2].weight` stands for, without running any code. A part of a tensor stands for the whole."""
    match node:
        case ast.Name():
            return variables.get(node.id)
        case ast.Attribute():
            return _member(_look_up(node.value, variables), node.attr)
        case ast.Subscript():
            whole = _look_up(node.value, variables)
            if isinstance(whole, Tensor):
                return whole
            key = node.slice.value if isinstance(node.slice, ast.Constant) else None
            if type(whole) in (list, tuple):
                return dict(enumerate(whole)).get(key)  # type: ignore[arg-type]
            return whole.get(key) if type(whole) is dict else _member(whole, str(key))
    return None


def _member(item: Any, name: str) -> Any:
    if isinstance(item, nn.Module):
        held = {**compat.own_children(item), **compat.own_parameters(item), **compat.own_buffers(item)}
        if name in held:
            return held[name]
    return inspect.getattr_static(item, name, None)


def _is_assigned(target: ast.expr, statements: list[ast.stmt]) -> bool:
    """Whether one of these gives the target another tensor, so that its present one may not be that of the write."""
    parts = {ast.unparse(node) for node in ast.walk(target) if isinstance(node, ast.Name | ast.Attribute)}
    plain = (statement for statement in statements if not isinstance(statement, ast.AugAssign))
    nodes = (node for statement in plain for part in python_reads.header(statement) for node in ast.walk(part))
    return any(isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node) in parts for node in nodes)
