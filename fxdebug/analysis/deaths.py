"""The report of a job that was killed or has crashed, from what its journals hold."""

import dataclasses
import time
from collections.abc import Sequence

from fxdebug.analysis import loaders, memory, ranks, verdicts
from fxdebug.analysis.verdicts import Row, at, box, doing, duration
from fxdebug.schema.data import Node, Run, Verdict
from fxdebug.schema.journal import Entry, Process
from fxdebug.schema.wording import amount

_CRASHES = {
    "SIGSEGV": "a segmentation fault",
    "SIGBUS": "a bus error",
    "SIGILL": "an illegal instruction",
    "SIGFPE": "an arithmetic fault",
    "SIGABRT": "an abort",
}
_OF_A_CRASH = {
    "SIGBUS": "see whether shared memory or a disk is full, or a file that is mapped into memory was cut short",
    "SIGILL": "install a build of that library that suits this processor",
    "SIGABRT": "read the last lines of the job's log, where a library usually says why it aborts",
}
_NATIVE = "look at the native code that this line calls: its operands, and whether it was built for this torch"
_A_WARNING = (
    "a scheduler sends that signal as a warning, and it ends a job that has no handler for it",
    "handle the signal, and save a checkpoint there",
)
_SENT = {
    "SIGTERM": (
        "that signal comes from outside: from a scheduler at a time limit or a preemption, a launcher, or kill",
        "look at the scheduler's log; if the job saved no checkpoint, do that in a handler for the signal",
    ),
    "SIGHUP": ("that signal comes when the job's terminal closes", "start the job under nohup or tmux"),
    "SIGUSR1": _A_WARNING,
    "SIGUSR2": _A_WARNING,
    "SIGXCPU": ("that signal comes when a limit on processor time is reached", "ask for more time"),
}
_LONG = 10  # seconds at one place
_STUCK = 60
_SCARCE = 0.1  # of the machine's memory


def first_to_fail(processes: Sequence[Process]) -> Process:
    """The rank with which the end began. A launcher then stops the others with SIGTERM, or with SIGKILL later."""

    def innocence(process: Process) -> tuple[int, bool, float]:
        entry = process.entry
        has_failed = entry.ending == "raised" or (process.status == "killed" and process.signal not in _SENT)
        blame = 0 if has_failed else 1 if process.status == "killed" else 2
        return blame, bool(entry.collective), entry.time  # of equals: one that wasn't waiting, and then the earliest

    return min(processes, key=innocence)


def report(process: Process, processes: Sequence[Process]) -> Run:
    """`process` is the first to fail, with its history and its graph."""
    entry = process.entry
    symptom, cause, advice = _words(process)
    if not entry.ending and process.signal not in _CRASHES:
        cause, advice = _of_an_earlier_wait(process, processes) or _of_a_standstill(entry, cause) or (cause, advice)
    evidence = [*_whereabouts(process), *_memory(entry)]
    if entry.rank is not None:
        groups = ranks.groups_of(processes)
        own = next(group for group in groups if any(one.entry is entry for one in group.processes))
        evidence += ranks.rows(groups, own)
    nodes, red = _nodes(process)
    run = verdicts.report(entry, "killed", Verdict(symptom, cause, tuple(evidence)), advice, nodes, red)
    modules = process.graph.modules if process.graph and len(nodes) > 1 else ()
    return verdicts.with_history(dataclasses.replace(run, modules=modules), process)


def _words(process: Process) -> tuple[str, str, str]:
    entry, signal = process.entry, process.signal
    if entry.ending == "raised":
        cause = f"rank {entry.rank} ended by {entry.error}, and the others were then stopped"
        return f"was killed after rank {entry.rank} had failed", cause, "mend that error first"
    if entry.ending == "exited":
        return "ended abruptly", f"it called {entry.error}{at(entry.stack)}", "see what leads to that call"
    if signal in _CRASHES:
        cause = f"native code crashed{at(entry.stack)}" if process.is_stack_exact else "native code crashed"
        advice = _OF_A_CRASH.get(signal, _NATIVE)
        if signal == "SIGABRT" and entry.rank is not None and entry.activity in ("collective", "backward"):
            advice += "; gloo does so when the ranks' collectives don't match"
        return f"was killed by {signal}, {_CRASHES[signal]}", cause, advice
    if signal:
        return f"was killed by {signal}", *_SENT[signal]
    return "was killed without warning", *_of_a_silent_end(process)


