"""Which samples of its data set each tensor from a DataLoader holds.

Trainers fetch ahead, so the latest batch is the wrong one. The samples are tied to the tensors themselves.
"""

import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from fxdebug import compat, compat_loaders
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors.containers import Path, find_tensors

_MAX_TENSORS = 4096


@dataclass(frozen=True)
class Samples:
    """The indices that a batch was made from."""

    indices: list[Any]
    loader: "weakref.ref[Any]"  # the iterator, which knows the data set
    is_batched: bool  # False where the sampler's one index gave the whole tensor
    keeps_order: bool  # row n is known to be made from index n
    path: Path = ()  # the tensor's place in the batch

    @property
    def are_shuffled(self) -> bool:
        return all(type(index) is int for index in self.indices) and self.indices != sorted(self.indices)


samples_of: WeakTable[Tensor, Samples] = WeakTable()
_asked: WeakTable[Any, dict[int | None, Any]] = WeakTable()  # each iterator's indices, by the number of the batch


def samples_in(tensor: Tensor) -> Samples | None:
    """The samples of a tensor from a DataLoader, or of a view of one that leaves each row in its place."""
    if tensor in samples_of:
        return samples_of[tensor]
    base = compat.base_of(tensor)
    if base is None or base not in samples_of:
        return None
    return samples_of[base] if _keeps_rows(tensor, base) else None


def _keeps_rows(view: Tensor, base: Tensor) -> bool:
    """Whether each row of the view lies within the same row of its base, as in `x.flatten(1)` or `x[:, 1:]`."""
    if view.shape[:1] != base.shape[:1] or not base.is_contiguous():
        return False
    if view.numel() == base.numel() and view.is_contiguous():
        return True
    if not view.ndim or view.stride(0) != base.stride(0):
        return False
    reach = sum((size - 1) * stride for size, stride in zip(view.shape[1:], view.stride()[1:], strict=True))
    return view.storage_offset() - base.storage_offset() + reach < base.stride(0)


def note_indices(loader: Any, indices: Any) -> None:
    """Remember what a DataLoader's iterator has drawn from its sampler."""
    if compat_loaders.batch_just_received(loader) != -1:
        _asked.setdefault(loader, {})[compat_loaders.batch_being_sent(loader)] = indices


def asked_for(loader: Any, number: int) -> Any:
    """The indices of a batch that a worker has yet to deliver, or None."""
    return (_asked.get(loader) or {}).get(number)


def iterators() -> list[Any]:
    return [loader for loader, _ in _asked.items()]


def note_batch(loader: Any, batch: Any) -> None:
    """Tie the tensors of a batch that the iterator has returned to their indices."""
    asked = (_asked.get(loader) or {}).pop(compat_loaders.batch_just_received(loader), None)
    _, collate, is_batched = compat_loaders.source_of(loader)
    indices = list(asked) if is_batched and isinstance(asked, list | tuple) else [asked]
    if not indices or indices[0] is None:  # an iterable data set has none
        return
    samples = Samples(indices, weakref.ref(loader), is_batched, _keeps_order(collate))
    for found in find_tensors(batch):
        samples_of[found.tensor] = dataclasses.replace(samples, path=found.path)
    samples_of.keep_latest(_MAX_TENSORS)


def _keeps_order(collate: Any) -> bool:
    """Whether a collate function leaves each sample in its row. The user's own may sort them, or put time first."""
    if type(collate).__name__ == "RemoveColumnsCollator":
        collate = collate.data_collator
    return collate is default_collate or getattr(collate, "__module__", None) == "transformers.data.data_collator"
