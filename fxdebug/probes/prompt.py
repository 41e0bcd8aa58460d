"""The inspector's prompt: read commands and indices until the user goes on."""

import re
from collections.abc import Callable, Mapping

import torch

from fxdebug.console import ask, say
from fxdebug.probes.listing import describe, list_values
from fxdebug.safety.interrupts import let_through
from fxdebug.tensors.arrays import SPARSE_LAYOUTS
from fxdebug.tensors.reading import densify
from fxdebug.text import visible

Commands = Mapping[str, tuple[str, Callable[[], str]]]  # a letter, what it means, and its answer

_NUMBER = r"\s*([+-]?[0-9]{1,30})?\s*"
_INDEX = re.compile(rf"{_NUMBER}(:{_NUMBER})?")


def converse(tensor: torch.Tensor, commands: Commands) -> bool:
    """Answer until the user goes on. True if they chose to skip the later stops."""
    choices = ", ".join(f"{letter} {meaning}" for letter, (meaning, _) in commands.items())
    menu = f"indices such as 0,1:3 or: {choices}, b go on, s skip later stops"
    say(menu)
    while (line := ask("inspect> ")) is not None:
        word = line.lower()
        if word in ("b", "s"):
            return word == "s"
        try:
            if word in commands:
                say(commands[word][1]())
            else:
                say(menu if word in ("", "?", "h", "help") else _look_up(tensor, line))
        except (IndexError, ValueError, OSError, RuntimeError, MemoryError) as error:
            let_through(error)
            # Nothing typed here may cost the user their run, not even `e` on a vast sparse tensor.
            say(visible(str(error)))
    return False


def _look_up(tensor: torch.Tensor, line: str) -> str:
    words = line.strip("()[]").rstrip(", ").split(",")
    if len(words) > tensor.ndim:
        raise IndexError(f"bad index: too many indices ({len(words)}) for {tensor.ndim} dimensions")
    part, axis = tensor, 0
    for dimension, word in enumerate(words):
        index = _parse_index(word)
        if isinstance(index, slice):
            part = _slice(part, axis, index)
            axis += 1
            continue
        size = part.size(axis)
        if not -size <= index < size:
            raise IndexError(f"bad index: {index} is out of range for dimension {dimension}, of size {size}")
        part = part.unbind()[index] if part.is_nested else _indexable(part).select(axis, index)
    return f"{list_values(part)}\n{describe(part)}" if part.ndim else list_values(part)


def _parse_index(word: str) -> int | slice:
    match = _INDEX.fullmatch(word)
    if not match or not word.strip():
        raise ValueError(f"bad index: {word.strip()!r} is no integer, start:stop range or command")
    start, stop = (None if number is None else int(number) for number in match.group(1, 3))
    return slice(start, stop) if match[2] or start is None else start


def _slice(tensor: torch.Tensor, axis: int, index: slice) -> torch.Tensor:
    tensor = _indexable(tensor)
    start, stop, _ = index.indices(tensor.size(axis))
    return tensor.narrow_copy(axis, start, max(stop - start, 0))


def _indexable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_sparse_coo() if tensor.layout in SPARSE_LAYOUTS else densify(tensor)
