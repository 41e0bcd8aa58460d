"""Guarding a model under tensor parallelism: a call keeps the results of its collectives, and they answer its replay.

A DTensor communicates through torch's functional collectives. Each of those gets a kernel of ours just above the real
one, which costs no other op anything, and which neither a mode nor the compiler sees.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fxdebug import compat, compat_distributed
from fxdebug.calls import ranks
from fxdebug.capture.context import thread
from fxdebug.guard import room
from fxdebug.guard.calls import GuardedCall, awaiting
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.safety import faults
from fxdebug.safety.interrupts import Switch
from fxdebug.safety.weak import WeakTable

_REFUSED = "The replay stopped at a collective, which the other ranks would not have joined"
_TOO_LARGE = "it has collectives, and there is no room for copies of their results"

Question = tuple[Any, torch.Size | None, torch.dtype | None]  # a collective, and what it is given


class _Results:
    """Copies of what one call's collectives gave, in order."""

    size = 0  # in bytes, of the forward pass's
    latest_pass = -1

    def __init__(self) -> None:
        self.forward: list[tuple[Question, Tensor]] = []
        self.backward: list[tuple[Question, Tensor]] = []  # of the latest backward pass


class _Answering(compat.EagerDispatchMode):
    """Stops a replay at a collective that has no answer, since no other rank would join it."""

    supports_higher_order_operators = True

    def __init__(self, results: _Results, stop: Callable[[str], NoReturn], *, needs_values: bool) -> None:
        super().__init__()
        self._stop, self._needs_values = stop, needs_values
        self._left: dict[tuple[bool, Question], deque[Tensor]] = defaultdict(deque)
        for is_backward, answers in ((False, results.forward), (True, results.backward)):
            for question, answer in answers:
                self._left[is_backward, question].append(answer)
        self._outer_pass = compat.backward_pass_id()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(compat_distributed.is_a_dtensor, types)):
            return NotImplemented  # so that the ops into which it turns this one come here too
        if not (compat_distributed.is_a_collective(func) and ranks.has_peers()) or getattr(args[0], "is_meta", False):
            return func(*args, **(kwargs or {}))
        left = self._left[compat.backward_pass_id() != self._outer_pass, _question(func, args[0])]
        if left:
            return left.popleft().clone()
        if self._needs_values or func not in compat_distributed.collectives_of_dtensors():
            self._stop(_REFUSED)
        return torch.ones_like(func(args[0].to("meta"), *args[1:], **(kwargs or {})), device=args[0].device)


_results: WeakTable[StartingPoint, _Results] = WeakTable()
_libraries: list[Any] = []  # which hold the kernels
_known_to_fit = 0  # bytes, so that the device is not asked at every call
received = 0  # bytes that the collectives of all forward passes have given


def patch() -> None:
    """Follow the collectives from now on, if the job has imported DTensor."""
    if not _libraries and compat_distributed.has_imported_dtensor():
        for collective in compat_distributed.collectives_of_dtensors():
            _libraries.append(compat_distributed.put_above(collective, _run))


def unpatch() -> None:
    while _libraries:
        compat_distributed.take_away(_libraries.pop())


def obstacle(size: int) -> str:
    """Why forward passes can't keep results of so many bytes, and as many again in their backward, if they can't."""
    global _known_to_fit
    if size > _known_to_fit and not room.fits(2 * size, held=2 * _known_to_fit):
        return _TOO_LARGE
    _known_to_fit = max(size, _known_to_fit)
    return ""


def size_held() -> int:
    """The bytes that the calls which are still to have their backward pass keep."""
    return sum(results.size for _, results in _results.items())


def has_results(start: StartingPoint) -> bool:
    return start in _results


def answering(start: StartingPoint, stop: Callable[[str], NoReturn], *, needs_values: bool) -> Switch[None]:
    """Give a replay's collectives the results of the call's. Unless it `needs_values`, their sizes will do."""
    return compat.with_dispatch_mode(_Answering(_results.get(start) or _Results(), stop, needs_values=needs_values))


def _question(collective: Any, operand: Any) -> Question:
    return collective, getattr(operand, "shape", None), getattr(operand, "dtype", None)


def _run(collective: Any, run: Callable[[], Tensor], operand: Tensor) -> Tensor:
    global received
    result = run()
    is_backward = compat.in_backward()
    if not is_backward:
        received += result.nbytes
    call = _call_of_the_node() if is_backward else thread.guarded
    if isinstance(call, GuardedCall) and not call.check.plan.is_compiled:  # whose replay has other collectives
        compat_distributed.wait_for_result(result)
        with faults.contained("prepare a replay"), compat.unobserved():
            _keep(_results.setdefault(call.start, _Results()), _question(collective, operand), result.clone())
    return result


def _keep(results: _Results, question: Question, copy: Tensor) -> None:
    if not compat.in_backward():
        results.forward.append((question, copy))
        results.size += copy.nbytes
        return
    if results.latest_pass != compat.backward_pass_id():
        results.latest_pass, results.backward = compat.backward_pass_id(), []
    results.backward.append((question, copy))


def _call_of_the_node() -> GuardedCall | None:
    """The guarded call that made the running autograd node."""
    if (node := compat.running_autograd_node()) is None:
        return None
    number = compat.sequence_nr(node)
    return next((call for call in awaiting() if call.start.first_node <= number < call.start.end_node), None)
