"""Errors that autograd raises: a graph that is cut, a missing derivative, a wrong custom backward."""

import re

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import wording
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import Cut

_WRONG_SHAPE = re.compile(
    r"invalid gradient at index (\d+) - got (\[.*?\]) but expected shape compatible with (\[.*?\])"
)
_WRONG_COUNT = re.compile(r"incorrect number of gradients \(expected (\d+), got (\d+)\)")
_RECOMPUTED = re.compile(r"saved metadata: .*?Size\((\[.*?\]).*\nrecomputed metadata: .*?Size\((\[.*?\])")
_NO_DERIVATIVE = re.compile(r"derivative for '?([\w:]+)'? is not implemented")
_SECOND = "which a gradient taken with create_graph=True needs"
UNFREEZE = "call requires_grad_() on those that are to be trained"
_WAYS_ROUND = {
    "attention": "run that call within torch.nn.attention.sdpa_kernel(SDPBackend.MATH)",
    "cudnn_rnn": "run that call within torch.backends.cudnn.flags(enabled=False)",
    "mkldnn_rnn": "run that call within torch.backends.mkldnn.flags(enabled=False)",
    "cdist": 'pass compute_mode="use_mm_for_euclid_dist", or take the norm of the differences',
    "embedding_bag": "use an embedding and a sum",
}
_CUTS: dict[Cut, tuple[str, str]] = {  # each with what to try
    "detach": ("{op} cut {given} off from the graph", "drop that detach, or keep it only for what is logged"),
    "no_grad": (
        "{op} ran with gradients off, under no_grad or inference_mode, so no graph leads back to {given}",
        "move that line out of the no_grad or inference_mode block",
    ),
    "sample": (
        "{op} ran inside a distribution's sample(), which builds no graph",
        "draw with rsample(); if the distribution has none, train through the log_prob of the draw",
    ),
    "reentrant": (
        "{op} is reentrant, and none of the tensors passed to it needs a gradient, so its result has no graph"
        " although it uses {given}",
        "pass use_reentrant=False",
    ),
    "gradient": (
        "{op} ran without create_graph=True, so the gradient that it gave has no graph",
        "pass create_graph=True",
    ),
    "discrete": (
        "{op} makes whole numbers or truth values of {given}, and those have no gradient",
        "compute the loss from {given} itself, as cross_entropy does from scores",
    ),
    "copy": ("{op} copies the numbers of {given} without its graph", "use torch.stack, or the tensor itself"),
    "python": (
        "{op} holds plain numbers, which have no graph, and {given} had taken a result out of its graph",
        "keep the results as tensors, and join them with sum or torch.stack",
    ),
    "constant": ("{op} is a constant, so nothing can be learnt from it", "skip this step, or use a result times 0"),
    "unseen": ("{op} returned a result without a graph", "look inside it for a detach, a no_grad or frozen weights"),
}


def written_leaf(red: Vertex, failure: Failure) -> Findings:
    if not red.operands:
        return
    target = lineage.value_maker(red.operands[0])
    if "leaf Variable that requires grad" in failure.message:
        hint = f"this writes to {words.name(target)}, a leaf that needs a gradient"
        advice = "write to a clone(); or, if this is meant to change the weight, write under torch.no_grad()"
        yield Finding(hint, [target.maker, red.operands[0].maker], advice=advice)
    elif "returns multiple views" in failure.message:
        pieces = red.operands[0]
        while pieces.node.kind != "piece" and lineage.is_view(pieces):
            pieces = pieces.operands[0]
        hint = f"autograd allows no write to a piece of {words.source(pieces)}"
        yield Finding(hint if pieces.node.kind == "piece" else "", [pieces.maker], advice="write it out of place")


def wrong_custom_gradient(red: Vertex, failure: Failure) -> Findings:
    if found := _WRONG_SHAPE.search(failure.message):
        slot = int(found[1])
        got, wanted = found[2].replace(" ", ""), found[3].replace(" ", "")
        tensor = red.inputs[slot] if slot < len(red.inputs) else None
        whose = words.name(tensor) if tensor and wording.sizes(tensor.shape) == wanted else f"input {slot}"
        advice = "give that gradient its operand's shape: reshape what was flattened, and sum over what was broadcast"
        yield Finding(f"{red.function}.backward returned {got} for {whose}, which is {wanted}", advice=advice)
    elif found := _WRONG_COUNT.search(failure.message):
        hint = f"{red.function}.backward returned {wording.count(int(found[2]), 'gradient')}"
        advice = "return one for each argument of forward, and None for those that need none"
        yield Finding(f"{hint} for {found[1]} arguments", advice=advice)


