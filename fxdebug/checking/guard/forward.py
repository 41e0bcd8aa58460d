"""Guard mode's forward pass: run natively, screen the output, and keep what a replay would need."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fxdebug import compat, faults
from fxdebug.blame import exception as raised
from fxdebug.blame import output as escape
from fxdebug.capture.context import thread
from fxdebug.checking import policy
from fxdebug.checking import publish as outcome
from fxdebug.checking.errors import is_reported
from fxdebug.checking.guard.replay import StartingPoint
from fxdebug.checking.ledger import Check, Invocation
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import screen
from fxdebug.tensors.containers import outputs_of

TICKETS = "fxdebug.guard"  # the metadata key of the tickets on an output's autograd node

awaiting: "weakref.WeakSet[GuardedCall]" = weakref.WeakSet()


class GuardedCall:
    """A call that may still fail, in its forward or in a later backward."""

    def __init__(self, check: Check, invocation: Invocation) -> None:
        self.check = check
        self.start = StartingPoint(check, invocation)

    def forget(self) -> None:
        if self in self.check.ledger.awaiting_backward:
            self.check.ledger.awaiting_backward.remove(self)


class Ticket:
    """Ties a call to its outputs' graph without the graph owning it.

    The call holds the model's attributes and caches, which may hold that graph, and the garbage collector
    can't see a cycle through autograd. So the ledger owns the call, and drops it when the last ticket goes.
    """

    def __init__(self, call: GuardedCall) -> None:
        self.call = weakref.ref(call)

    def __del__(self) -> None:
        if (call := self.call()) is not None:
            call.forget()


def run(check: Check, invocation: Invocation, dynamo_callback: Any) -> Any:
    """`dynamo_callback` is that of a `torch.compile` around this call, switched off for our own code."""
    call = None
    try:
        call = GuardedCall(check, invocation)
    except Exception as fault:
        faults.contain(fault, "prepare a replay")
    outer = thread.native, thread.guarded, thread.collects_modules
    thread.native, thread.guarded = True, call
    thread.collects_modules = call is not None and invocation.root is None
    try:
        try:
            result = run_natively(
                invocation.call, invocation.module, invocation.args, invocation.kwargs, dynamo_callback
            )
        finally:
            thread.native, thread.guarded, thread.collects_modules = outer
    except Exception as error:
        if call is not None and raised.is_failure(error) and not is_reported(error):
            with faults.contained("find the failing node"):
                outcome.report_failure(call.start.explain_exception(error, "forward"), error)
        raise
    to_raise = None
    if call is not None:
        try:
            to_raise = _judge(call, result)
        except Exception as fault:
            faults.contain(fault, "judge this call's output")
    if to_raise is not None:
        raise to_raise
    return result


def run_natively(call: Any, module: nn.Module | None, args: Any, kwargs: Any, dynamo_callback: Any) -> Any:
    previous = compat.set_dynamo_callback(dynamo_callback) if dynamo_callback is not None else None
    try:
        return call(*args, **kwargs) if module is None else call(module, *args, **kwargs)
    finally:
        if dynamo_callback is not None:
            compat.set_dynamo_callback(previous)


def _judge(call: GuardedCall, result: Any) -> BaseException | None:
    tensors = [result] if type(result) is Tensor else outputs_of(result)
    with compat.no_torch_function():
        _await_backward(call, tensors)
    if call.check.failed or call.check.ledger.options.on_nonfinite == "ignore":
        return None
    message, has_infinity = harm_in(tensors, "the output")
    ledger, call.start.has_returned = call.check.ledger, True
    # Only a replay can tell a written +inf from a computed one. A model that writes them does so on every
    # call, and is spared further replays.
    if not message and (not has_infinity or ledger.writes_infinities):
        return None
    blame = call.start.explain_nonfinite(message, "forward")
    if blame is None:
        ledger.writes_infinities = True
        return None
    return policy.forward_failure(blame, result)


def harm_in(tensors: Sequence[Tensor], subject: str) -> tuple[str, bool]:
    """What is surely wrong with these results, if anything is, and whether one of them holds +inf."""
    message, has_infinity = "", False
    for index, bounds in screen.read_nonfinite(tensors).items():
        if escape.is_harmful(bounds, screen.is_infinite_throughout(tensors[index], bounds)):
            message = message or f"{subject} holds {flag_name(bounds.flag)}"
        has_infinity |= bounds.flag == "inf"
    return message, has_infinity


def _await_backward(call: GuardedCall, tensors: list[Tensor]) -> None:
    ticket = None
    for index, tensor in enumerate(tensors):
        if tensor.requires_grad and compat.gradient_slot(tensor):
            ticket = ticket or Ticket(call)
            compat.free_gently(tensor.grad_fn)
            compat.metadata(tensor).setdefault(TICKETS, []).append((ticket, index, tensor.output_nr))
            if (base := compat.base_of(tensor)) is not None:  # a write to a view takes its node out of the graph
                compat.metadata(base).setdefault(TICKETS, []).append((ticket, ~index, base.output_nr))
    if ticket is not None:
        call.check.ledger.awaiting_backward.append(call)
        awaiting.add(call)


compat.hide_from_dynamo(run_natively, callees_too=False)
