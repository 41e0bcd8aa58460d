"""A backward pass whose step is still in the program's backlog, and stays there if all goes well."""

from typing import Any

from fxdebug import compat
from fxdebug.blame.output import read_results
from fxdebug.calls.recording import handlers
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.guard.backward import Guards
from fxdebug.safety import faults


def lagging_recorder(watched: BackwardPass, guards: Guards | None) -> ActiveRecorder | None:
    """The program's recorder, if its tape can go on lagging behind this pass. Otherwise that catches up."""
    recorder, call = thread.recorder, watched.call
    if recorder is None or recorder.backlog is None:
        return None
    is_the_last = call.accumulates and not (call.retains_graph or call.creates_graph)
    may_lag = is_the_last and guards is not None and not watched.tapes and recorder.backlog.awaits_backward
    if may_lag and recorder.backlog.lies_within(watched.nodes):  # any other graph needs a tape, for its own pass
        return recorder
    with faults.contained("watch this backward pass"):
        recorder.catch_up()
        watched.find_tapes(handlers)
    return None


def catch_up(recorder: ActiveRecorder, watched: BackwardPass) -> None:
    """Record the step after all, now that its backward pass has met something. The hooks were on all along."""
    with faults.contained("watch this backward pass"):
        recorder.record_the_step_before(min(map(compat.sequence_nr, watched.nodes)))
        recorder.catch_up()
        watched.find_tapes(handlers)
        recorder.tape.losses = read_results(recorder, watched.call.losses)
        handlers[recorder.tape].has_run_backward = True


def has_gone_well(watched: BackwardPass, guards: Guards | None, result: Any) -> bool:
    try:
        return guards is not None and not watched.has_met_nonfinite and guards.first_bad(result) is None
    except Exception as fault:
        faults.contain(fault, "judge the gradients")
        return False
