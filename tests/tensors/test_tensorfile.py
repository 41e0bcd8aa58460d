import pytest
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
@pytest.mark.parametrize("dtype", tensorfile.CODES, ids=str)
def test_every_dtype_keeps_its_bits(dtype, tmp_path):
    bits = torch.randint(2 if dtype == torch.bool else 256, (3, 16), dtype=torch.uint8)
    tensors = {"odd": torch.ones(1).bool(), "x": bits.view(dtype), "none": torch.empty(0, 2, dtype=dtype)}
    loaded = round_trip(tmp_path / "t", tensors)
    assert loaded["x"].dtype == dtype and torch.equal(loaded["x"].view(torch.uint8), bits)
    assert loaded["none"].shape == (0, 2)


def test_the_safetensors_library_reads_ours_and_we_read_its(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    tensors = {"x": torch.arange(6.0).reshape(2, 3).T, "ids": torch.arange(3)}
    round_trip(tmp_path / "ours", tensors)
    torch.testing.assert_close(library.load_file(tmp_path / "ours"), tensors)
    library.save_file({"ids": tensors["ids"]}, tmp_path / "theirs")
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
@pytest.mark.parametrize("dtype", tensorfile.CODES, ids=str)
def test_the_safetensors_library_opens_every_dtype(dtype, tmp_path):
    library = pytest.importorskip("safetensors.torch")
    bits = torch.randint(2, (3, 16), dtype=torch.uint8)
    round_trip(tmp_path / "t", {"x": bits.view(dtype)})
    assert torch.equal(library.load_file(tmp_path / "t")["x"].view(torch.uint8).view(3, 16), bits)


@pytest.mark.parametrize("listed", ['["absent"]', '["ids"]', '["odd"]', "[[]]", "7", "{"])
def test_a_wrong_list_of_complex_tensors_is_named_as_the_damage(listed, tmp_path):
    library = pytest.importorskip("safetensors.torch")
    tensors = {"ids": torch.arange(2), "odd": torch.ones(3)}
    library.save_file(tensors, tmp_path / "t", {"fxdebug-tensors": "2", "fxdebug-complex": listed})
    with pytest.raises(ValueError, match="its list of complex tensors"):
        tensorfile.read(tmp_path / "t")
