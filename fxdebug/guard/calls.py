"""The guarded calls that a backward pass may still reach."""

import functools
import weakref
from collections.abc import Callable

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.calls.invocation import Invocation
from fxdebug.capture.tape import Tape
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.job.guard_memory import MAX_AWAITING
from fxdebug.job.model import Check
from fxdebug.safety.weak import WeakTable

TICKETS = "fxdebug.guard"  # the metadata key of the tickets on an output's autograd node


class Ticket:
    """Ties a call to its outputs' graph without the graph owning it.

    The call holds the model's attributes and caches, which may hold that graph, and the garbage collector
    can't see a cycle through autograd. So the model's `GuardMemory` owns the call, for as long as the ticket lives.
    """

    def __init__(self, call: "GuardedCall") -> None:
        self.call: Callable[[], GuardedCall | None] = weakref.ref(call)


class GuardedCall:
    """A call that may still fail, in its forward or in a later backward."""

    is_spent = False  # an earlier backward pass has freed its graph
    tape: Tape | None = None  # if the call was a sample, and so recorded as well
    _ticket: "weakref.ref[Ticket] | None" = None

    def __init__(self, check: Check, invocation: Invocation) -> None:
        self.check = check
        self.memory = check.ledger.guard
        self.start = StartingPoint(check, invocation)

    def add_module(self, module: nn.Module) -> None:
        self.start.add_module(module)

    def await_backward(self, outputs: list[Tensor]) -> None:
        """Leave a ticket on each output's node, with the output's index and its slot in that node."""
        ticket = Ticket(self)
        for index, tensor in enumerate(outputs):
            if tensor.requires_grad and compat.gradient_slot(tensor):
                self._ticket = weakref.ref(ticket)
                compat.free_gently(tensor.grad_fn)
                compat.metadata(tensor).setdefault(TICKETS, []).append((ticket, index, tensor.output_nr))
                if (base := compat.base_of(tensor)) is not None:  # a write to a view takes its node out of the graph
                    compat.metadata(base).setdefault(TICKETS, []).append((ticket, ~index, base.output_nr))
        if self._ticket is not None:
            self.memory.awaiting_backward[ticket] = self
            self.memory.awaiting_backward.keep_latest(MAX_AWAITING)
            awaiting[self] = None

    def end_backward(self) -> None:
        """The graph is freed. The default mode keeps enough to explain a second pass through it, as a trace would."""
        ticket = None if self._ticket is None else self._ticket()
        if ticket is None:
            return
        self.memory.awaiting_backward.pop(ticket)
        if self.check.may_be_traced and self.start.invocation.module is not None:
            self.memory.spent[ticket] = spent = _SpentCall(self)
            ticket.call, awaiting[spent] = functools.partial(_revive, weakref.ref(spent)), None

    def kept_until_the_next(self) -> "Callable[[], GuardedCall | None]":
        """For a module's call that gave no graph, and so gets no ticket."""
        self.memory.spent[self.memory] = spent = _SpentCall(self)
        return functools.partial(_revive, weakref.ref(spent))


class _SpentCall:
    """It holds the inputs and not the model, which the user may delete while the loss lives on."""

    def __init__(self, call: GuardedCall) -> None:
        invocation = call.start.invocation
        self.check, self.nodes = call.check, (call.start.first_node, call.start.end_node)
        self.model = weakref.ref(invocation.module)
        self.rest = invocation.args, invocation.kwargs, invocation.caller, None, invocation.prefix
        self.function = invocation.call


def _revive(ref: "weakref.ref[_SpentCall]") -> GuardedCall | None:
    """A replay from the model's present state still makes the same graph."""
    spent = ref()
    if spent is None or (model := spent.model()) is None:
        return None
    call = GuardedCall(spent.check, Invocation(spent.function, model, *spent.rest))
    call.is_spent = call.start.has_returned = True
    call.start.first_node, call.start.end_node = spent.nodes
    return call


awaiting: WeakTable[GuardedCall | _SpentCall, None] = WeakTable()  # of all models
