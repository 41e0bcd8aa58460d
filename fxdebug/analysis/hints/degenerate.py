"""NaN and inf from too little data: masked rows, empty means, ignored targets, and values brought in."""

import math

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, clash, interleaved, makers_of, present
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.analysis.hints.arithmetic import LEAST_HALF, has_finite_operands, made_nan
from fxdebug.analysis.hints.views import emptied
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure
from fxdebug.schema.facts import INFINITIES

_SPREADS = ops.words("std var std_mean var_mean")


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
    row, share = facts["first_masked_row"], f"{facts['masked_rows']} of {facts['rows']}"
    if red.function == ops.MULTI_HEAD:
        hint = f"the masks hide every key from query {row[1]} of sample {row[0]} ({share} queries in all)"
        if facts.get("is_all_padding"):
            hint += "; key_padding_mask is True, meaning ignore, for that whole sample"
        elif red.tensor("key_padding_mask") and red.tensor("attn_mask"):
            hint += "; attn_mask leaves it only keys that are padding"
    else:
        spots = list(map(str, row))
        spots.insert(red.number("dim", -1) % (len(row) + 1), ":")
        hint = f"row [{','.join(spots)}] of {words.name(red.operands[0])} is -inf throughout ({share} rows)"
        if masks := red.facts("masks"):
            hint += f", masked by {words.source(masks[0])}"
    yield Finding(hint, _mask_makers(red))
    yield Finding("a softmax over nothing is 0/0: leave one position open, or zero such rows afterwards")


