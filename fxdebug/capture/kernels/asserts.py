"""What has to be on the host before a device-side assert, since nothing can be read after one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxdebug.capture.evidence.errors import at_error, reads_errors_of
from fxdebug.capture.tape import Op, Value
from fxdebug.schema import ops
from fxdebug.schema.facts import Facts
from fxdebug.tensors import devices, host_copies
from fxdebug.tensors.containers import replace

_INDEX_TYPES = (torch.int64, torch.int32, torch.uint8)
_INDEX_THEIR_FIRST = ops.SUBSCRIPTS | ops.INDEX_ALONG_A_DIM
_CUSTOM_OPS_FUNCTION = "GeneratedBackwardFor"  # in a custom op that takes a gradient, this Function is the node


@dataclass
class Launch:
    """An op whose kernel may assert."""

    op: Op
    device: torch.device
    answers: int  # of that device, before the launch
    indices: dict[Value, Tensor | None]  # where they can be read after an assert, if they could be had

    @property
    def has_run(self) -> bool:
        """Whether its kernel ran. False if the device had failed before it."""
        return all(host_copies.has_arrived(copy) for copy in self.indices.values() if copy is not None and copy.is_cpu)

    def bad_index(self) -> Facts:
        """The facts about its first index that is out of range, as if the op had raised on the CPU."""

        def on_the_host(value: Value) -> Tensor:
            copy = self._index(value)
            return torch.empty(value.shape, dtype=value.dtype, device="meta") if copy is None else copy

        args, kwargs = replace((self.op.args, self.op.kwargs or {}), Value, on_the_host)
        return at_error(self.op.spec.name, tuple(args), kwargs) if self.indices else {}

    @property
    def is_cleared_by_its_indices(self) -> bool:
        """Whether its indices are all that it can assert on, and are all at hand."""
        if not self.indices or not reads_errors_of(self.op.spec.name) or _asserts_on_more(self.op):
            return False
        return all(self._index(value) is not None for value in self.indices)

    def _index(self, value: Value) -> Tensor | None:
        """The copy of an index. One that is still on MPS is no copy, and is of no use once it has been written."""
        index = self.indices.get(value)
        return None if index is not None and not index.is_cpu and value.is_stale else index


class Launches:
    """The launches since their device last answered a read."""

    def __init__(self, to_host: Callable[[Tensor], Tensor | None] | None = None) -> None:
        """Start with none. A replay that has no device gives `to_host`, which stands in for the copying."""
        self._to_host = to_host
        self._all: list[Launch] = []
        self._bytes = 0

    def note(self, op: Op) -> None:
        """Remember an op that may assert. Call this before it runs, with torch functions disabled."""
        device = next((value.device for value in op.inputs if devices.is_accelerator(value.device)), None)
        if device is None and op.spec.hides_kernels:  # it may move its operands itself
            device = devices.current()
        if self._to_host is None and (device is None or devices.is_capturing()):
            return
        indices = _indices_of(op)
        if indices or op.spec.hides_kernels or op.spec.name in ops.ASSERT_ON_VALUES or _has_a_list(op):
            device = device or torch.device("meta")
            if op.spec.name.startswith(_CUSTOM_OPS_FUNCTION) and self._is_in_a_custom_op(op):
                self._all.pop()
            if self._all and not _is_open(self._all[0]):
                self._all, self._bytes = self.open(), 0
            self._all.append(Launch(op, device, devices.answers[device], {v: self._copy(v) for v in indices}))

    def open(self) -> list[Launch]:
        return list(filter(_is_open, self._all))

    def close_up_to(self, op: Op) -> None:
        """Forget the launches up to this op's, which are known to have gone well."""
        last = max((at for at, launch in enumerate(self._all) if launch.op is op), default=-1)
        del self._all[: last + 1]

    def wait(self) -> None:
        """Let an assert of a known op be raised now, while there is still a tape to explain it."""
        for device in {launch.device for launch in self.open() if not launch.op.spec.hides_kernels}:
            devices.wait(device)

    def _is_in_a_custom_op(self, op: Op) -> bool:
        last = self._all[-1].op if self._all else None
        return last is not None and last.spec.is_foreign and last.spec.name in op.spec.name

    def _copy(self, value: Value) -> Tensor | None:
        tensor = value.ref()
        assert tensor is not None
        if self._to_host is not None:
            return self._to_host(tensor)
        if not host_copies.is_small_and_whole(tensor) or self._bytes + tensor.nbytes > host_copies.BUDGET:
            return None
        self._bytes += tensor.nbytes
        if devices.is_mps(tensor.device):
            return tensor
        return tensor.clone() if tensor.is_cpu else host_copies.start(tensor)


def _indices_of(op: Op) -> list[Value]:
    """The tensors that an op indexes with."""
    if op.spec.name not in ops.INDEXING:
        return []
    operands = op.inputs[1:] if op.spec.name in _INDEX_THEIR_FIRST else op.inputs
    return [value for value in operands if value.dtype in _INDEX_TYPES]


def _is_open(launch: Launch) -> bool:
    return devices.answers[launch.device] == launch.answers


def _asserts_on_more(op: Op) -> bool:
    """Whether it can fail though its tensors of indices are within their limits."""
    if op.spec.name == "embedding_bag":  # its offsets must ascend
        return sum(value.dtype in _INDEX_TYPES for value in op.inputs) > 1
    if op.spec.name == "one_hot":  # without a number of classes there is no limit to check, but one may be negative
        classes = op.argument(1, "num_classes")
        return type(classes) is not int or classes < 0
    return op.spec.hides_kernels or _has_a_list(op)


def _has_a_list(op: Op) -> bool:
    """Whether a subscript holds a list, from which torch makes a tensor of indices."""
    if op.spec.name not in ops.SUBSCRIPTS or len(op.args) < 2:
        return False
    items = op.args[1] if type(op.args[1]) is tuple else (op.args[1],)
    return any(type(item) is list for item in items)
