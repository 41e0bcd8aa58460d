"""A tensor's size decides how it is screened, and never what is found."""

import math

import pytest
import torch

from fxdebug.tensors import screen

SHAPES = [(), (1,), (4,), (1, 4), (2, 2, 8), (33,), (130, 130)]
DTYPES = [torch.float32, torch.float64, torch.bfloat16]


def counting(shape, dtype):
    return torch.arange(math.prod(shape)).remainder(7).sub(2).to(dtype).reshape(shape).clone()


def is_cleared_by_each(tensor):
    return [
        screen.is_surely_finite(tensor),
        screen.is_fresh_result_surely_finite(tensor),
        screen.are_gradients_surely_finite([torch.ones(2), None, tensor]),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_finite_tensor_is_cleared_and_has_its_bounds(shape, dtype):
    tensor = counting(shape, dtype)
    assert all(is_cleared_by_each(tensor))
    assert screen.read_simple(tensor) == (tensor.min().item(), tensor.max().item())


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("shape", SHAPES)
def test_one_bad_element_is_seen(shape, place, bad):
    tensor = counting(shape, torch.float32)
    tensor.view(-1)[place] = bad
    assert not any(is_cleared_by_each(tensor))
    assert str(screen.read_simple(tensor)) == str((tensor.min().item(), tensor.max().item()))


def test_a_tiny_tensor_without_plain_memory_is_left_to_a_closer_look():
    freed, sparse = torch.ones(3), torch.tensor([0, math.nan]).to_sparse()
    freed.untyped_storage().resize_(0)
    assert not screen.is_surely_finite(freed)
    assert [bounds.flag for bounds in screen.read_nonfinite([sparse]).values()] == ["nan"]
    assert screen.read_nonfinite([torch.ones(2).to_sparse()]) == {}


def test_an_empty_tensor_is_not_listed_row_by_row():
    assert screen.is_surely_finite(torch.ones(1 << 40, 0))
