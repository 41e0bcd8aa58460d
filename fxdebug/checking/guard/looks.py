"""How a guarded call's doubtful results look from outside. Only a replay can tell whether they are meant."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from fxdebug.schema.data import Flag
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import screen


class Look(NamedTuple):
    slot: int  # which result
    flag: Flag | None
    is_whole: bool  # none of its elements is finite


def looks_of(tensors: Sequence[Tensor], found: dict[int, screen.Bounds]) -> list[Look]:
    """`found` has the bounds of those that aren't finite. Some -inf among finite values is never in doubt."""
    doubtful = {slot: bounds.flag for slot, bounds in found.items() if bounds.flag != "-inf" or math.isinf(bounds.high)}
    return [Look(slot, flag, screen.is_bad_throughout(tensors[slot])) for slot, flag in doubtful.items()]


def complaint(looks: Iterable[Look], subject: str) -> str:
    """What to say if no replay shows them to be meant. Some +inf has the benefit of the doubt."""
    harmful = (look for look in looks if look.flag == "nan" or look.is_whole)
    return next((f"{subject} holds {flag_name(look.flag)}" for look in harmful), "")
