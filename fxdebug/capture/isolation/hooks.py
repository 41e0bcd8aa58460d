"""Telling the user's hooks from torch's, and those that only watch from those that may replace a tensor."""

import dis
import functools
import inspect
import itertools
import types
from typing import Any

OF_ACCELERATE = "_hf_hook"  # the attribute in which accelerate keeps a module's hook
_OF_NO_USER = ("torch.", "fxdebug.")
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_MAX_DEPTH = 4  # of lambdas that call each other


def is_users(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return not str(getattr(function, "__module__", None)).startswith(_OF_NO_USER)


def only_watches(hook: Any, depth: int = 0) -> bool:
    """Whether its bytecode shows that it returns nothing, or just what it was given."""
    function = _function_of(hook)
    if function is None or depth > _MAX_DEPTH:
        return False
    code = function.__code__
    instructions = list(dis.get_instructions(code))
    assigned = {one.argval for one in instructions if one.opname.startswith("STORE_FAST")}
    given = set(code.co_varnames[: code.co_argcount]) - assigned

    def is_nothing_new(last: dis.Instruction) -> bool:
        if last.opname.startswith("CALL") and code.co_name == "<lambda>":  # a statement in disguise
            return only_watches(_callee(function, instructions), depth + 1)
        if last.opname.startswith("LOAD_FAST"):
            return last.argval in given and depth == 0
        return last.opname == "LOAD_CONST" and last.argval is None

    returns = [(last, one) for last, one in itertools.pairwise(instructions) if one.opname == "RETURN_VALUE"]
    return all(is_nothing_new(last) and not one.is_jump_target for last, one in returns)


def _function_of(hook: Any) -> types.FunctionType | None:
    """The Python function that runs when it is called."""
    while isinstance(hook, functools.partial | types.MethodType):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    if type(hook) is not types.FunctionType:
        hook = inspect.getattr_static(type(hook), "__call__", None)
    function = inspect.unwrap(hook) if type(hook) is types.FunctionType else None
    return function if type(function) is types.FunctionType else None


def _callee(function: types.FunctionType, instructions: list[dis.Instruction]) -> Any:
    """What a lambda such as `lambda g: writer.add_scalar(...)` calls, found without running anything. Else None."""
    first, *rest = (one for one in instructions if one.opname.startswith("LOAD"))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found = function.__globals__.get(first.argval) if first.opname == "LOAD_GLOBAL" else None
    if first.opname == "LOAD_DEREF" and cells.get(first.argval, types.CellType()) != types.CellType():
        found = cells[first.argval].cell_contents
    for one in itertools.takewhile(lambda one: one.opname in _LOADS_OF_ATTRIBUTES, rest):
        found = inspect.getattr_static(found, one.argval, None)
    return found
