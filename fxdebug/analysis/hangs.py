"""When a job hangs, and the report of it: it waits for a batch, or its ranks wait for each other."""

import dataclasses
from collections.abc import Sequence

from fxdebug.analysis import loaders, ranks, verdicts
from fxdebug.analysis.ranks import Group
from fxdebug.analysis.verdicts import at, box, doing, duration
from fxdebug.schema.data import Run, Verdict
from fxdebug.schema.journal import BROADCAST, Batch, Process
from fxdebug.schema.wording import count

_SAME_STEPS = (
    "give every rank the same number of batches, and let all of them skip a step or none;"
    " DDP's join() allows uneven inputs"
)
_SAME_COLLECTIVES = (
    "make every rank run the same collectives in the same order; look for a branch on the rank or the data"
)
_IN_STEP = (
    "give every rank the same number of batches, or use DDP's join(), and all_reduce any decision to skip or stop"
)
_IN_A_BRANCH = "if that line is reached only by some ranks, as under `if rank == 0`, have every rank call it"
_THROUGH_DDP = (
    "each call of a DDP model needs every rank: where one evaluates alone, call model.module;"
    " or else give every rank the same number of batches"
)
_IN_TURN = (
    "order the calls, so that one rank of each pair sends first and the other receives first;"
    " or use isend and irecv, and wait for them once both are begun"
)
_AWAITS = {"send": "recv", "recv": "send"}
_MAX_BOXES = 6


def is_starved(process: Process) -> bool:
    entry = process.entry
    return process.status == "running" and entry.activity == "data" and entry.has_stalled


def are_stuck(processes: Sequence[Process]) -> bool:
    """Whether every rank that lives has waited too long in a collective. One without a journal may just be busy."""
    running = [process.entry for process in processes if process.status == "running"]
    if not running or len(processes) != running[0].world_size:
        return False
    return all(entry.collective and entry.has_stalled for entry in running)


def of_a_loader(process: Process, starved: int = 1) -> Run:
    """The report of a process that waits for a batch. `starved` counts the ranks that do."""
    entry = process.entry
    batch = entry.batch or Batch()
    what = loaders.subject(batch)
    advice = "if that line is in a loop that retries, bound the loop; if it waits, give it a time limit"
    if batch.worker is not None:
        advice += "; in a worker, also look for a lock or a connection from before the fork"
    if batch.is_advancing:
        cause = f"its samples load slowly, one after another, and it has got to {what}{loaders.in_worker(batch)}"
        advice = "make that line quicker, or give the DataLoader more workers"
    elif batch.is_collating:
        cause = f"the collate function doesn't return for {what}{loaders.in_worker(batch)}"
    elif batch.is_starting:
        cause = "the loader is still being set up" + loaders.in_worker(batch)
    elif batch.stack:
        cause = f"loading {what} doesn't return{loaders.in_worker(batch)}"
    else:
        cause = f"{what} hasn't arrived" + ("" if batch.worker is None else f" from worker {batch.worker}")
        advice = "load it without workers, to see where it stops; a worker that is slow to start looks the same"
    evidence = [("loop", f"waits{at(entry.stack)}")] if entry.stack else []
    if starved > 1:
        evidence.append(("ranks", f"{starved:,} of them wait for a batch"))
    verdict = Verdict(f"hangs: it has waited {duration(entry.waited)} for a batch", cause, tuple(evidence))
    nodes, red = loaders.nodes_of(batch, entry.stack)
    return verdicts.with_history(verdicts.report(entry, "hang", verdict, advice, nodes, red), process)


def of_ranks(processes: Sequence[Process]) -> Run:
    """The report of ranks that wait for each other, or that did until a collective gave up."""
    groups = ranks.groups_of(processes)
    deadlock = _all_send_or_all_receive(processes)
    odd = None if deadlock else ranks.odd_one(groups)
    other = next((group for group in reversed(groups) if group is not odd and group.is_waiting), groups[-1])
    reason, cause, advice = deadlock or (_without_an_odd_one(groups) if odd is None else _why(odd, other))
    if advice == _SAME_COLLECTIVES and any(group.entry.collective == BROADCAST for group in groups):
        advice = _THROUGH_DDP
    verb = "failed" if any(process.entry.ending == "lost_peer" for process in processes) else "hangs"
    verdict = Verdict(f"{verb}, because {reason}", cause, tuple(ranks.rows(groups, odd)))

    shown = list({id(group): group for group in (odd or other, other, *groups)}.values())[:_MAX_BOXES]
    nodes = [
        box(f"ranks_{number}", group.name, group.entry.stack, (), f"{ranks.counts(group.entry)}; {doing(group.entry)}")
        for number, group in enumerate(shown)
    ]
    needs = "needs its counterpart on another rank" if deadlock else "needs every rank"
    meeting = box("collective", other.entry.collective or "collective", other.entry.stack, nodes, needs)
    began = min(process.entry.time - process.entry.waited for process in processes)
    entry = dataclasses.replace(shown[0].entry, step=other.entry.step, time=began)
    if odd is None:
        entry = dataclasses.replace(entry, rank=None)
    return verdicts.report(entry, "hang", verdict, advice, [*nodes, meeting], meeting if odd is None else nodes[0])


