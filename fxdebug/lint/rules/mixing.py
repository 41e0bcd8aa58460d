"""Samples are mixed. The axes of a model's input are followed to the loss, where the batch's must arrive unmixed.

Nothing says which axis is the batch's. So both of the first two are followed, and it is a mistake only if one arrives
mixed and none arrives whole.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, found_at, is_written_by_the_user, stack_of
from fxdebug.lint.op_notes import softmax_dim
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.schema import ops
from fxdebug.schema.wording import sizes

_RESHAPES = ops.words("view view_as reshape reshape_as")
_OF_THE_SAME_DATA = ops.RESHAPES | ops.TRANSPOSES | ops.CASTS | ops.COPIES | ops.words("add mul div dropout")


class _Track(NamedTuple):
    """Where an input's axis lies in a tensor."""

    dim: int
    inner: int = 1  # the size of what is merged into that dimension behind it
    mixer: Op | None = None


class _Unclear(Exception):
    """The axis can't be followed, so nothing is proved."""


def mixed_samples(step: InspectedStep, training: Training) -> Iterator[Finding]:
    for one in step.inspected:
        if (mixer := _mixer(one) or _permuted_by_view(one)) is not None:
            op, wording = mixer
            finding = found_at(one.tape, op, wording, given=sizes(op.inputs[0].shape), made=sizes(op.outputs[0].shape))
            finding.symptom, finding.related = symptoms.is_stuck, op.inputs[:1]
            yield finding


def _mixer(one: Pass) -> tuple[Op, str] | None:
    """The first op that mixes the samples, and its wording."""
    steps = one.ops()
    start = _first_input(one, steps)
    if start is None:
        return None
    axes = [dim for dim in range(1 if _is_shuffled(start) else 2) if start.shape[dim] > 1]
    try:
        arrivals = [track for dim in axes for track in _arrivals(steps, start, dim)]
    except _Unclear:
        return None
    mixers = {track.mixer for track in arrivals}
    if len(mixers) != 1 or (op := mixers.pop()) is None:
        return None
    if op.spec.name in _RESHAPES:
        return op, "mixed-by-view"
    return op, "mixed-by-softmax" if "softmax" in op.spec.name else "mixed-by-sequence"


def _is_shuffled(value: Value) -> bool:
    """Whether its rows are samples that a DataLoader drew in no order. In order, they may be steps in time."""
    samples = value.samples
    if samples is None or not (samples.keeps_order and samples.is_batched):
        return False
    return samples.are_shuffled


def _first_input(one: Pass, steps: Sequence[Op]) -> Value | None:
    """The data that the first layer with weights takes, before any reshaping or scaling."""
    layers = (op for op in steps if op.spec.name in ops.WITH_WEIGHTS and op.inputs)
    start = next((op.inputs[0] for op in layers if not op.inputs[0].is_parameter), None)
    while start is not None and (maker := one.tape.op_of(start)) and maker.spec.name in _OF_THE_SAME_DATA:
        if len(maker.inputs[0].shape) < 2 or maker.inputs[0].is_parameter:
            break
        start = maker.inputs[0]
    return start if start is not None and len(start.shape) >= 2 and min(start.shape) > 0 else None


def _arrivals(steps: Sequence[Op], start: Value, dim: int) -> Iterator[_Track]:
    """The axis's track at each place where a loss sums it up."""
    size = start.shape[dim]
    tracks = {start: _Track(dim)}
    of_data = {start}
    for op in steps:
        if op.spec.name in ops.RANDOM_DRAWS or any(
            _comes_from_outside(value) or value in of_data for value in op.inputs
        ):
            of_data.update(op.outputs)
        tracked = [value for value in op.inputs[: ops.count_operands(op.spec.name)] if value in tracks]
        if not tracked or _adds_positions(op, tracked[0], tracks[tracked[0]], of_data):
            continue
        if op.spec.name in ops.LOSSES or not any(value.shape for value in op.outputs):
            yield from (tracks[value] for value in tracked[:1] if value.requires_grad)
            continue
        mixer = next((tracks[value].mixer for value in tracked if tracks[value].mixer), None)
        for slot, result in enumerate(op.outputs):
            found = {_follow(op, value, tracks[value], size, slot) for value in _followed(op, tracked)} - {None}
            if len({track[:2] for track in found if track}) > 1:
                raise _Unclear
            for track in filter(None, found):
                tracks[result] = track._replace(mixer=mixer or track.mixer)


def _comes_from_outside(value: Value) -> bool:
    return value.op == OUTSIDE and not value.is_parameter and value.owner is None


def _adds_positions(op: Op, value: Value, track: _Track, of_data: set[Value]) -> bool:
    """Whether a table that owes nothing to the data is added along the axis, which is then no batch's."""
    if op.spec.name != "add" or len(op.inputs) != 2 or len(value.shape) != 3 or track.dim == 2:
        return False
    other = op.inputs[op.inputs[0] is value]
    shape = (1, 1, 1, *other.shape)[-3:]
    is_a_table = other not in of_data and not _comes_from_outside(other)
    return is_a_table and shape[track.dim] > 1 and shape[1 - track.dim] == 1 < value.shape[1 - track.dim]


