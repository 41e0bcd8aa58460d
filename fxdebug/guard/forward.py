"""Guard mode's forward pass: run natively, screen the output, and keep what a replay would need."""

from typing import Any

from torch import nn

from fxdebug import compat
from fxdebug.blame.exception import is_failure
from fxdebug.calls.errors import is_reported
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import context
from fxdebug.guard import explanations, replay, replay_check, sampling
from fxdebug.guard.calls import GuardedCall
from fxdebug.guard.doubtful_results import complaint, doubtful_results
from fxdebug.job.check import Check
from fxdebug.job.job import Job
from fxdebug.job.observer import ReturnedCall
from fxdebug.reporting import policy, publish, refused_backward
from fxdebug.safety import faults
from fxdebug.tensors import screen
from fxdebug.tensors.containers import outputs_of


def run(check: Check, invocation: Invocation, dynamo_callback: Any) -> Any:
    """Make a guarded call. `dynamo_callback` is that of a `torch.compile` around it, switched off for our own code."""
    call, out_dir = _prepare(check, invocation), check.options.out_dir
    collects_modules = call is not None and invocation.module is None and invocation.owner is None
    try:
        if call is None or check.plan.is_native:
            what = invocation.call, invocation.module, invocation.args, invocation.kwargs, dynamo_callback
            result = context.call_guarded(call, out_dir, collects_modules, run_natively, *what)
        else:
            result = context.call_guarded(call, out_dir, collects_modules, sampling.run, call)
        to_raise = None
        try:
            to_raise = None if call is None else _judge(call, result)
        except Exception as fault:
            faults.contain(fault, "judge this call's output")
    except Exception as error:
        if call is not None and not check.is_folded and is_failure(error) and not is_reported(error):
            with faults.contained("find the failing node"):
                publish.report_failure(check, explanations.explain_exception(call.start, error), error)
        raise
    if call is not None and call.tape is not None:
        Job.current.observers.call_ended(ReturnedCall(check, invocation.root, call.tape))
    if to_raise is not None:
        raise to_raise
    return result


def _prepare(check: Check, invocation: Invocation) -> GuardedCall | None:
    """Keep what a replay would need. None after a fault of ours."""
    try:
        call = GuardedCall(check, invocation)
    except Exception as fault:
        faults.contain(fault, "prepare a replay")
        return None
    if check.is_folded:
        check.guarded_call = call
    return call


def run_natively(call: Any, module: nn.Module | None, args: Any, kwargs: Any, dynamo_callback: Any) -> Any:
    """Make the call with Dynamo back on. It compiles each frame that starts then, so this one makes the call itself."""
    try:
        if dynamo_callback is not None:
            compat.set_dynamo_callback(dynamo_callback)
        return call(*args, **kwargs) if module is None else call(module, *args, **kwargs)
    finally:
        if dynamo_callback is not None:
            compat.set_dynamo_callback(None)


def _judge(call: GuardedCall, result: Any) -> BaseException | None:
    """Screen the call's results, and replay it if one may be a failure. Returns what to raise."""
    check, start = call.check, call.start
    tensors = outputs_of(result)
    start.has_returned = True
    start.end_node = compat.next_sequence_nr()
    with compat.no_torch_function():
        call.await_backward(tensors)
        refused_backward.note_return(check, start.invocation, tensors, lambda: replay.on_demand(call))
        if check.plan.is_automatic:
            replay_check.after_a_guarded_call(start)
    if check.is_folded:
        return None
    found = screen.read_nonfinite(tensors)
    start.wait()
    if not found and len(tensors) == 1:
        return None
    doubtful = [one for one in doubtful_results(tensors, found, check.model) if one not in call.memory.meant]
    if not doubtful or check.failed or check.options.on_nonfinite == "ignore":
        return None
    if start.backwards:  # its loss has been judged, and may be gone: a step often returns only metrics
        doubtful = [one._replace(may_be_a_metric=tensors[one.slot].ndim <= 1) for one in doubtful]
    blame = explanations.explain_nonfinite(start, complaint(doubtful, "the output"), "forward")
    if blame is None or blame.red is None:
        check.model.schedule.trace_for_a_while()
    if blame is not None:
        return policy.end_forward(check, blame, result)
    if not check.plan.is_automatic:  # a model that means them has them in call after call
        call.memory.meant.update(doubtful)
    return None


compat.hide_from_dynamo(run_natively, callees_too=False)
