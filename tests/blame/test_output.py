import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from tests.support import Apply, Net, around, failure_of, line_of, node_named, red, related, saved

X = torch.tensor([[1.0, -2.0, 0.0, 4.0], [0.5, 3.0, 2.0, 1.0]])
MASK = torch.tensor([[False, True, False, True], [True, True, True, True]])
NAN, INF = math.nan, math.inf


def blame(function, *args):
    return failure_of(fxdebug.checked(function), *args)


def test_the_origin_is_red_and_its_path_leads_to_the_output():
    report = blame(lambda x: (x.log() * 2).sum(0) + 1, X)
    assert red(report).function == "log"
    assert [node_named(report, name).function for name in report.failure.path] == [
        "log",
        "mul",
        "sum",
        "add",
        "output",
    ]
    assert (report.failure.bad_values.count, report.failure.bad_values.coordinates[0]) == (2, (0, 1))


def test_the_error_is_a_floating_point_error_that_says_where():
    with pytest.raises(FloatingPointError, match=r"Sequential.* 1\b.*output holds NaN"):
        fxdebug.checked(around(lambda x: (x - 9).sqrt()))(X)


@pytest.mark.parametrize(("policy", "files"), [("warn", 1), ("ignore", 0)])
def test_the_other_policies_go_on(policy, files, reports):
    output = fxdebug.checked(around(lambda x: (x - 9).sqrt()), on_nonfinite=policy)(X)
    output.sum().backward()
    assert output.isnan().all()
    assert len(saved(reports)) == files


def through_a_view(x):
    base = x.clone()
    base[:, 1:3].log_()
    return base


def through_two_views(x):
    base = x.clone()
    left, right = base[:, :2], base[:, 2:]
    left.sqrt_()
    right.add_(1)
    return base * 2


def into_scratch(x):
    scratch = torch.empty(2, 2, 4)
    scratch[0] = x.abs()
    scratch[1] = x.sqrt()
    return scratch


def with_out(x):
    result = torch.full_like(x, NAN)
    torch.log(x, out=result)
    return result


@pytest.mark.parametrize(
    ("function", "origin"),
    [
        (through_a_view, "log"),
        (through_two_views, "sqrt"),
        (into_scratch, "sqrt"),
        (with_out, "log"),
        (lambda x: (x.half() * 3e4).float(), "mul"),
        (lambda x: (x * 1e5).half() + 1, "half"),
        (lambda x: x.bfloat16().sqrt().float(), "sqrt"),
        (lambda x: (torch.complex(x, x) / torch.complex(x, x)).abs(), "div"),
        (lambda x: x.to_sparse().sqrt().to_dense(), "sqrt"),
        (lambda x: x.sqrt().to(torch.float8_e5m2), "sqrt"),
        (lambda x: {"fine": x, "deep": [(x.acos(),)]}, "acos"),
        (lambda x: torch.distributions.Normal(x.sqrt(), 1, validate_args=False), "sqrt"),
        (lambda x: F.cross_entropy(x.masked_fill(MASK[0], -INF), torch.tensor([1, 0])), "cross_entropy"),
        (lambda x: -x.abs().log().mean(), "mean"),
        (lambda x: 1 / x, "rdiv"),
    ],
)
def test_origins(function, origin):
    assert red(blame(function, X)).function == origin


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(MASK[0], -INF).log_softmax(-1),
        lambda x: -x.masked_fill(MASK[0], -INF).log_softmax(-1),
        lambda x: x.masked_fill(MASK[0], INF) * 2,
        lambda x: torch.where(MASK[0], x, torch.full((), INF)),
        lambda x: x.abs().log(),
        lambda x: torch.where(x > 0, x.log(), 0.0),
        lambda x: x.sqrt().nan_to_num(),
        lambda x: (x.sqrt(), x)[1],
        lambda x: x.sqrt()[1],
        lambda x: torch.full((9,), torch.finfo().min),
        lambda x: torch.full((9,), 6e4).half(),
        lambda x: torch.full_like(x, NAN).copy_(x),
        lambda x: torch.empty(2, 4).normal_(),
        lambda x: x[:0] / 0,
        lambda x: x.to("meta").log(),
    ],
)
def test_harmless_values_are_no_failure(function, reports):
    fxdebug.checked(function)(X)
    assert not reports.exists()


def test_a_wholly_masked_row_blames_softmax_and_relates_the_mask():
    report = blame(lambda x: (x.masked_fill(MASK, -INF) * 2).softmax(-1), X)
    assert (red(report).function, [node.function for node in related(report)]) == ("softmax", ["masked_fill"])


def test_two_finfo_min_masks_that_add_up_to_minus_inf_are_still_a_mask():
    def attend(x):
        mask = torch.zeros(2, 4).masked_fill(MASK, torch.finfo().min)
        return (x + mask + mask).softmax(-1)

    assert red(blame(attend, X)).function == "softmax"


