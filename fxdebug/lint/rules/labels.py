"""The labels are not what was meant: shifted by the wrong amount, or all of one class."""

import math
from collections.abc import Iterator

from torch import Tensor

from fxdebug.blame.graph_cuts import ancestors_on
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.job.observer import Backward
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, found_at, op_name
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.schema import ops
from fxdebug.schema.wording import rough

_LEAST_LABELS = 16  # that have to agree with the input's tokens
_ONE_GREY_LEVEL = 1 / 255


def shifted_labels(one: Pass, backward: Backward) -> Iterator[Finding]:
    """The labels are the input's tokens, but no loss has the next one: they are two ahead, or none."""
    if one.notes is None:
        return
    targets = {op: target for op, target in one.notes.targets.items() if op.outputs[0] in one.behind_the_loss}
    shifts = {(_shift(ids, target), op) for op, target in targets.items() for ids in one.notes.token_ids}
    if any(shift == 1 for shift, _ in shifts):
        return
    for shift, op in shifts:
        slices = [maker for maker in _makers(one.tape, op.argument(1, "target")) if _drops_the_first(maker)]
        if shift == 2 and slices:
            finding = found_at(one.tape, slices[0], "shifted-twice", loss=op_name(one.tape, op))
            finding.related = [op, *slices[1:2]]
            yield finding
        elif shift == 0 and _is_causal(one):
            finding = found_at(one.tape, op, "not-shifted")
            finding.symptom = symptoms.has_lasted
            yield finding


def _shift(ids: Tensor, target: Tensor) -> int | None:
    """How far ahead of each token its label stands in the input, if just one distance fits."""
    rows, length = ids.shape
    if target.is_floating_point() or target.numel() % rows or not length - 2 <= target.numel() // rows <= length:
        return None
    labels = target.reshape(rows, -1)
    fitting = []
    for shift in (0, 1, 2):
        size = min(labels.shape[1], length - shift)
        given, ahead = labels[:, :size], ids[:, shift : shift + size]
        counted = given >= 0
        if counted.sum() >= _LEAST_LABELS and (given == ahead)[counted].all():
            fitting.append(shift)
    return fitting[0] if len(fitting) == 1 else None


def _makers(tape: Tape, value: Value) -> list[Op]:
    """The ops that a value was made by, the nearest first."""
    return [tape.ops[one.op] for one in ancestors_on(tape, [value]) if one.op != OUTSIDE]


def _last_slice(op: Op) -> object:
    index = op.args[1] if op.spec.name == "getitem" else None
    return index[-1] if isinstance(index, tuple) and index else index


def _drops_the_first(op: Op) -> bool:
    index = _last_slice(op)
    return isinstance(index, slice) and type(index.start) is int and index.start == 1


def _is_causal(one: Pass) -> bool:
    """Whether all of the attention is causal. An encoder may well be asked for its own input."""
    attention = [op for op in one.ops() if op.spec.name in (ops.ATTENTION, ops.MULTI_HEAD)]
    return bool(attention) and all(op.keyword("is_causal") for op in attention)


def one_class(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """Every label that the data has given has been the same, and the loss has collapsed."""
    for one in step.inspected:
        assert one.notes is not None
        for op, target in one.notes.targets.items():
            labels = target[target >= 0]
            if op.outputs[0] not in one.behind_the_loss or not labels.numel():
                continue
            seen = training.memory.setdefault(("labels", *op.stack[:3], *op.scope.stack[:1]), set())
            ends = {labels.min().item(), labels.max().item()}
            seen.update(ends if len(seen) < 3 else ())
            is_faint = op.spec.name in ops.BINARY_LOSSES and seen <= {0, max(seen)} and _is_faint(max(seen))
            if (len(seen) == 1 or is_faint) and _is_data(one.tape, op.argument(1, "target")):
                yield _one_class(one.tape, op, max(seen), is_faint=is_faint)


def _is_faint(label: float) -> bool:
    return math.isclose(label, _ONE_GREY_LEVEL, rel_tol=0.01)


def _is_data(tape: Tape, target: Value) -> bool:
    """Whether it came in with the batch. A GAN's labels, and a contrastive loss's, are constant on purpose."""
    if any(value.samples is not None for value in ancestors_on(tape, [target], _is_no_factory)):
        return True
    makers = [
        op
        for op in _makers(tape, target)
        if not set(op.outputs).isdisjoint(ancestors_on(tape, [target], _is_no_factory))
    ]
    return any(_picks_rows(op) or op.spec.name in ops.RANDOM_DRAWS for op in makers)


def _is_no_factory(op: Op) -> bool:
    return ops.count_operands(op.spec.name) != 0


def _picks_rows(op: Op) -> bool:
    index = _last_slice(op)
    return isinstance(index, Value) or (isinstance(index, slice) and index.start is not None)


def _one_class(tape: Tape, loss: Op, label: float, *, is_faint: bool) -> Finding:
    casts = (op for op in _makers(tape, loss.argument(1, "target")) if op.spec.name in ops.CASTS and op.inputs)
    cast = next((op for op in casts if op.inputs[0].is_floating and not op.outputs[0].is_floating), None)
    wording = "faint-labels" if is_faint else "one-class" if cast is None else "one-class-by-cast"
    finding = found_at(tape, loss if is_faint or cast is None else cast, wording, label=rough(label))
    finding.names["loss"] = op_name(tape, loss)
    finding.symptom, finding.times, finding.related = symptoms.has_collapsed, 3, [loss]
    return finding
