"""Failures of plain Python: a wrong unpacking, a tuple or None used as a tensor, the model's own checks."""

import re
from typing import Any

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, clash, makers_of, ops_first, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import part

_UNPACKED = re.compile(r"(too many|not enough) values to unpack \(expected (\d+)(?:, got (\d+))?\)")
_AS_A_TENSOR = re.compile(
    r"'(tuple|list|dict)' object|\bnot (tuple|list|dict)\b|got \(?(tuple|list|dict)\b|(tuple|list) indices"
    r"|for [^:]+: .*'(tuple|list|dict)'|concatenate (tuple|list)|multiply (sequence)|return_types"
)
_WITH_INDICES = ops.words("max min median mode sort topk kthvalue cummax cummin")
_OF_SHAPES = re.compile(r"shape|size|dim|length|channel|rank|width|height|feature|\d-?D\b", re.I)


def wrong_unpacking(red: Vertex, failure: Failure) -> Findings:
    found, facts = _UNPACKED.match(failure.message), red.node.facts
    if found is None or facts.get("names") != int(found[2]):
        return
    names, text = wording.count(facts["names"], "name"), facts["unpacked"]
    if "shape_of" in facts:
        tensor = red.tensor(facts["shape_of"]) or next(iter(red.operands[-1:]), None)
        if tensor:
            hint = f"{words.shaped(tensor)} has {wording.count(tensor.rank, 'dimension')}, for {names}"
            if text.endswith("]"):  # a slice of the shape
                hint += f" in {text}"
            advice = f"unpack as many names as it has sizes, if {tensor.rank} dimensions are meant"
            yield from wrong_rank(hint, tensor, advice=advice)
        return
    whole = red.tensor(text)
    pieces = red.tensors(text) or [v for v in red.operands if v.node.kind == "piece" and _ran_in(v, red)]
    op = pieces[-1].maker if pieces else None
    if whole is None and op and op.function == "unbind" and "unbind" not in text and not red.tensors(text):
        whole = op.operands[0]  # iterating over a tensor unbinds it
    if whole and whole.rank:
        hint = f"{words.shaped(whole)} is one tensor, so its {whole.shape[0]} rows were unpacked into {names}"
        yield Finding(hint, [whole.maker, axes.history(whole.axis(0)).setter], [whole.axis(0)], "assign it to one name")
    elif op and op.function in ops.SPLITS and _agrees(len(op.node.outputs), found):
        hint = f"{words.source(op)} made {wording.count(len(op.node.outputs), 'piece')} for {names}"
        dim = op.number("dim", 0) if op.function != "hsplit" else 1
        axis = op.operands[0].axis(dim)
        advice = "split it into as many pieces as there are names; split takes their size, and chunk their number"
        yield from clash(f"{hint}, from a dimension of {axis.size}", axis, first=[op], advice=advice)
    else:
        given = red.argument(text)
        count = int(found[3] or 0)
        if not count and isinstance(given, list):
            count = len(given)
        hint = f"{text} gave {wording.count(count, 'value')} for {names}" if count else ""
        advice = f"unpack it into {wording.count(count, 'name')}" if count else ""
        tensors = red.tensors(text) or red.operands
        yield Finding(hint, [lineage.returner(tensors[-1])] if tensors else [], advice=advice)


def _ran_in(tensor: Vertex, marker: Vertex) -> bool:
    """Whether the tensor's op was the last to run before the marker."""
    between = marker.graph.vertices[tensor.maker.index + 1 : marker.index]
    return all(vertex.node.kind == "piece" or vertex.is_outsider for vertex in between)


def _agrees(count: int, message: re.Match[str]) -> bool:
    return count == int(message[3]) if message[3] else count > int(message[2])


def _arguments(red: Vertex) -> list[tuple[str, Any]]:
    """What the failed call or line was given, with a name for each where the line has one."""
    unnamed = [("", item) for item in red.node.args]
    return [*red.node.kwargs.items(), *unnamed] if red.node.kind == "marker" else unnamed[:2]


def _called(name: str, red: Vertex) -> str:
    return name or f"what {words.subject(red)} got"


