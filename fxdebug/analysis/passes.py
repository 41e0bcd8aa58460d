"""The words of a report from `check_passes`: which pass broke the graph and how, and the lines that show it."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from fxdebug.schema.data import MAX_HINTS, Edit, EditKind, Failure, Node, Run, Verdict
from fxdebug.schema.wording import GENERATED_CODE, count, is_generated, is_stored, listed, name_of

Rule = Literal[
    "raised",  # by the pass
    "refused",  # its result, by a PassManager
    "returned",  # something that is no module
    "order",
    "own input",
    "foreign node",
    "erased node",
    "same name",
    "target",
    "no attribute",
    "no submodule",
    "no output",
    "stale code",
    "stale meta",
    "structure",  # of the output
    "lost gradient",
    "unseen",  # a change of the results that `compare` doesn't meet
    "results",  # by the verdict of `compare`
]
Row = tuple[str, str]

_SIDES = re.compile(r"\b([Tt]he) (reference|candidate)\b")
_MAX_NEARBY = 4  # edits beside the red node's
_HINTS: dict[Rule, str] = {
    "returned": "return the module; in a list of passes, a PassResult or nothing will do too",
    "order": "a node goes after all its inputs and before all its users; see Graph.inserting_after and Node.append",
    "own input": "replace_all_uses_with also rewires the new node if that uses the old one; leave it out with "
    "delete_user_cb, or set its args afterwards",
    "foreign node": "map each argument to this graph's own node, as the arg_transform of Graph.node_copy does",
    "erased node": "erase a node only once nothing is going to use it",
    "no attribute": "give the module that attribute, as with register_buffer, and keep it while a node reads it",
    "no submodule": "give the module that submodule with add_submodule, and keep it while a node calls it",
    "no output": "end the graph with Graph.output",
    "stale code": "call recompile() on the module after the last edit of its graph",
    "stale meta": "later passes and compilers trust it, so set it anew, as FakeTensorProp does, or delete it",
    "lost gradient": "keep it a Parameter that requires grad, or fold it into one; for inference, leave backward off",
    "unseen": "look for a change outside the module, such as to a global or to an object that both graphs hold",
}
_DEEDS: dict[Rule, str] = {
    "raised": "raised",
    "refused": "was refused by the PassManager",
    "returned": "returned no module",
    "stale code": "left the code stale",
    "stale meta": "left stale meta",
    "structure": "changed the structure of the result",
    "lost gradient": "changed the gradients",
    "unseen": "changed the results",
}


class Suspect(NamedTuple):
    """The edit that bears on the red node."""

    edited: str
    group: list[str]  # it, and the added and removed nodes that hang together with it
    replaced: str | None = None  # the node that a new red one helps to replace
    successor: str | None = None  # the new node that has taken that one's users
    overwrites: bool = False  # it now writes in place to a tensor that the red node reads later


def explain_right(run: Run, passes: int) -> Run:
    """The run of passes that all kept the graph's results."""
    number = "1 pass" if passes == 1 else f"{passes:,} passes"
    assert run.comparison is not None
    notes = (f"In all, {_tally(run)}.", *map(_reworded, run.comparison.notes))
    comparison = dataclasses.replace(run.comparison, notes=notes)
    return dataclasses.replace(run, verdict=Verdict(f"came through {number} intact", ""), comparison=comparison)


def verdict_on_a_pass(compared: Run) -> Verdict | None:
    """What `compare` has concluded, without the advice that is meant for a model's author."""
    assert compared.failure is not None
    verdict = compared.verdict
    if verdict is None or compared.failure.kind != "mismatch":
        return verdict and dataclasses.replace(verdict, advice="")
    if any(node.name == compared.failure.node and is_stored(node) for node in compared.nodes):
        advice = "look at the formula for each new weight and bias: together they have to do what the old nodes did"
        return dataclasses.replace(verdict, advice=advice)
    if any(node.facts.get("mismatch", {}).get("other_operands") for node in compared.nodes):
        advice = "tighten the pass's match: a rewrite has to hold for the node's every argument, and for all its users"
        return dataclasses.replace(verdict, advice=advice)
    return verdict


