"""What the reports of a hang, a death and a loader's failure share: their parts, and how they are put together."""

import dataclasses
from collections.abc import Sequence

from fxdebug.schema.data import Failure, FailureKind, Frame, Node, Phase, Run, Verdict
from fxdebug.schema.journal import Activity, Entry, Process
from fxdebug.schema.wording import file_name, iso_time

Row = tuple[str, str]

_DOING: dict[Activity, str] = {
    "loop": "in the script",
    "data": "loading a batch",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the optimiser's step",
    "collective": "in a collective",
    "saving": "saving or loading a checkpoint",
    "compiling": "compiling",
    "debugger": "in a debugger",
}
_PHASES: dict[Activity, Phase] = {"data": "data", "forward": "forward", "backward": "backward", "update": "update"}


def report(entry: Entry, kind: FailureKind, verdict: Verdict, advice: str, nodes: Sequence[Node], red: Node) -> Run:
    """A report of the process that wrote this entry."""
    error_type = kind.title()
    failure = Failure(kind, _PHASES.get(entry.activity, "loop"), red.name, (), error_type, verdict.cause, (advice,))
    return Run(
        entry.name,
        failure,
        tuple(nodes),
        rank=entry.rank,
        world_size=entry.world_size,
        time=iso_time(entry.time),
        launched=iso_time(entry.identity.started),
        training_step=entry.step,
        script_line=next(iter(red.stack), None),
        verdict=dataclasses.replace(verdict, advice=advice),
    )


def with_history(run: Run, process: Process) -> Run:
    return dataclasses.replace(run, history=process.history)


def box(name: str, title: str, stack: Sequence[Frame] = (), inputs: Sequence[Node] = (), about: str = "") -> Node:
    """A node for something that is no op."""
    names = tuple(node.name for node in inputs)
    return Node(name, "call_function", title, "", names, tuple(stack), (), "marker", label=title, description=about)


def doing(entry: Entry) -> str:
    """Such as `in the backward pass`, or `waiting in barrier`."""
    return f"waiting in {entry.collective}" if entry.collective else _DOING[entry.activity]


def at(stack: Sequence[Frame]) -> str:
    """` at train.py:41`, for the line of the user's own script, or nothing."""
    return f" at {file_name(stack[0])}:{stack[0].line}" if stack else ""


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
