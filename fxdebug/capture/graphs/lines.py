"""Each node's line in the code that fx generates for its graph."""

import ast

from torch import fx

from fxdebug.capture import source
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.warning_places import ignoring_warnings
from fxdebug.schema.data import Frame
from fxdebug.schema.wording import GENERATED_CODE


class GeneratedCode:
    """The code of a graph as it stands, which is its module's `code` unless a `recompile()` is due."""

    def __init__(self, graph: fx.Graph) -> None:
        self.definition: ast.FunctionDef | None = None
        self._graph = graph
        self._text: list[str] = []
        with suppress(Exception), ignoring_warnings():  # a graph in the middle of an edit may generate nothing
            text = graph.python_code("self").src
            functions = [part for part in ast.parse(text).body if isinstance(part, ast.FunctionDef)]
            self.definition, self._text = functions[-1], text.split("\n")

    def lines(self) -> dict[str, Frame]:
        """By the node's name. A placeholder has the `def` line."""
        if self.definition is None:
            return {}
        header = self._frame(self.definition.lineno, None)
        lines = {node.name: header for node in self._graph.find_nodes(op="placeholder")}
        for statement in self.definition.body:
            if isinstance(statement, ast.Return):
                lines |= {
                    node.name: self._frame(statement.lineno, None) for node in self._graph.find_nodes(op="output")
                }
            elif (name := assigned_name(statement)) and name not in lines and not _frees(statement):
                lines[name] = self._frame(statement.lineno, statement)
        return lines

    def _frame(self, line: int, statement: ast.stmt | None) -> Frame:
        """The line, with carets under the node's own statement. The rest of it frees what is no longer needed."""
        raw = self._text[line - 1].rstrip()
        span = source.span_in(raw, statement.col_offset, statement.end_col_offset) if statement else ()
        return Frame(GENERATED_CODE, line, "forward", raw.lstrip()[: source.MAX_LINE], span)


def _frees(statement: ast.stmt) -> bool:
    """Whether it is a `name = None`. For a node that is used too early, that comes before the node's own line."""
    return isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)


def assigned_name(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
            return name
    return ""
