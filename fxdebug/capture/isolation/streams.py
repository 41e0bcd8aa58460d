"""Private copies of the global random streams. Rewinding the real ones would give other threads their draws twice."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxdebug import compat
from fxdebug.capture.isolation.redirects import Substitutes, redirected
from fxdebug.capture.private_draws import PrivateDraws, lending
from fxdebug.capture.random_state import RandomState
from fxdebug.safety.interrupts import Steps, Switch, switch
from fxdebug.tensors import devices


@switch
def private_streams(start: RandomState, *, of_devices: bool) -> Steps[None]:
    """Within the block, this thread draws from copies of torch's, Python's and NumPy's streams as they were."""
    draws = PrivateDraws(start.cpu, start.devices if of_devices else {})
    python, numpy = random.Random(), np.random.RandomState()
    python.setstate(start.python or random.getstate())
    numpy_state: Any = start.numpy or np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        numpy.set_state(numpy_state)
    substitutes = _torchs_functions(draws) | _methods_of(python, random) | _methods_of(numpy, np.random)
    with redirected(substitutes), compat.with_dispatch_mode(draws):
        yield


def private_python_stream() -> Switch[None]:
    """Keep our own work off Python's stream. rich draws from it when it is imported."""
    return redirected(_methods_of(random.Random(), random))


def _torchs_functions(draws: PrivateDraws) -> Substitutes:
    """Substitutes for the functions that read and set torch's streams, as a checkpoint's recomputation does."""

    def call_on_the_copies(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if draws.is_lending:
            return real(*args, **kwargs)
        with lending(draws, list(draws.devices)):
            return real(*args, **kwargs)

    found: Substitutes = {}
    for owner in (torch, torch.random):
        found[owner, "get_rng_state"] = lambda real: draws.cpu.get_state()
        found[owner, "set_rng_state"] = lambda real, state: draws.cpu.set_state(state)
        found[owner, "manual_seed"] = lambda real, seed: draws.cpu.manual_seed(seed)
    if draws.devices and (in_use := devices.in_use()) is not None:
        _, module = in_use
        for name in ("get_rng_state", "set_rng_state", "manual_seed", "manual_seed_all"):
            if hasattr(module, name):
                found[module, name] = call_on_the_copies
    return found


def _methods_of(generator: Any, module: Any) -> Substitutes:
    """Substitutes that put this generator in the place of the hidden one behind Python's or NumPy's functions."""
    names = [name for name in module.__all__ if hasattr(generator, name)]
    return {(module, name): functools.partial(_call_instead, getattr(generator, name)) for name in names}


def _call_instead(method: Callable[..., Any], real: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)
