"""The node that a pass was busy with when it raised."""

import ast
from collections.abc import Iterator
from types import TracebackType

from torch import fx

from fxdebug.capture import source, stacks
from fxdebug.safety import tracebacks


def nodes_at_hand(error: BaseException) -> Iterator[fx.Node]:
    """The nodes that its traceback singles out, the innermost first."""
    for entry in reversed(tracebacks.entries(error.__traceback__)):
        if tracebacks.is_own(entry.tb_frame.f_code):
            continue
        variables = stacks.variables_of(entry.tb_frame)
        for names in _telling_names(entry):
            found = {variables[name] for name in names if isinstance(variables.get(name), fx.Node)}
            if len(found) == 1:
                yield found.pop()


def _telling_names(entry: TracebackType) -> Iterator[list[str]]:
    """The variables of the failed statement, of each loop around it, and of the function's arguments.

    Any other variable may be left over from a loop that has ended.
    """
    code = entry.tb_frame.f_code
    statement = source.statement(code, entry.tb_lasti) if stacks.is_users(code.co_filename) else None
    if statement is not None and not hasattr(statement, "body"):
        yield _names_in(statement)
    around = getattr(statement, "parent", None)
    while around is not None and not isinstance(around, ast.FunctionDef):
        if isinstance(around, ast.For):
            yield _names_in(around.target)
        around = getattr(around, "parent", None)
    yield list(code.co_varnames[: code.co_argcount])


def _names_in(tree: ast.AST) -> list[str]:
    is_a_target = not isinstance(tree, ast.stmt)
    names = (item for item in ast.walk(tree) if isinstance(item, ast.Name))
    return [item.id for item in names if is_a_target or isinstance(item.ctx, ast.Load)]
