"""The data doesn't change, though the loop takes a new batch in each step. Descent on one fixed batch is meant."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from fxdebug.blame.graph_cuts import ancestors_on
from fxdebug.capture import source
from fxdebug.capture.batches import Samples
from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, at, found_at
from fxdebug.lint.job_facts import JobFacts
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.schema import ops

_UNSETTLED = 2  # steps at the start, which may come before the first reseeding
_OFTEN = 10  # steps: more than one inspection has, since a job may well use each batch for a few


@dataclass
class _Seen:
    """What a training's latest inspected step was fed."""

    samples: Samples | None = None  # if its batch came from a DataLoader
    batches: int = 0  # that the job's DataLoaders had given by then


def checksums_of(step: InspectedStep) -> list[list[int]]:
    return [[data.checksum for data in one.notes.data.values()] for one in step.inspected]


def same_batch(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """Every inspected step of the job has had the same data. One that refits on one window after another has not."""
    job, checksums = training.job, checksums_of(step)
    job.steps_with_data += any(checksums)
    if not any(checksums) or job.steps_with_data <= _UNSETTLED:
        return
    job.checksums = job.checksums or checksums
    job.has_data_changed |= checksums != job.checksums
    if job.has_data_changed:
        return
    one, seen = step.inspected[-1], training.memory.setdefault("data", _Seen())
    sources = ancestors_on(one.tape, list(one.notes.data))
    loaded = next((value for value in sources if value.samples is not None), None)
    finding = _from_a_loader(one, loaded, seen, job) if loaded is not None else _from_the_loop(one, sources)
    if finding is not None:
        finding.symptom = lambda progress: not job.has_data_changed
        finding.times = _OFTEN
        yield finding


def _from_a_loader(one: Pass, value: Value, seen: _Seen, job: JobFacts) -> Finding | None:
    samples, before, total = value.samples, seen.samples, job.restarted_size
    has_fetched = job.batches > seen.batches
    seen.samples, seen.batches = samples, job.batches
    if samples is None or before is None or not samples.is_batched:
        return None
    if before.indices is samples.indices:  # the very same batch
        wording = "same-batch-stale" if has_fetched and not _uses_another_batch(one, samples) else ""
    elif sorted(map(repr, before.indices)) != sorted(map(repr, samples.indices)):
        wording = "same-sample"
    else:
        wording = "same-batch-loader" if total > len(samples.indices) else ""
    if not wording:
        return None
    user = next(op for op in one.tape.ops if value in op.inputs)
    finding = found_at(one.tape, user, wording, size=len(samples.indices), total=f"{total:,}")
    finding.related = [value]
    return finding


def _uses_another_batch(one: Pass, samples: Samples) -> bool:
    return any(
        value.samples is not None and value.samples.indices is not samples.indices for value in one.tape.outsiders
    )


def _from_the_loop(one: Pass, sources: list[Value]) -> Finding | None:
    makers = [one.tape.ops[value.op] for value in sources if value.op != OUTSIDE]
    in_the_loop = [op for op in makers if op.scope is one.tape.root and one.tape.is_block]
    draws = (op for op in in_the_loop if op.spec.name in ops.RANDOM_DRAWS)
    if draw := next((op for op in draws if op.keyword("generator") is None), None):  # one's own may be for just that
        return found_at(one.tape, draw, "same-draws")
    if pick := next(filter(_picks_a_few_rows, in_the_loop), None):
        size, total = pick.outputs[0].shape[0], pick.inputs[0].shape[0]
        return found_at(one.tape, pick, "same-rows", where=at(pick.stack), size=size, total=f"{total:,}")
    return None


def _picks_a_few_rows(op: Op) -> bool:
    """Whether it is a slice such as `x[i : i + 32]`, whose source has variables for its ends, of a small part."""
    index = op.args[1] if op.spec.name == "getitem" else None
    if not isinstance(index, slice) or index.start is None or not op.outputs[0].shape:
        return False
    return 4 * op.outputs[0].shape[0] <= op.inputs[0].shape[0] and _starts_at_a_variable(op)


def _starts_at_a_variable(op: Op) -> bool:
    written = source.expression(*op.stack[0]) if op.stack else None
    start = written.slice.lower if isinstance(written, ast.Subscript) and isinstance(written.slice, ast.Slice) else None
    return start is not None and not isinstance(start, ast.Constant)
