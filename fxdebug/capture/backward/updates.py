"""When each optimiser last took a step, counted in autograd nodes, to prove that one came before a backward."""

import threading
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.safety.weak import WeakTable

_latest: WeakTable[Optimizer, tuple[int, int]] = WeakTable()  # the thread, and the number of its next node


def note_step(optimiser: Optimizer) -> None:
    """Remember that an optimiser has taken a step."""
    _latest[optimiser] = threading.get_ident(), compat.next_sequence_nr()


def stepped_since(node: Any, weight: Tensor) -> Optimizer | None:
    """An optimiser of this weight that has taken a step since the autograd node was made."""
    for optimiser, (thread, number) in _latest.items():
        is_later = thread == threading.get_ident() and number > compat.sequence_nr(node)
        if is_later and any(held is weight for group in optimiser.param_groups for held in group["params"]):
            return optimiser
    return None
