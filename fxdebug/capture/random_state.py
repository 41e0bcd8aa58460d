"""Saving and rewinding the global random streams."""

import ctypes
import random
import sys
from typing import Any

import torch

from fxdebug.interrupts import Switch, ensuring
from fxdebug.tensors import devices


class RandomState:
    """The streams of each of torch's devices and, where the user's own code may draw from them, of Python and NumPy."""

    _python: Any = None
    _numpy: Any = None

    def __init__(self, *, of_devices: bool = True) -> None:
        self._cpu = torch.default_generator.clone_state()
        self._devices = _device_states() if of_devices else {}

    def add_others(self, *, quickly: bool = False) -> "RandomState":
        if self._python is None:
            self._python = random.getstate()
            if (numpy_random := sys.modules.get("numpy.random")) is not None:
                self._numpy = _numpy_state(numpy_random, quickly)
        return self

    def restore(self, *, of_devices: bool = True) -> None:
        torch.set_rng_state(self._cpu.get_state())
        for device, state in self._devices.items() if of_devices else ():
            getattr(torch, device.type).set_rng_state(state, device)
        if self._python is not None:
            random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)

    def as_tensors(self) -> dict[str, torch.Tensor]:
        """The streams in a form that can be saved. Python's and NumPy's are a Mersenne key and then its position."""
        tensors = {"torch": self._cpu.get_state()}
        for device, state in self._devices.items():
            tensors[device.type if device.index == torch.accelerator.current_device_index() else str(device)] = state
        if self._python is not None:
            tensors["python"] = torch.tensor(self._python[1], device="cpu")
        if self._numpy is not None and "key" in (mersenne := self._numpy["state"]):
            tensors["numpy"] = torch.tensor([*mersenne["key"].tolist(), mersenne["pos"]], device="cpu")
        return tensors

    def has_moved(self) -> bool:
        """Whether one of torch's streams has been drawn from or seeded since."""
        if not all(map(torch.equal, self._devices.values(), _device_states().values())):
            return True
        return not torch.equal(self._cpu.get_state(), torch.get_rng_state())

    def fork(self) -> Switch[None]:
        """Undo a block's draws. A stream that stood still is left alone, since another thread may use it."""
        return ensuring(self._restore_if_moved)

    def _restore_if_moved(self) -> None:
        if self.has_moved():
            self.restore()


def keeping_pythons_stream() -> Switch[None]:
    """For our own work with libraries that draw from it, as rich does."""
    state = random.getstate()
    return ensuring(lambda: random.setstate(state))


def _device_states() -> dict[torch.device, torch.Tensor]:
    """They are kept on the host, so this neither waits for a device nor wakes one."""
    if (found := devices.in_use()) is None:
        return {}
    kind, module = found
    every = (torch.device(kind, index) for index in range(module.device_count()))
    return {device: module.get_rng_state(device) for device in every}


_MERSENNE_BYTES = 625 * 4  # its key and its position
_last_numpy_state: tuple[bytes, Any] = (b"", None)


def _numpy_state(numpy_random: Any, quickly: bool) -> Any:
    """`get_state` takes as long as ten small ops, so a quick caller gets the last one if the stream hasn't moved."""
    global _last_numpy_state
    generator = numpy_random.get_bit_generator()
    if not quickly or type(generator) is not numpy_random.MT19937:
        return numpy_random.get_state(legacy=False)
    now, last = ctypes.string_at(generator.ctypes.state_address, _MERSENNE_BYTES), _last_numpy_state
    if now != last[0]:
        last = _last_numpy_state = now, numpy_random.get_state(legacy=False)
    return last[1]
