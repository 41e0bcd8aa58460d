"""What is read off an inspected step's tensors as its ops run, since a tape keeps none of them."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.tape import Op, Tape, Value
from fxdebug.lint.weights import spread
from fxdebug.safety import faults
from fxdebug.schema import ops
from fxdebug.tensors import reading

_MAX_NOTES = 16  # of each sort, on one tape
_MAX_LABELS = 1 << 20  # in one tensor
_SAMPLE = 4096  # elements


class Data(NamedTuple):
    """A tensor without a gradient that an op has combined with one that has."""

    checksum: int
    peak: float  # its greatest magnitude, if it is floating


class OpNotes:
    """The notes on one tape."""

    def __init__(self) -> None:
        self.data: dict[Value, Data] = {}
        self.saturated: dict[Op, float] = {}  # the share of a squashing op's results that lie at its limits
        self.token_ids: list[Tensor] = []  # that went into an embedding; on the host, like the next
        self.targets: dict[Op, Tensor] = {}  # of each classification loss

    def take_in(self, tape: Tape, op: Op) -> None:
        """Note an op whose operands and results are still alive."""
        name = op.spec.name
        has_a_graph = any(value.requires_grad for value in op.outputs)
        if not (has_a_graph or name == "embedding") or op.spec.is_folded or compat.in_func_transform():
            return
        with faults.contained("look for mistakes"), compat.unobserved():
            for value in op.inputs if has_a_graph else ():
                self._note_data(value)
            if name in ("sigmoid", "tanh", "softmax"):
                self._note_saturation(op)
            elif name == "embedding":
                self._note_token_ids(op)
            elif name in ops.CLASS_LOSSES | ops.BINARY_LOSSES:
                self._note_target(op)

    def _note_token_ids(self, op: Op) -> None:
        ids = _on_the_host(op.argument(0, "input")) if len(self.token_ids) < _MAX_NOTES else None
        if ids is not None and ids.ndim == 2 and not ids.is_floating_point():
            self.token_ids.append(ids)

    def _note_target(self, op: Op) -> None:
        target = _on_the_host(op.argument(1, "target")) if len(self.targets) < _MAX_NOTES else None
        if target is not None:
            self.targets[op] = target

    def _note_data(self, value: Value) -> None:
        is_state = value.requires_grad or value.is_parameter or value.owner is not None
        if is_state or value in self.data or len(self.data) >= _MAX_NOTES:
            return
        data = reading.dense(value.tensor())
        if data is not None and data.numel() > 1:
            sample = spread(data, _SAMPLE).cpu()
            self.data[value] = Data(checksum(sample), sample.abs().max().item() if sample.is_floating_point() else 0)

    def _note_saturation(self, op: Op) -> None:
        result = reading.real(op.outputs[0].tensor())
        if result is None or result.numel() < 8:
            return
        if op.spec.name == "softmax":
            dim = softmax_dim(op)
            if dim is None or result.shape[dim] == 1:
                return
            result = result.amax(dim)
        sample = spread(result, _SAMPLE).cpu().double()
        if op.spec.name == "sigmoid":
            sample = 2 * sample - 1
        self.saturated[op] = (sample.abs() > 0.99).double().mean().item()


def softmax_dim(op: Op) -> int | None:
    """The dimension of a softmax. If it is given none, torch goes by the rank."""
    dim, rank = op.argument(1, "dim"), len(op.inputs[0].shape)
    if dim is None:
        dim = 0 if rank in (1, 3) else 1
    return dim if type(dim) is int and rank else None


def checksum(data: Tensor) -> int:
    """A number that is the same for dense tensors with the same elements."""
    return zlib.crc32(spread(data, _SAMPLE).cpu().resolve_conj().view(torch.uint8).numpy().data)


def _on_the_host(value: object) -> Tensor | None:
    data = reading.dense(value.tensor()) if isinstance(value, Value) else None
    return data.to("cpu", copy=True) if data is not None and 0 < data.numel() <= _MAX_LABELS else None
