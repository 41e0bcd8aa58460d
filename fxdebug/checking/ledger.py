"""What is remembered about a checked object between its calls. None of it is copied or pickled."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from fxdebug import compat
from fxdebug.capture.tape import RawStack, Tape
from fxdebug.checking import options as settings
from fxdebug.checking.options import Options

if TYPE_CHECKING:
    from fxdebug.checking.guard.forward import GuardedCall

_MAX_AWAITING = 64
_MAX_SPENT = 8


class Ledger:
    finite_step: int | None = None  # the call behind the latest backward, if its gradients were all finite
    only_parameters_are_leaves = False  # as a walk of a guarded call's graph has shown
    writes_infinities = False  # a replay has shown that the +inf in a guarded call's output was no fault
    gradients_are_bad = False  # the latest backward left a non-finite gradient, which `.grad` may still hold
    # With several ranks: a failure of this rank whose gradients are not yet reduced, and what to raise then.
    is_unsynced_failure = False
    postponed: BaseException | None = None

    def __init__(self, options: Options, name: str, reports: Iterator[int] | None = None) -> None:
        self.options = options
        self.name = options.name or name
        self.reports = reports or itertools.count(1)
        self.calls: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))  # by the part's path
        self.awaiting_backward: deque[GuardedCall] = deque(maxlen=_MAX_AWAITING)
        self._spent: deque[list[weakref.ref[Tape]]] = deque()

    def note_spent(self, tapes: list[Tape]) -> None:
        """A running total of losses keeps every step's graph, and so its tapes. Empty all but the last few."""
        self._spent.append(list(map(weakref.ref, tapes)))
        for ref in self._spent.popleft() if len(self._spent) > _MAX_SPENT else ():
            if (tape := ref()) is not None and not tape.is_recording:
                tape.retire()

    def note_backward(self, check: "Check", *, is_finite: bool) -> None:
        self.gradients_are_bad = not is_finite
        self.finite_step = check.step if is_finite and not check.failed else None


@dataclass(eq=False)
class Check:
    """One call under a ledger."""

    ledger: Ledger
    step: int | None
    is_compiled: bool = False
    failed: bool = False  # it has its report, so what follows from the same fault gets none
    syncs_gradients: bool = True  # False within DistributedDataParallel.no_sync


@dataclass
class Invocation:
    """A call of a module or function, with what it takes to make it again."""

    call: Callable[..., Any]  # the function; for a module, torch's own way of calling one
    module: nn.Module | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: RawStack
    owner: nn.Module | None = None  # for a function: the module whose method it is
    prefix: str = ""  # for a part of a checked model: its path

    def run(self) -> Any:
        if self.module is None:
            return self.call(*self.args, **self.kwargs)
        return self.call(self.module, *self.args, **self.kwargs)

    @property
    def root(self) -> nn.Module | None:
        return self.owner if self.module is None else self.module


_by_identity: dict[int, Ledger] = {}


def ledger_for(holder: object, make: Callable[[], Ledger]) -> Ledger:
    """The ledger that lives as long as `holder` does."""
    ledger = _by_identity.get(id(holder))
    if ledger is None:
        ledger = _by_identity.setdefault(id(holder), make())
        weakref.finalize(holder, _by_identity.pop, id(holder), None)
    return ledger


def ledger_of_stored(stored: dict[str, Any]) -> Ledger:
    return _by_identity.get(id(stored)) or ledger_for(stored, lambda: Ledger(settings.restore(stored), stored["model"]))


def name_of(target: Any) -> str:
    if isinstance(target, nn.Module):
        return type(compat.compiled_original(target) or target).__name__
    name = getattr(target, "__name__", None) or getattr(getattr(target, "func", None), "__name__", None)
    return str(name or type(target).__name__).strip("<>")