def explain_broken_graph(run: Run, rule: Rule) -> Run:
    """The run of a graph that was broken as it was given."""
    assert run.failure is not None
    failure = _with_advice(run.failure, rule)
    advice, hints = _advice_and_hints(run, rule)
    symptom, cause = f"is broken{_at(run)} before any pass has run", "the graph or its inputs, as they were given"
    if rule == "results" and failure.kind == "mismatch":  # with a copy of itself
        symptom = "can't be compared with itself, so no pass was checked"
        message = "two runs on the same inputs differ" if failure.node else "it returns no tensor that can be read"
        failure = dataclasses.replace(failure, error_type="", message=message, hints=(), notes=())
        advice, hints = "", ()
    return dataclasses.replace(run, verdict=Verdict(symptom, cause, (), advice, hints), failure=failure)


def explain(run: Run, rule: Rule, place: str, line: str, suspect: Suspect | None) -> Run:
    """The run of a wrong pass, which `comparison.stage` names. `line` is the red node's in the generated code."""
    assert run.failure is not None and run.comparison is not None
    failure, stage = run.failure, run.comparison.stage
    deed = _deed_on_results(failure) if rule == "results" else _DEEDS.get(rule, "left the graph malformed")
    rows = tuple(_lines(run, line, suspect))
    cause = _cause(run, failure, suspect) if rule == "results" and suspect else ""
    advice, hints = _advice_and_hints(run, rule)
    if suspect and suspect.overwrites:
        advice, hints = "let a node write in place only if no later node uses its operand", ()
    if rule == "results" and not advice:
        advice = f"change {stage}, so that its nodes give the values, shapes and dtypes of those that it replaces"
    if not cause and hints:
        cause, hints = hints[0], hints[1:]
    verdict = Verdict(f"was broken by {stage} ({place}), which {deed}{_at(run)}", cause, rows, advice, hints)
    comparison = dataclasses.replace(run.comparison, notes=tuple(map(_reworded, run.comparison.notes)))
    failure = _with_advice(_in_our_words(failure), rule)
    return dataclasses.replace(run, verdict=verdict, failure=failure, comparison=comparison)


def _tally(run: Run) -> str:
    """`1 node was added, 2 removed and 2 changed`."""
    kinds = Counter(edit.kind for edit in (run.edits or {}).values())
    found = [(kinds[kind], kind) for kind in get_args(EditKind) if kinds[kind]]
    if not found:
        return "no node was touched"
    (number, kind), *others = found
    first = f"{count(number, 'node')} {'was' if number == 1 else 'were'} {kind}"
    return listed([first, *(f"{number:,} {kind}" for number, kind in others)])


def _reworded(text: str) -> str:
    """What `compare` says of its two sides, said of the graph before a pass and after it, with no generated lines."""
    text = re.sub(rf" at {GENERATED_CODE}:\d+", "", text)
    return _SIDES.sub(lambda found: f"{found[1]} {'old' if found[2] == 'reference' else 'new'} graph", text)


def _in_our_words(failure: Failure) -> Failure:
    hints, notes = (tuple(map(_reworded, texts)) for texts in (failure.hints, failure.notes))
    message = _reworded(failure.message) if failure.kind == "mismatch" else failure.message
    return dataclasses.replace(failure, message=message, hints=hints, notes=notes)


def _advice_and_hints(run: Run, rule: Rule) -> tuple[str, tuple[str, ...]]:
    """The advice for this rule, or else what was concluded at the red node, whose cause then is a hint."""
    if rule in _HINTS or run.verdict is None:
        return _HINTS.get(rule, ""), ()
    hints = [_reworded(hint) for hint in (run.verdict.cause, *run.verdict.hints) if hint]
    return _reworded(run.verdict.advice), tuple(hints[:MAX_HINTS])


def _with_advice(failure: Failure, rule: Rule) -> Failure:
    return dataclasses.replace(failure, hints=(_HINTS[rule],)) if rule in _HINTS else failure


def _deed_on_results(failure: Failure) -> str:
    backward = failure.phase == "backward"
    if failure.kind == "exception":
        return "made its backward pass raise" if backward else "made it raise"
    if failure.kind == "nonfinite":
        return "made a gradient non-finite" if backward else "made it yield NaN or inf"
    return "changed the gradients" if backward else "changed the results"


def _title(run: Run, name: str | None) -> str:
    node = next(node for node in run.nodes if node.name == name)
    return "the output" if node.op == "output" else node.label or node.name


def _at(run: Run) -> str:
    if run.failure is None or run.failure.node is None:
        return ""
    return " at " + " or ".join(_title(run, name) for name in [run.failure.node, *_rivals(run, run.failure)])


def _rivals(run: Run, failure: Failure) -> list[str]:
    """The other possible origins that the pass has touched, beyond handing them a replacement."""
    edits = run.edits or {}
    return [name for name in failure.candidates if name in edits and not edits[name].former_inputs][:_MAX_NEARBY]


