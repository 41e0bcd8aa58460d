"""When each optimiser last took a step, counted in autograd nodes, to prove that one came before a backward."""

import threading
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.capture.tape import RawStack
from fxdebug.safety.weak import WeakTable

# The thread, the number of its next node, and the user's line.
_latest: WeakTable[Optimizer, tuple[int, int, RawStack]] = WeakTable()


def note_step(optimiser: Optimizer, line: RawStack) -> None:
    """Remember that an optimiser has taken a step, at this line."""
    _latest[optimiser] = threading.get_ident(), compat.next_sequence_nr(), line


def stepped_since(node: Any, weight: Tensor) -> tuple[Optimizer, RawStack] | None:
    """An optimiser of this weight that has taken a step since the autograd node was made, and that step's line."""
    for optimiser, (thread, number, line) in _latest.items():
        is_later = thread == threading.get_ident() and number > compat.sequence_nr(node)
        if is_later and any(held is weight for group in optimiser.param_groups for held in group["params"]):
            return optimiser, line
    return None
