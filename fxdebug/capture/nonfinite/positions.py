"""Following the positions of non-finite elements through an op.

The op is run again on copies in which chosen bad elements are replaced by a harmless number. Whatever
changes in the result came from them, and whatever stays bad is the op's own doing. That needs no rule per op.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.private_draws import rerunning_an_op
from fxdebug.capture.tape import Op
from fxdebug.safety.interrupts import let_through
from fxdebug.tensors.containers import find_tensors, replace

RealCall = tuple[Any, Any, Any]  # the function, its arguments and its keywords
Origin = TypeVar("Origin", bound=Hashable)

MAX_ORIGINS = 4  # each costs one more run of the op
_STAND_INS = {"pow": 1.0, "rpow": 1.0, "acosh": 1.0}  # where the usual 0.5 is outside the domain


@dataclass
class Split(Generic[Origin]):
    """A result's non-finite elements, by where they come from."""

    inherited: dict[Origin, Tensor]  # a mask per origin that reaches the result
    own: Tensor  # the result, with zeros where it is bad only by inheritance


def is_traceable(tensor: Tensor) -> bool:
    """Whether positions in this tensor can be held in a plain mask."""
    is_plain = compat.plain_data(tensor) is tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and (tensor.element_size() > 1 or not tensor.is_floating_point())


def split(
    op: Op, call: RealCall, slot: int, result: Tensor, places: Mapping[int, Mapping[Origin, Tensor]]
) -> Split[Origin] | None:
    """Divide a result's bad elements. `places` has the operands' masks, by the operands' ids."""
    origins = list(dict.fromkeys(origin for masks in places.values() for origin in masks))
    if not op.spec.repeatable or (call[2] or {}).get("generator") is not None:
        return None
    try:
        with rerunning_an_op():
            real, without = _category(result), _category(_run_keeping(None, op, call, slot, places))
            explained = (real != 0) & (real != without)
            inherited = {}
            for origin in origins:
                mask = explained
                if len(origins) > 1:
                    mask = (real != 0) & (_category(_run_keeping(origin, op, call, slot, places)) != without)
                if mask.any():
                    inherited[origin] = mask
            if explained.any() and not inherited:
                return None  # only the origins together make it bad
            return Split(inherited, result.detach().masked_fill(explained, 0))
    except (RuntimeError, ValueError, IndexError) as error:  # the op rejects the stand-ins, or gives another shape
        let_through(error)
        return None


def _category(tensor: Tensor) -> Tensor:
    """0 where finite, 1 where infinite, 2 where NaN."""
    return (~tensor.isfinite()).to(torch.uint8) + tensor.isnan()


def _run_keeping(
    kept: Origin | None, op: Op, call: RealCall, slot: int, places: Mapping[int, Mapping[Origin, Tensor]]
) -> Tensor:
    """Run the op again, with stand-ins for the bad elements of every origin but `kept`."""
    func, args, kwargs = call
    copies_all = bool(op.targets) or op.spec.hidden_writes is not None

    def cleaned(tensor: Tensor) -> Tensor:
        masks = places.get(id(tensor), {})
        copy = tensor.detach().clone() if masks or copies_all else tensor.detach()
        for origin, mask in masks.items():
            if origin is not kept:
                dropped = mask & ~masks[kept] if kept is not None and kept in masks else mask
                copy.masked_fill_(dropped, _STAND_INS.get(op.spec.name, 0.5))
        return copy

    args, kwargs = replace((tuple(args), kwargs or {}), Tensor, cleaned)
    result = func(*args, **kwargs)
    return find_tensors(args[0] if result is None else result)[slot].tensor
