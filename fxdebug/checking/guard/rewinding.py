"""Setting the stage for a replay: the state in which the call began, and nothing that the job could notice."""

import dataclasses
from collections.abc import Callable

from fxdebug import compat
from fxdebug.capture import context
from fxdebug.capture.isolation.reach import Reach
from fxdebug.capture.isolation.stand_ins import isolated
from fxdebug.capture.isolation.streams import private_streams
from fxdebug.capture.snapshot import Preserved
from fxdebug.checking import ranks
from fxdebug.checking.dry_run import AnyRecorder, DryRun, dry_run
from fxdebug.checking.guard.start import StartingPoint
from fxdebug.interrupts import Steps, switch


@switch
def replaying(
    start: StartingPoint, make_recorder: Callable[[Preserved], AnyRecorder], *, has_tensors: bool = True
) -> Steps[DryRun[AnyRecorder] | None]:
    """A dry run of the call, from where it began. None if its code can reach too much data to put back."""
    invocation = ranks.without_wrappers(start.invocation)
    streams = private_streams(start.random, of_devices=has_tensors)
    with context.replaying(), dry_run(invocation, make_recorder, streams=streams, has_tensors=has_tensors) as run:
        start.rewind(run.preserved, has_tensors=has_tensors)
        args, kwargs = list(invocation.args), dict(invocation.kwargs)  # which may be given stand-ins too
        with compat.no_torch_function():
            reach = Reach(invocation.callee, args, kwargs)
        if not reach.is_whole:
            yield None
            return
        with isolated(reach):
            run.invocation = dataclasses.replace(invocation, args=tuple(args), kwargs=dict(kwargs))
            yield run
