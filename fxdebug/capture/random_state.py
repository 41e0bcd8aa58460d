"""The states of the global random streams."""

import ctypes
import random
import sys
from typing import Any

import torch

from fxdebug import compat
from fxdebug.safety.interrupts import Switch, ensuring
from fxdebug.tensors import devices

CPU = torch.device("cpu")


class RandomState:
    """The streams of each of torch's devices and, where the user's own code may draw from them, of Python and NumPy."""

    python: Any = None
    numpy: Any = None

    def __init__(self) -> None:
        self.cpu = torch.default_generator.clone_state()
        self.devices = _device_states()

    def add_others(self, *, quickly: bool = False) -> "RandomState":
        """Take Python's and NumPy's states too, unless they have been taken."""
        if self.python is None:
            self.python = random.getstate()
            if (numpy_random := sys.modules.get("numpy.random")) is not None:
                self.numpy = _numpy_state(numpy_random, quickly)
        return self

    def restore(self) -> None:
        for device, state in {CPU: self.cpu.get_state(), **self.devices}.items():
            set_stream(device, state)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)

    def as_tensors(self) -> dict[str, torch.Tensor]:
        """The streams in a form that can be saved. Python's and NumPy's are a Mersenne key and then its position."""
        tensors = {"torch": self.cpu.get_state()}
        for device, state in self.devices.items():
            is_current = device.index == torch.accelerator.current_device_index()
            tensors[device.type if is_current else str(device)] = state
        if self.python is not None:
            tensors["python"] = torch.tensor(self.python[1], device="cpu")
        if self.numpy is not None and "key" in (mersenne := self.numpy["state"]):
            tensors["numpy"] = torch.tensor([*mersenne["key"].tolist(), mersenne["pos"]], device="cpu")
        return tensors

    def has_moved(self) -> bool:
        """Whether one of torch's streams has been drawn from or seeded since."""
        if not all(map(torch.equal, self.devices.values(), _device_states().values())):
            return True
        return not torch.equal(self.cpu.get_state(), torch.get_rng_state())


def keeping_the_streams() -> Switch[None]:
    """Undo the block's draws. This is for `record` and its like, since another thread's draws are undone too."""
    return ensuring(RandomState().add_others().restore)


def get_stream(device: torch.device) -> torch.Tensor:
    """The state of a device's stream. It is kept on the host, so this neither waits for the device nor wakes it."""
    if device == CPU:
        return torch.default_generator.get_state()
    return getattr(torch, device.type).get_rng_state(device)


def set_stream(device: torch.device, state: torch.Tensor) -> None:
    """Set a device's stream, but only if its state differs: setting it makes cuDNN seed an RNN's dropout anew."""
    with compat.unobserved():
        if torch.equal(get_stream(device), state):
            return
    if device == CPU:
        torch.default_generator.set_state(state)
    else:
        getattr(torch, device.type).set_rng_state(state, device)


def _device_states() -> dict[torch.device, torch.Tensor]:
    if (found := devices.in_use()) is None:
        return {}
    kind, module = found
    every = (torch.device(kind, index) for index in range(module.device_count()))
    return {device: get_stream(device) for device in every}


_MERSENNE_BYTES = 625 * 4  # its key and its position
_last_numpy_state: tuple[bytes, Any] = (b"", None)


def _numpy_state(numpy_random: Any, quickly: bool) -> Any:
    """NumPy's state. Reading it takes as long as ten small ops, so a quick caller gets the last one if that holds."""
    global _last_numpy_state
    generator = numpy_random.get_bit_generator()
    if not quickly or type(generator) is not numpy_random.MT19937:
        return numpy_random.get_state(legacy=False)
    now = ctypes.string_at(generator.ctypes.state_address, _MERSENNE_BYTES)
    before, state = _last_numpy_state
    if now != before:
        state = numpy_random.get_state(legacy=False)
        _last_numpy_state = now, state
    return state
