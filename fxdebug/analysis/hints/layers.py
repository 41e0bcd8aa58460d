"""Shapes that don't fit a normalisation, a PReLU or an attention layer."""

import math
import re

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, clash, present, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex, are_sizes
from fxdebug.analysis.hints import recurrent
from fxdebug.analysis.hints.broadcasting import against, disagreement, overhang
from fxdebug.analysis.hints.error_messages import (
    BROADCAST,
    ELEMENT_COUNT,
    MISFIT,
    NO_SUCH_DIM,
    PRODUCT,
    TOO_FEW_SIZES,
    Explanations,
    explains,
    quotes,
)
from fxdebug.analysis.hints.products import into_layout, wrong_width
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_WANTED_RANK = r"(?:^|: )[Ee]xpected (?:input to be )?(\d[D-]+(?:,? or \d[D-]+)*)"
_UNEVEN_GROUPS = "to be divisible by num_groups"


@explains(NO_SUCH_DIM, "at least 2 dimensions", "tuple index out of range")
def norm_rank(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor and tensor.rank < 2:
        hint = f"{words.subject(red)} expects [N,C,…] and got {words.shaped(tensor)}"
        yield from wrong_rank(hint, tensor, advice=into_layout(tensor, 2, "[N,C]"))


@explains(r"should contain \d+ elements", "equal to the number of channels", r"== N \* C", _UNEVEN_GROUPS, MISFIT)
def norm_channels(red: Vertex, failure: Failure) -> Findings:
    tensor, groups = red.tensor("input"), red.number("num_groups", 1)
    if not tensor or tensor.rank < 2 or groups < 1:
        return
    channels = tensor.axis(1)
    stored = present(*map(red.tensor, ("weight", "running_mean", "running_var", "bias")))
    wanted = next((v.axis(0) for v in stored if v.rank == 1 and v.shape[0] != channels.size), None)
    is_of_groups = _UNEVEN_GROUPS in failure.message
    if wanted and not (is_of_groups and wanted.size % groups):  # the channels that it was built for would divide
        yield from wrong_width(red, channels, wanted.size, "channel", wanted)
    elif is_of_groups and channels.size % groups:
        hint = f"{channels.size} channels don't divide into {groups} groups"
        yield from clash(hint, channels, advice=f"use a number of groups that divides {channels.size}")


@explains("Expected more than 1 (value per channel|spatial element)")
def one_value_per_channel(red: Vertex, failure: Failure) -> Findings:
    tensor = red.tensor("input")
    if tensor and tensor.rank > 1 and math.prod(tensor.shape[2:]) == 1:
        hint = f"{words.shaped(tensor)} has one value per channel, too few for statistics"
        sides = [Axis(tensor, dim) for dim in (0, tensor.rank - 1) if dim != 1]
        advice = "use larger inputs, or less pooling and stride"
        if red.function == "batch_norm":
            advice = "in training, drop a last batch of one with drop_last=True; for inference, call eval()"
        elif red.function == "instance_norm":
            del sides[0]  # it takes no statistics over the batch
        yield from clash(hint, *sides, advice=advice)


@explains("Given normalized_shape=", r"must have at least \d+ dimensions")
def layer_norm_shape(red: Vertex, failure: Failure) -> Findings:
    tensor, wanted = red.tensor("input"), _normalised_shape(red)
    if not (tensor and wanted):
        return
    hint = f"{words.subject(red)} normalises over {wording.sizes(wanted)} and got {words.shaped(tensor)}"
    advice = "give normalized_shape the last sizes of the input"
    if len(wanted) > tensor.rank:
        yield from wrong_rank(hint, tensor, advice=advice)
    elif wrong := [dim for dim in range(-len(wanted), 0) if tensor.shape[dim] != wanted[dim]]:
        if len(wanted) == 1:
            yield from wrong_width(red, tensor.axis(-1), wanted[0], "feature")
        else:
            yield from clash(hint, *map(tensor.axis, wrong), advice=advice)


@explains("(weight|bias) to be of same shape as normalized_shape")
def layer_norm_weight(red: Vertex, failure: Failure) -> Findings:
    role = "weight" if "weight to be" in failure.message else "bias"
    tensor, stored, wanted = red.tensor("input"), red.tensor(role), _normalised_shape(red)
    if not (tensor and stored and wanted):
        return
    hint = f"{words.subject(red)} normalises over {wording.sizes(wanted)}, but its {role} is {stored.info}"
    advice = f"give it a {role} of {wording.sizes(wanted)}"
    if stored.rank != len(wanted):
        yield from wrong_rank(hint, stored, advice=advice)
        return
    wrong = [dim for dim in range(-len(wanted), 0) if stored.shape[dim] != wanted[dim]]
    # The shape may have been read off the input, which is then the side that the weight disagrees with.
    sides = [tensor, stored] if tensor.shape[-len(wanted) :] == wanted else [stored]
    yield from clash(hint, *(side.axis(dim) for dim in wrong for side in sides), then=[stored.maker], advice=advice)


def _normalised_shape(red: Vertex) -> tuple[int, ...]:
    given = red.argument("normalized_shape")
    return tuple(given) if are_sizes(given) else ()


@explains("Mismatch of parameter numbers and input channel size")
def prelu_channels(red: Vertex, failure: Failure) -> Findings:
    tensor, slopes = red.tensor("input"), red.tensor("weight")
    if not (tensor and slopes and slopes.rank == 1):
        return
    if tensor.rank > 1:
        yield from wrong_width(red, tensor.axis(1), slopes.numel, "channel", slopes.axis(0))
    else:
        hint = f"{words.subject(red)} expects [N,{slopes.numel},…] and got {words.shaped(tensor)}"
        yield from wrong_rank(hint, tensor, advice=into_layout(tensor, 2, "[N,C]"))


@explains("`weight` to be a scalar or 1D tensor")
def prelu_weight(red: Vertex, failure: Failure) -> Findings:
    if slopes := red.tensor("weight"):
        yield from wrong_rank(
            f"prelu needs its slopes as a vector and got {words.shaped(slopes)}", slopes, advice="flatten them"
        )


def _attended(red: Vertex, least_rank: int = 2) -> tuple[Vertex, Vertex, Vertex] | None:
    query, key, value = map(red.tensor, ("query", "key", "value"))
    if not (query and key and value) or min(query.rank, key.rank, value.rank) < least_rank:
        return None
    return query, key, value


@explains(PRODUCT)
def attention_products(red: Vertex, failure: Failure) -> Findings:
    if (found := _attended(red)) is None:
        return
    query, key, value = found
    if query.shape[-1] != key.shape[-1]:
        sides = query.axis(-1), key.axis(-1)
        yield from clash(f"queries and keys need one width: {against(*sides)}", *sides)
    elif key.shape[-2] != value.shape[-2]:
        sides = key.axis(-2), value.axis(-2)
        yield from clash(f"keys and values need one length: {against(*sides)}", *sides)


@explains(BROADCAST)
def attention_heads(red: Vertex, failure: Failure) -> Findings:
    found = _attended(red)
    if found and (pair := disagreement(failure, found, skip=3 if red.argument("enable_gqa") is True else 2)):
        yield from clash(f"the batch or head dimensions differ: {against(*pair)}", *pair)
        are_heads = pair[0] == (found[0], 1) and found[0].rank == 4
        if are_heads and pair[1].size and not pair[0].size % pair[1].size:
            yield Finding("there are fewer key heads than query heads", advice="pass enable_gqa=True, or repeat them")


@explains("heads in key.*value must divide")
def grouped_heads(red: Vertex, failure: Failure) -> Findings:
    if (found := _attended(red, 3)) is None:
        return
    heads, *shared = (tensor.axis(-3) for tensor in found)
    if odd := next((side for side in shared if side.size and heads.size % side.size), None):
        whose = "key" if odd is shared[0] else "value"
        if shared[0].size == shared[1].size:
            whose = "key and value"
        hint = f"{heads.size} query heads can't share {odd.size} {whose} heads evenly"
        yield from clash(hint, heads, odd, advice=f"use a number of {whose} heads that divides {heads.size}")


@explains(MISFIT, TOO_FEW_SIZES)
def attention_mask(red: Vertex, failure: Failure) -> Findings:
    found, mask = _attended(red), red.tensor("attn_mask")
    if not (found and mask):
        return
    query, key, _ = found
    scores = (*query.shape[:-1], key.shape[-2])
    if (dim := overhang(mask, scores)) is not None and quotes(failure, mask.shape[dim], scores[dim]):
        hint = f"the mask {words.shaped(mask)} doesn't broadcast to the scores {wording.sizes(scores)}"
        other = key.axis(-2) if dim == -1 else query.axis(dim)
        advice = f"make the mask end in [queries,keys] = {wording.sizes(scores[-2:])}"
        if len(scores) == 4 and mask.shape == (scores[0], scores[-1]):
            advice = "index a padding mask of [batch,keys] with [:, None, None, :]"
        elif len(scores) == 4 and mask.rank == 3 and mask.shape[0] == scores[0] and dim == -3:
            advice = "index the mask with [:, None], so that it spreads over the heads"
        yield from clash(hint, mask.axis(dim), other, then=lineage.rank_changers(mask, 1), advice=advice)


@explains("query should be unbatched 2D or batched 3D", "expected `key` and `value` to be")
def multi_head_ranks(red: Vertex, failure: Failure) -> Findings:
    tensors = _attended(red, 0) or ()
    ranks = {tensor.rank for tensor in tensors}
    wanted = 2 if 2 in ranks and 3 not in ranks else 3
    if odd := next((tensor for tensor in tensors if tensor.rank != wanted), None):
        hint = f"{words.subject(red)} expects {wanted} dimensions and got {words.shaped(odd)}"
        yield from wrong_rank(hint, odd, advice=into_layout(odd, wanted, "[steps,batch,features]"))


@explains("expecting embedding dimension of", r"expecting \w+ weights shape", PRODUCT)
def multi_head_width(red: Vertex, failure: Failure) -> Findings:
    for tensor, projection in zip(_attended(red) or (), "qkv", strict=False):
        weight = red.tensor(f"{projection}_proj_weight")
        if weight and weight.rank != 2:
            return
        wanted = weight.shape[1] if weight else red.number("embed_dim", 0)
        if tensor.shape[-1] != wanted:
            yield from wrong_width(red, tensor.axis(-1), wanted, "feature")
            return


@explains("not match value")
def multi_head_values(red: Vertex, failure: Failure) -> Findings:
    if (found := _attended(red)) is None:
        return
    _, key, value = found
    if key.shape[:-1] == value.shape[:-1]:
        yield from multi_head_width.rule(red, failure)
    elif key.shape[0] != value.shape[0]:
        hint = f"{words.subject(red)} got {key.shape[0]} keys and {value.shape[0]} values"
        yield from clash(hint, key.axis(0), value.axis(0))
    else:
        hint = f"{words.subject(red)} sees a batch of {key.shape[1]} in the keys and of {value.shape[1]} in the values"
        yield from clash(hint, key.axis(1), value.axis(1))


@explains(ELEMENT_COUNT)
def multi_head_batch(red: Vertex, failure: Failure) -> Findings:
    if (found := _attended(red, 3)) is None:
        return
    query, key, _ = found
    if query.shape[1] != key.shape[1]:
        hint = f"{words.subject(red)} sees a batch of {query.shape[1]} in the queries and of {key.shape[1]} in the keys"
        yield from clash(hint, query.axis(1), key.axis(1))
        if query.shape[0] == key.shape[0]:
            yield from _batch_not_first(query)


@explains(r"shape of the \dD attn_mask", "`attn_mask`", "`key_padding_mask`", r"key_padd\w+_mask.shape")
def multi_head_mask(red: Vertex, failure: Failure) -> Findings:
    role = "attn_mask" if "attn_mask" in failure.message else "key_padding_mask"
    found, mask = _attended(red), red.tensor(role)
    if not (found and mask):
        return
    query, key, _ = found
    batch, pairs = query.shape[1:-1], (query.shape[0], key.shape[0])
    layout, shapes = "[batch,keys]", [(*batch, key.shape[0])]
    if role == "attn_mask":
        layout, shapes = "[queries,keys]", [pairs, (math.prod(batch) * red.number("num_heads", 1), *pairs)]
    hint = f"{words.subject(red)} expects {role} as {layout} = {wording.sizes(shapes[0])} and got {mask.info}"
    shape = next((shape for shape in shapes if len(shape) == mask.rank), None)
    advice = f"make {role} {wording.sizes(shapes[0])}"
    if shape is None:
        yield from wrong_rank(hint, mask, advice=advice)
    elif wrong := [Axis(mask, dim) for dim in range(mask.rank) if mask.shape[dim] != shape[dim]]:
        yield from clash(hint, wrong[-1], key.axis(0), advice=advice)
        if mask.shape[-1:] == batch and mask.shape[0] in (*batch, key.shape[0]):
            yield from _batch_not_first(query)


def _batch_not_first(query: Vertex) -> Findings:
    """Advice to set batch_first, unless the layer has transposed its input itself, which shows that it is set."""
    is_batch_first = query.function == "transpose" and any(
        user.function == ops.MULTI_HEAD and user.node.module == query.node.module for user in query.users
    )
    if not is_batch_first:
        advice = "if your batch comes first, build the layer with batch_first=True"
        yield Finding("it reads [steps,batch,features] unless batch_first=True", advice=advice)


@explains(_WANTED_RANK)
def checked_rank(red: Vertex, failure: Failure) -> Findings:
    """A stock module's own check of its input, in Python."""
    settings, tensor = red.node.facts.get("layer_settings"), red.tensor("input")
    ranks = re.findall(r"\d", re.findall(_WANTED_RANK, failure.message)[0])
    if settings is None or tensor is None or str(tensor.rank) in ranks:
        return
    hint = f"{words.subject(red)} expects {' or '.join(ranks)} dimensions and got {words.shaped(tensor)}"
    advice = f"give it {ranks[-1]} dimensions, or use the layer that is meant for {tensor.rank}"
    if int(ranks[-1]) == tensor.rank + 1 and tensor.shape[:1] == (settings.get("num_features"),):
        hint += ", which has the channels first and no batch dimension"
        advice = "unsqueeze(0) the sample"
    yield from wrong_rank(hint, tensor, advice=advice)


@explains(r"size at dim=\d to match num_features")
def checked_channels(red: Vertex, failure: Failure) -> Findings:
    wanted, tensor = red.node.facts.get("layer_settings", {}).get("num_features"), red.tensor("input")
    if wanted is not None and tensor and tensor.rank > 1:
        dim = int(re.findall(r"dim=(\d)", failure.message)[0])
        yield from wrong_width(red, tensor.axis(dim), wanted, "channel")


_CHANNEL_NORMS = ops.words("batch_norm instance_norm group_norm")
_LAYER_NORMS = ops.words("layer_norm rms_norm")
RULES: Explanations = [
    (_CHANNEL_NORMS, norm_rank),
    (_CHANNEL_NORMS, norm_channels),
    (_CHANNEL_NORMS, one_value_per_channel),
    (_LAYER_NORMS, layer_norm_shape),
    (_LAYER_NORMS, layer_norm_weight),
    ({"prelu"}, prelu_channels),
    ({"prelu"}, prelu_weight),
    ({ops.ATTENTION}, attention_products),
    ({ops.ATTENTION}, attention_heads),
    ({ops.ATTENTION}, grouped_heads),
    ({ops.ATTENTION}, attention_mask),
    ({ops.MULTI_HEAD}, multi_head_ranks),
    ({ops.MULTI_HEAD}, multi_head_width),
    ({ops.MULTI_HEAD}, multi_head_values),
    ({ops.MULTI_HEAD}, multi_head_batch),
    ({ops.MULTI_HEAD}, multi_head_mask),
    ({"python"}, checked_rank),
    ({"python"}, checked_channels),
    *recurrent.RULES,
]
