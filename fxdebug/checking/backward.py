"""A backward pass through checked calls: running it watched, and acting on what was seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fxdebug import compat, faults
from fxdebug.blame import exception as raised
from fxdebug.blame import gradient as backward_blame
from fxdebug.blame import output as escape
from fxdebug.blame.blame import Blame
from fxdebug.blame.gradient import INNER
from fxdebug.capture.backward.hooks import BackwardPass, is_scaled
from fxdebug.capture.context import thread
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Tape
from fxdebug.checking import policy, ranks
from fxdebug.checking import publish as outcome
from fxdebug.checking.errors import is_reported
from fxdebug.checking.guard import backward as guard_backward
from fxdebug.checking.guard.replay import ReplayOver
from fxdebug.tensors import screen


@dataclass
class EngineCall:
    """The arguments with which `backward` and `grad` start the autograd engine."""

    engine: Callable[..., Any]
    roots: Sequence[Any]
    args: tuple[Any, ...]  # the roots' gradients, retain_graph, create_graph, the inputs, ...
    kwargs: dict[str, Any]

    @property
    def retains_graph(self) -> bool:
        return bool(self.args[1])

    @property
    def inputs(self) -> Sequence[Any]:
        return self.args[3] or ()

    @property
    def accumulates(self) -> bool:
        return bool(self.kwargs.get("accumulate_grad"))


def run(call: EngineCall) -> Any:
    watched = guards = None
    with faults.contained("watch this backward pass"):
        watched = BackwardPass(call.roots, creates_graph=bool(call.args[2]))
        guards = guard_backward.Guards.find(watched, call.retains_graph, call.accumulates)
    if watched is None or not (watched.tapes or guards):
        return call.engine(call.roots, *call.args, **call.kwargs)
    recorder, outer = thread.recorder, compat.running_autograd_node()
    # Inside a forward, `grad` is an op like any other, and later code may still mask its result.
    is_step = recorder is not None and (call.accumulates or (recorder.tape.is_block and not recorder.scope.parent))
    try:
        if recorder is not None and is_step and not is_scaled(watched.nodes):
            judge_loss(recorder, [root for root in call.roots if isinstance(root, Tensor)])
        if guards and thread.guarded is not None:
            _judge_guarded_loss(guards, call)
        try:
            if watched.tapes:
                with faults.contained("watch this backward pass"):
                    watched.attach()
            result = _run_engine(call)
        except Exception as error:
            if raised.is_failure(error) and not is_reported(error):
                with faults.contained("find the failing node"):
                    _on_exception(watched, guards, call, error, outer)
            raise
        to_raise = None
        with faults.contained("judge the gradients"):
            if watched.tapes:
                to_raise = _on_return(watched, call, result, outer, recorder is not None and not is_step)
                if outer is None and not call.retains_graph and (check := watched.tapes[0].check):
                    check.ledger.note_spent(watched.tapes)
            if guards and outer is None:
                to_raise = guards.judge(call.inputs, None if call.accumulates else result) or to_raise
    finally:
        watched.detach(retained=call.retains_graph)
        if guards:
            guards.release()
    if thread.replaying and is_step:
        thread.backwards_left -= 1
        if thread.backwards_left <= 0 or (recorder is not None and recorder.tape.backward_blame):
            raise ReplayOver
    if to_raise is not None:
        raise to_raise
    return result


def judge_loss(recorder: Recorder, losses: Sequence[Tensor]) -> None:
    """In a recorded step, the loss is the forward pass's output."""
    error = None
    with faults.contained("judge the loss"):
        blame = escape.close_loss(recorder, losses)
        if blame is not None and recorder.tape.check is None:
            recorder.tape.backward_blame = recorder.tape.backward_blame or blame
        elif blame is not None:
            error = policy.forward_failure(blame, losses)
    recorder.has_run_backward = True
    if error is not None:
        raise error


def _judge_guarded_loss(guards: guard_backward.Guards, call: EngineCall) -> None:
    error = None
    with faults.contained("judge the loss"):
        error = guards.judge_loss([root for root in call.roots if isinstance(root, Tensor)])
    if error is not None:
        raise error


