import dataclasses
import json
from math import inf, nan

import pytest
import torch
from torch.nn import functional as F

import fxdebug
from fxdebug import compat
from fxdebug.capture.evidence import errors, first_nonfinite
from fxdebug.schema.data import BadValues
from fxdebug.tensors import reading
from tests.analysis.asking import ids, leaf, values, x
from tests.support import needs_saved_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def bad_values(model, *args, backward=False):
    return fxdebug.record(model, args, backward=backward).failure.bad_values


@pytest.mark.parametrize(
    ("model", "operand", "example"),
    [
        (torch.log, values(1, -0.37), "log(-0.37) = nan"),
        (torch.log, values(0, -2), "log(-2) = nan"),
        (lambda a: (a + 0).sqrt_(), values(-4), "sqrt(-4) = nan"),
        (lambda a: 2 / a, values(0), "2 / 0 = inf"),
        (lambda a: a**0.5, values(-2), "(-2) ** 0.5 = nan"),
        (lambda a: 10**a, values(50), "10 ** 50 = inf"),
        (lambda a: a[:, None] / a, values(1, 0), "0 / 0 = nan"),
        (torch.exp, values(12, dtype=torch.float16), "exp(12) = inf"),
        (torch.sqrt, values(-3, dtype=torch.bfloat16), "sqrt(-3) = nan"),
        (lambda a: a.to(torch.float16), values(7e4), "float16(70000) = inf"),
        (lambda a: a / a, values(0, dtype=torch.complex64), "(0+0j) / (0+0j) = (nan+nanj)"),
    ],
)
def test_the_example_shows_the_operands_at_the_first_bad_element(model, operand, example):
    assert bad_values(model, operand).example == example


@needs_saved_tensors
def test_a_gradient_shows_what_arrived_and_what_was_saved():
    bad = bad_values(lambda a: a.acos() * 3, leaf(0, 1), backward=True)
    assert bad == BadValues(1, 2, ((1,),), "a gradient of 3, at input 1, became -inf")


GRID = values([0, inf], [nan, 1])


@pytest.mark.parametrize(
    "tensor",
    [
        GRID,
        GRID.half(),
        GRID.bfloat16(),
        GRID.to(torch.float8_e5m2),
        GRID.cfloat().conj(),
        GRID.t().contiguous().t(),
        GRID.to_sparse(),
        GRID.to_sparse(1),
        GRID.to_sparse_csr(),
        GRID.to_sparse_csc(),
    ],
)
def test_bad_elements_are_counted_and_located_nan_first(tensor):
    assert reading.bad_values(tensor) == BadValues(2, 4, ((1, 0), (0, 1)))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_has_a_count_but_no_coordinates(layout):
    nested = torch.nested.nested_tensor([values(1, nan), values(2)], layout=layout)
    assert reading.bad_values(nested) == BadValues(1, 3)


def test_a_tensor_without_values_has_no_count():
    assert reading.bad_values(x(2).to("meta")) is None


def test_a_batched_tensor_is_counted_whole():
    def look(row):
        with compat.unobserved():
            assert reading.bad_values(row) == BadValues(2, 4)
        return row

    torch.vmap(look)(GRID)


def test_only_the_first_few_places_of_a_large_tensor_are_listed():
    tensor = torch.zeros(3, 300_000)
    tensor[1:] = nan
    assert reading.bad_values(tensor) == BadValues(600_000, 900_000, tuple((1, at) for at in range(5)))


def test_an_overwritten_operand_is_shown_as_unknown():
    bad, facts = first_nonfinite.at_birth("mul", (first_nonfinite.LOST, 1e30), {}, values(inf))
    assert bad.example == "? * 1e+30 = inf"
    assert facts["operand_values"] == [None, 1e30]


ODD = [
    None,
    "text",
    (x(2), x(2)),
    x(),
    x(0),
    ids(2, 2),
    x(2, 2).to("meta"),
    x(2, 2).to_sparse(),
    x(2, 2).cfloat(),
    x(2, 2).to(torch.float8_e4m3fn),
    ids(2).to(torch.uint16),
    torch.nested.nested_tensor([x(2), x(1)], layout=torch.jagged),
]


@pytest.mark.parametrize(
    "function",
    ["embedding", "cross_entropy", "one_hot", "gather", "getitem", "index", "multinomial", "cholesky"],
)
def test_a_failed_op_may_have_been_given_anything(function):
    with compat.unobserved():
        for first in ODD:
            for second in ODD:
                json.dumps(errors.at_error(function, (first, second, second), {}), allow_nan=False)


@pytest.mark.parametrize(
    ("model", "operand", "backward"),
    [
        (lambda a: a.log() - a.log(), values(0, 1), False),
        (lambda a: F.embedding(a, x(2, 2)), ids(2) + 5, False),
        (lambda a: torch.where(a > 0, a.sqrt(), 0), leaf(-1), True),
        (torch.linalg.cholesky, x(2, 2), False),
    ],
)
def test_facts_survive_saving_and_loading(model, operand, backward, tmp_path):
    report = fxdebug.record(model, (operand,), backward=backward)
    report.save(tmp_path / "report.json")
    assert any(node.facts for node in report.nodes)
    assert dataclasses.asdict(fxdebug.load(tmp_path / "report.json")) == dataclasses.asdict(report)
