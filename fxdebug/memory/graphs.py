"""How old and how large the autograd graphs are that some tensors keep. No tensor's data is read."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.safety.interrupts import suppress

_MAX_WALKED = 20_000  # nodes, from which the rest is estimated
_MAX_DEPTH = 500_000
_NODE = 600  # bytes of the host's memory, about


def node_of(tensor: Tensor) -> Any:
    with suppress(RuntimeError):  # autograd disowns a piece of a tensor that has been written since
        return tensor.grad_fn
    return None


def oldest_behind(node: Any) -> int:
    """The sequence number of an old node behind this one. It follows the oldest operand, as back along a sum."""
    for _ in range(_MAX_DEPTH):
        older = min(_parents(node), key=compat.sequence_nr, default=None)
        if older is None:
            break
        node = older
    return compat.sequence_nr(node)


def bytes_kept(roots: Sequence[Any], oldest: int, before: int, *, on_the_host: bool) -> int:
    """What the nodes behind these have saved, but for weights and for what the call that began at `before` has."""
    seen = set(roots)
    waiting = [(-compat.sequence_nr(node), id(node), node) for node in seen]
    heapq.heapify(waiting)
    saved: dict[tuple[int, int], int] = {}
    weights: set[int] = set()
    numbers: list[int] = []
    while waiting and len(numbers) < _MAX_WALKED:
        negated, _, node = heapq.heappop(waiting)
        weights.update(memory_of(leaf)[0] for leaf in _leaves(node))
        if -negated < before:
            numbers.append(-negated)
            for tensor in compat.saved_data(node):
                storage, size = memory_of(tensor)
                if tensor.is_cpu == on_the_host and storage:
                    saved[storage, int(tensor.storage_offset())] = min(size, tensor.numel() * tensor.element_size())
        for parent in set(_parents(node)) - seen:
            seen.add(parent)
            heapq.heappush(waiting, (-compat.sequence_nr(parent), id(parent), parent))
    if not numbers:
        return 0
    size = sum(size for (storage, _), size in saved.items() if storage not in weights)
    size += _NODE * len(numbers) if on_the_host else 0
    # The walk may have stopped short, so scale up from the nodes that it covered to all since the oldest.
    return size * (numbers[0] - min(oldest, numbers[-1]) + 1) // (numbers[0] - numbers[-1] + 1)


def memory_of(tensor: Tensor) -> tuple[int, int]:
    """The identity and the size of a tensor's storage, or of its own shard's. Both are 0 if it has none."""
    with suppress(RuntimeError, ValueError):
        if (data := compat.plain_data(tensor)) is not None:
            return compat.storage_of(data)
    return 0, 0


def _parents(node: Any) -> Iterator[Any]:
    compat.free_gently(node)
    return (one for one, _ in node.next_functions if one is not None and type(one) is not compat.AccumulateGrad)


def _leaves(node: Any) -> Iterator[Tensor]:
    return (one.variable for one, _ in node.next_functions if type(one) is compat.AccumulateGrad)
