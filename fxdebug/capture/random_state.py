"""Saving and rewinding the global random streams."""

import ctypes
import random
import sys
from typing import Any

import torch

from fxdebug.interrupts import Switch, ensuring


class RandomState:
    """The streams of torch and, where the user's own code may draw from them, of Python and NumPy."""

    _python: Any = None
    _numpy: Any = None

    def __init__(self) -> None:
        self._cpu = torch.default_generator.clone_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def add_others(self, *, quickly: bool = False) -> "RandomState":
        if self._python is None:
            self._python = random.getstate()
            if (numpy_random := sys.modules.get("numpy.random")) is not None:
                self._numpy = _numpy_state(numpy_random, quickly)
        return self

    def restore(self) -> None:
        torch.set_rng_state(self._cpu.get_state())
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)
        if self._python is not None:
            random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)

    def as_tensors(self) -> dict[str, torch.Tensor]:
        """The streams in a form that can be saved. Python's and NumPy's are a Mersenne key and then its position."""
        tensors = {"torch": self._cpu.get_state()} | ({} if self._cuda is None else {"cuda": self._cuda})
        if self._python is not None:
            tensors["python"] = torch.tensor(self._python[1], device="cpu")
        if self._numpy is not None and "key" in (mersenne := self._numpy["state"]):
            tensors["numpy"] = torch.tensor([*mersenne["key"].tolist(), mersenne["pos"]], device="cpu")
        return tensors

    def has_moved(self) -> bool:
        """Whether one of torch's streams has been drawn from or seeded since."""
        if self._cuda is not None and not torch.equal(self._cuda, torch.cuda.get_rng_state()):
            return True
        return not torch.equal(self._cpu.get_state(), torch.get_rng_state())

    def fork(self) -> Switch[None]:
        """Undo a block's draws. A stream that stood still is left alone, since another thread may use it."""
        return ensuring(self._restore_if_moved)

    def _restore_if_moved(self) -> None:
        if self.has_moved():
            self.restore()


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
