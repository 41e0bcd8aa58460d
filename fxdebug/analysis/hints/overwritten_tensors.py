"""A tensor that was saved for backward, and then overwritten."""

from fxdebug.analysis import words
from fxdebug.analysis.finding import Finding, Findings, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import ops
from fxdebug.schema.data import Failure

_UNSEEN = "look for a write in place between this line and backward(), and make it after that, or to a clone()"


def spoiled_tensor(red: Vertex, failure: Failure) -> Findings:
    if "modified by an inplace operation" in failure.message and red.node.kind == "op" and not red.facts("spoiled"):
        yield _unrecorded(red, f"{words.subject(red)} saved a tensor for backward")
    for tensor in red.facts("spoiled"):
        what = "its result" if tensor.maker is red else words.name(tensor)
        saved = f"{words.subject(red)} saved {what} for backward"
        writer = next(iter(red.facts("spoiled_by")), None)
        if writer is red:
            yield Finding(f"{words.operation(red)} overwrites an operand that it needs", advice=_out_of_place(red))
        elif writer is not None:
            why, advice = _of_the_write(writer)
            yield Finding(f"{saved}, and {words.source(writer)} then overwrote it{why}", [writer], advice=advice)
        elif optimiser := red.node.facts.get("optimiser"):
            advice = "call step() after the last backward through this result, or run the forward again"
            hint = f"{saved}, and a step of the optimiser ({optimiser}){_at(red, 'spoiled_at')} then overwrote it"
            yield Finding(hint, advice="" if red.node.facts.get("is_carried") else advice)
        else:
            yield _unrecorded(red, saved)


def _unrecorded(red: Vertex, saved: str) -> Finding:
    facts = red.node.facts
    if "spoiled_as" in facts:
        hint = f"{saved}, and {facts['spoiled_at']} writes to it in place, as {facts['spoiled_as']}"
        return Finding(hint, advice="write to a clone() or out of place there, or make that write after backward()")
    before = f"before the backward pass{_at(red, 'spoiled_before')}"
    return Finding(f"{saved}, and code that was not recorded overwrote it {before}", advice=_UNSEEN)


def _at(red: Vertex, key: str) -> str:
    place = red.node.facts.get(key)
    return f" at {place}" if place else ""


def _of_the_write(writer: Vertex) -> tuple[str, str]:
    """Why the op writes, where its name doesn't show that, and what to try."""
    node = writer.node
    if node.kwargs.get("max_norm") is not None or writer.function == "embedding_renorm":
        return (
            ", since max_norm rescales the table in place",
            "do that lookup first, or use a clone() of the table here",
        )
    if node.kwargs.get("inplace") is True:
        return "", f"pass inplace=False to {words.source(writer)}"
    if node.inplace:
        return "", _out_of_place(writer)
    if node.target.startswith(("torch.", "aten.")) and any(norm in node.target for norm in ("batch_n", "instance_n")):
        return " with its new running statistics", "use a clone() of it here"
    return ", as its schema declares (mutates_args)", "use a clone() of it here"


def _out_of_place(writer: Vertex) -> str:
    sign = ops.SIGNS.get(writer.function)
    if sign and writer.operands and f"{sign}=" in writer.code:
        name = writer.node.label or "x"
        return f"write it out of place: {name} = {name} {sign} …, and not {name} {sign}= …"
    if writer.function in ("setitem", "copy") or "out" in writer.node.kwargs:
        return "write to a clone(), or build the result out of place with torch.where or torch.stack"
    return f"write it out of place: {writer.function}, and not {writer.function}_; or write to a clone()"


RULES: Table = [(None, spoiled_tensor)]
