"""Reading from a DataLoader's frames which sample is being loaded, and from its iterator which are in flight."""

import dataclasses
from collections.abc import Iterable, Sequence
from multiprocessing import connection
from types import FrameType
from typing import Any

from fxdebug import compat_loaders
from fxdebug.blame.blame import error_text
from fxdebug.blame.exception import is_out_of_memory
from fxdebug.capture import batches
from fxdebug.capture.stacks import variables_of
from fxdebug.job.sample_names import behind_subsets, index_text
from fxdebug.journal import stacks
from fxdebug.monitor.missing_indices import assigns, missing_index
from fxdebug.monitor.odd_samples import odd_sample
from fxdebug.schema.journal import Batch, Entry

_MAX_SAMPLES = 4096
_REORDERS = frozenset({"sort", "reverse", "shuffle", "pop", "remove", "insert"})  # a list in place
_DYING = 3  # seconds
_MAX_ERROR = 2000  # characters


def is_of_a_loader(frame: FrameType) -> bool:
    return frame.f_code.co_filename == compat_loaders.LOADER_FILE


def iterator_in(frames: Iterable[FrameType]) -> Any:
    """The DataLoader's iterator that these frames are asking for a batch, or None."""
    asking = (frame for frame in frames if is_of_a_loader(frame) and frame.f_code.co_name == "__next__")
    return next((variables_of(frame).get("self") for frame in asking), None)


def being_loaded(frames: Sequence[FrameType], entry: Entry, error: BaseException | None = None) -> Batch | None:
    """What the frames say, which are those of the process that loads, with the innermost first. None if it doesn't."""
    fetch = next((at for at, frame in enumerate(frames) if compat_loaders.is_fetch(frame.f_code)), None)
    stack = stacks.users_frames(stacks.places_of(frames[:fetch]), entry)
    text = "" if error is None else f"{type(error).__name__}: {error_text(error)[:_MAX_ERROR]}"
    if fetch is None:
        return Batch(stack=stack, is_starting=True, error=text) if stack else None
    fetcher, indices, samples = compat_loaders.state_of_a_fetch(variables_of(frames[fetch]))
    data = fetcher.dataset
    indices = _listed(indices, fetcher.auto_collation)
    collate = getattr(fetcher.collate_fn, "__code__", None)
    is_collating = samples is not None and (bool(indices) or (fetch > 0 and frames[fetch - 1].f_code is collate))
    batch = Batch(_texts(data, indices), stack=stack, is_collating=is_collating, error=text)
    batch = dataclasses.replace(batch, lacks_memory=error is not None and is_out_of_memory(error))
    if not is_collating:
        found = _index_in(frames[: fetch + 1], data, indices)
        if found and error is not None:
            batch = dataclasses.replace(batch, missing=missing_index(error, *behind_subsets(data, found[0])))
        return _with_sample(batch, data, found)
    odd = odd_sample(samples, error) if error is not None and fetcher.auto_collation else None
    if odd is None:
        return batch
    batch = dataclasses.replace(batch, oddity=odd.oddity, usual=odd.usual, is_alone=odd.is_alone)
    may_be_reordered = any(not _REORDERS.isdisjoint(frame.f_code.co_names) for frame in frames[:fetch])
    if may_be_reordered or len(indices) != len(samples):
        return batch
    return _with_sample(batch, data, [indices[odd.row]])


def in_flight(iterator: Any, worker: int, numbers: Sequence[int]) -> Batch:
    """The samples of these batches, which a worker has been asked for."""
    data, _, is_batched = compat_loaders.source_of(iterator)
    indices = [index for number in numbers for index in _listed(batches.asked_for(iterator, number), is_batched)]
    return Batch(_texts(data, indices), worker=worker)


def awaited_worker(iterator: Any) -> tuple[int, Batch] | None:
    """The pid of the worker whose batch is next, and that batch. None if the iterator has no worker at work."""
    tasks = compat_loaders.workers_with_tasks(iterator)
    busy = [(numbers[0], worker, process.pid) for worker, (process, numbers) in enumerate(tasks) if numbers]
    if not busy:
        return None
    number, worker, pid = min(busy)
    return pid, in_flight(iterator, worker, [number])


def of_dead_workers(iterator: Any) -> dict[int, Batch]:
    """By its pid, each dead worker's batches. It may have died before it could send one that it had finished."""
    return {
        process.pid: dataclasses.replace(in_flight(iterator, worker, numbers), exit_status=process.exitcode)
        for worker, (process, numbers) in enumerate(compat_loaders.workers_with_tasks(iterator))
        if process.exitcode is not None
    }


def of_a_dying_worker(iterator: Any) -> Batch | None:
    """The batches of a worker that is dead within a moment."""
    workers = [process for process, _ in compat_loaders.workers_with_tasks(iterator)]
    ended = connection.wait([process.sentinel for process in workers], _DYING) if workers else []
    for process in workers:
        if process.sentinel in ended:
            process.join(_DYING)
    return next(iter(of_dead_workers(iterator).values()), None)


def _listed(indices: Any, is_batched: bool) -> list[Any]:
    """A batch's indices. An iterable data set has None for each."""
    listed = list(indices) if is_batched and isinstance(indices, list | tuple) else [indices]
    return [] if not listed or listed[0] is None else listed


def _texts(data: Any, indices: Sequence[Any]) -> tuple[str, ...]:
    return tuple(index_text(behind_subsets(data, index)[1]) for index in indices[:_MAX_SAMPLES])


def _index_in(frames: Sequence[FrameType], data: Any, indices: Sequence[Any]) -> list[Any]:
    """The batch's index that is being read, from torch's own loop or else from the outermost `__getitem__`."""
    if len(indices) <= 1:
        return list(indices)
    for frame in reversed(frames):
        code = frame.f_code
        if found := compat_loaders.index_being_fetched(code, variables_of(frame)):
            return found
        if code.co_name == "__getitem__" and code.co_argcount >= 2:
            own, argument = (variables_of(frame).get(name) for name in code.co_varnames[:2])
            asked, index = behind_subsets(own, argument)
            if asked is not behind_subsets(data, indices[0])[0] or assigns(code, code.co_varnames[1]):
                return []
            texts = _texts(data, indices)
            return [one for one, text in zip(indices, texts, strict=False) if text == index_text(index)][:1]
    return []


def _with_sample(batch: Batch, data: Any, found: Sequence[Any]) -> Batch:
    if not found:
        return batch
    whole, inner = behind_subsets(data, found[0])
    return dataclasses.replace(batch, sample=index_text(inner), item="" if whole is data else index_text(found[0]))
