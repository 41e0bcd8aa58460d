"""A backward pass whose step is still in the program's backlog, and stays there if all goes well."""

import itertools
from typing import Any

from fxdebug import compat
from fxdebug.blame.output import read_results
from fxdebug.calls.recording import handlers
from fxdebug.capture.backlog import Backlog
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.guard.backward import Guards
from fxdebug.guard.calls import SPENT, TAGS
from fxdebug.safety import faults

_NEAR = 64  # autograd nodes


def lagging_recorder(watched: BackwardPass, guards: Guards | None) -> ActiveRecorder | None:
    """The program's recorder, if its tape can go on lagging behind this pass. Otherwise that catches up."""
    recorder, call = thread.recorder, watched.call
    if recorder is None or recorder.backlog is None:
        return None
    is_the_last = call.accumulates and not (call.retains_graph or call.creates_graph or call.inputs)
    may_lag = is_the_last and guards is not None and not watched.tapes and recorder.backlog.awaits_backward
    with faults.contained("watch this backward pass"):
        if may_lag and not _leaves_a_graph(recorder.backlog, watched):
            return recorder
        recorder.catch_up()
        watched.find_tapes(handlers)
    return None


def _leaves_a_graph(backlog: Backlog, watched: BackwardPass) -> bool:
    """Whether a later pass may start from one of the step's results, as a GAN's does. That needs the step's tape."""
    with compat.no_torch_function():
        left_out = backlog.autograd_nodes() - watched.nodes.keys()
    return not all(_is_a_dead_end(node, watched) for node in left_out)


def _is_a_dead_end(start: Any, watched: BackwardPass) -> bool:
    """Whether it comes from a call whose graph is freed, by this pass or an earlier one. A metric does."""
    nodes = [start]
    for node in itertools.islice(nodes, _NEAR):
        if SPENT in node.metadata or (TAGS in node.metadata and node in watched.nodes):
            return True
        nodes += [child for child, _ in node.next_functions if child is not None]
    return False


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
