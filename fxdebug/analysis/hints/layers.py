"""Shapes that don't fit a normalisation, an attention or a recurrent layer."""

import math
import re

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, clash, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.analysis.hints.broadcasting import against, disagreement, overhang
from fxdebug.analysis.hints.products import wrong_width
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure

_WANTED_RANK = re.compile(r"[Ee]xpected (?:input to be )?(\d[D-]*(?:,? or \d[D-]*)*)")


def channel_norm(red: Vertex, failure: Failure) -> Findings:
    tensor, stored = red.tensor("input"), red.tensor("weight") or red.tensor("running_mean")
    if not tensor:
        return
    groups = red.number("num_groups", 1)
    if tensor.rank < 2:
        yield from wrong_rank(f"{words.subject(red)} expects [N,C,…] and got {words.shaped(tensor)}", tensor)
    elif stored and stored.rank == 1 and stored.shape[0] != tensor.shape[1]:
        yield from wrong_width(red, tensor.axis(1), stored.shape[0], "channel", stored.axis(0))
    elif groups > 0 and tensor.shape[1] % groups:
        yield from clash(f"{tensor.shape[1]} channels don't divide into {groups} groups", tensor.axis(1))
    elif "more than 1" in failure.message and math.prod(tensor.shape[2:]) == 1:
        hint = f"{words.shaped(tensor)} has one value per channel, too few for statistics"
        sides = [Axis(tensor, dim) for dim in (0, tensor.rank - 1) if dim != 1]
        if red.function == "batch_norm":
            hint += "; use eval(), or drop a last batch of one"
        yield from clash(hint, *sides[red.function == "instance_norm" :])


def layer_norm_shape(red: Vertex, failure: Failure) -> Findings:
    tensor, wanted = red.tensor("input"), red.argument("normalized_shape")
    if not (tensor and isinstance(wanted, list) and all(type(size) is int for size in wanted)):
        return
    hint = f"{words.subject(red)} normalises over {wording.sizes(wanted)} and got {words.shaped(tensor)}"
    if len(wanted) > tensor.rank:
        yield from wrong_rank(hint, tensor)
    elif wrong := [dim for dim in range(-len(wanted), 0) if tensor.shape[dim] != wanted[dim]]:
        if len(wanted) == 1:
            yield from wrong_width(red, tensor.axis(-1), wanted[0], "feature")
        else:
            yield from clash(hint, *map(tensor.axis, wrong))


def attention_sizes(red: Vertex, failure: Failure) -> Findings:
    query, key, value, mask = map(red.tensor, ("query", "key", "value", "attn_mask"))
    if not (query and key and value) or min(query.rank, key.rank, value.rank) < 2:
        return
    is_grouped = red.argument("enable_gqa") is True
    if query.shape[-1] != key.shape[-1]:
        sides = query.axis(-1), key.axis(-1)
        yield from clash(f"queries and keys need one width: {against(*sides)}", *sides)
    elif key.shape[-2] != value.shape[-2]:
        sides = key.axis(-2), value.axis(-2)
        yield from clash(f"keys and values need one length: {against(*sides)}", *sides)
    elif pair := disagreement([query, key, value], skip=3 if is_grouped else 2):
        yield from clash(f"the batch or head dimensions differ: {against(*pair)}", *pair)
        if pair[0].tensor is query and pair[0].dim == 1 and query.rank == 4 and not pair[0].size % pair[1].size:
            yield Finding("for fewer key heads than query heads, pass enable_gqa=True or repeat them")
    elif mask:
        scores = (*query.shape[:-1], key.shape[-2])
        if (dim := overhang(mask, scores)) is not None:
            hint = f"the mask {words.shaped(mask)} doesn't broadcast to the scores {wording.sizes(scores)}"
            other = key.axis(-2) if dim == -1 else query.axis(dim)
            yield from clash(hint, mask.axis(dim), other, then=lineage.rank_changers(mask, 1))


def multi_head_sizes(red: Vertex, failure: Failure) -> Findings:
    query, key, value = map(red.tensor, ("query", "key", "value"))
    width, layer = red.number("embed_dim", 0), words.subject(red)
    if not (query and key and value):
        return
    if query.rank not in (2, 3) or not query.rank == key.rank == value.rank:
        odd = [tensor for tensor in (query, key, value) if tensor.rank != 3]
        yield from wrong_rank(f"{layer} expects 3 dimensions and got {words.shaped(odd[0])}", odd[0])
        return
    for tensor, projection in ((query, "q"), (key, "k"), (value, "v")):
        weight = red.tensor(f"{projection}_proj_weight")
        if tensor.shape[-1] != (wanted := weight.shape[-1] if weight else width):
            yield from wrong_width(red, tensor.axis(-1), wanted, "feature")
            return
    if query.rank == 3 and query.shape[1] != key.shape[1]:
        hint = f"{layer} sees a batch of {query.shape[1]} in the queries and of {key.shape[1]} in the keys"
        yield from clash(hint + _layout_advice(query, query.shape[0] == key.shape[0]), query.axis(1), key.axis(1))
    elif key.shape[0] != value.shape[0]:
        hint = f"{layer} got {key.shape[0]} keys and {value.shape[0]} values"
        yield from clash(hint, key.axis(0), value.axis(0))
    else:
        yield from _multi_head_masks(red, query, key)


