"""Telling the objects that a run made from those that were there before it."""

import gc
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from fxdebug.safety.gc_pause import collector_paused
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.tensors.containers import ATOMS

_CODE = (type, types.ModuleType, types.CodeType)


class NewObjects:
    """Knows which objects are new. While the garbage collector is paused, its youngest generation holds them all."""

    def __init__(self) -> None:
        self._old: dict[int, Any] = {}  # held, so that no new object takes their ids
        self._aged: set[int] = set()  # the new ones that a collection has moved on

    def count_as_old(self, items: Iterable[Any]) -> None:
        self._old.update((id(item), item) for item in items)

    def so_far(self) -> set[int]:
        """The ids of the new objects. The collector doesn't list all, such as an empty dict or a Generator."""
        return self._aged.union(map(id, gc.get_objects(0))).difference(self._old)

    def before_collection(self, phase: str, details: Any) -> None:
        if phase == "start":
            self._aged = self.so_far()


@switch
def tracking(new_objects: NewObjects) -> Steps[None]:
    def stop() -> None:
        if new_objects.before_collection in gc.callbacks:
            gc.callbacks.remove(new_objects.before_collection)

    with collector_paused(), ensuring(stop):
        new_objects.count_as_old(gc.get_objects(0))
        gc.callbacks.append(new_objects.before_collection)  # the model may collect by hand
        yield


def reachable(item: Any, enters: Callable[[Any], bool]) -> Iterator[Any]:
    """The item and what it holds in any way, slots and closures included, as far as `enters` allows."""
    found, seen = [item], {id(item)}
    for holder in found:
        yield holder
        if isinstance(holder, (Tensor, *_CODE)) or not enters(holder):
            continue
        for part in _parts(holder):
            if type(part) not in ATOMS and id(part) not in seen:
                seen.add(id(part))
                found.append(part)


def _parts(holder: Any) -> list[Any]:
    """What the object holds. A function's globals are no part of it."""
    if isinstance(holder, types.FunctionType):
        return [*(holder.__closure__ or ()), holder.__defaults__, holder.__kwdefaults__]
    return gc.get_referents(holder)