def too_few_elements(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor is None:
        return
    if tensor.numel == 0:
        yield emptied(tensor, f"a mean of nothing is 0/0: {words.shaped(tensor)} is empty")
    elif red.function in _SPREADS and _correction(red) > 0:
        dims = axes.reduced_dims(red, tensor.rank)
        if (count := math.prod(tensor.shape[dim] for dim in dims)) <= _correction(red):
            hint = f"{red.function} of {wording.count(count, 'element')} divides by n − {_correction(red)}"
            yield from clash(f"{hint}; pass correction=0", *(Axis(tensor, dim) for dim in dims[:2]))


def _correction(red: Vertex) -> int:
    is_biased = red.node.kwargs.get("unbiased") is False or any(arg is False for arg in red.node.args[1:3])
    return 0 if is_biased else red.number("correction", 1)


def no_target_counts(red: Vertex, failure: Failure) -> Findings:
    facts, target = red.node.facts, red.tensor("target")
    if target and "all_ignored" in facts:
        hint = f"every target is ignore_index ({facts['all_ignored']}), so the mean is 0/0"
        yield Finding(hint, [*lineage.value_makers(target), target.maker])
    elif target and facts.get("weightless_targets"):
        makers = [lineage.value_makers(tensor, 2) for tensor in present(red.tensor("weight"), target)]
        yield Finding("every target's class has weight 0, so the mean is 0/0", interleaved(makers))
    elif red.facts("masks") and red.info.flag == "inf":
        if red.node.kwargs.get("label_smoothing"):
            whose = "with label_smoothing every score counts, and one"
        else:
            whose = "a target's own score"
        hint = f"{whose} is -inf, from {words.source(red.facts('masks')[0])}"
        yield Finding(hint, _mask_makers(red))


def too_few_frames(red: Vertex, failure: Failure) -> Findings:
    facts, lengths, scores = red.node.facts, red.tensor("input_lengths"), red.tensor("log_probs")
    if "short_sample" in facts:
        hint = f"sample {facts['short_sample']} has {wording.count(facts['frames'], 'frame')} and its target needs"
        hint += f" {facts['frames_needed']}; downsample less, or pass zero_infinity=True"
        related = lineage.value_makers(lengths, 2) if lengths else []
        if scores:
            related.append(axes.history(scores.axis(0)).setter)
        yield Finding(hint, related)


def negative_operand(red: Vertex, failure: Failure) -> Findings:
    role = "target" if red.function == "kl_div" else "running_var"
    if red.argument("log_target") is True or red.argument("training") is True or not made_nan(red):
        return
    for tensor, ends in zip(red.inputs, red.node.facts.get("operand_bounds", ()), strict=False):
        if tensor is red.tensor(role) and ends and float(ends[0]) < 0:
            wanted = "probabilities, unless log_target=True" if role == "target" else "a variance"
            hint = f"{words.name(tensor)} goes down to {wording.number(float(ends[0]))}, and must hold {wanted}"
            yield Finding(hint, lineage.value_makers(tensor, 2))


def zero_vector(red: Vertex, failure: Failure) -> Findings:
    tensor, epsilon = red.tensor("input"), red.argument("eps", 1e-8)
    is_lost = type(epsilon) in (int, float) and (epsilon == 0 or (red.dtype == "float16" and epsilon < LEAST_HALF))
    if tensor and is_lost and made_nan(red) and has_finite_operands(red):
        hint = f"0/0: a vector has length 0, and eps={epsilon:g} is 0 in {red.dtype}"
        yield Finding(hint, lineage.value_makers(tensor))


def zero_direction(red: Vertex, failure: Failure) -> Findings:
    if (index := red.node.facts.get("zero_slice")) is not None and red.inputs:
        hint = f"0/0: weight_norm divides each slice of {words.name(red.inputs[0])} by its length"
        yield Finding(f"{hint}, and slice {index} is all zeros", red.inputs[:1])
        yield Finding("for a layer that starts at zero, keep a random direction and zero only the magnitude")


def brought_in(red: Vertex, failure: Failure) -> Findings:
    """A non-finite value that was there before any op ran."""
    held = f"{words.name(red)} already held {words.flag(red)}"
    advice = {
        "input": "when it was passed in; look at the data, or at what made it",
        "parameter": "before this call: from an optimiser step, a checkpoint, or memory never initialised",
        "buffer": "before this call: from an earlier batch, a checkpoint, or memory never initialised",
        "constant": "when an op first used it; no recorded op made it",
    }
    if red.is_outsider and red.info.flag:
        hint = f"{held} {advice.get(red.node.kind, advice['constant'])}"
        yield Finding("" if red.node.facts.get("source_is_known") else hint, red.users[:1])


def leftover_memory(red: Vertex, failure: Failure) -> Findings:
    hint = f"{red.function} returns leftover memory, and not all of it was overwritten; use zeros, or fill it"
    yield Finding(hint, [user for user in red.users if user.node.inplace][:1])


def raw_kernel(red: Vertex, failure: Failure) -> Findings:
    yield Finding("this line hands the tensor's address to a kernel outside torch, and it was not finite afterwards")


def unseen_inside(red: Vertex, failure: Failure) -> Findings:
    if red.node.target.endswith(".apply") and has_finite_operands(red):
        yield Finding(f"{red.function}.forward got finite operands; its inner ops are not recorded")


def masked_throughout(red: Vertex, failure: Failure) -> Findings:
    written = any(item in INFINITIES for item in red.arguments)
    if written and red.function in ("masked_fill", "where") and red.info.flag != "nan":
        masks = [operand for operand in red.operands if operand.dtype == "bool"]
        hint = f"{red.function} left every element {words.flag(red)}"
        yield Finding(hint, [maker for mask in masks for maker in lineage.value_makers(mask, 2)])


def turned_to_nan(red: Vertex, failure: Failure) -> Findings:
    for op in red.facts("turned_to_nan_in"):
        yield Finding(f"the infinity became NaN in {words.source(op)}")


def suspects(red: Vertex, failure: Failure) -> Findings:
    """What made the operands and masks of an op that no rule knows."""
    yield Finding(related=[*_mask_makers(red), *makers_of(red.operands[:3])][:3])


RULES: Table = [
    ({"softmax", "log_softmax", ops.MULTI_HEAD}, masked_row),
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
