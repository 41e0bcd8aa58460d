"""Errors that autograd raises: a write to a leaf, a freed graph, a wrong custom backward."""

import re

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import wording
from fxdebug.schema.data import Failure

_WRONG_SHAPE = re.compile(
    r"invalid gradient at index (\d+) - got (\[.*?\]) but expected shape compatible with (\[.*?\])"
)
_WRONG_COUNT = re.compile(r"incorrect number of gradients \(expected (\d+), got (\d+)\)")


def written_leaf(red: Vertex, failure: Failure) -> Findings:
    if not red.operands:
        return
    target = lineage.value_maker(red.operands[0])
    if "leaf Variable that requires grad" in failure.message:
        hint = f"this writes to {words.name(target)}, a leaf that needs a gradient"
        yield Finding(f"{hint}; write to a clone(), or under no_grad", [target.maker, red.operands[0].maker])
    elif "returns multiple views" in failure.message:
        pieces = red.operands[0]
        while pieces.node.kind != "piece" and lineage.is_view(pieces):
            pieces = pieces.operands[0]
        hint = f"autograd allows no write to a piece of {words.source(pieces)}; write it out of place"
        yield Finding(hint if pieces.node.kind == "piece" else "", [pieces.maker])


def freed_graph(red: Vertex, failure: Failure) -> Findings:
    if "backward through the graph a second time" in failure.message:
        yield Finding(
            "an earlier backward freed what this op saved; detach() a state that is carried between steps,"
            " or sum the losses, or pass retain_graph=True"
        )


def wrong_custom_gradient(red: Vertex, failure: Failure) -> Findings:
    if found := _WRONG_SHAPE.search(failure.message):
        slot, got, wanted = int(found[1]), *(text.replace(" ", "") for text in found.groups()[1:])
        tensor = red.inputs[slot] if slot < len(red.inputs) else None
        whose = words.name(tensor) if tensor and wording.sizes(tensor.shape) == wanted else f"input {slot}"
        yield Finding(f"{red.function}.backward returned {got} for {whose}, which is {wanted}")
    elif found := _WRONG_COUNT.search(failure.message):
        hint = f"{red.function}.backward returned {wording.count(int(found[2]), 'gradient')}"
        yield Finding(f"{hint} for {found[1]} arguments; each needs one, or None")


FORWARD_RULES: Table = [(None, written_leaf)]
RULES: Table = [(None, freed_graph), (None, wrong_custom_gradient)]
