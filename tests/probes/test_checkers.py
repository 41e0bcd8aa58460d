import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fxdebug import TensorInspector

NAN, INF = float("nan"), float("inf")

# Spelled otherwise than in the product, and applied to an array that never was a tensor.
ORACLES = {
    "negative": lambda a: np.less(a, 0),
    "positive": lambda a: np.greater(a, 0),
    "zero": lambda a: np.logical_not(a),
    "nan": lambda a: a != a,
    "inf": lambda a: (abs(a.real) == INF) | (abs(a.imag) == INF),
    "positive_inf": lambda a: np.isposinf(a.real) & (a.imag == 0),
    "negative_inf": lambda a: np.isneginf(a.real) & (a.imag == 0),
    "finite": lambda a: ~np.isnan(a) & ~np.isinf(a),
    "normal": lambda a: ~np.isnan(a) & ~np.isinf(a),
    "abnormal": lambda a: np.isnan(a) | np.isinf(a),
}
SHARED_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
NARROW_DTYPES = [torch.bfloat16, torch.float8_e5m2]


@st.composite
def tensors_and_twins(draw):
    dtype = draw(st.sampled_from(SHARED_DTYPES.split() + NARROW_DTYPES))
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    if isinstance(dtype, str):
        array = draw(arrays.arrays(dtype, shape))
        tensor = torch.from_numpy(array.copy())
    else:
        exact = st.sampled_from([0.0, -0.0, 1.5, -2.0, 2.0**-14, NAN, INF, -INF])
        array = draw(arrays.arrays("float32", shape, elements=exact))
        tensor = torch.from_numpy(array.copy()).to(dtype)
    order = draw(st.permutations(range(len(shape))))
    cuts = (*(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape), ...)
    tensor, array = tensor.permute(order)[cuts], array.transpose(order)[cuts]
    if draw(st.booleans()):
        tensor, array = tensor.expand(2, *tensor.shape), np.broadcast_to(array, (2, *array.shape))
    return tensor, array


@settings(max_examples=300)
@given(tensors_and_twins())
def test_the_ten_checkers_agree_with_numpy(pair):
    tensor, array = pair
    for name, oracle in ORACLES.items():
        with np.errstate(invalid="ignore"):
            mask = np.asarray(oracle(array))
        assert TensorInspector(tensor).check_value(name) == [at for at in np.ndindex(array.shape) if mask[at]]


def test_coordinates_are_plain_ints():
    [found] = TensorInspector(torch.tensor([[0.0, NAN]])).check_value("nan")
    assert found == (0, 1) and {type(n) for n in found} == {int}


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        lambda t: t.to_sparse(1),
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda t: t.to_sparse_bsr((2, 2)),
        lambda t: t.to_sparse_bsc((2, 1)),
        torch.Tensor.to_mkldnn,
        torch.nn.Parameter,
    ],
)
def test_every_layout_gives_the_dense_answers(convert):
    dense = torch.tensor([[0, NAN, 0, -1], [INF, 0, 2, -INF]])
    for checker in [*ORACLES, lambda t: t > 1]:
        assert TensorInspector(convert(dense)).check_value(checker) == TensorInspector(dense).check_value(checker)


def test_a_sparse_tensor_too_large_to_densify_is_searched():
    vast = torch.sparse_coo_tensor([[7, 5], [1, 9]], [NAN, NAN], (10**8, 10**8), check_invariants=True)
    assert TensorInspector(vast).check_value("nan") == [(5, 9), (7, 1)]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_the_padding_of_a_nested_tensor_never_matches(layout):
    rows = torch.nested.nested_tensor([torch.tensor([1.0]), torch.tensor([NAN, 0.0])], layout=layout)
    assert TensorInspector(rows).check_value("zero") == [(1, 1)]
    assert "--" in TensorInspector(rows).to_string()


def test_a_checker_that_works_in_place_leaves_the_tensor_alone():
    tensor = torch.tensor([-3.0, 1.0])
    assert TensorInspector(tensor).check_value(lambda t: t.abs_() > 2) == [(0,)]
    assert tensor[0] == -3


@pytest.mark.parametrize(
    ("checker", "complaint"),
    [
        ("nans", "unknown checker 'nans'.*abnormal"),
        (3, "a name or a function, not int"),
        (lambda t: t + 1, r"bool mask of shape \[2\].*float32"),
        (lambda t: (t > 0).any(), r"returned bool of shape \[\]"),
    ],
)
def test_a_bad_checker_is_explained(checker, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        TensorInspector(torch.ones(2)).check_value(checker)
