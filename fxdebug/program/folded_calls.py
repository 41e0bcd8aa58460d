"""The calls that are one node of a program's step, and putting a guarded one's replay in that node's place."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxdebug import compat
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Op, Taint, Value
from fxdebug.guard import replay
from fxdebug.guard.calls import GuardedCall
from fxdebug.guard.doubtful_results import DoubtfulResult
from fxdebug.job.check import Check
from fxdebug.safety.interrupts import ensuring
from fxdebug.tensors import screen
from fxdebug.tensors.containers import outputs_of

_MAX_UNFOLDED = 8  # for one failure


@dataclass(eq=False)
class FoldedCall:
    """A guarded or separately checked call, which the step's tape has as a single node."""

    check: Check
    op: Op
    call: Callable[[], GuardedCall | None] = lambda: None  # for as long as it can be replayed
    why_folded: str = ""
    doubtful: Sequence[DoubtfulResult] = ()

    def keep(self, call: GuardedCall) -> None:
        """Keep the call for a replay. It holds its inputs, so only one with a bad output outlasts its backward."""
        is_bad = any(isinstance(value.taint, Taint) for value in self.op.outputs)
        is_bad |= call.start.has_grad and not any(value.requires_grad for value in self.op.outputs)
        self.call = (lambda: call) if is_bad else weakref.ref(call)

    def let_go(self) -> None:
        self.call = lambda: None


def unfold_behind(host: Recorder, folded: dict[Op, FoldedCall], failed: Sequence[Value]) -> bool:
    """Unfold the calls that these values come from. A compiled one stays a node unless it has handed on the fault."""
    wanted, found = set(failed), []  # the latest call first
    for op in reversed(host.tape.ops):
        if not wanted.isdisjoint(op.outputs):
            wanted.update(op.inputs)
            if op in folded and folded[op].call() is not None:
                found.append(folded[op])
    tainted = [one for one in found if any(isinstance(value.taint, Taint) for value in one.op.outputs)]
    others = [one for one in found if one not in tainted and not one.check.plan.is_compiled]
    chosen = [*reversed(tainted), *others][:_MAX_UNFOLDED]
    unfolded = [unfold(host, one) for one in reversed(found) if one in chosen]
    return any(unfolded)


def unfold(host: Recorder, folded: FoldedCall) -> bool:
    """Put a replay's ops in the place of the call's node. False if no replay gave the same results."""
    call, tape, node = folded.call(), host.tape, folded.op
    folded.let_go()
    if call is None:
        return False
    at, was = tape.ops.index(node), (tape.reads_at_once, tape.is_measured)
    later, twins = tape.ops[at + 1 :], list[Value]()

    def mend() -> None:
        replayed = [op for op in tape.ops[at:] if op not in done]
        tape.ops[at:] = [*replayed, *later] if twins else [node, *later]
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
        if outcome.obstacle:
            folded.why_folded = f"{outcome.obstacle}, so it is one node."
        else:
            folded.why_folded = replay.not_repeated(call.start)
        folded.check.model.schedule.trace_for_a_while()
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
    return twins if list(map(_shape_and_flag, twins)) == list(map(_shape_and_flag, node.outputs)) else []


def _shape_and_flag(value: Value) -> tuple[object, ...]:
    return tuple(value.shape), value.taint.bounds.flag if isinstance(value.taint, Taint) else None


def _take_over(node: Op, ops: Sequence[Op]) -> None:
    """Give the replay's ops the call's own line, and its last op the call's autograd nodes."""
    for op in ops:
        op.first_node = op.end_node = 0
        outermost = [op.scope, *op.scope.outwards()][-2]  # the last is the tape's root
        if outermost.site is not None and node.scope.site is not None:
            outermost.stack = node.scope.stack
    if ops:
        ops[-1].first_node, ops[-1].end_node = node.first_node, node.end_node


def _hand_on(host: Recorder, node: Op, twins: Sequence[Value], later: Sequence[Op]) -> None:
    """Let the node's results stand for their twins, and give what was made from them the twins' origins."""
    for value, twin in zip(node.outputs, twins, strict=True):
        value.op = twin.op
        value.taint = twin.taint
        value.bounds = twin.bounds
        value.same_as = twin
    changed = {value for value in node.outputs if isinstance(value.taint, Taint)}
    for op in later:
        if not changed.isdisjoint(op.inputs):
            for value in op.outputs:
                host.values.tracker.judge_again(op, value)
            changed.update(value for value in op.outputs if isinstance(value.taint, Taint))
