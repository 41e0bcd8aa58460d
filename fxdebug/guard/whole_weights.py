"""Guarding a model under FSDP, which holds a unit's weights and gradients whole only for a moment.

In that moment the weights are copied, so that a replay needs no other rank, and the gradients are screened, since a
NaN may end up in another rank's shard alone. One copy serves all calls: none is replayed once its weights have changed.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fxdebug import compat, compat_fsdp
from fxdebug.capture.context import thread
from fxdebug.capture.patching import Patch
from fxdebug.compat_fsdp import Unit
from fxdebug.guard import room
from fxdebug.guard.calls import GuardedCall, are_any_tagged
from fxdebug.safety import faults
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors import screen

_TOO_LARGE = "it is sharded, and there is no room for a copy of its whole weights"
_NOT_KEPT = "The replay stopped at weights that FSDP gathers with collectives, and of which there is no copy"


@dataclass
class _Kept:
    size: int  # in bytes
    weights: list[Tensor] = field(default_factory=list)
    extremes: list[Tensor] = field(default_factory=list)  # of its whole gradients, since it last ran


_kept: WeakTable[Any, _Kept] = WeakTable()  # by the key of each unit
_patches: list[Patch] = []


def patch() -> None:
    """Follow FSDP from now on, if the job has imported it."""
    if not _patches and compat_fsdp.is_imported():
        _patches.extend(Patch(*place, _then_keeping) for place in compat_fsdp.after_gathering())
        _patches.extend(Patch(*place, _first_screening) for place in compat_fsdp.before_reducing())
        for one in _patches:
            one.hold(patch)


def unpatch() -> None:
    while _patches:
        _patches.pop().release(patch)
    let_go()


def let_go() -> None:
    """Free the copies. The next guarded call makes them again, if they still fit."""
    _kept.clear()


def obstacle(modules: Collection[nn.Module]) -> str:
    """Why the whole weights of these modules can't be kept, if they can't."""
    if not compat_fsdp.is_imported():
        return ""
    if compat_fsdp.is_gathered_from_outside(modules):
        return "it is only a part of one of FSDP's units, which frees its weights"
    return _why_not_kept([unit for module in modules for unit in compat_fsdp.units_of(module)])


def rewound(modules: Iterable[nn.Module]) -> set[int]:
    """The ids of the tables of parameters in which FSDP swaps shards for whole weights, as a replay does too."""
    parts = (part for module in modules if compat_fsdp.units_of(module) for part in module.modules())
    return {id(compat.own_parameters(part)) for part in parts}


def take_over(modules: Iterable[nn.Module], stop: Callable[[str], NoReturn]) -> None:
    """Have the modules run on the copies, in a replay that puts back their hooks, attributes and parameters."""

    def fill(unit: Unit) -> None:
        if unit.key not in _kept:
            stop(_NOT_KEPT)
        with compat.no_torch_function():
            unit.put_in(_kept[unit.key].weights)

    for module in modules:
        compat_fsdp.take_over(module, fill)


def screens() -> Callable[[], tuple[Tensor, screen.Bounds] | None]:
    """What tells of a gradient that was non-finite before its reduction. Ask it after the next read of the device."""
    extremes: list[Tensor] = []
    for _, kept in _kept.items():
        extremes += kept.extremes
        kept.extremes.clear()
    if not extremes:
        return lambda: None
    with compat.unobserved():
        joined = torch.cat(extremes)
        later = screen.read_later(joined)

    def read() -> tuple[Tensor, screen.Bounds] | None:
        bounds = None if later is None else screen.Bounds(*later.get())
        return (joined, bounds) if bounds is not None and bounds.flag else None

    return read


def _why_not_kept(units: list[Unit]) -> str:
    new = {id(unit.key): unit for unit in units if unit.key not in _kept}.values()
    if not all(unit.is_plain() for unit in new):
        return "it is sharded, and an extension makes its whole weights"
    held = sum(kept.size for _, kept in _kept.items())
    return _TOO_LARGE if new and not room.fits(held + sum(unit.size() for unit in new), held=held) else ""


def _then_keeping(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def gather(*args: Any) -> None:
        unit, shards = None, []
        with faults.contained("prepare a replay"):
            unit = None if compat.in_backward() else compat_fsdp.unit_among(args)
            shards = [] if unit is None else unit.hidden_shards()  # as after an evaluation, it may be whole already
        original(*args)
        if unit is not None:
            with faults.contained("prepare a replay"):
                _keep(unit, shards)

    compat.hide_from_dynamo(gather, callees_too=True)
    return gather


def _keep(unit: Unit, hidden_shards: list[Tensor]) -> None:
    call, kept = thread.guarded, _kept.get(unit.key)
    if kept is not None:
        kept.extremes.clear()
    if not isinstance(call, GuardedCall):
        return
    if kept is None and (reason := _why_not_kept([unit])):
        call.check.model.schedule.keep_traced(reason)
        return
    with compat.grad_mode(has_grad=False, is_inference=False), compat.unobserved():
        if hidden_shards and not any(weight is hidden_shards[0] for weight in call.start.parameters):
            call.start.add_parameters(hidden_shards)
        if weights := unit.weights():
            kept = kept or _Kept(unit.size())
            _copy(weights, kept)
            _kept[unit.key] = kept


def _copy(weights: list[Tensor], kept: _Kept) -> None:
    if [weight.dtype for weight in weights] == [copy.dtype for copy in kept.weights]:
        compat.copy_each(list(map(compat.unwrapped, kept.weights)), list(map(compat.unwrapped, weights)))
    else:
        kept.weights = [weight.detach().clone() for weight in weights]


def _first_screening(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def reduce(*args: Any) -> None:
        with faults.contained("screen a gradient"):
            unit = compat_fsdp.unit_among(args)
            if unit is not None and unit.key in _kept and are_any_tagged():
                _screen(unit, _kept[unit.key])
        original(*args)

    compat.hide_from_dynamo(reduce, callees_too=True)
    return reduce


def _screen(unit: Unit, kept: _Kept) -> None:
    """Look at the unit's whole gradients. On an accelerator nothing waits for that."""
    with compat.unobserved():
        gradients = [compat.unwrapped(gradient) for gradient in unit.gradients() if gradient is not None]
        gradients = [gradient for gradient in gradients if gradient.numel()]
        if not gradients:
            return
        if gradients[0].is_cpu:
            kept.extremes += map(torch.tensor, screen.read_nonfinite(gradients).values())
        else:
            kept.extremes.append(torch.stack(compat.each_norm(gradients, math.inf)))
