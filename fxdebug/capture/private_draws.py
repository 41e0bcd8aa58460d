"""Having torch's ops draw from copies of its random streams, so that running an op again moves no real stream."""

from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.random_state import CPU, get_stream, set_stream
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.safety.warning_places import ignoring_warnings
from fxdebug.tensors import devices
from fxdebug.tensors.containers import find_tensors

_TORCHS_OWN = ("aten", "prim", "profiler")  # the ops of any other namespace may draw without saying so


class PrivateDraws(compat.EagerDispatchMode):
    """Has torch's ops draw from copies of its streams. An op that would draw on a device with no copy is refused."""

    supports_higher_order_operators = True
    has_drawn = is_lending = False

    def __init__(self, cpu: torch.Generator, states: dict[torch.device, Tensor]) -> None:
        super().__init__()
        self.cpu = cpu.clone_state()
        self.devices = dict(states)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _draws_from_a_global_stream(func, args, kwargs):
            return func(*args, **kwargs)
        self.has_drawn = True
        device = _device_of(args, kwargs)
        if device.type == "meta":
            return func(*args, **kwargs)
        if device == CPU and "generator" in _parameters(func.overloadpacket):
            return func.overloadpacket(*args, **kwargs | {"generator": self.cpu})
        with compat.with_dispatch_mode(self):  # in inference mode, an op such as `dropout` arrives whole
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        with lending(self, [device]):
            return func(*args, **kwargs)

    def copy_of(self, device: torch.device) -> Tensor:
        if device == CPU:
            return self.cpu.get_state()
        if device not in self.devices:
            raise RuntimeError(f"this op would draw from the random stream of {device}")
        return self.devices[device]

    def keep(self, device: torch.device, state: Tensor) -> None:
        if device == CPU:
            self.cpu.set_state(state)
        else:
            self.devices[device] = state


@switch
def rerunning_an_op() -> Steps[PrivateDraws]:
    """Let the block run an op again, on a call that may be healthy: it warns of nothing, and moves no stream."""
    draws = PrivateDraws(torch.default_generator, {})
    with ignoring_warnings(), compat.with_dispatch_mode(draws):
        yield draws


@switch
def lending(draws: PrivateDraws, wanted: list[torch.device]) -> Steps[None]:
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
