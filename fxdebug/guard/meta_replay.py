"""Replaying a call on the host with meta tensors, which hold no data, when the device is lost or the memory full.

Small tensors that follow from the integer inputs alone are real, so every index among them can be checked.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxdebug import compat, compat_distributed
from fxdebug.capture import specs
from fxdebug.capture.kernels.asserts import Launch, Launches
from fxdebug.capture.nonfinite.taint import IdleTracker
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.tape import Tape
from fxdebug.guard.rewinding import replaying
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.weak import WeakTable
from fxdebug.schema import ops
from fxdebug.tensors import devices, host_copies
from fxdebug.tensors.containers import find_tensors, replace

_MAX_GUESSES = 256  # so that a loop on a value ends
_AUTOCAST_NARROWS = ops.CONVOLUTIONS | ops.MATMULS | {"linear", "einsum", ops.ATTENTION, ops.MULTI_HEAD}
_RANDOM = ops.DROPOUTS | ops.words("""
    rand randn randint randperm rand_like randn_like randint_like multinomial bernoulli normal uniform random
    exponential poisson
""")


def replay(start: StartingPoint, host: Recorder | None, *, is_device_lost: bool) -> tuple[Tape, list[Launch], bool]:
    """The ops up to the first that needs real data, those of them that may assert, and whether they are the call's.

    After an assert it guesses its way past a branch or a selection on values, to reach the indices behind that.
    """
    mode = _MetaMode(start, _MAX_GUESSES if is_device_lost else 0)

    def make_recorder(preserved: Preserved) -> _MetaRecorder:
        return _MetaRecorder(preserved, mode, is_device_lost)

    with replaying(start, make_recorder, has_tensors=False) as run:
        if run.obstacle:
            return start.bare_tape(), [], False
        run.host = host
        grad_mode = compat.grad_mode(has_grad=start.has_grad, is_inference=start.is_inference)
        guessing = compat.sized_as_if_all_true() if is_device_lost else contextlib.nullcontext()
        with grad_mode, guessing, compat.with_mode(mode):
            _, stopped = run.attempt()
    tape = run.recorder.tape
    for op in tape.ops[run.recorder.first :]:
        for value in op.outputs:
            value.device = mode.device
    return tape, run.recorder.values.launches.open(), stopped is None and not mode.has_guessed


class _MetaMode(TorchFunctionMode):
    """Lies below the recorder, and hands torch a stand-in for each real tensor."""

    has_guessed = False

    def __init__(self, start: StartingPoint, guesses: int) -> None:
        self._start, self._guesses = start, guesses
        self._stand_ins: WeakTable[Tensor, Tensor | None] = WeakTable()  # None for one that is its own
        every = [tensor.device for tensor in (*start.parameters, *start.inputs)]
        self.device = next(filter(devices.is_accelerator, every), torch.device("cpu"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spec, kwargs = specs.describe(func), kwargs or {}
        if spec.role in ("ignored", "size"):
            is_the_device = getattr(func, "__name__", "") == "__get__" and specs.property_name(func) == "device"
            return self.device if is_the_device and args[0] in self._stand_ins else func(*args, **kwargs)
        communicates = "distributed" in spec.target or ("c10d" in spec.target and "functional" not in spec.target)
        if spec.role == "address" or spec.name == "set_data" or communicates:
            raise RuntimeError(f"{spec.name} needs real data")
        with compat.no_torch_function():
            result = self._run(spec, func, *replace((tuple(args), kwargs), Tensor, self.stand_in))
            for found in find_tensors(result):
                self._stand_ins.setdefault(found.tensor, None)
        return result

    def stand_in(self, tensor: Tensor) -> Tensor:
        if tensor not in self._stand_ins:
            real = tensor if self._is_at_hand(tensor) else self._start.on_the_host.get(id(tensor))
            self._stand_ins[tensor] = _as_meta(tensor) if real is None else real.to("cpu", copy=True)
        known = self._stand_ins[tensor]
        return tensor if known is None else known

    def _is_at_hand(self, tensor: Tensor) -> bool:
        """Whether its indices can still be read. On MPS that holds for an input which nothing has written."""
        if not host_copies.is_small_and_whole(tensor):
            return False
        is_input = any(tensor is other for other in self._start.inputs)
        return tensor.is_cpu or (devices.is_mps(tensor.device) and is_input and not self._start.overwritten())

    def _run(self, spec: specs.Spec, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if spec.name in ("to", "cuda", "cpu"):
            given = (getattr(item, "dtype", item) for item in (*args[1:], *kwargs.values()))
            return args[0].to(next((item for item in given if isinstance(item, torch.dtype)), args[0].dtype))

        if spec.name == "bool" and spec.role == "read" and args[0].is_meta and self._guesses:
            self._guesses, self.has_guessed = self._guesses - 1, True
            return False

        def on(device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if "device" in kwargs or spec.name in ops.FACTORIES:
                kwargs = kwargs | {"device": device}
            return func(*args, **kwargs)

        narrow = self._start.autocast.get(self.device.type) if spec.name in _AUTOCAST_NARROWS else None
        meta_operands = replace((args, kwargs), Tensor, lambda tensor: _as_meta(tensor, narrow))
        is_known = not any(found.tensor.is_meta for found in find_tensors((args, kwargs)))
        if is_known and spec.name not in _RANDOM and spec.role != "empty":
            size = 0
            with suppress(RuntimeError, TypeError, ValueError, IndexError):  # its size may depend on the values
                size = sum(found.tensor.nbytes for found in find_tensors(on("meta", *meta_operands)))
            if size <= host_copies.BUDGET:
                return on("cpu", args, kwargs)
        self.has_guessed |= spec.name in ops.SIZED_BY_VALUES or (spec.name == "where" and len(args) == 1)
        if spec.inplace and isinstance(args[0], Tensor) and not args[0].is_meta:
            if not args[0].is_floating_point():
                raise RuntimeError(f"{spec.name} would leave indices that never were")
            self._stand_ins[args[0]] = meta_operands[0][0]
        return on("meta", *meta_operands)


class _MetaRecorder(RestoringRecorder):
    first = 0  # the index of its first op

    def __init__(self, preserved: Preserved, mode: _MetaMode, is_device_lost: bool) -> None:
        super().__init__(preserved)
        self._mode, self._is_device_lost = mode, is_device_lost

    def load(self, tape: Tape, *, saves_calls: bool) -> None:
        super().load(tape, saves_calls=False)
        self.first, tape.readable = len(tape.ops), False
        self.values.tracker = IdleTracker(tape, saves_calls=False)
        self.values.launches = Launches(self._to_host)

    def run_opaque(self, spec: specs.Spec, *args: Any, **kwargs: Any) -> Any:
        """Refuse a node that may hide raw kernels, since on a device that works one could do harm with no data."""
        if not self._is_device_lost and spec.name not in compat_distributed.WITHOUT_HIDDEN_COLLECTIVES:
            raise RuntimeError(f"{spec.name} needs real data")
        return super().run_opaque(spec, *args, **kwargs)

    def _to_host(self, tensor: Tensor) -> Tensor | None:
        stand_in = self._mode.stand_in(tensor)
        return None if stand_in.is_meta else stand_in.clone()


def _as_meta(tensor: Tensor, narrow: torch.dtype | None = None) -> Tensor:
    """A meta tensor like this one. With `narrow`, it is cast as autocast would."""
    if compat_distributed.is_a_dtensor(type(tensor)) and not tensor.is_meta:
        tensor = tensor.detach().to("meta").requires_grad_(tensor.requires_grad)
    elif not tensor.is_meta:
        sizes = tensor.shape, tensor.stride()
        tensor = torch.empty_strided(*sizes, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
    return tensor.to(narrow) if narrow is not None and tensor.dtype is torch.float32 else tensor