def _followed(op: Op, tracked: Sequence[Value]) -> Sequence[Value]:
    """The operands from which the axis goes on. A layer's state, keys or mask add nothing to its first."""
    is_a_layer = op.spec.name in ops.RECURRENT | {ops.MULTI_HEAD, ops.ATTENTION}
    return [value for value in tracked if value is op.inputs[0]] if is_a_layer else tracked


def _follow(op: Op, value: Value, track: _Track, size: int, slot: int) -> _Track | None:
    """The axis in one of the op's results, or None if the op has used it up."""
    name, before, after = op.spec.name, tuple(value.shape), tuple(op.outputs[slot].shape)
    if name in ops.RESHAPES:
        return _through_a_reshape(op, track, size, before, after)
    if name in ops.TRANSPOSES:
        return track._replace(dim=_transposed(op, track.dim, len(before)))
    if name in ops.RECURRENT or name == ops.MULTI_HEAD:
        return _through_a_sequence(op, track, before, slot)
    if name in ("softmax", "log_softmax") and (dim := softmax_dim(op)) is not None:
        # Weights for the samples have no other axis, and a contrastive loss has this one twice.
        is_of_rows = math.prod(before) > size == before[track.dim] and before.count(size) == 1
        is_mixed = dim % len(before) == track.dim and is_of_rows and value.requires_grad
        return track._replace(mixer=op) if is_mixed else track
    if name == "cat" and len(before) == len(after) and {tuple(other.shape) for other in op.inputs} == {before}:
        return track  # which may now be the inner part of its dimension
    if name == "linear" and track.dim == len(before) - 1:
        return None
    return _by_sizes(track, before, after)


def _by_sizes(track: _Track, before: Sequence[int], after: Sequence[int]) -> _Track | None:
    """The axis after any other op: where the sizes up to it are unchanged, or those from it on, or its own."""
    dim, behind = track.dim, len(before) - track.dim
    if (len(before) == len(after) and before[dim] == after[dim]) or before[: dim + 1] == after[: dim + 1]:
        return track
    if before[dim:] == after[-behind:]:
        return track._replace(dim=len(after) - behind)
    if after.count(before[dim]) > 1:
        raise _Unclear
    return track._replace(dim=after.index(before[dim])) if before[dim] in after else None


def _through_a_reshape(op: Op, track: _Track, size: int, before: Sequence[int], after: Sequence[int]) -> _Track | None:
    stride = track.inner * math.prod(before[track.dim + 1 :])
    strides = [math.prod(after[dim + 1 :]) for dim in range(len(after))]
    holders = [d for d, step in enumerate(strides) if stride % step == 0 and (step * after[d]) % (stride * size) == 0]
    if track.mixer is not None and track.mixer.spec.name in _RESHAPES and after == track.mixer.inputs[0].shape:
        raise _Unclear  # it may be put back as it was
    takes_first_place = after[0] == size != before[0]
    if holders and (holders[0] == 0 or not takes_first_place):
        return track._replace(dim=holders[0], inner=stride // strides[holders[0]])
    if op.spec.name in _RESHAPES and after.count(size) == 1 and (takes_first_place or before[track.dim] == size):
        return _Track(after.index(size), 1, op)  # where the user takes it to be
    raise _Unclear


def _transposed(op: Op, dim: int, rank: int) -> int:
    given = [*op.args[1:], *(op.kwargs or {}).values()]
    dims = list(given[0]) if given and isinstance(given[0], list | tuple) else given
    if not all(type(one) is int for one in dims) or op.spec.name in ("movedim", "moveaxis"):
        raise _Unclear
    dims = [one % rank for one in dims]
    if op.spec.name == "permute":
        return dims.index(dim)
    if op.spec.name == "T":
        return rank - 1 - dim
    first, second = dims or (max(rank - 2, 0), rank - 1)
    return {first: second, second: first}.get(dim, dim)


def _through_a_sequence(op: Op, track: _Track, before: Sequence[int], slot: int) -> _Track | None:
    """The axis after a recurrent or attention layer, which mixes along its time axis."""
    if len(before) != 3:
        raise _Unclear
    time = 1 if op.spec.name in ops.RECURRENT and op.args[-1] is True else 0  # `batch_first` comes last
    if track.dim == 2 or (slot and track.dim == time):
        return None
    if slot:  # a last state, or the attention's weights
        return track._replace(dim=1 if op.spec.name in ops.RECURRENT else 0)
    if track.dim != time:
        return track
    if before[1 - time] == 1:
        raise _Unclear
    return track._replace(mixer=op)


def _permuted_by_view(one: Pass) -> tuple[Op, str] | None:
    """A reshape in the user's own code that was meant to move an axis, and that the next op takes at its word."""
    steps = one.ops()
    for op in steps:
        if op.spec.name not in _RESHAPES or not is_written_by_the_user(stack_of(one.tape, op)):
            continue
        before, after = ([size for size in value.shape if size != 1] for value in (op.inputs[0], op.outputs[0]))
        users = {user.spec.name for user in steps if op.outputs[0] in user.inputs[:1]}
        is_reordered = before != after and sorted(before) == sorted(after) and not users <= ops.RESHAPES
        has_classes_last = len(after) == 2 and after[1] in before[1:-1] and after[1] != before[-1]
        if len(before) > 2 and (is_reordered or (has_classes_last and not users.isdisjoint(ops.CLASS_LOSSES))):
            return op, "view-for-permute"
    return None
