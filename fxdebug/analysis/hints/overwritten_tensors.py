"""A tensor that was saved for backward, and then overwritten."""

from fxdebug.analysis import words
from fxdebug.analysis.finding import Finding, Findings, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema.data import Failure


def spoiled_tensor(red: Vertex, failure: Failure) -> Findings:
    if "modified by an inplace operation" in failure.message and red.node.kind == "op" and not red.facts("spoiled"):
        yield Finding(
            f"a tensor that {words.subject(red)} saved for backward was overwritten after this call or unseen"
        )
    for tensor in red.facts("spoiled"):
        what = "its result" if tensor.maker is red else words.name(tensor)
        saved = f"{words.subject(red)} saved {what} for backward"
        writer = next(iter(red.facts("spoiled_by")), None)
        if writer is red:
            yield Finding(f"{words.operation(red)} overwrites an operand that it needs; write it out of place")
        elif writer is not None:
            yield Finding(f"{saved}, and {words.source(writer)} then overwrote it{_advice(writer)}", [writer])
        elif optimiser := red.node.facts.get("optimiser"):
            fix = "call step() after the last backward through this result, or run the forward again"
            yield Finding(f"{saved}, and a step of the optimiser ({optimiser}) then overwrote it; {fix}")
        else:
            yield Finding(f"{saved}, and it was overwritten after this call or unseen")


def _advice(writer: Vertex) -> str:
    node = writer.node
    if node.kwargs.get("max_norm") is not None or writer.function == "embedding_renorm":
        return ", since max_norm rescales the table in place; do that lookup first, or use a clone() of the table here"
    if node.kwargs.get("inplace") is True:
        return "; pass inplace=False"
    if node.inplace:
        return "; write that out of place, or to a clone()"
    if node.target.startswith(("torch.", "aten.")) and any(norm in node.target for norm in ("batch_n", "instance_n")):
        return " with its new running statistics; use a clone() of it here"
    return ", as its schema declares (mutates_args); use a clone() of it here"


RULES: Table = [(None, spoiled_tensor)]
