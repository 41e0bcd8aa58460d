"""The non-finite values that an output holds on purpose: written ones, and ratios of counts."""

import math
from collections.abc import Sequence

import torch

from fxdebug import compat
from fxdebug.capture.nonfinite.masks import numbers_given
from fxdebug.capture.nonfinite.positions import MAX_ORIGINS
from fxdebug.capture.tape import OUTSIDE, Op, Taint, Tape, Value, ancestors_of
from fxdebug.schema import ops
from fxdebug.tensors import reading, screen

_WRITERS = ops.WRITE_A_NUMBER | ops.words("setitem scatter index_put pad_sequence")
# These put elements somewhere, and compute nothing from them.
_MOVERS = (
    (_WRITERS | ops.MAY_RETURN_A_VIEW | ops.SLICES | ops.COPIES | ops.CASTS | ops.STORES)
    | ops.words("cat stack hstack vstack repeat tile repeat_interleave flip roll tril triu take_along_dim")
    | ops.words("masked_scatter index_copy")
    | ops.PASS_RESULTS_ON
)
RANDOM = ops.words("rand randn rand_like randn_like")
# These divide by a count, or by whatever they are given.
_RATIOS = ops.words("div rdiv reciprocal mean nanmean std var std_mean var_mean median nanmedian cov corrcoef")
_COUNTS = (torch.bool, torch.int64, torch.int32)  # narrower integers are pixels and sound
_MAX_ANCESTORS = 1024


def is_meant(tape: Tape, value: Value, results: Sequence[Value]) -> bool:
    """Whether all that isn't finite in one of a call's results is there on purpose."""
    taint = value.taint
    assert isinstance(taint, Taint)
    if taint.faults:
        return _is_from_counts(tape, value) or (not unmeant_faults(tape, value) and _has_a_value(results))
    is_one_sample = value.shape[:1] == (1,) and taint.bounds.high < 0  # in a larger batch it would be a part
    return is_one_sample or all(only_moves(tape, carrier) for carrier in carriers_of(tape, value, None))


def unmeant_faults(tape: Tape, value: Value) -> list[Value]:
    """Its origins, but for those that reach it as they were written or counted."""
    found: list[Value] = []
    for fault in value.faults:
        if not _is_a_meant_origin(tape, fault):
            found.append(fault)
            continue
        carriers = carriers_of(tape, value, fault)
        if not all(only_moves(tape, v) or _is_from_counts(tape, v) for v in carriers if fault in v.faults):
            found.append(fault)
        found += [v for v in carriers if v in v.faults and not _is_a_meant_origin(tape, v)]  # in a crowd
    return list(dict.fromkeys(found))


def _is_a_meant_origin(tape: Tape, origin: Value) -> bool:
    if origin.earlier is not None:  # as before a generator's last yield
        return not unmeant_faults(*origin.earlier)
    return _is_a_written_nan(tape, origin) or _is_from_counts(tape, origin)


def carriers_of(tape: Tape, value: Value, fault: Value | None) -> list[Value]:
    """The values through which a fault, or else any mask, may have come into this one."""

    def carries(other: Value, into: Value) -> bool:
        is_crowded = len(into.faults) >= MAX_ORIGINS  # so that not all of its origins are listed
        if fault is None:
            return isinstance(other.taint, Taint) and bool(other.taint.masks)
        return fault in other.faults or (is_crowded and bool(other.faults))

    def parents(carrier: Value) -> list[Value]:
        return [v.same_as or v for v in operands_of(tape, carrier) if carries(v, carrier)]

    return list(ancestors_of([value.same_as or value], parents))


def operands_of(tape: Tape, value: Value) -> list[Value]:
    """The inputs whose elements it was made from."""
    op = tape.op_of(value)
    return [] if op is None else op.inputs[: ops.count_operands(op.spec.name)]


def _is_a_factory(op: Op) -> bool:
    return ops.count_operands(op.spec.name) == 0


