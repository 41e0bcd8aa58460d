"""Write and read named tensors without pickle, in the safetensors layout.

A file is the length of its header (eight bytes, little-endian), the header as JSON, and then each
tensor's elements in row-major order. The header's `__metadata__` gives this format's version.

Safetensors has no complex32 or complex128. Version 1 wrote them under codes of its own, which no other
reader takes. Version 2 writes pairs of reals along a last axis, and lists those tensors in `__metadata__`.
"""

import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from fxdebug.safety.interrupts import let_through

SUFFIX = ".safetensors"
VERSION = 2
MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors itself

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C32": torch.complex32,
    "C64": torch.complex64,
    "C128": torch.complex128,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_HALVES = {torch.complex32: torch.float16, torch.complex128: torch.float64}
_PAIRS = "fxdebug-complex"  # the metadata key of the list, which is JSON within a string


def write(file: BinaryIO, tensors: Mapping[str, torch.Tensor]) -> None:
    """Save detached, strided tensors."""
    paired = [name for name, tensor in tensors.items() if tensor.dtype in _HALVES]
    header: dict[str, Any] = {"__metadata__": {"fxdebug-tensors": str(VERSION), _PAIRS: json.dumps(paired)}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        dtype, shape = tensor.dtype, [*tensor.shape]
        if dtype in _HALVES:
            dtype, shape = _HALVES[dtype], [*shape, 2]
        header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for tensor in tensors.values():
        packed = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        packed.view(tensor.shape).copy_(tensor)
        if tensor.numel():
            file.write(packed.view(torch.uint8).numpy().data)


def recognises(start: bytes) -> bool:
    """Whether a file that opens with these bytes is meant to be of this format."""
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES


def read(path: Path) -> dict[str, torch.Tensor]:
    """Open a file that `recognises` accepts. A ValueError's message follows on from the file's name."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise ValueError("is truncated: it ends inside its header")
    try:
        header = json.loads(data[8:start])
    except (ValueError, RecursionError):
        raise ValueError("is damaged: its header isn't JSON") from None
    metadata = header.pop("__metadata__", None)
    metadata = metadata if isinstance(metadata, dict) else {}
    _check_version(metadata.get("fxdebug-tensors", "1"))
    tensors = {name: _tensor(name, entry, data, start) for name, entry in header.items()}
    return tensors | _joined_pairs(tensors, metadata.get(_PAIRS, "[]"))


def _joined_pairs(tensors: Mapping[str, torch.Tensor], listed: Any) -> dict[str, torch.Tensor]:
    try:
        return {name: torch.view_as_complex(tensors[name]) for name in json.loads(listed)}
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        let_through(error)
        raise ValueError("is damaged: its list of complex tensors doesn't match the tensors") from None


def _check_version(version: object) -> None:
    if version not in [str(known) for known in range(1, VERSION + 1)]:
        raise ValueError(f"has format version {version}, newer than this fxdebug reads ({VERSION}); upgrade it")


def _tensor(name: str, entry: object, data: mmap.mmap, start: int) -> torch.Tensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)
        ):
            pass
        case _:
            raise ValueError(f"is damaged: tensor {name[:80]!r} lacks a valid dtype, shape or place")
    if code not in DTYPES:
        raise ValueError(f"holds tensor {name[:80]!r} in the unknown dtype {code[:20]!r}")
    dtype, count = DTYPES[code], math.prod(shape)
    if end - begin != count * dtype.itemsize or math.prod(filter(None, shape)) >= 2**63:
        raise ValueError(f"is damaged: the shape of tensor {name[:80]!r} doesn't match its bytes")
    if start + end > len(data):
        raise ValueError(f"is truncated: it ends before tensor {name[:80]!r} does")
    if not count:
        return torch.empty(shape, dtype=dtype)
    raw = torch.frombuffer(data, dtype=torch.uint8, count=end - begin, offset=start + begin)
    aligned = raw.clone() if (start + begin) % dtype.itemsize else raw
    return aligned.view(dtype).reshape(shape)
