"""The values behind a failure: what failed a check, a NaN further back, and a huge number's source."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import fxdebug
from fxdebug.render.terminal import summary_text
from tests.analysis.asking import Holder, Twins, check, each, hints, layer, related_lines, values, x
from tests.support import failure_of, loaded, program, said

GRID = torch.tensor([[1.0, -2.0, 3.0], [0.5, 0.25, 0.125]])


def within_one(a):
    assert (a.abs() <= 1).all(), f"up to {a.max().item()}"


def least(a):
    doubled = a * 2
    assert doubled.min() >= 0


def outside(a):
    if ((a * 3 < 0) | (a > 9)).any():
        raise ValueError("outside")


def through_a_number(a):
    top = a.max().item()
    if top > 2:
        raise ValueError("too large")


def require(condition):
    if not condition:
        raise RuntimeError("required")


def sums_to_one(a):
    total = a.sum(1)
    assert torch.allclose(total, torch.ones(2), atol=0.2)


def ordered(a):
    low, high = a[0], a[1]
    assert (low < high).all()


def two_numbers(a):
    low, high = a.min().item(), a.max().item()
    assert low >= 0 and high < 4


def two_truths(a):
    is_above, is_below = bool((a > -9).all()), bool((a < 3).all())
    assert is_above and is_below


def none_negative(a):
    count = (a < 0).sum().item()
    assert count == 0


def as_many_as(a, wanted=4):
    count = (a > 0).sum().item()
    if count != wanted:
        raise ValueError("they don't match")


CHECKS = {
    "the first of two numbers": (two_numbers, "a holds -2 at [0,1]"),
    "the second of two truths": (two_truths, "a holds 3 at [0,2]"),
    "a count of offenders": (none_negative, "a holds -2 at [0,1]"),
    "any other count": (as_many_as, "fails where the result of sum is 5"),
    "such a count as a tensor": (lambda a: require((a > 0).sum() > 9), "fails where the result of sum is 5"),
    "with a message": (within_one, "a holds -2 at [0,1], the first of 2 such among 6"),
    "min": (least, "doubled holds -4 at [0,1]"),
    "any of two": (outside, "the result of mul holds -6 at [0,1], alone among 6"),
    "item": (through_a_number, "a holds 3 at [0,2]"),
    "in a helper": (lambda a: require((a > 0).all()), "a holds -2 at [0,1]"),
    "torch's assert": (lambda a: torch._assert((a < 3).all(), "no"), "a holds 3 at [0,2]"),
    "allclose": (sums_to_one, "total holds 2 at [0] and"),
    "two tensors": (ordered, "low holds 1 at [0] and high holds 0.5 at [0]"),
    "a distribution": (lambda a: torch.distributions.Normal(0, a), "a holds -2 at [0,1]"),
    "a simplex": (lambda a: torch.distributions.Categorical(a), "gives negative numbers"),
}


@pytest.mark.parametrize(("function", "phrase"), CHECKS.values(), ids=CHECKS)
def test_a_failed_check_gives_the_first_offending_value(function, phrase):
    assert phrase in hints(function, GRID)


def passes_then_fails(a):
    assert (a < 9).all() and a.dim() == 3


def branches_then_fails(a):
    if (a.log() > 0).any():
        a = a + 1
    assert a.dim() == 3


def of_noise(a):
    if (torch.rand_like(a) < 2).all():
        raise AssertionError


def of_what_was_overwritten(a):
    a = torch.from_numpy(a.numpy().copy())
    is_fine = (a > 0).all()
    a.abs_()
    assert is_fine


def fails_on_its_other_side(a, rank=2):
    top = a.max().item()
    assert top < 9 and rank == 3


def of_two_numbers_at_once(a):
    low, high = a.min().item(), a.max().item()
    assert high - low < 1


UNKNOWN = [passes_then_fails, branches_then_fails, of_noise, of_what_was_overwritten]


@pytest.mark.parametrize("function", [*UNKNOWN, fails_on_its_other_side, of_two_numbers_at_once])
def test_no_value_is_given_where_none_is_known_to_have_failed_the_check(function):
    assert not hints(function, GRID)


def test_reading_a_checks_values_leaves_the_random_stream_alone():
    def draw(model):
        torch.manual_seed(0)
        with pytest.raises(AssertionError):
            model(GRID)
        return torch.rand(1)

    assert draw(fxdebug.checked(of_noise, max_reports=0)) == draw(of_noise)


def positive(a):
    assert (a.sqrt() > 1).all()


def look_up_the_best(a):
    score = a.sqrt()
    return (score == score.max()).nonzero()[2]


def binned(a):
    return F.embedding((a.sqrt() * 9).long(), x(9, 2))


def drawn(a):
    weights = a.sqrt().flatten().numpy()
    return np.random.default_rng(0).choice(6, p=weights)


def best_row(a):
    best = None
    for row in a.sqrt().sum() * a:
        if row.sum() > 99:
            best = row
    return best.clone()


def kept_rows(a):
    kept = []
    for row in a.sqrt().sum() * a:
        if row.sum().item() > 99:
            kept.append(row)
    return torch.stack(kept)


def settling(a):
    for _ in range(2):
        if a.sqrt().max() < 0.1:
            return a
    raise RuntimeError("it never settled")


BEHIND = {
    "an assert": (positive, "the result of sqrt holds NaN"),
    "an empty lookup": (look_up_the_best, "matched nothing there, which left i64[0,2] empty"),
    "an index": (binned, "made a meaningless whole number"),
    "NumPy": (drawn, "took that out of torch"),
    "a branch": (best_row, "a branch was taken on it"),
    "an empty list": (kept_rows, "took that out of torch"),
    "a loop": (settling, "a branch was taken on it"),
}


@pytest.mark.parametrize(("function", "phrase"), BEHIND.values(), ids=BEHIND)
def test_an_exception_that_descends_from_a_nan_gives_its_origin_and_cause(function, phrase):
    bad, alike = (fxdebug.record(function, (a,)) for a in (GRID.flip(1).roll(-1, 1), GRID.abs()))
    assert phrase in said(bad)
    assert "sqrt needs values of 0 or more, and a holds -2" in said(bad)
    assert "sqrt" in {node.function for node in bad.nodes if node.name == bad.failure.related[0]}
    assert alike.failure.kind == "exception"
    assert "NaN" not in "".join(alike.failure.hints)


def logs_then_looks_up(a):
    mean = a.sqrt().mean().item()
    return {"mean": mean}["median"]


def prints_then_fails(a):
    print(a.sqrt().mean().item())
    raise ValueError("no more batches")


def masked_for_numpy(a):
    return a.masked_fill(a < 0, -math.inf).numpy().argpartition(9)


def logs_under_another_key(a):
    stats = {}
    stats["mean"] = a.sqrt().mean().item()
    stats["names"] = []
    return stats["names"][0]


def beats_the_best(a):
    best, settings = torch.tensor(math.inf), None
    if a.mean() < best:
        settings = None
    return settings["rate"]


def nearest_other(a):
    gaps = torch.cdist(a, a).fill_diagonal_(math.inf)
    nearest = gaps.numpy().argmin(1)
    return ["only"][nearest[0]]


@pytest.mark.parametrize(
    "function",
    [
        logs_under_another_key,
        beats_the_best,
        nearest_other,
        lambda a: [][(a + (a > 0).log()).argmax().item()],
        lambda a: [][a.sqrt().argmax().item()],
        lambda a: x(2)[torch.bucketize(a, values(-math.inf, 0, math.inf))],
        lambda a: a[a.sqrt() > 9].max(),
        logs_then_looks_up,
        prints_then_fails,
        masked_for_numpy,
        lambda a: a.sqrt().numpy().reshape(7),
        lambda a: a.sqrt() @ a,
        lambda a: a[a.sqrt().argmax(1) + 5],
        lambda a: a.sqrt()[a > 9].max(),
    ],
)
def test_a_nan_that_only_stands_by_is_not_blamed(function):
    said = hints(function, GRID)
    assert "sqrt needs" not in said
    assert "holds NaN" not in said
    assert "inf" not in said


def test_a_mask_that_an_op_refuses_is_not_said_to_fill_its_tensor():
    said = hints(lambda a: a.masked_fill(a < 0, -math.inf).multinomial(1), GRID)
    assert "holds -inf, born in masked_fill" in said
    assert "every element" not in said


def test_an_infinity_from_a_lost_epsilon_is_found_behind_a_solver():
    def solve(cost):
        if not np.isfinite(cost).all():
            raise ValueError("no solution")

    def match(p):
        surprise = (1 - p + 1e-8).log()
        solve(surprise.numpy())

    assert "rounds to 0 in float16" in hints(match, values(0.5, 1, dtype=torch.float16))
    assert not hints(match, values(0.5, 1))


@pytest.mark.parametrize("steps", [1, 14])
def test_in_a_program_the_origin_is_found_inside_the_model(steps, reports):
    model = Holder(lambda self, a: self.layer(a.sqrt()), layer=nn.Linear(3, 3))

    def job():
        with program(mode="auto", on_nonfinite="warn"), torch.no_grad():
            for step in range(1, steps + 1):
                scores = model(GRID.abs() if step < steps else GRID)
                (scores == scores.max()).nonzero()[0]

    failure_of(job, error=IndexError)
    (report,) = loaded(reports)
    assert "sqrt needs values of 0 or more" in said(report)


class Turning(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("table", torch.tensor([size, 0.0, 1.0]))

    def forward(self, a):
        turned = a * self.table[:3] + a
        return turned.contiguous()


def scores(self, a):
    keys = self.turn(a)
    return keys @ keys.T


def test_an_overflow_names_the_source_of_its_huge_operand():
    model = Holder(scores, turn=Turning(5e25))
    assert "goes back to the buffer turn.table, which holds 5e+25" in hints(model, GRID)
    assert "turned = a * self.table[:3] + a" in related_lines(model, GRID)


def test_a_huge_number_that_played_no_part_is_not_named():
    said = hints(Holder(lambda self, a: (self.turn(a).tanh() * 200 + 1).exp(), turn=Turning(5e25)), GRID)
    assert "goes back to mul" in said
    assert "table" not in said


def zeroed(rows):
    linear = nn.Linear(3, 2)
    linear.weight.data[rows] = 0
    return layer(weight_norm(linear))


INSIDE = {
    "a norm of huge values": Twins(
        lambda a: F.layer_norm(a, (3,)), (GRID * 1e30,), "too large for the products inside", (GRID * 1e3,)
    ),
    "weight_norm": Twins(zeroed([1]), (GRID,), "slice 1 is all zeros", (GRID,), None, zeroed([])),
}


@each(INSIDE)
def test_why_a_fused_op_made_nan(twins):
    check(twins)


class Picture(torch.Tensor):
    pass


class Photo(Picture):
    pass


class Label(torch.Tensor):
    pass


def test_unrelated_subclasses_show_their_types():
    def loss(image, target):
        return F.mse_loss(image * 2, target)

    report = fxdebug.record(loss, (GRID.as_subclass(Picture), GRID.as_subclass(Label)))
    assert "the result of mul is a Picture and target is a Label" in said(report)
    assert "Picture came in with the input image" in said(report)
    assert "f32[2,3] Label" in summary_text(report)
    assert "subclass" not in hints(loss, GRID.as_subclass(Picture), GRID.T.as_subclass(Photo))
