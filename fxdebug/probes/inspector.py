"""`TensorInspector`: print, search, browse and dump one tensor's values."""

import itertools
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from fxdebug.capture.context import is_replay, unrecorded
from fxdebug.console import floor, say
from fxdebug.files import create_first, file_stem
from fxdebug.probes.checkers import Checker, matches
from fxdebug.probes.listing import describe, list_values
from fxdebug.probes.prompt import Commands, converse
from fxdebug.safety.interrupts import holding
from fxdebug.schema.wording import count
from fxdebug.tensors.arrays import to_array
from fxdebug.tensors.reading import local
from fxdebug.text import visible

# An inspector usually lives for one line, so what outlasts a visit belongs to the process.
_visits: Counter[tuple[str, str]] = Counter()
_skipped: set[str] = set()
_counting = threading.RLock()


class TensorInspector:
    """Looks at a tensor of any dtype, device and layout, as it is when a method is called."""

    def __init__(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"TensorInspector takes a tensor, not {type(tensor).__name__}")
        with unrecorded():
            self._tensor = local(tensor)

    def to_string(self) -> str:
        """Every value, then a line with the dtype and shape."""
        with unrecorded():
            return f"{list_values(self._tensor)}\n{describe(self._tensor)}"

    def print_string(self) -> None:
        """Print `to_string()`."""
        if not is_replay():
            with holding(floor()):
                say(self.to_string())

    def check_value(self, checker: Checker, interactive: bool = False, tag: str = "") -> list[tuple[int, ...]]:
        """The coordinates of the matching elements, in row-major order.

        `checker` is a function from a tensor to a mask, or one of "negative", "positive", "zero", "nan",
        "inf", "positive_inf", "negative_inf", "finite", "normal" and "abnormal". With `interactive`,
        show their count and stop at a prompt.
        """
        with unrecorded():
            found = matches(self._tensor, checker)
        if interactive:
            listing = ("print the coordinates", lambda: "\n".join(map(str, found)) or "none")
            self._stop("check", str(tag), [count(len(found), "matching value")], {"p": listing})
        return found

    def interactive_print(self, tag: str = "") -> None:
        """Stop at a prompt that takes indices, `e` (everything), `d` (dump), `b` (go on) and `s` (skip)."""
        self._stop("print", str(tag), [], {})

    def dump_to_file(self, tag: str) -> Path:
        """Write `{tag}_{visit}.npy` in the current folder, passing over taken numbers; return its path."""
        tag, folder = str(tag), Path.cwd()
        stem = file_stem(tag, "tensor")
        if is_replay():  # the failed call has already written it
            return folder / f"{stem}_{_visits['dump', tag]}.npy"
        with unrecorded():
            array = to_array(self._tensor)
        names = (folder / f"{stem}_{_visit('dump', tag)}.npy" for _ in itertools.count())
        with create_first(names) as (path, file):
            np.save(file, array, allow_pickle=False)
        return path

    def _stop(self, kind: str, tag: str, findings: list[str], commands: Commands) -> None:
        if is_replay():
            return
        with holding(floor()), unrecorded():
            visit = _visit(kind, tag)
            if kind in _skipped:
                return
            say("\n".join([f"{visible(tag) or 'tensor'}, visit {visit}: {describe(self._tensor)}", *findings]))
            shared: Commands = {
                "e": ("everything", self.to_string),
                "d": ("dump", lambda: f"saved {visible(self.dump_to_file(tag or 'tensor').name)}"),
            }
            if converse(self._tensor, {**commands, **shared}):
                _skipped.add(kind)


def _visit(kind: str, tag: str) -> int:
    with holding(_counting):
        _visits[kind, tag] += 1
        return _visits[kind, tag]
