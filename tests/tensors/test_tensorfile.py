import json

import pytest
import safetensors.torch
import torch

from fxdebug.tensors import tensorfile
from tests.support import STORED

SAMPLE = STORED / "tensors-v1.safetensors"


def round_trip(path, tensors):
    with path.open("wb") as file:
        tensorfile.write(file, tensors)
    return tensorfile.read(path)


def test_a_file_of_version_1_opens():
    tensors = tensorfile.read(SAMPLE)
    assert {name: (t.dtype, str(t.tolist())) for name, t in tensors.items()} == {
        "mask": (torch.bool, "[True, False, True]"),
        "input": (torch.float32, "[[1.5, nan], [-inf, 0.0]]"),
        "weight": (torch.bfloat16, "[0.5, -2.0]"),
        "target": (torch.int64, "255"),
    }


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", tensorfile.DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(dtype, tmp_path):
    bits = torch.randint(2 if dtype == torch.bool else 256, (3, 16), dtype=torch.uint8)
    tensors = {"odd": torch.ones(1).bool(), "x": bits.view(dtype), "none": torch.empty(0, 2, dtype=dtype)}
    loaded = round_trip(tmp_path / "t", tensors)
    assert loaded["x"].dtype == dtype and torch.equal(loaded["x"].view(torch.uint8), bits)
    assert loaded["none"].shape == (0, 2)


def test_the_safetensors_library_reads_ours_and_we_read_its(tmp_path):
    tensors = {"x": torch.arange(6.0).reshape(2, 3).T, "ids": torch.arange(3)}
    round_trip(tmp_path / "ours", tensors)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "ours"), tensors)
    safetensors.torch.save_file({"ids": tensors["ids"]}, tmp_path / "theirs")
    assert tensorfile.read(tmp_path / "theirs")["ids"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("sample", ["tensors-v1-complex", "tensors-v2"])
def test_the_complex_tensors_of_each_version_open_as_such(sample):
    tensors = tensorfile.read(STORED / f"{sample}.safetensors")
    assert {name: (t.dtype, t.cdouble().tolist()) for name, t in tensors.items()} == {
        "half": (torch.complex32, [1 + 2j, -0.5j]),
        "double": (torch.complex128, 3 - 4j),
        "real": (torch.float64, [1, 2]),
    }


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", tensorfile.DTYPES, ids=str)
def test_the_safetensors_library_opens_every_dtype(dtype, tmp_path):
    bits = torch.randint(2, (3, 16), dtype=torch.uint8)
    round_trip(tmp_path / "t", {"x": bits.view(dtype)})
    assert torch.equal(safetensors.torch.load_file(tmp_path / "t")["x"].view(torch.uint8).view(3, 16), bits)


@pytest.mark.parametrize("listed", ['["absent"]', '["ids"]', '["odd"]', "[[]]", "7", "{"])
def test_a_wrong_list_of_complex_tensors_is_named_as_the_damage(listed, tmp_path):
    tensors = {"ids": torch.arange(2), "odd": torch.ones(3)}
    safetensors.torch.save_file(tensors, tmp_path / "t", {"fxdebug-tensors": "2", "fxdebug-complex": listed})
    with pytest.raises(ValueError, match="its list of complex tensors"):
        tensorfile.read(tmp_path / "t")


def test_the_tensors_keep_their_order(tmp_path):
    tensors = {"mask": torch.ones(3).bool(), "x10": torch.ones(0), "x2": torch.ones(1), "ids": torch.arange(2)}
    assert list(round_trip(tmp_path / "t", tensors)) == list(tensors)
    assert list(tensorfile.read(SAMPLE)) == ["mask", "input", "weight", "target"]


def test_views_of_one_tensor_keep_their_values(tmp_path):
    base = torch.randn(3, 4, dtype=torch.complex128)
    tensors = {
        "base": base,
        "again": base,
        "strided": base.T[::2],
        "expanded": base[0, 0].real.expand(5),
        "conjugate": base.conj(),
        "negated": base.conj().imag,
        "scalar": base[1, 1],
        "channels last": torch.randn(1, 2, 3, 4).to(memory_format=torch.channels_last),
    }
    torch.testing.assert_close(round_trip(tmp_path / "t", tensors), tensors, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("path", sorted(STORED.glob("*.safetensors")), ids=lambda path: path.stem)
def test_a_released_file_is_read_aligned_and_refused_when_cut_short(path, tmp_path):
    assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in tensorfile.read(path).values())
    data = path.read_bytes()
    for length in (20, len(data) - 1):
        (tmp_path / "t").write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"^is truncated[^\n]*$"):
            tensorfile.read(tmp_path / "t")


@pytest.mark.parametrize(
    ("entry", "size", "cause"),
    [
        ({"dtype": "F3", "shape": [2]}, 8, "unknown dtype 'F3'"),
        ({"dtype": "F32", "shape": [3]}, 8, "invalid shape"),
        ({"dtype": "F32", "shape": [0, 2**63]}, 0, "'shape'"),
        ({"dtype": "F32"}, 8, "missing field `shape`"),
        ({"dtype": "C32"}, 8, "a dtype and a shape"),
        ({"dtype": "C128", "shape": [2]}, 8, "invalid shape"),
    ],
)
def test_a_bad_entry_gets_one_line_that_names_the_cause(entry, size, cause, tmp_path):
    header = json.dumps({"x": entry | {"data_offsets": [0, size]}}).encode()
    (tmp_path / "t").write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
    with pytest.raises(ValueError, match=rf"^[^\n]*{cause}[^\n]*$"):
        tensorfile.read(tmp_path / "t")
