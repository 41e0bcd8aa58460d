"""Open a file of tensors, whichever of the two formats its first bytes show, and look into them."""

import sys
import tokenize
from pathlib import Path

import numpy as np
import torch

from fxdebug.commands.errors import BadInput, in_brief, unreadable
from fxdebug.console import say
from fxdebug.probes.inspector import TensorInspector
from fxdebug.safety.warning_places import ignoring_warnings
from fxdebug.tensors import tensorfile
from fxdebug.tensors.arrays import flag_of, short_form
from fxdebug.text import visible

_NPY = b"\x93NUMPY"


def read_tensors(path: Path, wanted: str | None = None) -> dict[str, torch.Tensor]:
    """The file's tensors by name, or just the one that is wanted. Nothing is ever unpickled."""
    left_out: dict[str, str] = {}
    tensors = _read(path, left_out)
    if wanted in tensors:
        return {wanted: tensors[wanted]}
    if wanted in left_out:
        raise BadInput(f"{path}: {_cannot_be_read({wanted: left_out[wanted]})}")
    if not tensors:
        raise BadInput(f"{path}: {_cannot_be_read(left_out) if left_out else 'holds no tensors'}")
    if wanted is not None:
        held = ", ".join(list(tensors)[:20]) + (", ..." if len(tensors) > 20 else "")
        raise BadInput(f"{path}: holds no tensor {wanted!r}, only {held}")
    if left_out:
        print(visible(f"fxdebug: {path}: {_cannot_be_read(left_out)}; the others follow"), file=sys.stderr)
    return tensors


def _cannot_be_read(dtypes: dict[str, str]) -> str:
    first, *others = dtypes
    subject = f"{first[:80]!r} and {len(others):,} more are" if others else f"{first[:80]!r} is"
    return f"{subject} in {' or '.join(sorted(set(dtypes.values())))}, whose values torch can't read"


def _read(path: Path, left_out: dict[str, str]) -> dict[str, torch.Tensor]:
    try:
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(_NPY):
            return {path.stem: _read_npy(path)}
        if not tensorfile.recognises(start):
            raise ValueError(_what_it_is_instead(start))
        return tensorfile.read(path, left_out)
    except OSError as error:
        raise unreadable(path, error) from None
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def browse(tensors: dict[str, torch.Tensor]) -> None:
    if len(tensors) > 1:
        for name, tensor in tensors.items():
            say(f"{visible(name)}  {short_form(tensor)} {flag_of(tensor) or 'finite'}")
        say("")
    for name, tensor in tensors.items():
        TensorInspector(tensor).interactive_print(name)


def print_matches(tensors: dict[str, torch.Tensor], checker: str) -> None:
    for name, tensor in tensors.items():
        found = TensorInspector(tensor).check_value(checker)
        count = f"{visible(name)} {short_form(tensor)}: {len(found)} of {tensor.numel()} {checker}"
        say("\n".join([count, *(f"  {coordinates}" for coordinates in found)]))


def _what_it_is_instead(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return "is an archive or a pickle, such as torch.save writes; only .npy and .safetensors are opened"
    if start.lstrip().startswith(b"{"):
        return "looks like JSON; a report holds no values, so open the .safetensors that save_tensors=True adds"
    return "is neither a .npy nor a .safetensors file"


def _read_npy(path: Path) -> torch.Tensor:
    try:
        # Mapped, so that a damaged header can't ask for more memory than the file has bytes.
        with ignoring_warnings():
            array = np.load(path, mmap_mode="c", allow_pickle=False)
    except (ValueError, TypeError, EOFError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        if "Python objects" in str(error):
            raise ValueError("holds pickled Python objects, which are never loaded") from None
        raise ValueError(f"is truncated or damaged ({in_brief(error)})") from None
    if array.offset + array.nbytes != path.stat().st_size:
        raise ValueError("is damaged or holds several arrays: it is longer than its header says")
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except TypeError:
        raise ValueError(f"holds values of type {array.dtype}, which no tensor has") from None