def container_as_tensor(red: Vertex, failure: Failure) -> Findings:
    if not _AS_A_TENSOR.search(failure.message):
        return
    for name, item in _arguments(red):
        if red.function in ("cat", "stack") and isinstance(item, list):
            item = next((entry for entry in item if isinstance(entry, list)), None)
        held = [tensor for _, tensor in red.graph.tensors_in(item)]
        if held and red.graph.referred(item) is None:
            makers = list(dict.fromkeys(map(lineage.returner, held)))
            sequence = "list" if "list" in failure.message[:80] else "tuple"  # the two are recorded alike
            kind = "dict" if isinstance(item, dict) else sequence
            what = f"{_called(name, red)} is a {kind}, not a tensor"
            advice = "take the tensor that is meant out of it"
            if makers[0].function in ops.RECURRENT:
                advice = "take [0] of it: a recurrent layer returns (output, state)"
            elif makers[0].function == ops.MULTI_HEAD:
                advice = "take [0] of it: MultiheadAttention returns (output, weights)"
            elif makers[0].function in _WITH_INDICES:
                advice = f"take .values or .indices of it: {makers[0].function} returns both"
            elif kind == "tuple" and len(item) == 1:
                advice = "take [0] of it, or remove the comma that makes it a tuple of one"
            elif kind == "list" and len({tensor.shape for tensor in held}) == 1:
                advice = "join its tensors with torch.stack or torch.cat, or take the one that is meant"
            hint = f"{what}: it holds {_contents(held)} from {words.source(makers[0])}"
            yield Finding(hint, makers[:3], advice=advice)
            return


def _contents(held: list[Vertex]) -> str:
    shapes = [str(tensor.info) for tensor in held[:3]]
    return wording.listed([*shapes, "more"] if len(held) > 3 else shapes)


def object_as_tensor(red: Vertex, failure: Failure) -> Findings:
    """An object of which only the type is recorded, such as a model's output class or a NumPy array."""
    for name, item in _arguments(red):
        kind = part(item, "text", "")
        pattern = rf"'{kind}' object|not [\w.]*{kind}\b|got \(?[\w.]*{kind}\b"
        if kind.isidentifier() and re.search(pattern, failure.message):
            advice = "convert it with torch.as_tensor" if kind == "ndarray" else ""
            if "Output" in kind:  # as transformers and diffusers name what their models return
                advice = "take the tensor that is meant out of it, such as .logits or .last_hidden_state"
            yield Finding(f"{_called(name, red)} is of type {kind}, not a tensor", _previous(red), advice=advice)
            return


def none_as_tensor(red: Vertex, failure: Failure) -> Findings:
    if "NoneType" not in failure.message and "not None" not in failure.message:
        return
    empty = [name for name, item in _arguments(red) if item is None]
    returner = part(red.node.facts.get("returned_none"), "module")
    if returner is not None:
        hint = f"{words.with_class(returner, red.graph.module_types.get(returner))} returned None"
        if last := red.facts("last_op_before_none"):
            hint += f" after {words.source(last[0])}"
        yield Finding(hint, last, advice="let each branch of its forward return the result")
    elif named := [name for name in empty if name]:
        hint = f"{wording.listed(named)} {'is' if len(named) == 1 else 'are'} None"
        yield Finding(hint, _previous(red), advice=f"give {named[0]} a value, or skip this line where it is None")
    elif empty:
        yield Finding(f"{words.subject(red)} was given None", _previous(red))


def _previous(red: Vertex) -> list[Vertex]:
    """The op just before, if no other op took its result, as when a function forgets to return it."""
    last = next((v for v in reversed(red.graph.vertices[: red.index]) if not v.is_outsider), None)
    return [last.maker] if last and not last.users else []


def wrong_input_count(red: Vertex, failure: Failure) -> Findings:
    if sentence := red.node.facts.get("wrong_input_count"):
        yield Finding(sentence)


def suspects(red: Vertex, failure: Failure) -> Findings:
    """For an error that no rule knows, the ops that set the sizes that it quotes, or else made the operands."""
    tensors = [tensor for tensor in red.operands if not axes.is_weight(tensor)][:3]
    code = red.code if red.node.kind == "marker" else ""
    if not _OF_SHAPES.search(f"{failure.message} {code}"):
        yield Finding(related=makers_of(tensors)[:3])
        return
    quoted = {int(number) for number in re.findall(r"\b\d{1,12}\b", failure.message)} - {1}
    read = {int(dim) for dim in re.findall(r"(?:shape\[|size\()(-?\d)[\])]", code)}
    sides = [
        Axis(tensor, dim)
        for tensor in tensors
        for dim in reversed(range(tensor.rank))
        if tensor.shape[dim] in quoted or read & {dim, dim - tensor.rank}
    ]
    found = [axes.history(side).setter for side in sides]
    if re.search(r"\bn?dim\b|\d-?D\b|dimensions|len\(", f"{failure.message} {code}"):
        found = [changer for tensor in tensors for changer in lineage.rank_changers(tensor, 1)] + found
    found += map(lineage.last_reshaper, tensors)
    yield Finding(related=ops_first(dict.fromkeys(found))[:4])


RULES: Table = [
    ({"python"}, wrong_input_count),
    ({"python"}, wrong_unpacking),
    (None, container_as_tensor),
    (None, object_as_tensor),
    (None, none_as_tensor),
]
