"""What a run changed without a torch call: the caches that it was passed, and the tensors that it rebound."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxdebug.capture.snapshot import Contents
from fxdebug.tensors.containers import Path


@dataclass
class Change:
    """New entries in a list, a dict or an object's attributes, somewhere inside an argument."""

    path: Path
    entries: dict[Any, Any]
    removed: list[Any]


def find(contents: Contents, holders: dict[int, Path]) -> tuple[list[Change], list[tuple[Tensor, Tensor]]]:
    """The changes to arguments, and each pair of a module's tensor and the one that has taken its place."""
    changes, rebound = [], []
    for holder, copy in contents.changed():
        if not isinstance(holder, list | dict):
            continue
        now, then = _entries(holder), _entries(copy)
        entries = {key: item for key, item in now.items() if key not in then or then[key] is not item}
        if id(holder) in holders:
            changes.append(Change(holders[id(holder)], entries, [key for key in then if key not in now]))
        else:
            pairs = ((then.get(key), item) for key, item in entries.items())
            rebound += [(old, new) for old, new in pairs if isinstance(old, Tensor) and isinstance(new, Tensor)]
    return changes, rebound


def _entries(holder: Any) -> dict[Any, Any]:
    return dict(enumerate(holder)) if isinstance(holder, list) else dict(holder)
