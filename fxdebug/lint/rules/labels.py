"""The labels are not what was meant: shifted by the wrong amount, or all of one class."""

import functools
import math
from collections.abc import Hashable, Iterator

from torch import Tensor

from fxdebug.blame.graph_cuts import ancestors_on
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.job.observer import Backward
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, found_at, op_name, own_line, stack_of
from fxdebug.lint.job_facts import JobFacts
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.schema import ops
from fxdebug.schema.wording import rough

_LEAST_LABELS = 16  # that have to agree with the input's tokens
_ONE_GREY_LEVEL = 1 / 255


def shifted_labels(one: Pass, backward: Backward) -> Iterator[Finding]:
    """The labels are the input's tokens, but no loss has the next one: they are two ahead, or none."""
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
    """Every label that the job's data has given to its one loss has been the same, or as good as 0."""
    seen = training.job.labels
    for one in step.inspected:
        targets = {op: target for op, target in one.notes.targets.items() if op.outputs[0] in one.behind_the_loss}
        for op, target in targets.items():
            line = tuple(own_line(stack_of(one.tape, op)))
            labels = target[target >= 0]
            if not labels.numel():
                continue
            ends = (*seen.get(line, ()), labels.min().item(), labels.max().item())
            low, high = seen[line] = min(ends), max(ends)
            is_faint = op.spec.name in ops.BINARY_LOSSES and math.isclose(high, _ONE_GREY_LEVEL, rel_tol=0.01)
            if (
                (low == high or is_faint)
                and len(targets) == 1
                and _is_from_the_batch(one.tape, op.argument(1, "target"))
            ):
                finding = found_at(one.tape, op, "faint-labels") if is_faint else _one_class(one.tape, op, high)
                finding.symptom = functools.partial(_has_seen_no_other, training.job, line, (low, high))
                yield finding


def _has_seen_no_other(job: JobFacts, line: Hashable, ends: tuple[float, float], progress: symptoms.Progress) -> bool:
    return job.labels[line] == ends and symptoms.has_collapsed(progress)


def _is_from_the_batch(tape: Tape, target: Value) -> bool:
    """Whether it came in with the batch. A GAN's labels, and a contrastive loss's, are constant on purpose."""
    sources = ancestors_on(tape, [target], lambda op: ops.count_operands(op.spec.name) != 0)
    makers = [tape.ops[value.op] for value in sources if value.op != OUTSIDE]
    is_loaded = any(value.samples is not None for value in sources)
    return is_loaded or any(_picks_rows(op) or op.spec.name in ops.RANDOM_DRAWS for op in makers)


def _picks_rows(op: Op) -> bool:
    index = _last_slice(op)
    return isinstance(index, Value) or (isinstance(index, slice) and index.start is not None)


def _one_class(tape: Tape, loss: Op, label: float) -> Finding:
    """The finding at the cast that has made whole numbers of the labels, or else at the loss."""
    names = {"label": rough(label), "loss": op_name(tape, loss)}
    for op in _makers(tape, loss.argument(1, "target")):
        if op.spec.name in ops.CASTS and op.inputs[0].is_floating and not op.outputs[0].is_floating:
            finding = found_at(tape, op, "one-class-by-cast", **names)
            finding.related = [loss]
            return finding
    return found_at(tape, loss, "one-class", **names)
