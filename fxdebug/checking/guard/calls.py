"""The guarded calls that a backward pass may still reach."""

import weakref

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture.tape import Tape
from fxdebug.checking.guard.memory import MAX_AWAITING
from fxdebug.checking.guard.start import StartingPoint
from fxdebug.checking.invocation import Invocation
from fxdebug.checking.ledger import Check
from fxdebug.weak import WeakTable

TICKETS = "fxdebug.guard"  # the metadata key of the tickets on an output's autograd node


class Ticket:
    """Ties a call to its outputs' graph without the graph owning it.

    The call holds the model's attributes and caches, which may hold that graph, and the garbage collector
    can't see a cycle through autograd. So the model's `GuardMemory` owns the call, for as long as the ticket lives.
    """

    def __init__(self, call: "GuardedCall") -> None:
        self.call = weakref.ref(call)


class GuardedCall:
    """A call that may still fail, in its forward or in a later backward."""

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
        """The graph is freed. The default mode keeps the call until the next, to explain a second pass."""
        if self._ticket is not None:
            self.memory.spent.append(self._ticket)
        if not self.check.may_be_traced:
            self.memory.forget_spent()


awaiting: WeakTable[GuardedCall, None] = WeakTable()  # of all models
