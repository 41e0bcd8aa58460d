"""The dtype to round each stored tensor to, so that a copy in another dtype holds the same numbers again."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from fxdebug.capture.tape import Tape
from fxdebug.comparing.distance import precision_of


class CommonDtypes:
    """A tensor takes the coarsest dtype that one of its size has on either side. That needs no matching."""

    def __init__(self, theirs: Tape, mine: Tape) -> None:
        sides = _stored(theirs), _stored(mine)
        by_size: dict[int, set[torch.dtype]] = defaultdict(set)
        for tensor in (*sides[0], *sides[1]):
            by_size[tensor.numel()].add(tensor.dtype)
        self._chosen: dict[int, tuple[Tensor, torch.dtype]] = {}  # holding the tensor keeps its id from any other
        for side, other in (sides, sides[::-1]):
            sizes = {tensor.numel() for tensor in other}
            # A port may hold three weights in the place of one, and those have the dtype of its weights.
            usual = {tensor.dtype for tensor in other if isinstance(tensor, nn.Parameter)}
            for tensor in side:
                is_lone_weight = isinstance(tensor, nn.Parameter) and tensor.numel() not in sizes
                options = {tensor.dtype} | (usual if is_lone_weight else by_size[tensor.numel()])
                self._chosen[id(tensor)] = tensor, max(options, key=precision_of)
        self.precision = max((precision_of(dtype) for _, dtype in self._chosen.values()), default=0)
        self.rounds_any = any(tensor.dtype is not dtype for tensor, dtype in self._chosen.values())

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self._chosen[id(tensor)][1] if id(tensor) in self._chosen else tensor.dtype


def _stored(tape: Tape) -> list[Tensor]:
    """The run's floating inputs, weights and constants. One in eight bits is no copy, as it comes with a scale."""
    tensors = (value.tensor() for value in (*tape.inputs, *tape.outsiders))
    return [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point() and tensor.itemsize > 1]
