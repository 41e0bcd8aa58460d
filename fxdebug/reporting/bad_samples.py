"""Following a failure back to the sample behind it."""

import torch

from fxdebug.blame.blame import Blame
from fxdebug.capture.evidence.elements import Spot, elements_at, moved_from, place_within
from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.job.input_ranges import InputRanges, Outlier, is_mask
from fxdebug.job.job import latest_step
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.job.sample_names import every_sample, find_sample
from fxdebug.schema import ops
from fxdebug.schema.circumstances import Sample
from fxdebug.schema.facts import Facts
from fxdebug.schema.wording import OF_INDICES, flag_name
from fxdebug.tensors import reading, screen
from fxdebug.tensors.containers import spell
from fxdebug.tensors.reading import Place

_RECENT = 25  # steps. It takes a divergence nearly so many to be reported.
_MAKE_A_MASK = ops.COMPARISONS | ops.words("masked_fill where invert logical_not")


def add_sample(blame: Blame, optimiser: TrackedOptimiser | None, step: int) -> None:
    """Note the sample or the outlier behind a failure, if there is one. Call this inside `compat.unobserved`."""
    origin = blame.red
    if blame.kind == "exception":
        if isinstance(origin, Op):
            _add_bad_index(blame, origin)
        origin = blame.facts.get("nonfinite_operand_born_in")
        if origin is None:
            return
    masks = blame.facts.get("masks", [])
    if len(masks) == 1 and masks[0].samples is not None and "masked_rows" not in _facts_of(blame.tape, origin):
        _add_bad_value(blame, masks[0])  # a -inf in the data has passed for a mask
    elif isinstance(origin, Value) and origin.op == OUTSIDE and origin.faults and not origin.is_parameter:
        _add_bad_value(blame, origin)
    elif blame.tape.readable:
        if isinstance(origin, Value) and origin.op != OUTSIDE:
            _add_blank_sample(blame, origin)
        earlier = None if optimiser is None else optimiser.outlier
        if (outlier := _outlier_of_this_step(blame.tape)) is not None:
            blame.circumstances["outlier"] = outlier.facts, None
        elif earlier is not None and step - earlier.step <= _RECENT:
            blame.circumstances["outlier"] = earlier.facts, earlier.step


def _facts_of(tape: Tape, origin: object) -> Facts:
    op = tape.op_of(origin) if isinstance(origin, Value) else None
    return (op and op.facts) or {}


def _add_bad_value(blame: Blame, value: Value) -> None:
    tensor, bad = value.tensor(), value.bad_values
    if bad is None and tensor is not None and not value.is_stale and blame.tape.readable:
        bad = reading.bad_values(tensor)
    if bad is None or not bad.coordinates or value.samples is None:
        return
    place = bad.coordinates[0]
    held = None if tensor is None or value.is_stale else reading.value_at(tensor, place)
    if (sample := find_sample(value.samples, value.shape, place, held)) is not None:
        flag = flag_name(value.taint.bounds.flag)  # type: ignore[union-attr]
        blame.circumstances["bad_value_from"] = flag, list(place), sample


def _add_bad_index(blame: Blame, op: Op) -> None:
    """Note the sample of a bad index, if it has only been moved or cast since it left the batch."""
    facts = op.facts or {}
    is_the_error = facts.get("asserted") or OF_INDICES.search(blame.complaint)
    if "bad_index_at" not in facts or not is_the_error:
        return
    place = tuple(facts["bad_index_at"])
    indices = [value for value in op.inputs if not value.is_floating and len(value.shape) == len(place)]
    if len(indices) == 1:
        value, place = _as_loaded(Tensors(blame.tape), indices[0], place)
        if (sample := find_sample(value.samples, value.shape, place, facts["bad_index"])) is not None:
            blame.circumstances["bad_index_from"] = facts["bad_index"], sample


def _add_blank_sample(blame: Blame, origin: Value) -> None:
    """Note the sample whose padding or ignored labels left nothing to attend to, or nothing to count."""
    tensors = Tensors(blame.tape)
    spot = _blank_spot(tensors, blame, origin)
    if spot is None:
        return
    value, place = _as_loaded(tensors, *spot)
    if value.samples is None or not (held := elements_at(tensors, [value], place)):
        return
    facts = _facts_of(blame.tape, origin)
    is_one_number = "all_ignored" in facts or ("nothing_counted" in blame.facts and not origin.shape)
    data = tensors.of(value)
    if is_one_number and data is not None and (data == held[0].number).all():
        sample: Sample | None = every_sample(value.samples)
    else:
        sample = find_sample(value.samples, value.shape, place, None)
    if sample is not None:
        blame.circumstances["blank_from"] = held[0].number, sample


def _blank_spot(tensors: Tensors, blame: Blame, origin: Value) -> Spot | None:
    """One of the ignored labels, or of the elements that a mask was made from."""
    op = blame.tape.ops[origin.op]
    facts, masks = op.facts or {}, blame.facts.get("masks", [])
    if counted := blame.facts.get("nothing_counted"):
        return counted[1], tuple(counted[2])
    if "all_ignored" in facts and isinstance(target := op.argument(1, "target"), Value):
        return target, (0,) * len(target.shape)
    if facts.get("is_all_padding") and isinstance(padding := op.argument(14, "key_padding_mask"), Value):
        return _behind_a_mask(tensors, padding, (facts["first_masked_row"][0], 0)[-len(padding.shape) :])
    if "masked_rows" in facts and op.spec.name != ops.MULTI_HEAD and len(masks) == 1 and origin.bad_values:
        is_in_place = masks[0].shape == origin.shape
        return _behind_a_mask(tensors, masks[0], origin.bad_values.coordinates[0]) if is_in_place else None
    return None


def _behind_a_mask(tensors: Tensors, value: Value, place: Place) -> Spot:
    """The element that decided one of a mask's."""
    while True:
        value, place = _as_loaded(tensors, value, place)
        op = tensors.maker(value)
        if op is None or op.spec.name not in _MAKE_A_MASK:
            return value, place
        value = next((operand for operand in op.inputs if operand.dtype is torch.bool), op.inputs[0])
        place = place_within(value, place)


def _as_loaded(tensors: Tensors, value: Value, place: Place) -> Spot:
    while (spot := moved_from(tensors, value, place)) is not None:
        value, place = spot
    return value, place


def _outlier_of_this_step(tape: Tape) -> Outlier | None:
    """An outlier in the step's inputs. One in a DataLoader's own tensor is preferred, since it names its sample."""
    step = latest_step()
    step.catch_up()
    outlier = None if step.is_over else step.outlier
    if outlier is not None and outlier.facts["sample"] is not None:
        return outlier
    for value in (*tape.inputs, *tape.outsiders):
        if value.samples is None or value.is_stale or (tensor := value.tensor()) is None:
            continue
        bounds = screen.read(tensor)
        if bounds and not bounds.flag and not is_mask(*bounds, value.dtype):
            name = value.variable or f"batch{spell(value.samples.path)}"
            outlier = InputRanges().take_in(0, name, bounds.largest, tensor) or outlier
    return outlier
