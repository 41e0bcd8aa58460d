"""NaN and inf from too little data: masked rows, empty means, ignored targets, and values brought in."""

import dataclasses
import math

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank, Table, clash, interleaved, makers_of, present
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.analysis.hints.arithmetic import OPEN_ROW, has_finite_operands, made_nan, mask_sources
from fxdebug.analysis.hints.views import emptied
from fxdebug.analysis.hints.zeros import LEAST_HALF, LOGS, epsilon_for
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import INFINITIES

_SPREADS = ops.words("std var std_mean var_mean")
_SUM_OVER_COUNT = 'drop the samples that have no label, or take reduction="sum" and divide by max(count of labels, 1)'
IN_THE_DATA = "mend {name} where it is made: fill in or drop missing values, and guard its divisions and logarithms"
# By the kind of node: when the value was bad already, and what to try
_BROUGHT_IN = {
    "input": ("when it was passed in", IN_THE_DATA),
    "data": ("before it became a tensor", IN_THE_DATA),
    "constant": ("when an op first used it; no recorded op made it", IN_THE_DATA),
    "parameter": (
        "before this call: from an optimiser step, a checkpoint, or memory never initialised",
        "initialise {name} if it comes from empty(); `fxdebug inspect FILE` shows whether a checkpoint holds it so",
    ),
    "buffer": (
        "before this call: from an earlier batch, a checkpoint, or memory never initialised",
        "reset {name}, or load a checkpoint from before it went bad; initialise it if it comes from empty()",
    ),
}


def _mask_makers(red: Vertex) -> list[Vertex]:
    """The ops that wrote the infinities, and those that chose where."""
    writers = [mask.maker for mask in red.facts("masks")]
    given = [tensor for role, tensor in red.roles() if role.endswith("mask")]
    given += [operand for writer in writers for operand in writer.operands if operand.dtype == "bool"]
    choosers = interleaved([_behind_conversion(mask) for mask in given])
    return [*writers, *(chooser for chooser in choosers if not chooser.is_outsider)]


def _behind_conversion(mask: Vertex) -> list[Vertex]:
    """What computed a mask, past the op with which attention layers turn the user's bool mask into an additive one."""
    op = lineage.value_maker(mask)
    chosen = op.tensor("mask") if op.function == "masked_fill" else None
    return lineage.value_makers(chosen or mask, 2)


