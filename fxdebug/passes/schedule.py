"""The passes that a user gives, as one callable that hands each of them to us in its turn."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx, nn
from torch.fx.passes import pass_manager
from torch.fx.passes.infra.pass_manager import PassManager

from fxdebug import compat_fx
from fxdebug.calls.invocation import name_of
from fxdebug.safety.interrupts import let_through

Pass = Callable[[Any], Any]
Runner = Callable[[Pass, str, Any], Any]  # takes a pass, its place among the passes, and the module for it

_MANAGERS = (PassManager, pass_manager.PassManager)


class Schedule:
    """A PassManager runs its passes itself, so that its steps, checks and `recompile` are as they will be in use."""

    def __init__(self, passes: Any, runner: Runner) -> None:
        self._runner = runner
        self._calls: list[int] = []  # of each pass so far
        self.run = self._of_manager(passes) if isinstance(passes, _MANAGERS) else self._of_list(passes)

    def __len__(self) -> int:
        return len(self._calls)

    def _of_list(self, passes: Any) -> Pass:
        if not isinstance(passes, Iterable) or isinstance(passes, str | dict | set):
            advice = "; put a single pass in a list" if callable(passes) else ""
            raise TypeError(f"passes must be a PassManager or a list of passes, not {type(passes).__name__}{advice}")
        wrapped = list(map(self._wrapped, passes))

        def run(module: Any) -> Any:
            for function in wrapped:
                module = module_in(function(module), module)
            return module

        return run

    def _of_manager(self, manager: Any) -> Pass:
        own = copy.copy(manager)
        try:
            own.solve_constraints() if isinstance(own, PassManager) else own.validate()
        except RuntimeError as error:
            let_through(error)
            raise ValueError(f"the PassManager's constraints can't be met: {error}") from error
        own.passes, own.constraints = list(map(self._wrapped, own.passes)), []
        return own

    def _wrapped(self, function: Any) -> Pass:
        if isinstance(function, _MANAGERS):
            return self._of_manager(function)
        index = len(self._calls)
        if isinstance(function, type):
            raise TypeError(f"pass {index + 1} is the class {function.__name__}; give an object of it, or a function")
        if not callable(function):
            raise TypeError(f"pass {index + 1} must be callable, not {type(function).__name__}")
        self._calls.append(0)

        def run(module: Any) -> Any:
            self._calls[index] += 1
            again = f", round {self._calls[index]}" if self._calls[index] > 1 else ""
            return self._runner(function, f"pass {index + 1} of {len(self)}{again}", module)

        run.__name__ = name_of_pass(function)
        return run


def module_in(result: Any, given: Any) -> Any:
    """The module that a pass has returned, or the one that it was given if it only tells of its edits."""
    if isinstance(result, torch.export.ExportedProgram):
        return compat_fx.unguarded_module(result)
    if isinstance(result, nn.Module):
        return result
    is_a_list_of_matches = isinstance(result, list) and not any(isinstance(item, nn.Module) for item in result)
    if result is None or isinstance(result, bool | fx.graph.PythonCode) or is_a_list_of_matches:
        return given
    return getattr(result, "graph_module", result)


def name_of_pass(function: Any) -> str:
    """A wrapper around an object or a partial has no name worth giving."""
    inner = getattr(function, "__wrapped__", None)
    return name_of(function) if inner is None or hasattr(inner, "__name__") else name_of_pass(inner)


def code_of_pass(function: Any) -> Any:
    """The code object of the function that does its work, or None."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return code_of_pass(function.func)
    for candidate in (function, getattr(function, "call", None), type(function).__call__):
        if (code := getattr(candidate, "__code__", None)) is not None:
            return code
    return None
