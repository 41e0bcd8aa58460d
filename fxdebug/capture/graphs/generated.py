"""A copy of a GraphModule's generated `forward` that says when each node starts and finishes.

The graph can't be run in its place: it may have been edited with no `recompile()`, and a CodeGen may add code that no
node stands for. So the line `relu = torch.relu(x);  x = None` is run as

    _fxdebug_running = _fxdebug_nodes.start(1)
    relu = torch.relu(x)
    _fxdebug_running = _fxdebug_nodes.finish(_fxdebug_running, relu)
    x = None
"""

import ast
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import fx

from fxdebug.capture import stacks
from fxdebug.capture.graphs import nodes
from fxdebug.capture.graphs.lines import GeneratedCode, assigned_name
from fxdebug.capture.graphs.nodes import RUNNING, Label, Running
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.warning_places import ignoring_warnings
from fxdebug.safety.weak import WeakTable

_NODES = "_fxdebug_nodes"  # a keyword parameter of the copy, whose default is its `_Nodes`
_copies: WeakTable[Any, FunctionType | None] = WeakTable()


class _Nodes:
    """What the added statements call."""

    finish = staticmethod(nodes.finish)

    def __init__(self, labels: list[Label]) -> None:
        self._labels = labels
        self._inputs = [label for label in labels if label.node.opcode == "placeholder"]

    def start(self, index: int) -> Running | None:
        return nodes.start(self._labels[index], lambda: self._labels[index + 1 :])

    def name_inputs(self) -> None:
        variables = stacks.variables_of(sys._getframe(1))
        for label in self._inputs:
            nodes.finish(nodes.start(label, list), variables.get(label.node.name))


def announcing(forward: Any, graph: fx.Graph) -> Any:
    """The copy, made once for each `forward`. One that the graph doesn't describe is returned as it is."""
    if forward not in _copies:
        _copies[forward] = _copy(forward, graph)
    return _copies[forward] or forward


def _copy(forward: Any, graph: fx.Graph) -> FunctionType | None:
    code = GeneratedCode(graph)
    definition = code.definition
    if definition is None or not _is_what_runs(definition, forward):
        return None
    labels = nodes.labels_of(graph, code)
    definition.body = list(_with_announcements(definition.body, labels))
    definition.args.kwonlyargs.append(ast.copy_location(ast.arg(_NODES), definition))
    definition.args.kw_defaults.append(None)
    copy = FunctionType(_compile(definition, forward), forward.__globals__, argdefs=forward.__defaults__)
    copy.__kwdefaults__ = {**(forward.__kwdefaults__ or {}), _NODES: _Nodes(labels)}
    return copy


def _is_what_runs(definition: ast.FunctionDef, forward: Any) -> bool:
    with suppress(Exception):  # a `forward` of the user's own may be any callable
        return _compile(definition, forward) == forward.__code__
    return False


def _compile(definition: ast.FunctionDef, original: FunctionType) -> CodeType:
    with ignoring_warnings():
        module = compile(ast.Module([definition], []), original.__code__.co_filename, "exec", dont_inherit=True)
    return next(item for item in module.co_consts if isinstance(item, CodeType) and item.co_name == definition.name)


def _with_announcements(body: list[ast.stmt], labels: list[Label]) -> Iterator[ast.stmt]:
    """The body with the added statements. Each node has one line, on which its name is first assigned to."""
    waiting = {label.node.name: index for index, label in enumerate(labels) if label.node.opcode != "placeholder"}
    are_inputs_named = False
    for _, group in itertools.groupby(body, lambda statement: statement.lineno):
        line = list(group)
        result = next((statement for statement in line if assigned_name(statement) in waiting), None)
        if not are_inputs_named and (result is not None or isinstance(line[0], ast.Return)):
            are_inputs_named = True
            yield _statement(f"{_NODES}.name_inputs()", line[0])
        if result is not None:
            name = assigned_name(result)
            finish = _statement(f"{RUNNING} = {_NODES}.finish({RUNNING}, {name})", result)
            line.insert(line.index(result) + 1, finish)
            yield _statement(f"{RUNNING} = {_NODES}.start({waiting.pop(name)})", line[0])
        yield from line


def _statement(text: str, beside: ast.stmt) -> ast.stmt:
    statement = ast.parse(text).body[0]
    for part in ast.walk(statement):
        ast.copy_location(part, beside)
    return statement