def _multi_head_masks(red: Vertex, query: Vertex, key: Vertex) -> Findings:
    batch = query.shape[1:-1]
    pairs = (query.shape[0], key.shape[0])
    per_head = (math.prod(batch) * red.number("num_heads", 1), *pairs)
    wanted = {
        "key_padding_mask": ("[batch,keys]", [(*batch, key.shape[0])]),
        "attn_mask": ("[queries,keys]", [pairs, per_head]),
    }
    for role, (layout, shapes) in wanted.items():
        if (mask := red.tensor(role)) is None or mask.shape in shapes:
            continue
        hint = f"{words.subject(red)} expects {role} as {layout} = {wording.sizes(shapes[0])} and got {mask.info}"
        shape = next((shape for shape in shapes if len(shape) == mask.rank), None)
        if shape is None:
            yield from wrong_rank(hint, mask)
            continue
        is_swapped = mask.shape[-1:] == batch and mask.shape[0] in (*batch, key.shape[0])
        wrong = [Axis(mask, dim) for dim in range(mask.rank) if mask.shape[dim] != shape[dim]]
        yield from clash(hint + _layout_advice(query, is_swapped), wrong[-1], key.axis(0))


def _layout_advice(query: Vertex, would_fit: bool) -> str:
    """With batch_first the layer transposes its input itself, in its own module."""
    is_batch_first = query.function == "transpose" and any(
        user.function == ops.MULTI_HEAD and user.node.module == query.node.module for user in query.users
    )
    return "; it reads [steps,batch,features] unless batch_first=True" * (would_fit and not is_batch_first)


def recurrent_cell(red: Vertex, failure: Failure) -> Findings:
    tensor, states, weights = red.tensor("input"), red.tensors("hx"), red.operands
    weights = [weight for weight in weights if weight.node.kind == "parameter" and weight not in states]
    if not (tensor and tensor.rank == 2 and len(weights) > 1 and weights[0].rank == weights[1].rank == 2):
        return
    if tensor.shape[1] != weights[0].shape[1]:
        yield from wrong_width(red, tensor.axis(1), weights[0].shape[1], "feature", weights[0].axis(1))
        return
    yield from _states(red, states, (tensor.shape[0], weights[1].shape[1]), "[batch,hidden]")


def recurrent_layer(red: Vertex, failure: Failure) -> Findings:
    """nn.LSTM and its kin check sizes in Python, before their op."""
    settings = red.node.facts.get("layer_settings", {})
    if "num_layers" not in settings or "input_size" not in settings:
        return
    given = [tensor for _, tensor in red.graph.tensors_in([*red.node.args, *red.node.kwargs.values()])]
    tensor = red.tensor("input")
    if tensor is None or tensor.rank not in (2, 3):
        return
    if tensor.shape[-1] != settings["input_size"]:
        yield from wrong_width(red, tensor.axis(-1), settings["input_size"], "feature")
        return
    stacked = settings["num_layers"] * (2 if settings.get("bidirectional") else 1)
    batch = tensor.shape[0 if settings.get("batch_first") else 1 :][:1] if tensor.rank == 3 else ()
    widths = (settings.get("proj_size") or settings["hidden_size"], settings["hidden_size"])
    layout = "[layers·directions,batch,hidden]" if batch else "[layers·directions,hidden]"
    for state, width in zip(given[1:], widths, strict=False):
        if findings := list(_states(red, [state], (stacked, *batch, width), layout)):
            yield from findings
            yield Finding(related=[lineage.last_reshaper(tensor)])
            if batch and state.rank == 3 and batch[0] != state.shape[1] in tensor.shape[:2]:
                first = settings.get("batch_first", False)
                hint = f"with batch_first={first} the batch is dim {1 - first} of {words.shaped(tensor)}"
                yield Finding(f"{hint}, and {state.shape[1]} is its number of steps", axes=[tensor.axis(1 - first)])
            return


def _states(red: Vertex, states: list[Vertex], wanted: tuple[int, ...], layout: str) -> Findings:
    for state in [state for state in states if state.shape != wanted][:1]:
        hint = f"{words.subject(red)} expects a state of {layout} = {wording.sizes(wanted)} and got {state.info}"
        if state.rank != len(wanted):
            yield from wrong_rank(hint, state)
        else:
            yield from clash(hint, *(state.axis(d) for d, size in enumerate(wanted) if state.shape[d] != size))


def layer_check(red: Vertex, failure: Failure) -> Findings:
    """Another stock module's own check of its input's rank or channels."""
    settings, tensor = red.node.facts.get("layer_settings"), red.tensor("input")
    if settings is None or tensor is None:
        return
    found = _WANTED_RANK.match(failure.message.rpartition(": ")[2])
    ranks = re.findall(r"\d", found[1]) if found else []
    if ranks and str(tensor.rank) not in ranks:
        hint = f"{words.subject(red)} expects {' or '.join(ranks)} dimensions and got {words.shaped(tensor)}"
        channels = settings.get("num_features")
        if int(ranks[-1]) == tensor.rank + 1 and tensor.shape[:1] == (channels,):
            hint += ", which has the channels first and no batch dimension"
        yield from wrong_rank(hint, tensor)
    elif "num_features" in failure.message and "num_features" in settings and tensor.rank > 1:
        dim = re.search(r"dim=(\d)", failure.message)
        yield from wrong_width(red, tensor.axis(int(dim[1]) if dim else 1), settings["num_features"], "channel")


RULES: Table = [
    (ops.words("batch_norm instance_norm group_norm"), channel_norm),
    (ops.words("layer_norm rms_norm"), layer_norm_shape),
    ({ops.ATTENTION}, attention_sizes),
    ({ops.MULTI_HEAD}, multi_head_sizes),
    (ops.CELLS, recurrent_cell),
    ({"python"}, recurrent_layer),
    ({"python"}, layer_check),
]
