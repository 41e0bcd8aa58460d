"""Finding code that handles `.grad.data`. A write through that moves no version, so only the code can tell of it."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fxdebug.capture.stacks import is_own_script

Namespace = dict[str, Any]


def may_use_gradient_data(first: CodeType, first_globals: Namespace) -> bool:
    """Whether this code names both `grad` and `data`, or leads to code of the user's that does."""
    pending, seen = [(first, first_globals)], set()
    while pending:
        code, namespace = pending.pop()
        if "grad" in code.co_names and "data" in code.co_names:
            return True
        if code not in seen:
            seen.add(code)
            pending += [(inner, namespace) for inner in code.co_consts if isinstance(inner, CodeType)]
            pending += [(function.__code__, function.__globals__) for function in _functions_named(code, namespace)]
    return False


def _functions_named(code: CodeType, namespace: Namespace) -> Iterator[FunctionType]:
    """The user's functions that the code names: its globals, and the members of the classes and modules among those."""
    holders = [vars(item) for item in list(namespace.values()) if issubclass(type(item), type | ModuleType)]
    for holder in (namespace, *holders):
        for item in map(holder.get, code.co_names):
            if type(item) is FunctionType:
                item = inspect.unwrap(item)  # past a decorator such as `no_grad`
            if type(item) is FunctionType and is_own_script(item.__code__.co_filename):
                yield item
