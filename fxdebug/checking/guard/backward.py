"""Guard mode's backward pass: screen the leaves' gradients, and replay the call if one isn't finite."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.capture.backward.hooks import BackwardPass, is_scaled, walk
from fxdebug.capture.context import thread
from fxdebug.capture.tape import SHALLOW
from fxdebug.checking import policy, ranks
from fxdebug.checking import publish as outcome
from fxdebug.checking.guard import forward as guard
from fxdebug.checking.guard.forward import TICKETS, GuardedCall
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import screen


class Guards:
    """The guarded calls that one backward pass runs through, or inside of."""

    def __init__(self, watched: BackwardPass, retains_graph: bool) -> None:
        self._watched = watched
        self._retains_graph = retains_graph
        self._hooks: list[Any] = []
        self._arrived: dict[GuardedCall, dict[int, Tensor]] = {}  # the gradients of each call's outputs
        self._outputs: list[Any] = []
        self._is_whole = True  # the leaves are the calls' parameters, so their graphs need no walk

    @classmethod
    def find(cls, watched: BackwardPass, retains_graph: bool, accumulates: bool) -> "Guards | None":
        guards = cls(watched, retains_graph)
        if thread.guarded is not None and accumulates and not compat.in_backward():
            thread.guarded.start.backwards += 1
            guards._arrived[thread.guarded] = {}
            guards._outputs, guards._is_whole = list(watched.roots), False
        nodes = list(watched.roots) if guard.awaiting else []
        seen = set(nodes)
        for node in nodes:
            if not (TICKETS in node.metadata and guards._await(node)):
                below = {child for child, _ in node.next_functions if child is not None} - seen
                seen |= below
                nodes += [child for child in below if type(child) is not compat.AccumulateGrad]
        for node in nodes[SHALLOW:]:
            compat.free_gently(node)
        return guards if guards._arrived else None

    def _await(self, node: Any) -> bool:
        """Keep the gradient that reaches an output. True if nothing below it needs to be looked at."""
        is_whole = False
        for ticket, index, slot in node.metadata[TICKETS]:
            if (call := ticket.call()) is not None:
                keep = functools.partial(_keep, self._arrived.setdefault(call, {}), index, slot)
                self._hooks.append(node.register_prehook(keep))
                self._outputs.append(node)
                is_whole = call.check.ledger.only_parameters_are_leaves and not call.start.has_history()
                self._is_whole &= is_whole
        return is_whole

    def judge_loss(self, losses: Sequence[Tensor]) -> BaseException | None:
        """For a backward inside a guarded step: now, while the weights are still those that made the loss."""
        call = thread.guarded
        if call not in self._arrived or not (message := guard.harm_in(losses, "the loss")[0]):
            return None
        blame = None if is_scaled(self._watched.nodes) else call.start.explain_nonfinite(message, "forward")
        return None if blame is None else policy.forward_failure(blame, losses)

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for call in () if self._retains_graph else self._arrived:
            call.forget()

    def report_exception(self, error: Exception) -> None:
        calls = [call for call, arrived in self._arrived.items() if arrived or call is thread.guarded]
        blames = (call.start.explain_exception(error, "backward", self._arrived[call]) for call in calls)
        if (blame := _best(blames)) is not None:
            outcome.report_failure(blame, error)

    def judge(self, inputs: Sequence[Any], results: Sequence[Tensor | None] | None) -> BaseException | None:
        """`results` are those of `torch.autograd.grad`, or None after `backward`."""
        checks = [call.check for call in self._arrived]
        if results is not None:
            bad = screen.read_nonfinite([result for result in results if result is not None])
            is_new = bad and not any(check.failed for check in checks) and not is_scaled(self._watched.nodes)
            blame = self._explain(next(iter(bad.values()))) if is_new else None
            return policy.unless_peers(checks[0].ledger, outcome.report_nonfinite(blame)) if blame else None
        found = screen.first_bad_gradient(self._leaves())
        if found is None and len(checks) == 1 and not ranks.has_peers():
            checks[0].ledger.note_backward(checks[0], is_finite=True)
            return None
        is_real = found is not None and not is_scaled(self._watched.nodes)
        error = self._report(found) if found is not None and is_real else None
        for check in sorted(checks, key=lambda check: check.step or 0):
            check.ledger.note_backward(check, is_finite=found is None)
        if not ranks.has_peers():
            return error
        if error is not None:
            policy.postpone(checks[0].ledger, error)
        roots = [root for call in self._arrived for root in call.start.roots]
        if not policy.are_gradients_reduced(checks, roots):
            return None
        return policy.release(checks, others_know=is_real and self._owner(found) is not None)

    def _leaves(self) -> list[Tensor]:
        """The graph shows neither the parameters inside a reentrant checkpoint nor FSDP's shards."""
        parameters = [p for call in self._arrived for p in call.start.parameters if p is not None]
        if self._is_whole and len(self._arrived) == 1:
            return parameters
        leaves = {id(parameter): parameter for parameter in parameters}
        count = len(leaves)
        leaves |= {
            id(node.variable): node.variable for node in walk(self._outputs) if type(node) is compat.AccumulateGrad
        }
        for call in self._arrived:
            call.check.ledger.only_parameters_are_leaves = len(leaves) == count and len(call.start.roots) == 1
        return list(leaves.values())

    def _owner(self, found: tuple[Tensor, screen.Bounds] | None) -> GuardedCall | None:
        """The call whose parameter this leaf is. Those come first among the leaves."""
        owners = (call for call in self._arrived if found and any(p is found[0] for p in call.start.parameters))
        return next(owners, None)

    def _report(self, found: tuple[Tensor, screen.Bounds]) -> BaseException | None:
        calls = list(self._arrived)
        if any(call.check.failed or call.check.ledger.is_unsynced_failure for call in calls):
            return None
        blame = self._explain(found[1])
        if blame is not None and blame.red is None:
            if any(call.check.ledger.gradients_are_bad for call in calls):
                return None  # what an earlier backward left in `.grad`
            owner = self._owner(found)
            if blame.replayed and owner is None and any(call.start.has_history() for call in calls):
                return None  # it was born in the code before the call
            if blame.replayed and owner is not None and ranks.has_peers():
                return policy.report_received(owner.start.bare_tape(), *found)
        if blame is not None and ranks.has_peers():
            policy.postpone(blame.tape.check.ledger, None)
        return outcome.report_nonfinite(blame) if blame else None

    def _explain(self, bounds: screen.Bounds) -> Blame | None:
        if all(call.check.ledger.options.on_nonfinite == "ignore" for call in self._arrived):
            return None
        message = f"a leaf's gradient holds {flag_name(bounds.flag)}"
        calls = self._arrived.items()
        return _best(call.start.explain_nonfinite(message, "backward", arrived) for call, arrived in calls)


def _keep(arrived: dict[int, Tensor], index: int, slot: int, gradients: Sequence[Tensor | None]) -> None:
    if (gradient := gradients[slot]) is not None:
        arrived[index] = gradient


def _best(blames: Any) -> Blame | None:
    """Of several calls, the one in which the failure began, rather than one that it only passed through."""
    weaker: list[Blame] = []
    for blame in blames:
        if blame.red is not None and blame.red is not blame.tape.output:
            return blame
        weaker.append(blame)
    return min(weaker, key=lambda blame: blame.red is None, default=None)