def _run_engine(call: EngineCall) -> Any:
    """A module that a checkpoint or a hook calls during the pass is no part of the recording."""
    outer = thread.recorder, thread.native
    thread.recorder, thread.native = None, True
    try:
        return call.engine(call.roots, *call.args, **call.kwargs)
    finally:
        thread.recorder, thread.native = outer


def _on_exception(
    watched: BackwardPass,
    guards: "guard_backward.Guards | None",
    call: EngineCall,
    error: Exception,
    outer: Any,
) -> None:
    blame = backward_blame.blame_backward_exception(watched, error, call.inputs) if watched.tapes else None
    if blame is None:
        if guards and outer is None:
            guards.report_exception(error)
        return
    blame.error_id = id(error)
    if outer is not None:
        outer.metadata[INNER] = blame
    elif thread.recorder is not None:  # the recorded code may yet catch it
        thread.recorder.tape.backward_blame = blame
    elif blame.tape.check is None:
        blame.tape.backward_blame = blame
    else:
        outcome.report_failure(blame, error)


def _on_return(watched: BackwardPass, call: EngineCall, result: Any, outer: Any, is_op: bool) -> BaseException | None:
    blame = backward_blame.blame_gradients(watched, call.inputs, None if call.accumulates else result)
    blame = blame or (None if watched.is_silent else backward_blame.blame_inner_leaf(watched))
    if outer is not None:
        if blame is not None:
            outer.metadata[INNER] = blame
        return None
    for tape in watched.tapes:
        if tape.check is None:
            tape.gradients = backward_blame.gradient_flags(watched, tape, call.inputs)
    if blame is not None and (is_op or blame.tape.check is None):
        blame.tape.backward_blame = blame.tape.backward_blame or blame
        return None
    tapes = [tape for tape in watched.tapes if tape.check is not None]
    is_new = blame is not None and not any(tape.check.failed for tape in tapes)
    if is_new and is_scaled(watched.nodes):  # a nested pass can't see the scale
        blame, is_new, watched.is_silent = None, False, True
    error = outcome.report_nonfinite(blame) if blame is not None and is_new else None
    if not call.accumulates:
        return policy.unless_peers(blame.tape.check.ledger, error) if blame is not None else None
    if ranks.has_peers():
        return _with_peers(watched, tapes, blame, error)
    _note_step(tapes, is_finite=blame is None and not watched.is_silent)
    return error


def _note_step(tapes: Sequence[Tape], *, is_finite: bool) -> None:
    for tape in sorted(tapes, key=lambda tape: tape.check.step or 0):
        tape.check.ledger.note_backward(tape.check, is_finite=is_finite)


def _with_peers(
    watched: BackwardPass, tapes: Sequence[Tape], blame: Blame | None, error: BaseException | None
) -> BaseException | None:
    """Every rank raises after the same reduction: those with a failure, and those that it reached."""
    checks = [tape.check for tape in tapes]
    if blame is not None:
        policy.postpone(blame.tape.check.ledger, error)
    modules = {tape: _top_modules(tape) for tape in tapes}
    if not policy.are_gradients_reduced(checks, [module for found in modules.values() for module in found]):
        _note_step(tapes, is_finite=False)
        return None
    is_own = any(check.ledger.is_unsynced_failure for check in checks)
    # Under FSDP a parameter's bad elements may all land in other ranks' shards. An input's gradient goes nowhere.
    spread = blame is not None and blame.leaf is not None and blame.leaf.is_parameter
    for tape in tapes:
        bad = (
            None if spread else screen.first_bad_gradient([p for module in modules[tape] for p in module.parameters()])
        )
        if bad is not None:
            spread = True
            if not is_own and not is_scaled(watched.nodes):
                policy.postpone(tape.check.ledger, policy.report_received(tape, *bad))
    _note_step(tapes, is_finite=not spread)
    return policy.release(checks, others_know=spread and not is_scaled(watched.nodes))


def _top_modules(tape: Tape) -> list[nn.Module]:
    trees = [tape.main] if tape.main else tape.trees
    return [module for tree in trees if (module := tree.root()) is not None]
