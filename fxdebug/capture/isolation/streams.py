"""Private copies of the global random streams. Rewinding the real ones would give other threads their draws twice."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.isolation.redirects import Substitutes, redirected
from fxdebug.capture.random_state import CPU, RandomState, get_stream, set_stream
from fxdebug.safety.interrupts import Steps, Switch, ensuring, switch
from fxdebug.safety.warning_places import ignoring_warnings
from fxdebug.tensors import devices
from fxdebug.tensors.containers import find_tensors

_TORCHS_OWN = ("aten", "prim", "profiler")  # the ops of any other namespace may draw without saying so


@switch
def private_streams(start: RandomState, *, of_devices: bool) -> Steps[None]:
    """Within the block, this thread draws from copies of torch's, Python's and NumPy's streams as they were."""
    draws = PrivateDraws(start.cpu, start.devices if of_devices else {})
    python, numpy = random.Random(), np.random.RandomState()
    python.setstate(start.python or random.getstate())
    numpy_state: Any = start.numpy or np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        numpy.set_state(numpy_state)
    substitutes = draws.substitutes() | _methods_of(python, random) | _methods_of(numpy, np.random)
    with redirected(substitutes), compat.with_dispatch_mode(draws):
        yield


@switch
def rerunning_an_op() -> Steps["PrivateDraws"]:
    """For running one of torch's ops again, on a call that may be healthy. It touches no device's stream."""
    draws = PrivateDraws(torch.default_generator, {})
    with ignoring_warnings(), compat.with_dispatch_mode(draws):
        yield draws


def private_python_stream() -> Switch[None]:
    """Keep our own work off Python's stream. rich draws from it when it is imported."""
    return redirected(_methods_of(random.Random(), random))


class PrivateDraws(compat.EagerDispatchMode):
    """Has torch's ops draw from copies of its streams. An op that would draw on a device with no copy is refused."""

    supports_higher_order_operators = True
    has_drawn = is_lending = False

    def __init__(self, cpu: torch.Generator, states: dict[torch.device, Tensor]) -> None:
        super().__init__()
        self._cpu = cpu.clone_state()
        self._devices = dict(states)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _draws_from_a_global_stream(func, args, kwargs):
            return func(*args, **kwargs)
        self.has_drawn = True
        device = _device_of(args, kwargs)
        if device.type == "meta":
            return func(*args, **kwargs)
        if device == CPU and "generator" in _parameters(func.overloadpacket):
            return func.overloadpacket(*args, **kwargs | {"generator": self._cpu})
        with compat.with_dispatch_mode(self):  # in inference mode, an op such as `dropout` arrives whole
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        with _lending(self, [device]):
            return func(*args, **kwargs)

    def copy_of(self, device: torch.device) -> Tensor:
        if device == CPU:
            return self._cpu.get_state()
        if device not in self._devices:
            raise RuntimeError(f"this op would draw from the random stream of {device}")
        return self._devices[device]

    def keep(self, device: torch.device, state: Tensor) -> None:
        if device == CPU:
            self._cpu.set_state(state)
        else:
            self._devices[device] = state

    def substitutes(self) -> Substitutes:
        """For the functions that read and set torch's streams, as a checkpoint's recomputation does."""
        found: Substitutes = {}
        for owner in (torch, torch.random):
            found[owner, "get_rng_state"] = lambda real: self._cpu.get_state()
            found[owner, "set_rng_state"] = lambda real, state: self._cpu.set_state(state)
            found[owner, "manual_seed"] = lambda real, seed: self._cpu.manual_seed(seed)
        if self._devices and (in_use := devices.in_use()) is not None:
            for name in ("get_rng_state", "set_rng_state", "manual_seed", "manual_seed_all"):
                if hasattr(in_use[1], name):
                    found[in_use[1], name] = self._call_on_the_copies
        return found

    def _call_on_the_copies(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_lending:
            return real(*args, **kwargs)
        with _lending(self, list(self._devices)):
            return real(*args, **kwargs)


@switch
def _lending(draws: PrivateDraws, wanted: list[torch.device]) -> Steps[None]:
    """Put the copies in the place of the real streams, for one call that can't be given a generator."""
    real: dict[torch.device, Tensor] = {}

    def take_back() -> None:
        for device, state in list(real.items()):
            draws.keep(device, get_stream(device))
            set_stream(device, state)
            del real[device]
        draws.is_lending = False

    with ensuring(take_back):
        draws.is_lending = True
        for device in wanted:
            copy = draws.copy_of(device)
            real[device] = get_stream(device)
            set_stream(device, copy)
        yield


def _draws_from_a_global_stream(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if not isinstance(func, compat.OpOverload):
        return False
    if func.namespace not in _TORCHS_OWN:
        return True
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = dict(zip(_parameters(func), args, strict=False)) | kwargs
    if given.get("generator") is not None or given.get("train") is False:
        return False
    rates = [given.get(name, 0) for name in _parameters(func) if name in ("dropout", "dropout_p")]
    return all(rates)


def _parameters(func: Any) -> list[str]:
    """Of an overload, in order. Of a name in `torch.ops`, those of all its overloads."""
    return [argument.name for schema in compat.schemas_of(func) for argument in schema.arguments]


def _device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    operands = [found.tensor.device for found in find_tensors(args)]
    device = torch.device(kwargs.get("device") or (operands[0] if operands else CPU))
    if devices.is_accelerator(device) and device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _methods_of(generator: Any, module: Any) -> Substitutes:
    """Python's and NumPy's global functions are the methods of a hidden generator. This one takes its place."""
    names = [name for name in module.__all__ if hasattr(generator, name)]
    return {(module, name): functools.partial(_call_instead, getattr(generator, name)) for name in names}


def _call_instead(method: Callable[..., Any], real: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)
