"""Hints that lead from a failure to the sample behind it."""

import math
from collections.abc import Iterator

import numpy as np

from fxdebug.blame.blame import Blame
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.job.input_ranges import Usual, is_mask
from fxdebug.job.optimiser import Course
from fxdebug.job.sample_names import name_sample
from fxdebug.job.step import latest_step
from fxdebug.schema import ops
from fxdebug.schema.wording import flag_name, sizes
from fxdebug.tensors import reading, screen
from fxdebug.tensors.containers import spell

_RECENT = 25  # steps. It takes a divergence nearly so many to be reported.


def hints(blame: Blame, course: Course | None, step: int) -> Iterator[str]:
    """Call this inside `compat.unobserved`."""
    red = blame.red
    if blame.kind == "exception":
        yield from _bad_index(blame.tape, red) if isinstance(red, Op) else ()
        red = blame.facts.get("nonfinite_operand_born_in")
        if red is None:
            return
    if isinstance(red, Value) and red.op == OUTSIDE and red.faults and not red.is_parameter:
        yield from _came_in(red)
    elif blame.tape.readable:
        yield from _outlier(blame.tape, course, step)


def _came_in(value: Value) -> Iterator[str]:
    tensor, bad = value.tensor(), value.bad_values
    if bad is None or not bad.coordinates or value.samples is None:
        return
    place = bad.coordinates[0]
    held = None if tensor is None or value.is_stale else reading.value_at(tensor, place)
    if sample := name_sample(value.samples, value.shape, place, held):
        flag = flag_name(value.taint.bounds.flag)  # type: ignore[union-attr]
        yield f"the {flag} at {sizes(place)} came in with the data: {sample}"


def _bad_index(tape: Tape, op: Op) -> Iterator[str]:
    """Its row is known only if nothing but a change of device, type or shape lies between it and the batch."""
    facts = op.facts or {}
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
    if sample := name_sample(value.samples, value.shape, place, None):
        yield f"the {facts['bad_index']} came in with the data: {sample}"


def _outlier(tape: Tape, course: Course | None, step: int) -> Iterator[str]:
    """A tensor from a DataLoader can name its sample, which the model's input that was made from it can't."""
    current = latest_step()
    current.catch_up()
    known = current.outlier if not current.is_over else None
    if known is None or not known.names_a_sample:
        for value in (*tape.inputs, *tape.outsiders):
            tensor = value.tensor() if value.samples is not None and not value.is_stale else None
            bounds = None if tensor is None else screen.read(tensor)
            if value.samples is not None and bounds and not bounds.flag and not is_mask(bounds, value.dtype):
                name = value.variable or f"batch{spell(value.samples.path)}"
                known = Usual().take_in(0, name, bounds, tensor) or known
    if known is not None:
        yield known.sentence
    elif course is not None and course.outlier is not None and step - course.outlier.step <= _RECENT:
        yield f"in step {course.outlier.step:,}, {course.outlier.sentence}"
