"""What `trace` knows of each block of memory, so that it notices a write that no recorded call made."""

import enum
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.safety.weak import WeakTable

_WIDTH = 251  # words in a row of a fingerprint. A prime, so that a tensor's own rows don't fall into step with it.
_SMALL = 1 << 20  # bytes


class Origin(enum.Enum):
    RUN = enum.auto()  # an input, or an op's result, so it differs from call to call
    OUTSIDE = enum.auto()
    DATA = enum.auto()  # made from a list or an array, as by `torch.from_numpy`
    UNINITIALISED = enum.auto()  # allocated with no recorded op, as by `torch.FloatTensor(2, 3)`


@dataclass
class Block:
    origin: Origin
    fingerprint: Tensor | None = None
    exposed_by: str = ""  # the call that handed it out of torch
    array: "weakref.ref[Any] | None" = None  # NumPy's view of it
    owner: Tensor | None = None  # the tensor that had it before the run


class Memory:
    """The blocks of memory that a run has used. Call its methods with torch functions disabled."""

    def __init__(self) -> None:
        self._blocks: WeakTable[torch.UntypedStorage, Block] = WeakTable()

    def block_of(self, item: Any) -> Block | None:
        """The block of a tensor or a storage."""
        storage = storage_of(item)
        return None if storage is None else self._blocks.get(storage)

    def is_of_the_run(self, item: Any) -> bool:
        return (block := self.block_of(item)) is not None and block.origin is Origin.RUN

    def add(self, tensor: Tensor, origin: Origin, *, is_older: bool = False) -> None:
        """Start to follow the tensor's memory. One that is known already keeps its origin."""
        storage = storage_of(tensor)
        if storage is not None and storage not in self._blocks:
            fingerprint = None if origin is Origin.DATA else _fingerprint(storage)
            self._blocks[storage] = Block(origin, fingerprint, owner=tensor if is_older else None)

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether its memory differs from when this was last asked."""
        storage = storage_of(tensor)
        if storage is None or (block := self._blocks.get(storage)) is None:
            return False
        before = block.fingerprint
        block.fingerprint = _fingerprint(storage)
        with compat.unobserved():
            return before is not None and not torch.equal(before, block.fingerprint)

    def should_check(self, tensor: Tensor) -> bool:
        """Whether its memory is exposed or cheap to read. A loop over a large tensor's rows must not read it all."""
        storage = storage_of(tensor)
        if storage is None or (block := self._blocks.get(storage)) is None:
            return False
        return bool(block.exposed_by) or storage.nbytes() <= max(_SMALL, 8 * tensor.numel() * tensor.itemsize)

    def exposed_tensors(self) -> list[Tensor]:
        """The tensors from before the run whose memory has been handed out of torch."""
        return [block.owner for _, block in self._blocks.items() if block.exposed_by and block.owner is not None]

    def forget_contents(self, tensor: Tensor) -> None:
        if (block := self.block_of(tensor)) is not None:
            block.fingerprint = None

    def forget_outside_contents(self) -> None:
        for _, block in self._blocks.items():
            if block.origin is Origin.OUTSIDE:
                block.fingerprint = None


def storage_of(item: Any) -> torch.UntypedStorage | None:
    """The memory of a tensor or a storage, if it has some that can be read."""
    if isinstance(item, torch.UntypedStorage | torch.TypedStorage):
        return item.untyped()
    if not isinstance(item, Tensor) or torch.nn.parameter.is_lazy(item):
        return None
    data = compat.plain_data(item)
    return data.untyped_storage() if data is not None and compat.has_storage(data) else None


def _fingerprint(storage: torch.UntypedStorage) -> Tensor:
    """The sums of its rows and columns of words, and the bytes that are left over. It stays on the device."""
    with compat.unobserved():
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        whole = len(data) - len(data) % (4 * _WIDTH)
        if not whole or storage.data_ptr() % 4:
            return data.clone()
        words = data[:whole].view(torch.int32).view(-1, _WIDTH)
        sums = [words.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1)]
        return torch.cat([*sums, data[whole:]])
