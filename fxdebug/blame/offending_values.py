"""The values behind an exception: the element that failed a check, and a NaN or inf that the error descends from."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.output import explain_origin
from fxdebug.capture import specs
from fxdebug.capture.evidence.checks import COMPARING_READS, Witness, witness_of
from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.nonfinite.taint import Tracker
from fxdebug.capture.tape import Op, Taint, Tape, Value
from fxdebug.safety import faults
from fxdebug.schema import ops
from fxdebug.schema.facts import Link, as_fact
from fxdebug.schema.wording import OF_VALUES
from fxdebug.tensors import screen

_MAX_CHAIN = 64
_ASSERTING = ops.words("assert assert_async")
_OF_A_NUMBER = ops.words("item int float")
_SINGLE_READS = _OF_A_NUMBER | ops.words("bool is_nonzero") | COMPARING_READS
_BINNING = ops.words("searchsorted bucketize")
_RANKING = ops.words("argmax argmin argsort max min sort topk")  # whose indices are valid whatever the values
_OF_INDICES = re.compile(r"index|indices|range|bound|negative|class values|overflow", re.I)
_OF_NOTHING = re.compile(r"empty|NoneType|not associated with a value|out of range|zero-size|size 0|\(\) ?== ?0")
_OF_FORM = re.compile(r"shape|size|dim|dtype|type|device|length|argument|attribute", re.I)
_NEVER_OF_VALUES = ("NameError", "ImportError", "ModuleNotFoundError", "KeyError", "FileNotFoundError", "OSError")


class Found(NamedTuple):
    link: Link
    value: Value  # the last one that isn't finite
    via: Op  # which took it in


def explain_values(blame: Blame) -> None:
    """Add the facts about the values behind an exception. It is done again once a program's replays have shown more."""
    if not isinstance(blame.red, Op) or not blame.tape.is_screened:
        return
    with faults.contained("read the values behind this exception"), compat.unobserved():
        search = _Search(blame, blame.red)
        witness = search.witness()
        if witness is not None:
            blame.facts["offenders"] = [[e.value, list(e.place), as_fact(e.number)] for e in witness.elements]
            blame.facts["offender_count"] = list(witness.count or ())
        found = next(search.links(witness), None)
        if found is not None and isinstance(taint := found.value.taint, Taint):
            origin = (taint.faults or taint.masks)[0]
            blame.facts |= {"nonfinite_link": found.link, "nonfinite_value": found.value, "nonfinite_via": found.via}
            blame.facts["nonfinite_operand_born_in"] = origin
            explain_origin(blame, origin)


def faulty_behind(tape: Tape, op: Op) -> Value | None:
    """A faulty operand of the op, or of the comparisons and counts that it was given."""
    return next((value for value, _ in _floats_behind(tape, op, op.inputs) if value.faults), None)


def _floats_behind(tape: Tape, op: Op, operands: Iterable[Value]) -> Iterator[tuple[Value, Op]]:
    """The nearest floating values, each with the op that took it in. An empty one is looked behind too."""
    waiting = [(value, op) for value in operands]
    for value, user in waiting:
        if value.is_inexact and 0 not in value.shape:
            yield value, user
        elif len(waiting) < _MAX_CHAIN and (maker := tape.op_of(value)) is not None:
            # What is picked from plays no part in whether anything is picked.
            is_picked = maker.spec.name in ops.SLICES and len(maker.inputs) > 1 and 0 in value.shape
            given = maker.inputs[1:] if is_picked else maker.inputs
            waiting += [(operand, maker) for operand in given]


