"""Following a failure back to the sample behind it."""

import math

import numpy as np

from fxdebug.blame.blame import Blame
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.job.input_ranges import InputRanges, Outlier, is_mask
from fxdebug.job.job import latest_step
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.job.sample_names import find_sample
from fxdebug.schema import ops
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import reading, screen
from fxdebug.tensors.containers import spell

_RECENT = 25  # steps. It takes a divergence nearly so many to be reported.


def add_sample(blame: Blame, optimiser: TrackedOptimiser | None, step: int) -> None:
    """Note the sample or the outlier behind a failure, if there is one. Call this inside `compat.unobserved`."""
    origin = blame.red
    if blame.kind == "exception":
        if isinstance(origin, Op):
            _add_bad_index(blame, origin)
        origin = blame.facts.get("nonfinite_operand_born_in")
        if origin is None:
            return
    if isinstance(origin, Value) and origin.op == OUTSIDE and origin.faults and not origin.is_parameter:
        _add_bad_value(blame, origin)
    elif blame.tape.readable:
        earlier = None if optimiser is None else optimiser.outlier
        if (outlier := _outlier_of_this_step(blame.tape)) is not None:
            blame.circumstances["outlier"] = outlier.facts, None
        elif earlier is not None and step - earlier.step <= _RECENT:
            blame.circumstances["outlier"] = earlier.facts, earlier.step


def _add_bad_value(blame: Blame, value: Value) -> None:
    tensor, bad = value.tensor(), value.bad_values
    if bad is None or not bad.coordinates or value.samples is None:
        return
    place = bad.coordinates[0]
    held = None if tensor is None or value.is_stale else reading.value_at(tensor, place)
    if (sample := find_sample(value.samples, value.shape, place, held)) is not None:
        flag = flag_name(value.taint.bounds.flag)  # type: ignore[union-attr]
        blame.circumstances["bad_value_from"] = flag, list(place), sample


def _add_bad_index(blame: Blame, op: Op) -> None:
    """Note the sample of a bad index, if only changes of device, type or shape lie between it and the batch."""
    tape, facts = blame.tape, op.facts or {}
    indices = [value for value in op.inputs if not value.is_floating]
    if "bad_index_at" not in facts or len(indices) != 1:
        return
    value = indices[0]
    while value.op != OUTSIDE and tape.ops[value.op].spec.name in ops.KEEP_ORDER and tape.ops[value.op].inputs:
        value = tape.ops[value.op].inputs[0]
    if math.prod(value.shape) != math.prod(indices[0].shape) or len(facts["bad_index_at"]) != len(indices[0].shape):
        return
    position = np.ravel_multi_index(facts["bad_index_at"], indices[0].shape) if indices[0].shape else 0
    place = tuple(map(int, np.unravel_index(position, value.shape)))
    if (sample := find_sample(value.samples, value.shape, place, None)) is not None:
        blame.circumstances["bad_index_from"] = facts["bad_index"], sample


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
        if bounds and not bounds.flag and not is_mask(bounds, value.dtype):
            name = value.variable or f"batch{spell(value.samples.path)}"
            outlier = InputRanges().take_in(0, name, bounds, tensor) or outlier
    return outlier