def _of_an_earlier_wait(process: Process, processes: Sequence[Process]) -> tuple[str, str] | None:
    """If the job was stopped because it had got stuck, the signal is beside the point."""
    entry, entries = process.entry, [other.entry for other in processes]
    if (first := next((other for other in entries if other.has_timed_out), None)) is not None:
        cause = f"rank {first.rank} had given up {doing(first)}{at(first.stack)}, and the others were then stopped"
        return cause, "see the report of that wait"
    is_starved = entry.activity == "data" and entry.has_stalled
    if is_starved or all(other.collective and other.has_stalled for other in entries):
        return f"it had hung for {duration(entry.waited)} by then, {doing(entry)}{at(entry.stack)}", "mend that hang"
    return None


def _of_a_standstill(entry: Entry, end: str) -> tuple[str, str] | None:
    """A long stay in the script's own code gets no report of a hang, but it may be why the job was stopped."""
    if entry.waited < _STUCK or entry.activity != "loop" or not entry.stack or _is_short_of_memory(entry):
        return None
    cause = f"it had stood still for {duration(entry.waited)} by then{at(entry.stack)}; {end}"
    return cause, "if that line waits, as for a queue, a lock or a thread, see why the other side never answers"


def _of_a_silent_end(process: Process) -> tuple[str, str]:
    entry = process.entry
    cause = "it left no word, as after SIGKILL"
    if process.is_elsewhere:
        silence = duration(time.time() - entry.time)
        cause = f"it has left no word from {entry.identity.host} for {silence}, as after SIGKILL or a reboot"
    if not entry.sees_crashes:
        cause += ", or after a crash, which faulthandler has then written to the job's log"
    growth = memory.growth_in(process.history, "host_memory")
    if growth is not None:
        return f"{cause}; its memory had grown {growth}", f"if the system ended it for that, {memory.KEEP_LESS}"
    if _is_short_of_memory(entry):
        return f"{cause}; the machine's memory was nearly full", "use less memory: smaller batches, or fewer workers"
    return cause, "look for a memory limit or a time limit in the scheduler's log, and for 'Killed process' in dmesg"


def _is_short_of_memory(entry: Entry) -> bool:
    return entry.memory.host_available < _SCARCE * entry.memory.host_total


def _whereabouts(process: Process) -> list[Row]:
    entry = process.entry
    if entry.ending or not entry.stack:
        return []
    text = doing(entry) + at(entry.stack)
    if entry.batch is not None:
        text += f", waiting for {loaders.subject(entry.batch)}{at(entry.batch.stack)}"
    if entry.waited >= _LONG:
        text += f", where it had stood for {duration(entry.waited)}"
    if process.is_stack_exact:
        return [("it was", text)]
    return [("last seen", text if entry.waited else f"{text}, up to a second before the end")]


def _memory(entry: Entry) -> list[Row]:
    held = entry.memory
    if not held.host:
        return []
    device = f", and {amount(held.device)} on the device" if held.device else ""
    free = f"{amount(held.host_available)} free of {amount(held.host_total)}"
    return [("memory", f"{amount(held.host)} on the host{device}; the machine had {free}")]


def _nodes(process: Process) -> tuple[list[Node], Node]:
    """The model's graph, and as the red node the only op on the last line, or else a node for that line."""
    entry = process.entry
    if entry.batch is not None:
        return loaders.nodes_of(entry.batch, entry.stack)
    nodes = list(process.graph.nodes) if process.graph else []
    line = [(frame.file, frame.line) for frame in entry.stack[-1:]]
    there = [node for node in nodes if node.kind == "op" and [(f.file, f.line) for f in node.stack[-1:]] == line]
    if process.is_stack_exact and entry.activity == "forward" and line and len(there) == 1:
        return nodes, there[0]
    follows = nodes[-1:] if entry.activity != "forward" else []
    red = box("the end", doing(entry) if entry.stack else "the end", entry.stack, follows)
    return [*nodes, red], red