def cut_graph(red: Vertex, failure: Failure) -> Findings:
    for how, *items in red.node.facts.get("cuts", ()):
        op, before = map(red.graph.referred, items)
        if op and before:
            given = words.source(before) if how == "python" else words.name(lineage.value_maker(before))
            names = {"op": words.source(op), "given": "its weights" if op is before else given}
            hint, advice = (text.format(**names) for text in _CUTS[how])
            yield Finding(hint, [op.maker, before.maker], advice=advice)
    for weight in red.facts("frozen"):
        is_cut = bool(red.node.facts.get("cuts"))
        which = "that is not behind a cut" if is_cut else "behind this result"
        hint = f"every parameter {which} is frozen, such as {words.name(weight)}"
        yield Finding(hint, [weight], advice=UNFREEZE, rank=Rank.DETAIL if is_cut else Rank.USUAL)


def unreached_tensor(red: Vertex, failure: Failure) -> Findings:
    for tensor in red.facts("unreached"):
        made = tensor.operands[0] if tensor.function == "requires_grad" else tensor
        name = words.name(tensor if words.is_named(tensor) else made)
        advice = f"call requires_grad_() on {name} before the result is computed from it"
        if not tensor.info.requires_grad:
            hint = f"{name} has requires_grad=False"
        elif red.node.facts.get("is_an_offshoot") and tensor.maker.operands:
            base = words.name(lineage.value_maker(tensor.maker.operands[0]))
            hint = f"the result was not computed from {name}, which {words.source(tensor)} made on the side"
            advice = f"ask for the gradient of {base}, or compute the result from {name}"
        elif made is not tensor and any(user.index < tensor.index for user in made.users):
            hint = f"{name} was used before {words.source(tensor)}"
        elif red.node.facts.get("cuts"):
            hint, advice = f"the result was computed from {name}, but the graph between them is cut", ""
        else:
            hint = f"the result was not computed from {name}"
            advice = "if that is as it should be, pass allow_unused=True; or else pass the very tensor that it used"
        yield Finding(hint, [tensor.maker], advice=advice)


def differing_recomputation(red: Vertex, failure: Failure) -> Findings:
    if not red.node.facts.get("recomputed"):
        return
    hint = "a checkpoint runs its code again in backward, and that recomputation did not do what forward did"
    for old, new in _RECOMPUTED.findall(failure.message):
        if old != new:
            hint += f": a tensor of {old.replace(' ', '')} came out as {new.replace(' ', '')}"
            break
    advice = "let the checkpointed code read nothing that it or a later call changes, such as a cache or a counter"
    appends = red.facts("appends")
    if appends:
        advice = "if that is a cache, turn it off while training (use_cache=False)"
    yield Finding(f"{hint}; something that it reads has changed since", advice=advice)
    if appends:
        hint = f"{words.source(appends[-1])} appends to an older tensor, and under a checkpoint it does so twice"
        yield Finding(hint, appends, advice=advice, rank=Rank.ROOT)


def missing_derivative(red: Vertex, failure: Failure) -> Findings:
    found = _NO_DERIVATIVE.search(failure.message)
    if found and "backward" in found[1]:
        way = next((way for word, way in _WAYS_ROUND.items() if word in found[1]), "write it with simpler ops")
        yield Finding(f"the kernel behind {words.subject(red)} has no second derivative, {_SECOND}", advice=way)
    elif found:
        advice = "use an op that has one; or, if no gradient is meant to pass here, detach() its operand"
        yield Finding(f"{words.subject(red)} has no derivative", advice=advice)
    elif "marked with @once_differentiable" in failure.message:
        hint = f"a custom Function's backward is marked once_differentiable, so it has no second derivative, {_SECOND}"
        yield Finding(hint, advice="write that backward with differentiable ops, and drop the mark")
    elif "does not currently support double backward" in failure.message:
        hint = f"compiled code has no second derivative, {_SECOND}"
        yield Finding(hint, advice="call this part without torch.compile")


def stale_tensor(red: Vertex, failure: Failure) -> Findings:
    if not red.node.facts.get("is_stale"):
        return
    name = words.name(red) if words.is_named(red) else "this tensor"
    hint = f"{name} was computed once, before this call, and an earlier backward has freed the graph behind it"
    advice = "compute it anew in each call; or, if it is to be a constant, detach() it"
    if red.node.target.endswith(".weight"):
        advice += "; a hook that renews it, as pruning's does, runs only if its own layer is called"
    yield Finding(hint, advice=advice, rank=Rank.ROOT)


FORWARD_RULES: Table = [(None, written_leaf)]
REFUSAL_RULES: Table = [(None, unreached_tensor), (None, cut_graph)]
RULES: Table = [
    (None, wrong_custom_gradient),
    (None, differing_recomputation),
    (None, missing_derivative),
    (None, stale_tensor),
]
