"""The calls that are one node of a program's step, and putting a guarded one's replay in that node's place."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxdebug import compat
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Op, Taint, Value
from fxdebug.guard import replay
from fxdebug.guard.calls import GuardedCall
from fxdebug.guard.doubtful_results import Look
from fxdebug.job.model import Check
from fxdebug.safety.interrupts import ensuring
from fxdebug.tensors import screen
from fxdebug.tensors.containers import outputs_of

_MAX_UNFOLDED = 8  # for one failure


@dataclass(eq=False)
class Guest:
    check: Check
    op: Op
    call: Callable[[], GuardedCall | None] = lambda: None  # for as long as it can be replayed
    why_folded: str = ""
    looks: Sequence[Look] = ()  # of its doubtful results

    def keep(self, call: GuardedCall) -> None:
        """A call holds its inputs. Unless its output is bad or has lost its graph, it lasts only until its backward."""
        is_bad = any(isinstance(value.taint, Taint) for value in self.op.outputs)
        is_bad |= call.start.has_grad and not any(value.requires_grad for value in self.op.outputs)
        self.call = (lambda: call) if is_bad else weakref.ref(call)

    def let_go(self) -> None:
        self.call = lambda: None


def unfold_behind(host: Recorder, guests: dict[Op, Guest], failed: Sequence[Value]) -> bool:
    """Unfold the guests that these values come from. A compiled one stays a node unless it has handed on the fault."""
    ops, wanted, found = host.tape.ops, set(failed), []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs):
            wanted.update(op.inputs)
            found += [guests[op]] if op in guests and guests[op].call() is not None else []
    tainted = [guest for guest in found if any(isinstance(value.taint, Taint) for value in guest.op.outputs)]
    chosen = [*reversed(tainted), *(guest for guest in found if guest not in tainted and not guest.check.is_compiled)]
    return any([unfold(host, guest) for guest in sorted(chosen[:_MAX_UNFOLDED], key=found.index, reverse=True)])  # noqa: C419


def unfold(host: Recorder, guest: Guest) -> bool:
    """False if it stays a node, since no replay gave the same results."""
    call, tape, node = guest.call(), host.tape, guest.op
    guest.let_go()
    if call is None:
        return False
    at, was = tape.ops.index(node), (tape.reads_at_once, tape.is_measured)
    later, twins = tape.ops[at + 1 :], list[Value]()

    def mend() -> None:
        tape.ops[at:] = [op for op in tape.ops[at:] if op not in done] + later if twins else [node, *later]
        tape.reads_at_once, tape.is_measured = was
        for index, op in enumerate(tape.ops[at:], at):
            for value in op.outputs:
                value.op = index

    done = {node, *later}
    with ensuring(mend), compat.with_torch_function():
        del tape.ops[at:]
        tape.reads_at_once = tape.is_measured = True
        outcome = replay.attempt(call.start, host)
        with compat.no_torch_function():
            twins = _twins(outcome, node)
        end = len(tape.ops)
    if not twins:
        guest.why_folded = (
            f"{outcome.obstacle}, so it is one node." if outcome.obstacle else replay.not_repeated(call.start)
        )
        guest.check.ledger.pace.distrust_replays()
        return False
    _take_over(node, tape.ops[at:end])
    _hand_on(host, node, twins, later)
    return True


def _twins(outcome: replay.Outcome, node: Op) -> list[Value]:
    """The replay's values for the node's results, if they have the same sizes and flags."""
    if outcome.recorder is None or outcome.blame is not None:
        return []
    tensors = outputs_of(outcome.result)
    twins, found = list(map(outcome.recorder.value_of, tensors)), screen.read_nonfinite(tensors)
    for index, bounds in found.items():
        outcome.recorder.values.tracker.recheck(twins[index], tensors[index], bounds)
    return twins if list(map(_looks, twins)) == list(map(_looks, node.outputs)) else []


def _looks(value: Value) -> tuple[object, ...]:
    return tuple(value.shape), value.taint.bounds.flag if isinstance(value.taint, Taint) else None


def _take_over(node: Op, ops: Sequence[Op]) -> None:
    """Give the replay's ops the call's own line, and its last op the call's autograd nodes."""
    for op in ops:
        op.first_node = op.end_node = 0
        *_, outermost, _ = op.scope, *op.scope.outwards()
        if outermost.site is not None and node.scope.site is not None:
            outermost.stack = node.scope.stack
    if ops:
        ops[-1].first_node, ops[-1].end_node = node.first_node, node.end_node


def _hand_on(host: Recorder, node: Op, twins: Sequence[Value], later: Sequence[Op]) -> None:
    """The node's results now stand for their twins, and what was made from them has the twins' origins."""
    for value, twin in zip(node.outputs, twins, strict=True):
        value.op, value.taint, value.bounds, value.same_as = twin.op, twin.taint, twin.bounds, twin
    changed = {value for value in node.outputs if isinstance(value.taint, Taint)}
    for op in later:
        if not changed.isdisjoint(op.inputs):
            for value in op.outputs:
                host.values.tracker.judge_again(op, value)
            changed.update(value for value in op.outputs if isinstance(value.taint, Taint))