def _all_send_or_all_receive(processes: Sequence[Process]) -> tuple[str, str, str] | None:
    """As `_why`, if every rank is in a blocking send, or every rank in a blocking recv."""
    if len(processes) != processes[0].entry.world_size or any(process.status == "killed" for process in processes):
        return None
    call, *others = {process.entry.collective.removesuffix("_object_list") for process in processes}
    if others or call not in _AWAITS:
        return None
    cause = f"{call} blocks until the other rank calls {_AWAITS[call]}, and no rank can get to that: each is in {call}"
    return f"every rank waits in {call}", cause, _IN_TURN


def _why(odd: Group, other: Group) -> tuple[str, str, str]:
    """The reason for the headline, the cause, and what to try."""
    entry, has, is_ = odd.entry, odd.verb("has", "have"), odd.verb("is", "are")
    others = f"{other.name} {other.verb('is', 'are')} {doing(other.entry)}{at(other.entry.stack)}"
    ahead = entry.passes - other.entry.passes
    if odd.processes[0].status == "killed":
        advice = "stop the job; fxdebug show on this folder then says what led to that death"
        return f"{odd.name} {odd.verb('was', 'were')} killed", f"{odd.name} will never come, and {others}", advice
    if entry.ending == "raised":
        return f"{odd.name} {has} failed", f"{odd.name} ended by {entry.error}, and {others}", "mend that error first"
    own = f"{odd.name} {is_} {doing(entry)}{at(entry.stack)}"
    if ahead < 0 and odd.is_waiting and entry.activity != "backward":
        cause = f"{own} after {count(entry.passes, 'backward pass')}, while {others}"
        # A barrier is what usually follows the loop, and any other collective stands inside it.
        advice = (
            f"{_IN_STEP}; or, {_IN_A_BRANCH}"
            if entry.collective == "barrier"
            else f"{_IN_A_BRANCH}; or else {_IN_STEP}"
        )
        return f"{odd.name} {is_} in another collective", cause, advice
    if ahead and (odd.is_waiting or entry.ending):
        passes = count(abs(ahead), "backward pass")
        cause = f"{odd.name} {has} run {passes} {'more' if ahead > 0 else 'fewer'} than {other.name}, and {others}"
        return f"{odd.name} {is_} {'ahead' if ahead > 0 else 'behind'} by {passes}", cause, _SAME_STEPS
    if entry.ending == "returned":
        return f"{odd.name} {has} left", f"{odd.name} {has} ended, and {others}", _SAME_COLLECTIVES
    if not odd.is_waiting:
        advice = "if that work is meant to take so long, give init_process_group a longer timeout"
        return f"{odd.name} didn't come in time", f"{own}, while {others}", advice
    if (entry.collective, entry.stack) == (other.entry.collective, other.entry.stack):
        cause = f"{odd.name} {has} begun {entry.collectives} collectives, and {other.name} {other.entry.collectives}"
        return f"{odd.name} {is_} out of step", cause, _SAME_COLLECTIVES
    return f"{odd.name} {is_} in another collective", f"{own}, while {others}", _SAME_COLLECTIVES


def _without_an_odd_one(groups: Sequence[Group]) -> tuple[str, str, str]:
    if len(groups) > 1:
        places = [f"{group.name} {doing(group.entry)}{at(group.entry.stack)}" for group in groups[:2]]
        cause = f"their collectives don't match: {places[0]}, and {places[1]}"
        return "its ranks wait for each other", cause, _SAME_COLLECTIVES
    entry = groups[0].entry
    cause = f"no rank differs from the others: each is {doing(entry)}{at(entry.stack)}, with the same counts"
    return "a collective doesn't finish", cause, "see whether the ranks pass it the same sizes, and check the network"