def test_an_overflow_is_red_and_the_op_that_made_it_nan_is_related():
    def softmax(x):
        grown = (x * 30).exp()
        return grown / grown.sum(-1, keepdim=True)

    report = blame(softmax, X)
    assert (red(report).function, related(report)[0].function) == ("exp", "div")


@pytest.mark.parametrize("mix", [lambda t: t, lambda t: t.t().contiguous().t(), lambda t: t @ torch.eye(4), F.dropout])
def test_positions_tell_a_harmless_nan_from_a_harmful_one(mix):
    def function(padded):
        return mix(padded.sqrt().mul_(2))[1:]

    padded = torch.tensor([[NAN] * 4, [1.0, -1.0, 2.0, 3.0]])
    report = blame(function, padded)
    assert (red(report).function, report.failure.candidates) == ("sqrt", ())
    assert red(blame(function, padded.flip(0))).op == "placeholder"


def test_where_positions_cannot_be_followed_both_candidates_are_named():
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    report = blame(lambda x: Copy.apply(x.sqrt())[1:], torch.tensor([NAN, -1.0]))
    assert {report.failure.node, *report.failure.candidates} == {"x", "sqrt"}


def test_a_nan_that_comes_in_is_blamed_on_what_brought_it():
    model = fxdebug.checked(nn.Sequential(nn.BatchNorm1d(4), Net()))
    assert red(failure_of(model, X.where(~MASK, NAN))).op == "placeholder"
    assert red(failure_of(model.eval(), X)).target == "0.running_mean"  # which that batch has spoiled
    with torch.no_grad():
        model[1].fc1.weight[0, 0] = NAN
    assert red(failure_of(model.train(), X)).target == "1.fc1.weight"


def test_a_write_through_numpy_is_not_blamed_on_the_next_op():
    def function(x):
        doubled = x * 2
        doubled.numpy()[0, 0] = NAN
        return doubled + 1

    report = blame(function, X)
    assert line_of(red(report)) == "doubled = x * 2"
    assert "can't see" in report.failure.notes[0]


def test_a_parameter_that_went_bad_between_steps_points_at_what_updates_it():
    model = fxdebug.checked(Net())
    model(X).sum().backward()
    model.fc1.weight.data -= INF * model.fc1.weight.grad
    report = failure_of(model, X)
    assert report.step == 2
    assert any("between steps 1 and 2" in hint for hint in report.failure.hints)


def test_a_parameter_that_was_bad_from_the_start_does_not():
    model = fxdebug.checked(Net())
    nn.init.constant_(model.fc1.bias, NAN)
    assert not any("between steps" in hint for hint in failure_of(model, X).failure.hints)


def test_following_positions_disturbs_neither_statistics_nor_the_random_stream():
    def run(model):
        torch.manual_seed(0)
        return model(X.repeat(2, 1)), model.state_dict(), torch.get_rng_state()

    def build():
        return nn.Sequential(Apply(torch.sqrt), nn.BatchNorm1d(4), nn.RReLU(), Apply(torch.nan_to_num))

    torch.testing.assert_close(run(fxdebug.checked(build())), run(build()), rtol=0, atol=0, equal_nan=True)


def test_of_many_origins_that_all_escape_the_first_is_red_without_doubt():
    def layers(x):
        for _ in range(12):
            x = x + x.masked_fill(MASK, -INF).softmax(-1)
        return x

    report = blame(layers, X)
    assert (report.failure.node, report.failure.candidates) == ("softmax", ())


def test_a_nan_that_numpy_clears_unseen_is_no_failure(reports):
    def function(x):
        roots = x.sqrt()
        roots.numpy()[0, 1] = 0
        return roots

    assert fxdebug.checked(function)(X).isfinite().all()
    assert not reports.exists()


def test_a_complex_sparse_tensor_is_screened():
    assert red(blame(lambda x: torch.complex(x, x).to_sparse_csr() * INF, X)).function == "mul"


@pytest.mark.parametrize(
    ("function", "origin"),
    [
        (lambda x: ((-1 - x.abs()).masked_fill(MASK[0], -INF) / 0).softmax(-1), "div"),
        (lambda x: (x.masked_fill(MASK[0], INF) * 99).exp()[:, ::2], "exp"),
        (lambda x: x / x[0, :1].std().item(), "std"),
    ],
)
def test_neither_a_mask_beside_it_nor_a_trip_through_python_hides_the_origin(function, origin):
    assert red(blame(function, X)).function == origin


def test_a_numpy_infinity_is_written_like_any_other(reports):
    fxdebug.checked(lambda x: x.masked_fill(MASK[0], np.float32("inf")))(X)
    assert not reports.exists()
