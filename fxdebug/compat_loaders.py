"""The private API of torch's DataLoader."""

from typing import Any

import torch
from torch.utils.data import dataloader

# What the patches replace, as (owner, attribute)
NEXT_BATCH = (dataloader._BaseDataLoaderIter, "__next__")
NEXT_INDICES = (dataloader._BaseDataLoaderIter, "_next_index")
WORKER_CHECK = (dataloader._utils.signal_handling, "_error_if_any_worker_fails")  # raises for one that has died
WORKER_ERROR = (torch._utils.ExceptionWrapper, "__init__")  # the wrapper takes an error from a worker to the loop
LOADER_FILE = dataloader.__file__


def batch_being_sent(batches: Any) -> int | None:
    """Which batch of its epoch an iterator is about to ask a worker for. None if it has no workers."""
    return getattr(batches, "_send_idx", None)


def batch_just_received(batches: Any) -> int | None:
    """Which batch an iterator has just returned. None if it has no workers, and -1 if they deliver out of order."""
    if not hasattr(batches, "_rcvd_idx"):
        return None
    return batches._rcvd_idx - 1 if batches._in_order else -1


def workers_of(batches: Any) -> tuple[int, bool]:
    """How many workers an iterator has, and whether the user's own function sets each of them up."""
    return batches._num_workers, getattr(batches, "_worker_init_fn", None) is not None


def batches_given(batches: Any) -> int:
    return int(batches._num_yielded)


def source_of(batches: Any) -> tuple[Any, Any, bool]:
    """An iterator's data set, its collate function, and whether it batches the samples itself."""
    return batches._dataset, batches._collate_fn, batches._auto_collation


def workers_with_tasks(batches: Any) -> list[tuple[Any, list[int]]]:
    """Each worker's process, with the numbers of the batches that it has yet to deliver."""
    tasks = sorted(dict(getattr(batches, "_task_info", {})).items())
    workers = enumerate(getattr(batches, "_workers", ()))
    return [(process, [number for number, task in tasks if task == (at,)]) for at, process in workers]


def is_fetch(code: Any) -> bool:
    """Whether this code gets a batch's samples from the data set, and collates them."""
    return code.co_name == "fetch" and code.co_filename == dataloader._utils.fetch.__file__


def index_being_fetched(code: Any, variables: dict[str, Any]) -> list[Any]:
    """The index at which such code's loop stands, if it is this code. From Python 3.12 an exception takes it away."""
    return [variables["idx"]] if code.co_filename == dataloader._utils.fetch.__file__ and "idx" in variables else []


def is_worker_loop(code: Any) -> bool:
    return code.co_name == "_worker_loop"


def state_of_a_fetch(variables: dict[str, Any]) -> tuple[Any, Any, Any]:
    """From the variables of such code: its fetcher, the batch's indices, and the samples if it has any yet."""
    return variables["self"], variables["possibly_batched_index"], variables.get("data")
