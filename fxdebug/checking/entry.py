"""The start of an outermost call: whether it is checked, under which ledger and in which mode."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxdebug import compat
from fxdebug.calls import ranks
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.calls.options import Options
from fxdebug.capture import context, stacks
from fxdebug.capture.context import thread
from fxdebug.capture.modules import MARK
from fxdebug.capture.recorder import CompiledCall
from fxdebug.checking import trace_mode
from fxdebug.checking.call_inputs import note_beginning
from fxdebug.guard import forward as guard
from fxdebug.job.incidents import Incidents
from fxdebug.job.model import Check, Ledger, ledger_of_stored
from fxdebug.job.schedule import Way
from fxdebug.safety import faults
from fxdebug.safety.weak import WeakTable


class Debugging:
    """One `set_debug(True)`. Each model has a ledger of its own, and they share their incidents and `max_reports`."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.incidents = Incidents()
        self._ledgers: WeakTable[Callable[..., Any], Ledger] = WeakTable()

    def ledger(self, model: Callable[..., Any]) -> Ledger:
        known = self._ledgers.get(model)
        return known or self._ledgers.setdefault(model, Ledger(self.options, name_of(model), self.incidents))


debugging: Debugging | None = None


def call_module(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, dynamo_callback: Any) -> Any:
    """`dynamo_callback` is that of a `torch.compile` around this call, switched off for our own code."""
    if thread.native:  # a guarded function calls a module, whose state a replay will need
        with faults.contained("prepare a replay"):
            if thread.guarded is not None:
                thread.guarded.add_module(module)
        return guard.run_natively(original, module, args, kwargs, dynamo_callback)
    recorder = thread.recorder
    if recorder is not None and not recorder.is_between_calls:  # a compiled part of a traced model
        return recorder.run(CompiledCall(_call_compiled, original, dynamo_callback), module, args, kwargs)
    inner = compat.compiled_original(module)
    mark = module.__dict__.get(MARK) or (inner.__dict__.get(MARK) if inner is not None else None)
    if compat.in_backward() or context.is_standing_back() or compat.is_compilers_graph(module):
        return _call_unchecked(original, module, args, kwargs, dynamo_callback)
    if mark is not None:
        ledger, prefix = ledger_of_stored(mark[0]), mark[1]
    elif debugging is not None:
        ledger, prefix = debugging.ledger(module), ""
    else:
        return _call_unchecked(original, module, args, kwargs, dynamo_callback)
    invocation = Invocation(original, module, args, kwargs, caller(), prefix=prefix)
    return start(ledger, invocation, inner is not None, dynamo_callback)


def _call_compiled(original: Any, dynamo_callback: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return guard.run_natively(original, module, args, kwargs, dynamo_callback)


def _call_unchecked(original: Any, module: nn.Module, args: Any, kwargs: Any, dynamo_callback: Any) -> Any:
    if thread.recorder is not None and debugging is None:  # a program has called `set_debug(False)`
        context.drop_recorder()
    return guard.run_natively(original, module, args, kwargs, dynamo_callback)


def caller() -> stacks.RawStack:
    """The user's line that made the call. Frame 1 is always ours, so the search starts above it."""
    return stacks.nearest_user_frame(sys._getframe(2))


def start(ledger: Ledger, invocation: Invocation, is_compiled: bool = False, dynamo_callback: Any = None) -> Any:
    """Recording inside compiled code would recompile it or change its results, so that is always guarded."""
    check = open_check(ledger, invocation)
    check.is_compiled = is_compiled or dynamo_callback is not None
    check.is_guarded = check.is_compiled or (ledger.options.mode == "guard" and not _is_lazy(check, invocation))
    if ledger.options.mode == "auto" and not (check.is_compiled or ledger.options.verbose):
        _choose(check, invocation)
    if (program := thread.recorder) is not None:
        return program.take_call(check, invocation, functools.partial(_run, check, invocation, dynamo_callback))
    return _run(check, invocation, dynamo_callback)


def open_check(ledger: Ledger, invocation: Invocation) -> Check:
    check = ledger.open_check(next(ledger.calls[invocation.prefix]))
    if ranks.has_peers():
        check.syncs_gradients = ranks.syncs_gradients(invocation.root)
    return check


def note_inputs(check: Check, invocation: Invocation) -> None:
    try:
        with compat.no_torch_function():
            note_beginning(check, invocation.root, invocation.args, invocation.kwargs)
    except Exception as fault:
        faults.contain(fault, "note this call's inputs")


def _is_lazy(check: Check, invocation: Invocation) -> bool:
    """The call that gives lazy modules their weights can't be replayed."""
    root = invocation.root if check.step == 1 else None
    return root is not None and any(map(nn.parameter.is_lazy, (*root.parameters(), *root.buffers())))


def _choose(check: Check, invocation: Invocation) -> None:
    check.ledger.guard.spent.keep_latest(0)
    size, has_grad = None, torch.is_grad_enabled()
    if has_grad:
        with compat.no_torch_function():
            size = sum([x.numel() for x in (*invocation.args, *invocation.kwargs.values()) if type(x) is torch.Tensor])
    kind = invocation.prefix, has_grad, invocation.root is not None and invocation.root.training
    way = check.ledger.pace.choose(check.step, kind, size)
    if check.reads_at_once and way in (Way.GUARDED, Way.SAMPLED):  # there has just been a failure
        way = Way.CLOSELY
    elif compat.dispatch_mode_count() and way in (Way.GUARDED, Way.SAMPLED):  # it would count a replay's ops too
        way = Way.TRACED
    check.may_be_traced, check.is_guarded = True, way in (Way.GUARDED, Way.SAMPLED)
    check.is_studied = way in (Way.STUDIED, Way.SAMPLED)
    check.reads_at_once |= way in (Way.STUDIED, Way.CLOSELY)


def _run(check: Check, invocation: Invocation, dynamo_callback: Any) -> Any:
    if not check.is_a_node:
        note_inputs(check, invocation)
    if check.is_guarded:
        return guard.run(check, invocation, dynamo_callback)
    return trace_mode.run(check, invocation)


def is_outermost() -> bool:
    """Whether a checked function called now starts a check, rather than being a part of one."""
    is_free = thread.recorder is None or thread.recorder.is_between_calls
    return is_free and not (thread.native or compat.in_backward() or context.is_standing_back())
