"""The start of an outermost call: whether it is checked, as which model, and by which plan."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fxdebug import compat, compat_fx
from fxdebug.calls import ranks
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import context, stacks
from fxdebug.capture.context import thread
from fxdebug.capture.modules import MARK, tree_of
from fxdebug.capture.recorder import CompiledCall
from fxdebug.checking import trace_mode
from fxdebug.checking.call_inputs import note_inputs
from fxdebug.guard import collectives, whole_weights
from fxdebug.guard import forward as guard
from fxdebug.job.check import Check
from fxdebug.job.job import Job
from fxdebug.job.model import CheckedModel
from fxdebug.job.schedule import Plan
from fxdebug.safety import faults
from fxdebug.tensors import devices


def call_module(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, dynamo_callback: Any) -> Any:
    """Make a module's call, under a check if it has one.

    `dynamo_callback` is that of a `torch.compile` around this call, switched off for our own code.
    """
    if thread.native:  # a guarded function calls a module, whose state a replay will need
        with faults.contained("prepare a replay"):
            if thread.guarded is not None:
                thread.guarded.add_module(module)
        return guard.run_natively(original, module, args, kwargs, dynamo_callback)
    recorder = thread.recorder
    if recorder is not None and not recorder.is_between_calls:  # a compiled part of a traced model
        return recorder.run(CompiledCall(_call_compiled, original, dynamo_callback), module, args, kwargs)

    job = Job.current
    inner = compat.compiled_original(module)
    mark = module.__dict__.get(MARK)
    if mark is None and inner is not None:
        mark = inner.__dict__.get(MARK)
    if compat.in_backward() or context.is_standing_back() or compat_fx.is_compilers_graph(module):
        return _call_unchecked(original, module, args, kwargs, dynamo_callback)
    if mark is not None:
        model, prefix = job.model_of(mark[0]), mark[1]
    elif job.debug_mode is not None:
        model, prefix = job.debug_mode.model_of(module), ""
    else:
        return _call_unchecked(original, module, args, kwargs, dynamo_callback)
    invocation = Invocation(original, module, args, kwargs, caller(), prefix=prefix)
    return start(model, invocation, inner is not None, dynamo_callback)


def start(model: CheckedModel, invocation: Invocation, is_compiled: bool = False, dynamo_callback: Any = None) -> Any:
    """Plan a checked call, and make it."""
    Job.current.observers.call_begins(model, invocation.root, invocation.args)
    number = model.count_call(invocation.prefix)
    is_compiled = is_compiled or dynamo_callback is not None
    if thread.recorder is not None and not is_compiled and _is_part_of_a_programs_loss(model, invocation):
        plan = model.schedule.plan_trace("it has no weights, and so counts as a part of the program's loss")
    else:
        plan = model.schedule.plan_call(invocation, number, is_compiled=is_compiled)
    if plan.is_automatic:
        model.guard.after_backward.clear()
    check = open_check(model, invocation, number, plan)
    if (program := thread.recorder) is not None:
        return program.take_call(check, invocation, functools.partial(_run, check, invocation, dynamo_callback))
    return _run(check, invocation, dynamo_callback)


def open_check(model: CheckedModel, invocation: Invocation, number: int, plan: Plan) -> Check:
    check = Check.begin(model, number, plan)
    if devices.is_distributed():
        with faults.contained("follow FSDP and DTensor"):
            whole_weights.patch()
            collectives.patch()
        if plan.reads_at_once and not (plan.is_guarded or model.guard.awaiting_backward):
            whole_weights.let_go()  # its inputs may be larger than any before, and need the room
    if ranks.has_peers():
        check.syncs_gradients = ranks.syncs_gradients(invocation.root)
    if model.options.verbose:
        print_plan(check, invocation.prefix)
    return check


def print_plan(check: Check, path: str = "") -> None:
    """For `verbose=True`, say how this call of the model, or of its part at this path, is checked."""
    from fxdebug.calls.verbose import print_line  # which loads the reading of source files

    name = f"{check.model.name}.{path}" if path else check.model.name
    print_line(f"fxdebug: call {check.number:,} of {name} is {check.plan}")


def is_outermost(*, is_of_gradients: bool = False) -> bool:
    """Whether a checked function called now starts a check, rather than being a part of one.

    In a backward pass it is a recomputation, unless it is there to compute the gradients.
    """
    is_recomputed = compat.in_backward() and not is_of_gradients
    is_free = thread.recorder is None or thread.recorder.is_between_calls
    return is_free and not (thread.native or is_recomputed or context.is_standing_back())


def caller() -> stacks.RawStack:
    """The user's line that made the call. Frame 1 is always ours, so the search starts above it."""
    return stacks.nearest_user_frame(sys._getframe(2))


def _is_part_of_a_programs_loss(model: CheckedModel, invocation: Invocation) -> bool:
    """Whether this is a module without weights that only the program checks. A loss is recorded op by op."""
    debug_mode = Job.current.debug_mode
    if debug_mode is None or model.incidents is not debug_mode.incidents or model.options.mode != "auto":
        return False
    return invocation.module is not None and not tree_of(invocation.module).has_weights


def _run(check: Check, invocation: Invocation, dynamo_callback: Any) -> Any:
    if not check.is_folded:  # or else the program has noted them
        note_inputs(check, invocation.root, invocation.args, invocation.kwargs)
    if check.plan.is_guarded:
        return guard.run(check, invocation, dynamo_callback)
    return trace_mode.run(check, invocation)


def _call_compiled(original: Any, dynamo_callback: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return guard.run_natively(original, module, args, kwargs, dynamo_callback)


def _call_unchecked(original: Any, module: nn.Module, args: Any, kwargs: Any, dynamo_callback: Any) -> Any:
    if thread.recorder is not None and Job.current.debug_mode is None:  # a program has called `set_debug(False)`
        context.drop_recorder()
    return guard.run_natively(original, module, args, kwargs, dynamo_callback)