class _Search:
    """The search, for one exception, for the values that led to it."""

    def __init__(self, blame: Blame, red: Op) -> None:
        self._blame, self._tape, self._red = blame, blame.tape, red
        self._tracker = Tracker(blame.tape, saves_calls=False)
        self._is_of_values = bool(blame.facts.get("asserted") or OF_VALUES.search(blame.complaint))
        self._reads, self._check = blame.reads, None
        if red.spec.name in _ASSERTING:
            self._check, self._reads = red, dataclasses.replace(blame.reads, truth=False)
        elif blame.reads.is_a_check and blame.reads.ops and red.spec is specs.MARKER:
            self._check = blame.reads.ops[0] if blame.reads.ops[0].spec.name in _SINGLE_READS else None

    def witness(self) -> Witness | None:
        if self._check is None or not self._tape.readable:
            return None
        is_a_truth = self._check.spec.name not in _OF_A_NUMBER
        if not (is_a_truth or self._reads.is_plainly_decided):
            return None
        return witness_of(self._tape, self._check, self._reads.truth, is_of_zero=is_a_truth or self._reads.is_of_zero)

    def links(self, witness: Witness | None) -> Iterator[Found]:
        """The non-finite values that the exception may descend from, the surest first."""
        red, message = self._red, self._blame.complaint
        if witness is not None and self._check is not None:
            odd = [e.value for e in witness.elements if not (e.value.is_floating and math.isfinite(e.number))]
            yield from self._among("check", self._check, odd, lambda value, user: value in odd or self._is_bad(value))
            return
        if self._is_of_values:
            yield from self._among("operand", red, red.inputs, lambda value, user: user is red)
        if empty := [value for value in red.inputs if 0 in value.shape]:
            yield from self._among("size", red, empty, self._has_left_nothing)
        if red.spec is not specs.MARKER and (_OF_INDICES.search(message) or self._is_of_values):
            yield from self._among("index", red, red.inputs, _has_become_an_index)
        if self._may_be_of_a_read():
            for read in self._reads.ops:
                yield from self._among(self._link_of(read), read, read.inputs, self._has_misled)

    def _link_of(self, read: Op) -> Link:
        if read is self._check:
            return "check"
        return "branch" if read.spec.name == "bool" else "python"

    def _may_be_of_a_read(self) -> bool:
        """Whether the error is of a kind that a number which was taken out to Python can cause."""
        message = self._blame.complaint
        if self._is_of_values or _OF_NOTHING.search(message):
            return True
        if self._red.spec is not specs.MARKER or self._blame.error_type in _NEVER_OF_VALUES:
            return False
        return self._check is not None or not _OF_FORM.search(message)

    def _among(self, link: Link, op: Op, operands: list[Value], counts: Callable[[Value, Op], bool]) -> Iterator[Found]:
        for value, user in _floats_behind(self._tape, op, operands):
            if self._tape.readable:
                self._tracker.resolve(value)
            if isinstance(value.taint, Taint) and (value.taint.faults or value.taint.masks) and counts(value, user):
                yield Found(link, value, user)

    def _has_left_nothing(self, value: Value, user: Op) -> bool:
        """Whether its NaN explains an empty selection. Under any comparison but `==`, a finite element could match."""
        if not value.faults or user.spec.name == "eq" or not self._tape.readable:
            return bool(value.faults)
        data = Tensors(self._tape).of(value)
        return data is None or screen.is_bad_throughout(data)

    def _has_misled(self, value: Value, user: Op) -> bool:
        return self._is_bad(value) and user.spec.name not in _RANKING

    def _is_bad(self, value: Value) -> bool:
        """Whether it can explain the error. A written infinity can't, unless the error speaks of it or is a check's."""
        taint = value.taint
        assert isinstance(taint, Taint)
        makers = {self._tape.function_of(mask) for mask in taint.masks}
        is_unusual = taint.whole or taint.bounds.flag == "inf" or bool(makers & ops.LOGARITHMS)
        return self._is_of_values or bool(taint.faults) or (is_unusual and self._reads.is_a_check)


def _has_become_an_index(value: Value, user: Op) -> bool:
    """Whether the op made an index of it. The edges of bins are often infinite on purpose."""
    return user.spec.name in ops.CASTS or (user.spec.name in _BINNING and bool(value.faults))
