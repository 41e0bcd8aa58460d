"""The report of `check_passes`: the graph with what the pass has done to it, the red node and the pass's line."""

import dataclasses
from collections.abc import Iterable

from torch import nn

from fxdebug.analysis import passes as words
from fxdebug.blame.blame import error_text
from fxdebug.capture import stacks
from fxdebug.capture.source import Sources
from fxdebug.files import STANDARD_LIBRARY, is_installed
from fxdebug.passes.diff import Diff
from fxdebug.passes.edit_lines import Deed
from fxdebug.passes.fault import Fault, Step
from fxdebug.passes.judge import Call, Judge
from fxdebug.passes.listing import Entry, Listing
from fxdebug.passes.nodes import run_of
from fxdebug.passes.raised import nodes_at_hand
from fxdebug.passes.schedule import code_of_pass
from fxdebug.passes.structure import find_malformed
from fxdebug.passes.suspects import made_with, nearest_edit, overwrites_an_operand
from fxdebug.report import Report
from fxdebug.reporting.describe import stamped
from fxdebug.safety import tracebacks
from fxdebug.schema.data import Comparison, EditKind, Failure, Frame, Phase, Run
from fxdebug.schema.facts import Number
from fxdebug.schema.wording import is_stored

_DEEDS: dict[EditKind, tuple[Deed, ...]] = {
    "added": ("made",),
    "removed": ("erased",),
    "changed": ("set", "rewired", "made"),
}


class Reporter:
    """A step of None stands for the graph as it was given."""

    def __init__(self, name: str, call: Call) -> None:
        self._name, self._call = name, call

    def of_right_passes(self, before: Listing, after: Listing, count: int, judge: Judge) -> Report:
        diff = Diff(before, after)
        notes = [f"After {name}: {note}" for note, name in judge.notes.items()]
        if self._call.backward and not any(place.kind == "gradient" for place in judge.first.results):
            notes.append("No gradient was compared, as none reaches a weight or an input.")
        comparison = Comparison(self._name, judge.overall_error(), self._call.tolerance, notes=tuple(notes))
        run = run_of(self._name, diff, self._call.shapes(after.module), {})
        return stamped(words.explain_right(dataclasses.replace(run, comparison=comparison), count))

    def of_fault(self, step: Step | None, module: nn.Module, fault: Fault) -> Report:
        after = Listing(module)
        diff = Diff(Listing(*step.before.rebuild()) if step else after, after)
        shapes = self._call.shapes(diff.before.module) if step else {}
        if fault.rule in ("stale meta", "stale code") and step:
            shapes |= self._call.shapes(module)
        run = run_of(self._name, diff, shapes, {})
        red = diff.entry_of(fault.node) if fault.error is None else _raised_at(fault.error, diff)
        if red is None and fault.rule in ("stale code", "no output"):
            red = _likeliest_edit(diff, fault)
        name = None if red is None else diff.name_of(red)
        related = tuple(map(diff.name_of, filter(None, [diff.entry_of(fault.related)])))
        phase: Phase = "backward" if fault.rule == "lost gradient" else "forward"
        failure = Failure("mismatch", phase, name, related, "", fault.message, ())
        if (error := fault.error) is not None:
            frames = Sources().frames(stacks.raw(tracebacks.entries(error.__traceback__)))
            failure = Failure("exception", "forward", name, (), type(error).__name__, error_text(error), ())
            failure = dataclasses.replace(failure, frames=frames)
        return self._explained(run, failure, Comparison(self._name), fault.rule, step, diff)

    def of_comparison(self, step: Step | None, before: Listing, after: Listing, report: Report) -> Report:
        assert report.failure is not None and report.comparison is not None
        diff = Diff(before, after)
        shapes = self._call.shapes(before.module) | self._call.shapes(after.module)
        run = run_of(self._name, diff, shapes, {node.name: node for node in report.nodes})
        run = dataclasses.replace(run, verdict=words.verdict_on_a_pass(report))
        failure = _in_the_graphs_nodes(report, report.failure, after)
        if failure.node is None and failure.kind == "exception":  # the call itself, if the inputs have changed
            inputs = (entry for entry in diff.edits if entry.node.op == "placeholder" and not entry.path)
            failure = dataclasses.replace(failure, node=next(map(diff.name_of, inputs), None))
        has_lost_a_write = any("their_lone_op" in node.facts.get("mismatch", {}) for node in report.nodes)
        comparison = dataclasses.replace(
            report.comparison,
            line=None,
            errors=_known(report.comparison.errors, after),
            own_errors=_known(report.comparison.own_errors, after),
            gradient_errors=_known(report.comparison.gradient_errors, after),
        )
        return self._explained(run, failure, comparison, "results", step, diff, has_lost_a_write)

    def _explained(
        self, run: Run, failure: Failure, comparison: Comparison, rule: words.Rule, step: Step | None, diff: Diff,
        has_lost_a_write: bool = False,
    ) -> Report:  # fmt: skip
        if step is None:
            run = dataclasses.replace(run, failure=failure, comparison=Comparison(self._name))
            return stamped(words.explain_broken_graph(run, rule))
        red = next((entry for entry in diff.entries if diff.name_of(entry) == failure.node), None)
        errors = comparison.errors if failure.phase == "forward" else {}
        agreeing = {name for name, error in errors.items() if float(error or 0) <= float(comparison.tolerance or 0)}
        telling = red if red in diff.edits else None
        if red is not None and telling is None:
            telling = nearest_edit(diff, red, agreeing, has_lost_a_write=has_lost_a_write)
        if rule not in ("raised", "refused") or not failure.frames:
            failure = dataclasses.replace(failure, frames=_lines_of_the_pass(step, diff, telling))
        run = dataclasses.replace(run, failure=failure, comparison=dataclasses.replace(comparison, stage=step.name))
        return stamped(words.explain(run, rule, step.place, red.line if red else "", _suspect(diff, red, telling)))


