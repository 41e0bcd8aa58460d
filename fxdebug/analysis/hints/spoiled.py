"""A tensor that was saved for backward, and then overwritten."""

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema.data import Failure


def spoiled_tensor(red: Vertex, failure: Failure) -> Findings:
    if "modified by an inplace operation" in failure.message and red.node.kind == "op" and not red.facts("spoiled"):
        yield Finding(
            f"a tensor that {words.subject(red)} saved for backward was overwritten after this call or unseen"
        )
    for tensor in red.facts("spoiled"):
        is_result = tensor.maker is red
        saved = f"{words.subject(red)} saved {'its result' if is_result else words.name(tensor)} for backward"
        writer = next(iter(red.facts("spoiled_by")), None)
        if writer is None:
            example = ", as by an optimiser step" * (lineage.value_maker(tensor).node.kind == "parameter")
            yield Finding(f"{saved}, and it was overwritten after this call or unseen{example}")
        elif writer is red:
            yield Finding(f"{words.operation(red)} overwrites an operand that it needs; write it out of place")
        else:
            is_option = writer.node.kwargs.get("inplace") is True
            fix = "pass inplace=False" if is_option else "write that out of place, or to a clone()"
            yield Finding(f"{saved}, and {words.source(writer)} then overwrote it; {fix}", [writer])


RULES: Table = [(None, spoiled_tensor)]
