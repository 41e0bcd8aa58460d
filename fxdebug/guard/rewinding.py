"""Setting the stage for a replay: the state in which the call began, and nothing that the job could notice."""

import dataclasses
from collections.abc import Callable
from typing import NoReturn

from fxdebug import compat
from fxdebug.calls import ranks
from fxdebug.calls.dry_run import AnyRecorder, DryRun, dry_run
from fxdebug.capture import context
from fxdebug.capture.isolation.reach import Reach
from fxdebug.capture.isolation.stand_ins import isolated
from fxdebug.capture.isolation.streams import private_streams
from fxdebug.capture.isolation.threads import shared_with_other_threads
from fxdebug.capture.snapshot import Preserved
from fxdebug.guard import collectives, hooks, whole_weights
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.safety.interrupts import Steps, switch

_TOO_LARGE = "The call was not replayed: its code refers to more data than could be put back afterwards"
_UNANSWERED = "The replay stopped where the call took an answer from outside, as from a queue or an iterator"


@switch
def replaying(
    start: StartingPoint,
    make_recorder: Callable[[Preserved], AnyRecorder],
    *,
    has_tensors: bool = True,
    needs_values: bool = True,
) -> Steps[DryRun[AnyRecorder]]:
    """A dry run of the call, from where it began. If it has an `obstacle` from the start, it must not be made."""
    invocation = ranks.without_wrappers(start.invocation)
    streams = private_streams(start.random, of_devices=has_tensors)

    def stop(why: str = _UNANSWERED) -> NoReturn:
        run.obstacle = why
        raise RuntimeError(why)

    with context.replaying(), dry_run(invocation, make_recorder, streams=streams, has_tensors=has_tensors) as run:
        args, kwargs = list(invocation.args), dict(invocation.kwargs)  # which may be given stand-ins too
        with compat.no_torch_function():
            shared = run.preserved.shared = shared_with_other_threads()
        start.rewind(run.preserved, has_tensors=has_tensors)
        with hooks.rewinding(start.hooks, start.modules, start.parameters, run.preserved):
            whole_weights.take_over(start.modules, stop)
            with compat.no_torch_function():
                reach = Reach(invocation.callee, args, kwargs, logs=hooks.logs(start.roots))
            reach.holders = [holder for holder in reach.holders if id(holder.item) not in shared]
            start.check.model.schedule.keep_traced(reach.obstacle)
            run.obstacle = "" if reach.is_whole else _TOO_LARGE
            answering = collectives.answering(start, stop, needs_values=needs_values)
            with isolated(reach, stop, run.preserved.may_write), answering:
                run.invocation = dataclasses.replace(invocation, args=tuple(args), kwargs=dict(kwargs))
                yield run