def _replacing(run: Run, failure: Failure, suspect: Suspect) -> list[str]:
    """The new nodes to be named as the replacement: the red one alone if it took the users and is surely the cause."""
    if suspect.edited == suspect.successor and not failure.candidates:
        return [suspect.edited]
    added = [name for name in suspect.group if run.edits and run.edits[name].kind == "added"]
    return added[: added.index(suspect.successor) + 1] if suspect.successor else []


def _cause(run: Run, failure: Failure, suspect: Suspect) -> str:
    """What the pass did at the red node."""
    assert run.edits is not None and run.comparison is not None
    stage, red, kind = run.comparison.stage, _title(run, failure.node), run.edits[suspect.edited].kind
    if new := [_title(run, name) for name in _replacing(run, failure, suspect)]:
        nodes = listed(new) if len(new) <= _MAX_NEARBY else count(len(new), "node")
        verb = " to replace" if len(new) == 1 else ", which together replace"
        return f"{stage} added {nodes}{verb} {_title(run, suspect.replaced)}"
    if suspect.edited == failure.node and (stand_ins := _stand_ins(run, suspect.edited)):
        old = [_title(run, name) for name in run.edits[suspect.edited].former_inputs]
        return f"{stage} made {red} use {listed([name_of(node) for node in stand_ins])} in the place of {listed(old)}"
    if suspect.edited == failure.node:
        return f"{stage} {kind} {red}" + (", though another node may be at fault" if failure.candidates else "")
    edited = _title(run, suspect.edited)
    if suspect.overwrites:
        return f"{stage} {kind} {edited}, which now overwrites an operand of {red} before {red} reads it"
    return f"{stage} left {red} as it was; its nearest edit is that it {kind} {edited}"


def _stand_ins(run: Run, changed: str) -> list[Node]:
    """The old nodes that a changed one now uses, where it used nodes that have been removed."""
    edits = run.edits or {}
    if not edits[changed].former_inputs:
        return []
    inputs = next(node.inputs for node in run.nodes if node.name == changed)
    used_before = re.findall(r"\w+", edits[changed].before)
    return [node for node in run.nodes if node.name in inputs and node.name not in (*edits, *used_before)]


def _bypassed(run: Run, changed: str) -> list[Node]:
    """The nodes that are still there, and that a changed one no longer uses."""
    edits = run.edits or {}
    before, after = (set(re.findall(r"(?<![\w.])\w+", line)) for line in (edits[changed].before, edits[changed].after))
    gone = before - after if edits[changed].kind == "changed" else set()
    return [node for node in run.nodes if node.name in gone and node.name not in edits]


def _lines(run: Run, line: str, suspect: Suspect | None) -> Iterator[Row]:
    """The red node's line of generated code before and after, and the edits that belong with it."""
    assert run.failure is not None
    red, edits = run.failure.node, run.edits or {}
    if red is None:
        return
    places = {node.name: place for place, node in enumerate(run.nodes)}

    def nearest(names: list[str]) -> list[str]:
        centre = places[suspect.edited if suspect else red]
        return sorted(sorted(names, key=lambda name: abs(places[name] - centre))[:_MAX_NEARBY], key=places.__getitem__)

    shown = [red]
    if red not in edits:
        if not any(node.name == red and is_generated(node.stack) for node in run.nodes):
            yield "node", line
    elif suspect and suspect.replaced:
        new = _replacing(run, run.failure, suspect)
        yield "before", edits[suspect.replaced].before
        yield from (("after", edits[name].after) for name in nearest(new))
        shown += [suspect.replaced, *new]
    else:
        yield from _of_edit(edits[red], "before", "after")
        for word, nodes in (("uses", _stand_ins(run, red)), ("used", _bypassed(run, red))):
            lines = (node.stack[-1].code for node in nodes if is_generated(node.stack))
            yield from ((word, line.partition(";  ")[0]) for line in lines)  # fx goes on to free the operands
    others = dict.fromkeys([*(suspect.group if suspect else ()), *run.failure.related, *_rivals(run, run.failure)])
    for name in nearest([name for name in others if name in edits and name not in shown]):
        yield from _of_edit(edits[name], "changed", "into")
    if len(edits) > 1:
        yield "in all", _tally(run)


def _of_edit(edit: Edit, first: str, second: str) -> Iterator[Row]:
    if edit.kind == "changed":
        yield from ((first, edit.before), (second, edit.after))
    else:
        yield edit.kind, edit.before or edit.after
