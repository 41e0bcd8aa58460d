"""Finding the sample that keeps a batch from being collated."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fxdebug.blame.blame import error_text
from fxdebug.schema.wording import sizes
from fxdebug.tensors.containers import Path, spell
from fxdebug.text import clip

_OF_SIZES = re.compile(r"equal size|[Ss]izes of tensors|not resizable|sequence of length|same shape|inhomogeneous")
_MAX_DEPTH, _MAX_FIELDS = 4, 64
_NOTHING = "nothing"


class OddSample(NamedTuple):
    row: int
    oddity: str
    usual: str
    is_alone: bool  # most of the samples are alike


def odd_sample(samples: Any, error: BaseException) -> OddSample | None:
    """The sample that differs in the way that the error complains of. A collate function may allow others."""
    if not isinstance(samples, list) or len(samples) < 2:
        return None
    message = error_text(error)
    is_of_sizes = bool(_OF_SIZES.search(message))
    described = [dict(_fields(sample, (), with_shapes=is_of_sizes)) for sample in samples]
    found = []
    for path in dict.fromkeys(path for fields in described for path in fields):
        column = [fields.get(path, _NOTHING) for fields in described]
        usual, times = Counter(column).most_common(1)[0]
        row = next((row for row, text in enumerate(column) if text != usual), None)
        if row is not None and (is_of_sizes or _is_complained_of(path, {column[row], usual}, message)):
            where = f" in {clip(spell(path), 60)}" if path else ""
            odd = OddSample(row, f"has {column[row]}{where}", usual, 2 * times > len(samples))
            if _numbers_in(usual) <= _numbers_in(message) or _numbers_in(column[0]) <= _numbers_in(message):
                return odd
            found.append(odd)
    return found[0] if found else None  # some errors give no sizes


def _is_complained_of(path: Path, texts: set[str], message: str) -> bool:
    if _NOTHING in texts:
        return bool(path) and repr(path[-1]) == message
    return any(text.rpartition(" ")[2] in message for text in texts)


def _numbers_in(text: str) -> set[str]:
    return set(re.findall(r"\d+", text))


def _fields(item: Any, path: Path, *, with_shapes: bool) -> Iterator[tuple[Path, str]]:
    """Each part of a sample, with its shape or else its type."""
    if not with_shapes:
        yield path, "None" if item is None else f"a value of type {type(item).__name__}"
    elif isinstance(item, Tensor | np.ndarray):
        yield path, f"shape {sizes(item.shape)}"
    elif isinstance(item, list | tuple) and (path or isinstance(item, list)):
        yield path, f"shape {sizes([len(item)])}"
    if len(path) < _MAX_DEPTH and isinstance(item, dict | tuple | list) and len(item) <= _MAX_FIELDS:
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _fields(part, (*path, key), with_shapes=with_shapes)
