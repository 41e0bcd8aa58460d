import io
import json
import sys

import numpy as np
import pytest
import torch

from fxdebug.probes import inspector
from fxdebug.tensors import tensorfile

VALUES = np.array([[1.5, np.nan], [3.0, 4.0]])


def tensor_bytes():
    file = io.BytesIO()
    tensorfile.write(file, {"input": torch.from_numpy(VALUES), "ids\x1b": torch.tensor([7])})
    return file.getvalue()


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def with_header(header, size=8):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(inspector, "_skipped", set())
    (tmp_path / "op.safetensors").write_bytes(tensor_bytes())


def test_check_prints_the_coordinates_in_each_tensor(command):
    out = command("inspect", "op.safetensors", "--check", "nan").out
    assert out == "input f64[2,2]: 1 of 4 nan\n  (0, 1)\nids\\x1b i64[1]: 0 of 1 nan\n"


@pytest.mark.parametrize(
    ("array", "found"),
    [
        (VALUES, ["(0, 1)"]),
        (np.asfortranarray(VALUES), ["(0, 1)"]),
        (VALUES.astype(">f4"), ["(0, 1)"]),
        (np.float16("nan"), ["()"]),
        (np.empty((0, 2)), []),
    ],
)
def test_any_numeric_npy_file_opens(array, found, command):
    np.save("dump.npy", array)
    outcome = command("inspect", "dump.npy", "--check", "nan")
    assert outcome.status == 0 and [line.strip() for line in outcome.out.splitlines()[1:]] == found


def test_the_prompt_visits_each_tensor_in_turn(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("1,0\nb\n0\n"))
    outcome = command("inspect", "op.safetensors")
    assert outcome.status == 0 and outcome.out.startswith("input  f64[2,2] nan\n")
    assert "inspect> 3.0\n" in outcome.out and "inspect> 7\n" in outcome.out


def test_one_tensor_can_be_chosen(command):
    assert "ids" not in command("inspect", "op.safetensors", "--tensor", "input").out
    assert command("inspect", "op.safetensors", "--tensor", "x").refused("no tensor 'x', only input, ids")


def test_an_unknown_checker_or_file_is_named(command):
    assert command("inspect", "op.safetensors", "--check", "big").refused("unknown checker 'big'")
    assert command("inspect", "none.npy").refused("none.npy: no such file")
    assert command("inspect", ".").refused("can't be read")


BAD_FILES = {
    "is empty": b"",
    "is neither": b"1.0, 2.0, 3.0, 4.0",
    "a report holds no values": b'{"format": "fxdebug-report"}',
    "an archive or a pickle": b"PK\x03\x04" + bytes(20),
    "pickled Python objects": npy_bytes(np.array([None])),
    "which no tensor has": npy_bytes(np.array(["text"])),
    "is truncated or damaged": npy_bytes(VALUES)[:-1],
    "longer than its header says": npy_bytes(VALUES) * 2,
    "ends inside its header": tensor_bytes()[:20],
    "not as long as its header says": tensor_bytes()[:-1],
    "has format version 3": with_header({"__metadata__": {"fxdebug-tensors": "3"}}, 0),
    "holds no tensors": with_header({}, 0),
    "invalid value: integer `-2`": with_header({"x": {"dtype": "F32", "shape": [-2], "data_offsets": [8, 0]}}),
    "unknown dtype": with_header({"x": {"dtype": "F3", "shape": [2], "data_offsets": [0, 8]}}),
    "invalid shape": with_header({"x": {"dtype": "F32", "shape": [10**15], "data_offsets": [0, 8]}}),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line(cause, command, tmp_path):
    (tmp_path / "bad").write_bytes(BAD_FILES[cause])
    assert command("inspect", "bad").refused(cause)


@pytest.mark.parametrize(("dtype", "size"), [("F4", 2), ("F6_E2M3", 3), ("F6_E3M2", 3)])
def test_a_tensor_that_torch_cannot_read_hides_no_other(dtype, size, command, tmp_path):
    scales = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    packed = {"dtype": dtype, "shape": [4], "data_offsets": [8, 8 + size]}
    (tmp_path / "mixed").write_bytes(with_header({"scales": scales, "packed": packed}, 8 + size))
    outcome = command("inspect", "mixed", "--check", "nan")
    assert (outcome.status, outcome.out) == (0, "scales f32[2]: 0 of 2 nan\n")
    assert f"'packed' is in {dtype}, whose values torch can't read" in outcome.err
    assert command("inspect", "mixed", "--tensor", "scales", "--check", "nan").err == ""
    assert command("inspect", "mixed", "--tensor", "packed").refused(f"'packed' is in {dtype}")
    (tmp_path / "alone").write_bytes(with_header({"packed": packed | {"data_offsets": [0, size]}}, size))
    assert command("inspect", "alone").refused(f"'packed' is in {dtype}")
