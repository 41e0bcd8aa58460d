"""Load an exported program from an archive that may come from anyone.

`torch.export.load` unpickles, and loads the compiled libraries that it finds. So it never sees the file. It gets a
new archive, into which only the checked graph and the tensors are written.
"""

import contextlib
import io
import json
import logging
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export.pt2_archive import PT2ArchiveWriter

from fxdebug.commands.errors import BadInput, in_brief, unreadable
from fxdebug.commands.exported.graph import HoldsCode, checked_graph
from fxdebug.safety.warning_places import ignoring_warnings

_GRAPH = "models/model.json"
_EXAMPLES = "data/sample_inputs/model.pt"
# Where torch 2.7 and earlier kept each part.
_OLD_NAMES = {
    "serialized_exported_program.json": _GRAPH,
    "serialized_example_inputs.pt": _EXAMPLES,
    "serialized_state_dict.pt": "data/weights/model.pt",
    "serialized_constants.pt": "data/constants/model.pt",
}
_TENSOR_FILE = re.compile(r"(weight|tensor)_[0-9]+")


class _Archive:
    """A zip file's members, by their paths below its top folder."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self.members = {_OLD_NAMES.get(name, name.partition("/")[2]): name for name in file.namelist()}

    def read(self, member: str) -> bytes:
        return self._file.read(self.members[member])

    def unpickle(self, member: str) -> Any:
        """Load tensors, numbers, text and Python's containers, and refuse anything else. An empty member is None."""
        if not (data := self.read(member)):
            return None
        try:
            with ignoring_warnings():
                return torch.load(io.BytesIO(data), weights_only=True)
        except pickle.UnpicklingError:
            raise HoldsCode(f"{member} is a pickle of more than tensors") from None

    def repickle(self, member: str) -> bytes:
        """The same tensors, in a pickle of our own making."""
        content, data = self.unpickle(member), io.BytesIO()
        if content is not None:
            torch.save(content, data)
        return data.getvalue()


def read_program(path: Path) -> torch.export.ExportedProgram:
    """The program, without its example inputs: given those, torch turns text from the file into guards' code."""
    copy = io.BytesIO()
    with _opened(path, advice="if you trust it, load it in a function and name that, as in file.py:load") as archive:
        if _GRAPH not in archive.members and any(name.startswith("data/aotinductor/") for name in archive.members):
            raise BadInput(f"{path}: holds AOTInductor's compiled code, and no graph to draw")
        with PT2ArchiveWriter(copy) as writer:
            writer.write_string(_GRAPH, checked_graph(archive.read(_GRAPH)))
            writer.write_bytes(_EXAMPLES, b"")
            for kind in ("weights", "constants"):
                for member, data in _tensor_files(archive, kind):
                    writer.write_bytes(member, data)
        copy.seek(0)
        return torch.export.load(copy)


def read_examples(path: Path) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword inputs that were saved with the program, if any."""
    with _opened(path, advice="give the inputs with --input 'f32[2,3]'") as archive:
        args, kwargs = archive.unpickle(_EXAMPLES) or ((), {})
        return tuple(args), dict(kwargs)


def _tensor_files(archive: _Archive, kind: str) -> Iterator[tuple[str, bytes]]:
    """The members that hold the weights, or the constants: one pickle of them all, or an index and a file for each."""
    folder = f"data/{kind}"
    if (everything := f"{folder}/model.pt") in archive.members:
        yield everything, archive.repickle(everything)
        return
    index = f"{folder}/model_{kind}_config.json"
    entries = json.loads(archive.read(index))["config"]
    yield index, json.dumps({"config": entries}).encode()
    for name, entry in entries.items():
        if not _TENSOR_FILE.fullmatch(entry["path_name"]):
            raise HoldsCode(f"{name!r:.80} is a pickled object, not a tensor")
    pickled = {entry["path_name"] for entry in entries.values() if entry["use_pickle"]}
    for file in {entry["path_name"] for entry in entries.values()}:
        member = f"{folder}/{file}"
        yield member, archive.repickle(member) if file in pickled else archive.read(member)


@contextlib.contextmanager
def _opened(path: Path, advice: str) -> Iterator[_Archive]:
    """Open the archive, and turn whatever goes wrong in the block into bad input. `advice` is for one with code."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                state = "is truncated or not an exported program" if file.seek(0, os.SEEK_END) else "is empty"
                raise BadInput(f"{path}: {state}")
    except OSError as error:
        raise unreadable(path, error) from None
    logging.disable(logging.WARNING)  # torch logs a traceback for each format that it tries in vain
    try:
        with zipfile.ZipFile(path) as members:
            yield _Archive(members)
    except BadInput:
        raise
    except HoldsCode as cause:
        raise BadInput(f"{path}: {cause}, and code from a file is never run; {advice}") from None
    except Exception as error:
        raise BadInput(f"{path}: is not an exported program that this torch can load ({in_brief(error)})") from None
    finally:
        logging.disable(logging.NOTSET)
