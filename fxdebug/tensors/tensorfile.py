"""Write and read named tensors without pickle, as safetensors. The file's metadata gives this format's version.

Safetensors has no complex32 or complex128. Version 1 wrote them under codes of its own, which no other
reader takes. Version 2 writes pairs of reals along a last axis, and lists those tensors in the metadata.
"""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import safetensors.torch
import torch

from fxdebug.safety.interrupts import let_through
from fxdebug.text import clip

SUFFIX = ".safetensors"
VERSION = 2
MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors itself

DTYPES = (
    torch.bool,
    torch.uint8, torch.uint16, torch.uint32, torch.uint64,
    torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
    torch.complex32, torch.complex64, torch.complex128,
)  # fmt: skip
_CODES = (
    "BOOL", "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64",
    "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0", "F16", "BF16", "F32", "F64", "C64",
)  # fmt: skip
_SAVED_AS_PAIRS = (torch.complex32, torch.complex128)
_VERSION_1_CODES = {"C32": "F16", "C128": "F64"}  # each with the code of its real and imaginary parts
# Keys of the metadata. The last two hold a list of names, as JSON within a string.
_VERSION, _PAIRS, _ORDER = "fxdebug-tensors", "fxdebug-complex", "fxdebug-order"


def write(file: BinaryIO, tensors: Mapping[str, torch.Tensor]) -> None:
    """Save detached, strided tensors."""
    # The library takes only contiguous tensors that share no memory, and ignores a lazy `conj` or `neg`.
    copies = {name: torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t) for name, t in tensors.items()}
    pairs = {name: torch.view_as_real(t) for name, t in copies.items() if t.dtype in _SAVED_AS_PAIRS}
    metadata = {_VERSION: str(VERSION), _PAIRS: json.dumps(list(pairs)), _ORDER: json.dumps(list(tensors))}
    file.write(safetensors.torch.save(copies | pairs, metadata))


def recognises(start: bytes) -> bool:
    """Whether a file that opens with these bytes is meant to be of this format."""
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES


def read(path: Path, left_out: dict[str, str] | None = None) -> dict[str, torch.Tensor]:
    """Open a file that `recognises` accepts. A ValueError's message follows on from the file's name.

    Torch can't compute with floats of four or six bits. Those are left out, and `left_out` gets each one's dtype.
    """
    tensors = {}
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_version(metadata.get(_VERSION, "1"))
            for name in file.offset_keys():
                if (code := file.get_slice(name).get_dtype()) in _CODES:
                    tensors[name] = file.get_tensor(name)
                elif left_out is not None:
                    left_out[name] = code
    except (safetensors.SafetensorError, TypeError, RuntimeError) as error:  # the last two: a shape that torch refuses
        let_through(error)
        if re.search(r"header: unknown variant `(C32|C128)`, expected", str(error)):
            return _read_complex_of_version_1(path)
        raise ValueError(_refusal(str(error))) from None
    for name, tensor in tensors.items():
        if tensor.data_ptr() % tensor.itemsize:  # earlier releases didn't align the tensors, and kernels expect it
            tensors[name] = tensor.clone()
    return _as_they_were_given(tensors, metadata)


def _check_version(version: str) -> None:
    if version not in [str(known) for known in range(1, VERSION + 1)]:
        raise ValueError(f"has format version {version}, newer than this fxdebug reads ({VERSION}); upgrade it")


def _refusal(complaint: str) -> str:
    """The library's error, in words that name the cause."""
    if "invalid header length" in complaint:
        return "is truncated: it ends inside its header"
    if "not fully covered" in complaint:
        return "is truncated or damaged: it is not as long as its header says"
    if dtype := re.search(r"(?:unknown variant `|Dtype not understood: )(\w+)", complaint):
        return f"holds a tensor in the unknown dtype {dtype[1][:20]!r}"
    reason = complaint.removeprefix("Error while deserializing header: ").partition("\n")[0]
    return f"can't be opened as safetensors: {clip(reason, 160)}"


def _as_they_were_given(tensors: dict[str, torch.Tensor], metadata: Mapping[str, str]) -> dict[str, torch.Tensor]:
    """Join the pairs of reals, and undo the library's sorting by dtype and name."""
    try:
        for name in json.loads(metadata.get(_PAIRS, "[]")):
            tensors[name] = torch.view_as_complex(tensors[name].clone())  # the file aligns only the reals
        ordered = {name: tensors[name] for name in json.loads(metadata.get(_ORDER, "[]"))}
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        let_through(error)
        raise ValueError("is damaged: its list of complex tensors or its order doesn't match the tensors") from None
    return ordered | tensors


def _read_complex_of_version_1(path: Path) -> dict[str, torch.Tensor]:
    """Read a copy of the file whose header describes the same bytes as version 2 would."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(data[8:start])
        header.pop("__metadata__", None)
        pairs = [name for name, entry in header.items() if entry["dtype"] in _VERSION_1_CODES]
        for name in pairs:
            header[name]["dtype"] = _VERSION_1_CODES[header[name]["dtype"]]
            header[name]["shape"] += [2]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("is damaged: its header doesn't give each tensor a dtype and a shape") from None
    header["__metadata__"] = {_PAIRS: json.dumps(pairs)}
    text = json.dumps(header).encode()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, path.name)
        copy.write_bytes(len(text).to_bytes(8, "little") + text + data[start:])
        return {name: tensor.clone() for name, tensor in read(copy).items()}
