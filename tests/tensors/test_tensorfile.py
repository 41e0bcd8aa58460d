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
