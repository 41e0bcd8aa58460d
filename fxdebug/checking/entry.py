"""The start of an outermost call: whether it is checked, under which ledger and in which mode."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fxdebug import compat, faults
from fxdebug.capture import stacks
from fxdebug.capture.context import thread
from fxdebug.capture.modules import MARK
from fxdebug.capture.recorder import CompiledCall
from fxdebug.checking import ranks, trace_mode
from fxdebug.checking.guard import forward as guard
from fxdebug.checking.invocation import Invocation, name_of
from fxdebug.checking.ledger import Check, Ledger, ledger_of_stored
from fxdebug.checking.options import Options
from fxdebug.weak import WeakTable


class Debugging:
    """One `set_debug(True)`. Each module has a ledger of its own, and `max_reports` counts for them all."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._reports = itertools.count(1)
        self._ledgers: WeakTable[nn.Module, Ledger] = WeakTable()

    def ledger(self, module: nn.Module) -> Ledger:
        known = self._ledgers.get(module)
        return known or self._ledgers.setdefault(module, Ledger(self._options, name_of(module), self._reports))


debugging: Debugging | None = None


def call_module(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, dynamo_callback: Any) -> Any:
    """`dynamo_callback` is that of a `torch.compile` around this call, switched off for our own code."""
    if thread.native:  # a guarded function calls a module, whose state a replay will need
        with faults.contained("prepare a replay"):
            if thread.guarded is not None:
                thread.guarded.add_module(module)
        return guard.run_natively(original, module, args, kwargs, dynamo_callback)
    if (recorder := thread.recorder) is not None:  # a compiled part of a traced model
        return recorder.run(CompiledCall(_call_compiled, original, dynamo_callback), module, args, kwargs)
    inner = compat.compiled_original(module)
    mark = module.__dict__.get(MARK) or (inner.__dict__.get(MARK) if inner is not None else None)
    if compat.in_backward() or compat.is_being_traced():
        return guard.run_natively(original, module, args, kwargs, dynamo_callback)
    if mark is not None:
        ledger, prefix = ledger_of_stored(mark[0]), mark[1]
    elif debugging is not None:
        ledger, prefix = debugging.ledger(module), ""
    else:
        return guard.run_natively(original, module, args, kwargs, dynamo_callback)
    invocation = Invocation(original, module, args, kwargs, caller(), prefix=prefix)
    return start(ledger, invocation, inner is not None, dynamo_callback)


def _call_compiled(original: Any, dynamo_callback: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return guard.run_natively(original, module, args, kwargs, dynamo_callback)


def caller() -> stacks.RawStack:
    """The user's line that made the call. Frame 1 is always ours, so the search starts above it."""
    return stacks.nearest_user_frame(sys._getframe(2))


def start(ledger: Ledger, invocation: Invocation, is_compiled: bool = False, dynamo_callback: Any = None) -> Any:
    """Recording inside compiled code would recompile it or change its results, so that is always guarded."""
    is_compiled = is_compiled or dynamo_callback is not None
    check = Check(ledger, next(ledger.calls[invocation.prefix]), is_compiled)
    if ranks.has_peers():
        check.syncs_gradients = ranks.syncs_gradients(invocation.root)
    if is_compiled or ledger.options.mode == "guard":
        return guard.run(check, invocation, dynamo_callback)
    return trace_mode.run(check, invocation)


def is_outermost() -> bool:
    """Whether a checked function called now starts a check, rather than being a part of one."""
    return thread.recorder is None and not (thread.native or compat.in_backward() or compat.is_being_traced())