def only_moves(tape: Tape, value: Value) -> bool:
    """Whether the op that made it computes nothing from its operands' elements."""
    op = tape.op_of(value)
    return op is None or op.spec.name in _MOVERS or op.spec.is_glue or _fills_in(tape, op)


def _fills_in(tape: Tape, op: Op) -> bool:
    """Whether it makes a non-finite constant, as `torch.tensor(nan)` and `torch.ones(n) * nan` do."""
    is_of_blanks = all(v.op != OUTSIDE and _is_a_factory(tape.ops[v.op]) for v in op.inputs)
    return is_of_blanks and any(type(item) is float and not math.isfinite(item) for item in op.args)


def _is_a_written_nan(tape: Tape, origin: Value) -> bool:
    if origin.op == OUTSIDE:  # a stored constant, as for `where`
        return origin.path is None and not (origin.is_parameter or origin.shape)
    op = tape.ops[origin.op]
    is_given = any(map(math.isnan, numbers_given(op))) and not origin.written_unseen
    return is_given and (op.spec.name in _WRITERS or _fills_in(tape, op))


def _has_a_value(results: Sequence[Value]) -> bool:
    """Whether any element is finite. A result that is gone has the benefit of the doubt."""
    for value in results:
        tensor = value.tensor()
        if not isinstance(value.taint, Taint) or tensor is None or not screen.is_bad_throughout(tensor):
            return True
    return False


def _is_from_counts(tape: Tape, value: Value) -> bool:
    """Whether it was computed from whole numbers and truth values alone, as a metric's 0/0 is."""
    ancestors, has_counts = [value.same_as or value], False
    for ancestor in ancestors:
        op = tape.op_of(ancestor)
        if ancestor.dtype in _COUNTS and not (op and _is_a_factory(op)):
            has_counts = True
            continue
        keeps_to_counts = holds_counts(ancestor) if op is None else _keeps_to_counts(op, ancestor)
        if not keeps_to_counts or len(ancestors) > _MAX_ANCESTORS:
            return False
        ancestors += [v for v in operands_of(tape, ancestor) if v not in ancestors and not _is_an_old_total(op, v)]
    return has_counts


def holds_counts(outsider: Value) -> bool:
    """Whether a floating tensor holds an input's labels of 0 and 1, or a model's totals. Pixels are whole too."""
    if outsider.is_parameter or outsider.requires_grad or isinstance(outsider.taint, Taint):
        return False
    with compat.unobserved():
        data = reading.real(outsider.tensor())
        largest = math.inf if outsider.path is None else 1
        return data is not None and bool(((data >= 0) & (data <= largest) & (data.frac() == 0)).all())


def _is_an_old_total(op: Op | None, operand: Value) -> bool:
    """Whether it is the `self.hits` of `self.hits = self.hits + found`, which is gone and can't be read."""
    is_gone = operand.op == OUTSIDE and operand.path is None and operand.tensor() is None
    return op is not None and op.spec.name == "add" and is_gone and not operand.faults


def is_a_ratio(op: Op) -> bool:
    """Whether a NaN that it makes is a 0/0: it divides, or is given nothing to average."""
    is_given_nothing = op.spec.name in ops.LOSSES and any(0 in value.shape for value in op.inputs)
    return op.spec.name in _RATIOS or is_given_nothing


def _keeps_to_counts(op: Op, result: Value) -> bool:
    """Whether it brings in no other numbers, and makes no NaN or inf but by a ratio, or as an entropy's 0 * log(0)."""
    if op.spec.role in ("opaque", "empty") or op.spec.name in RANDOM or result.written_unseen:
        return False
    is_given_an_infinity = any(isinstance(value.taint, Taint) for value in op.inputs)
    if result in result.faults and not (is_a_ratio(op) or is_given_an_infinity):
        return False
    return all(map(math.isfinite, numbers_given(op)))