def _suspect(diff: Diff, red: Entry | None, edited: Entry | None) -> words.Suspect | None:
    if edited is None:
        return None
    replacement = diff.replacement(edited) if edited is red and diff.edits[edited].kind == "added" else None
    group = list(map(diff.name_of, made_with(diff, [edited, *(replacement or ())[:1]])))
    replaced, successor = map(diff.name_of, replacement) if replacement else (None, None)
    overwrites = red is not None and overwrites_an_operand(diff, edited, red)
    return words.Suspect(diff.name_of(edited), group, replaced, successor, overwrites)


def _known(errors: dict[str, Number], listing: Listing) -> dict[str, Number]:
    return {name: error for name, error in errors.items() if name in listing.by_name}


def _in_the_graphs_nodes(report: Report, failure: Failure, listing: Listing) -> Failure:
    """A recorded run also has nodes for the ops and weights inside a layer. Each goes to the node that calls it."""
    homes: dict[str, str] = {}
    following = ""
    for node in reversed(report.nodes):
        if entry := listing.by_name.get(node.name):
            homes[node.name] = _last_call_in(entry).name
            following = following if is_stored(node) else homes[node.name]
        elif following and not is_stored(node):
            homes[node.name] = following
    for node in report.nodes:
        for name in node.inputs if node.name in homes else ():
            homes.setdefault(name, homes[node.name])
    red = homes.get(failure.node or "")

    def others(names: Iterable[str], but: str | None = red) -> tuple[str, ...]:
        return tuple(dict.fromkeys(homes[name] for name in names if name in homes and homes[name] != but))

    return dataclasses.replace(
        failure,
        node=red,
        related=others(failure.related),
        candidates=others(failure.candidates),
        path=others(failure.path, None),
        operands=tuple(one for one in failure.operands if homes.get(one.node) == one.node and red == failure.node),
    )


def _last_call_in(entry: Entry) -> Entry:
    """In a recorded run, the last op of a subgraph goes by the name of the node that calls the subgraph."""
    calls = [inner for inner in entry.inner if inner.node.op.startswith("call_")]
    return _last_call_in(calls[-1]) if calls and entry.node.op == "call_module" else entry


def _raised_at(error: Exception, diff: Diff) -> Entry | None:
    """The node that the error is about. That of a copy of the graph is known by its name and its target."""
    is_from_lint = any(frame.f_code.co_name == "lint" for frame in tracebacks.frames_left_by(error))
    if is_from_lint and (flaw := find_malformed(diff.after.module)):
        return diff.entry_of(flaw.node)
    for node in nodes_at_hand(error):
        namesake = diff.after.by_name.get(node.name)
        if entry := diff.entry_of(node) or (namesake if namesake and namesake.node.target == node.target else None):
            return entry
    return None


def _likeliest_edit(diff: Diff, fault: Fault) -> Entry | None:
    """The red node of a fault that lies in what is no longer there, or in the nodes' order."""
    if fault.rule == "no output":
        return next((entry for entry in diff.edits if entry.node.op == "output"), None)
    return next(iter(diff.edits), None)


def _lines_of_the_pass(step: Step, diff: Diff, edited: Entry | None) -> tuple[Frame, ...]:
    """The stack at which the pass made that edit. Where that is unknown, the line on which the pass begins."""
    sources = Sources()
    stack = step.lines.of(edited.origin, *_DEEDS[diff.edits[edited].kind]) if edited is not None else []
    if frames := sources.frames([place for place in stack if not _is_pythons(place[0].co_filename)]):
        return frames
    code = code_of_pass(step.function)
    return (sources.definition(code),) if code is not None and stacks.is_users(code.co_filename) else ()


def _is_pythons(filename: str) -> bool:
    """Whether it belongs to the standard library, through which `deepcopy` makes its nodes."""
    return filename.startswith(STANDARD_LIBRARY) and not is_installed(filename)
