"""Starting and ending a job, and the table of the observers that each job has."""

import atexit
import os
from typing import Any

from fxdebug.job.job import Job
from fxdebug.lint.graph_lints import GraphLints
from fxdebug.lint.inspector import Inspector
from fxdebug.lint.kept_graphs import KeptGraphs
from fxdebug.observers.activations import Activations
from fxdebug.observers.bad_updates import BadUpdates
from fxdebug.observers.divergence import Divergence
from fxdebug.observers.exit_summary import ExitSummary
from fxdebug.observers.history_writer import HistoryWriter
from fxdebug.observers.piled_gradients import PiledGradients
from fxdebug.safety.interrupts import Steps, keep_exit_by_signal, switch

# They hear of each event in this order. A report shows the history, so what writes it comes first.
OBSERVERS = (
    PiledGradients,
    HistoryWriter,
    BadUpdates,
    Divergence,
    GraphLints,
    Inspector,
    KeptGraphs,
    Activations,
    ExitSummary,
)


def new_job() -> Job:
    return Job([observer() for observer in OBSERVERS])


def ensure_started() -> None:
    """Start the process's job, unless it has one. It ends when the process does."""
    if hasattr(Job, "current"):
        return
    Job.current = new_job()
    atexit.register(_end_at_exit)
    if hasattr(os, "register_at_fork"):  # a child doesn't tell of its parent's incidents
        os.register_at_fork(after_in_child=lambda: Job.current.reported.clear())


def _end_at_exit() -> None:
    Job.current.end()
    keep_exit_by_signal()


@switch
def separate_job(held_back: list[Any]) -> Steps[None]:
    """Run the block as a job of its own, whose reports are collected for the caller to publish or drop."""
    ensure_started()
    outer, job = Job.current, new_job()
    job.held_back = held_back
    try:
        Job.current = job
        yield
    finally:
        Job.current = outer
        outer.reported += job.reported  # to be told of at the very end, as without this block
        job.reported.clear()
    job.end()