def masked_row(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    if "masked_rows" not in facts:
        return
    spots = list(map(str, facts["first_masked_row"]))
    spots.insert(red.number("dim", -1) % (len(spots) + 1), ":")
    hint = f"row [{','.join(spots)}] of {words.name(red.operands[0])} is -inf throughout"
    hint += f" ({facts['masked_rows']} of {facts['rows']} rows)"
    if masks := mask_sources(red):
        hint += f", masked by {masks}"
    advice = OPEN_ROW
    if len(facts.get("mask_shares", ())) > 1:
        advice = "make the masks leave at least one position open between them"
    yield Finding(hint, _mask_makers(red), advice=advice)
    yield Finding("a softmax over nothing is 0/0", rank=Rank.DETAIL)


def masked_query(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    if "masked_rows" not in facts:
        return
    sample, query = facts["first_masked_row"]
    hint = f"the masks hide every key from query {query} of sample {sample}"
    hint += f" ({facts['masked_rows']} of {facts['rows']} queries in all)"
    advice = "leave each query one key: in attn_mask, True means that a key is hidden"
    if facts.get("is_all_padding"):
        hint += "; key_padding_mask is True, meaning ignore, for that whole sample"
        advice = "invert key_padding_mask if True marks the real tokens; or else drop the empty sample"
    elif red.tensor("key_padding_mask") and red.tensor("attn_mask"):
        hint += "; attn_mask leaves it only keys that are padding"
        advice = "pad on the right, or join both masks in attn_mask and leave its diagonal open"
    yield Finding(hint, _mask_makers(red), advice=advice)
    yield Finding("a softmax over nothing is 0/0", rank=Rank.DETAIL)


def too_few_elements(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor is None:
        return
    if tensor.numel == 0:
        found = emptied(tensor, f"a mean of nothing is 0/0: {words.shaped(tensor)} is empty")
        yield dataclasses.replace(found, advice="if it may rightly be empty, take the sum and divide by max(count, 1)")
    elif red.function in _SPREADS and _correction(red) > 0:
        dims = axes.reduced_dims(red, tensor.rank)
        if (count := math.prod(tensor.shape[dim] for dim in dims)) <= _correction(red):
            hint = f"{red.function} of {wording.count(count, 'element')} divides by n − {_correction(red)}"
            advice = "pass correction=0; if the odd one is an epoch's last batch, give the DataLoader drop_last=True"
            yield from clash(hint, *(Axis(tensor, dim) for dim in dims[:2]), advice=advice)


def _correction(red: Vertex) -> int:
    is_biased = red.node.kwargs.get("unbiased") is False or any(arg is False for arg in red.node.args[1:3])
    return 0 if is_biased else red.number("correction", 1)


def no_target_counts(red: Vertex, failure: Failure) -> Findings:
    facts, target = red.node.facts, red.tensor("target")
    if target and "all_ignored" in facts:
        hint = f"every target is ignore_index ({facts['all_ignored']}), so the mean is 0/0"
        yield Finding(hint, [*lineage.value_makers(target), target.maker], advice=_SUM_OVER_COUNT)
    elif target and facts.get("weightless_targets"):
        makers = [lineage.value_makers(tensor, 2) for tensor in present(red.tensor("weight"), target)]
        advice = 'give each class a weight above 0, or take reduction="sum" and divide by the batch size'
        yield Finding("every target's class has weight 0, so the mean is 0/0", interleaved(makers), advice=advice)
    elif red.info.flag == "inf" and any(mask.function not in LOGS for mask in red.facts("masks")):
        if red.node.kwargs.get("label_smoothing"):
            whose = "with label_smoothing every score counts, and one"
            advice = "turn label_smoothing off, or smooth by hand over the classes that aren't masked"
        else:
            whose = "a target's own score"
            advice = "keep the mask off the target's class, or set such targets to ignore_index"
        yield Finding(f"{whose} is -inf, from {mask_sources(red)}", _mask_makers(red), advice=advice)


def too_few_frames(red: Vertex, failure: Failure) -> Findings:
    facts, lengths, scores = red.node.facts, red.tensor("input_lengths"), red.tensor("log_probs")
    if "short_sample" in facts:
        hint = f"sample {facts['short_sample']} has {wording.count(facts['frames'], 'frame')} and its target needs"
        hint += f" {facts['frames_needed']}"
        related = lineage.value_makers(lengths, 2) if lengths else []
        if scores:
            related.append(axes.history(scores.axis(0)).setter)
        yield Finding(hint, related, advice="downsample less, or pass zero_infinity=True to skip such samples")


def negative_operand(red: Vertex, failure: Failure) -> Findings:
    role = "target" if red.function == "kl_div" else "running_var"
    if red.argument("log_target") is True or red.argument("training") is True or not made_nan(red):
        return
    for tensor, ends in zip(red.inputs, red.node.facts.get("operand_bounds", ()), strict=False):
        if tensor is red.tensor(role) and ends and float(ends[0]) < 0:
            wanted, advice = "probabilities", "pass log_target=True if it holds their logarithms, or else its softmax"
            if role == "running_var":
                wanted, advice = "a variance", "look at what loaded or averaged it, or call reset_running_stats()"
            hint = f"{words.name(tensor)} goes down to {wording.number(float(ends[0]))}, and must hold {wanted}"
            yield Finding(hint, lineage.value_makers(tensor, 2), advice=advice)


def zero_vector(red: Vertex, failure: Failure) -> Findings:
    tensor, epsilon = red.tensor("input"), red.argument("eps", 1e-8)
    is_lost = type(epsilon) in (int, float) and (epsilon == 0 or (red.dtype == "float16" and epsilon < LEAST_HALF))
    if tensor and is_lost and made_nan(red) and has_finite_operands(red):
        hint = f"0/0: a vector has length 0, and eps={epsilon:g} is 0 in {red.dtype}"
        yield Finding(hint, lineage.value_makers(tensor), advice=f"pass eps={epsilon_for(red)}")


def zero_direction(red: Vertex, failure: Failure) -> Findings:
    if (index := red.node.facts.get("zero_slice")) is not None and red.inputs:
        hint = f"0/0: weight_norm divides each slice of {words.name(red.inputs[0])} by its length"
        advice = "for a layer that starts at zero, keep a random direction and zero only the magnitude"
        yield Finding(f"{hint}, and slice {index} is all zeros", red.inputs[:1], advice=advice)


def brought_in(red: Vertex, failure: Failure) -> Findings:
    """A non-finite value that was there before any op ran, or that came in from NumPy or a list."""
    facts = red.node.facts
    if not red.info.flag or not (red.is_outsider or (red.function in ops.FROM_PYTHON_DATA and not red.operands)):
        return
    name, flag = facts.get("made_from") or words.name(red), words.flag(red)
    when, advice = _BROUGHT_IN.get(red.node.kind, _BROUGHT_IN["constant"])
    if red.node.kind == "input" and name != words.name(red):
        when += f" as {words.name(red)}"
    elif red.node.kind != "input" and ("made_from" in facts or not red.is_outsider):
        when, advice = _BROUGHT_IN["data"]
    if facts.get("source_is_known"):
        yield Finding(related=red.users[:1])
    else:
        yield Finding(f"{name} already held {flag} {when}", red.users[:1], advice=advice.format(name=name))


def leftover_memory(red: Vertex, failure: Failure) -> Findings:
    hint = f"{red.function} returns leftover memory, and not all of it was overwritten"
    advice = f"use {red.function.replace('empty', 'zeros').removesuffix('_strided')}, or fill all of it"
    yield Finding(hint, [user for user in red.users if user.node.inplace][:1], advice=advice)


def raw_kernel(red: Vertex, failure: Failure) -> Findings:
    hint = "this line hands the tensor's address to a kernel outside torch, and it was not finite afterwards"
    yield Finding(hint, advice="hold that kernel against plain torch ops, and see that it writes every element")


def unseen_inside(red: Vertex, failure: Failure) -> Findings:
    if red.node.target.endswith(".apply") and has_finite_operands(red):
        hint = f"{red.function}.forward got finite operands; its inner ops are not recorded"
        yield Finding(hint, advice=f"look in {red.function}.forward for a division, root, log or exp without a guard")


def masked_throughout(red: Vertex, failure: Failure) -> Findings:
    written = any(item in INFINITIES for item in red.arguments)
    if written and red.function in ("masked_fill", "where") and red.info.flag != "nan":
        masks = [operand for operand in red.operands if operand.dtype == "bool"]
        makers = [maker for mask in masks for maker in lineage.value_makers(mask, 2)]
        advice = "make the mask leave some elements open: it may be the wrong way round"
        yield Finding(f"{red.function} left every element {words.flag(red)}", makers, advice=advice)


def turned_to_nan(red: Vertex, failure: Failure) -> Findings:
    for op in red.facts("turned_to_nan_in"):
        yield Finding(f"the infinity became NaN in {words.source(op)}", rank=Rank.DETAIL)


def suspects(red: Vertex, failure: Failure) -> Findings:
    """What made the operands and masks of an op that no rule knows."""
    facts, masks, subject = red.node.facts, red.facts("masks"), words.subject(red)
    hint = advice = ""
    if masks and not facts.get("source_is_known"):
        hint = f"{subject} computed with the {words.flag(masks[0])} from {mask_sources(red)}"
        advice = f"keep the infinite elements out of {subject}: select the others first, or fill these with a number"
        if name := facts.get("made_from"):
            hint = (
                f"{name} already held {words.flag(masks[0])} before it became a tensor, and {subject} computed with it"
            )
            advice = IN_THE_DATA.format(name=name)
    elif red.function in ops.UNARY_MATH | ops.BINARY_MATH and red.operands and has_finite_operands(red):
        hint = f"{subject} has no finite value for what it was given"
        advice = f"keep {wording.listed([words.name(tensor) for tensor in red.operands])} where {subject} is defined"
    yield Finding(hint, [*_mask_makers(red), *makers_of(red.operands[:3])][:3], advice=advice)


RULES: Table = [
    ({"softmax", "log_softmax"}, masked_row),
    ({ops.MULTI_HEAD}, masked_query),
    (_SPREADS | ops.CLASS_LOSSES | ops.PAIR_LOSSES | ops.words("mean nanmean median"), too_few_elements),
    (ops.CLASS_LOSSES, no_target_counts),
    ({"ctc_loss"}, too_few_frames),
    ({"kl_div", "batch_norm"}, negative_operand),
    ({"normalize", "cosine_similarity"}, zero_vector),
    ({"weight_norm", "weight_norm_interface"}, zero_direction),
    (ops.UNINITIALISED, leftover_memory),
    ({"raw_kernel"}, raw_kernel),
    (None, brought_in),
    (None, unseen_inside),
    (None, masked_throughout),
    (None, turned_to_nan),
]
