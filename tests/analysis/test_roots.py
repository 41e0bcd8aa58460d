"""The root behind a failure: a row's masks, an underflow, the caller's array, an update, an old graph."""

import contextlib
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from tests.analysis.asking import hints, leaf, values
from tests.jobs import checking, mlp, regress
from tests.support import failure_of, loaded, needs_saved_tensors, related, said

pytestmark = pytest.mark.usefixtures("without_pictures")
PLACES = torch.arange(4)


def verdict_of(function, *args, backward=False):
    return fxdebug.record(function, args, backward=backward).verdict


def three_masks(scores, first, second):
    scores = F.dropout(scores, 0.1)  # so that they can't be computed again
    scores = scores.masked_fill(first, -math.inf)
    scores = torch.where(second, -math.inf, scores / 2)
    scores = scores + torch.zeros(4).masked_fill_(PLACES == 0, -math.inf)
    return scores


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (PLACES < 2, PLACES >= 2, "masked_fill and where"),
        (PLACES < 4, PLACES >= 2, "masked_fill"),
        (PLACES == 1, PLACES >= 2, "masked_fill, where and masked_fill_"),
    ],
)
def test_only_the_masks_that_emptied_a_row_are_named(first, second, named):
    cause = verdict_of(lambda *args: three_masks(*args).softmax(-1), torch.ones(2, 4), first, second).cause
    assert re.sub(r"(_\d+)? at \S+\d", "", cause).endswith(f"masked by {named}")


def test_a_mask_that_came_too_late_to_matter_is_not_related():
    def loss(*args):
        return F.cross_entropy(three_masks(*args), torch.tensor([1]))

    report = fxdebug.record(loss, (torch.ones(1, 4), PLACES == 1, PLACES == 2))
    assert re.fullmatch(r"a target's own score is -inf, from masked_fill at \S+", report.verdict.cause)
    assert "where" not in [node.function for node in related(report)]


def test_masks_that_cannot_be_told_apart_are_all_suspects():
    def sample(scores):
        scores = scores.masked_fill(torch.rand(4) < 2, -math.inf)
        return torch.where(PLACES == 0, -math.inf, scores).softmax(-1)

    assert re.search(r"masked by where at \S+ or masked_fill at", verdict_of(sample, torch.ones(4)).cause)


def likelihood(distance, weight):
    density = (-distance).exp()
    weighted = (density * weight).T
    return weighted / weighted.sum(0, keepdim=True)


def test_a_zero_is_followed_back_to_its_underflow():
    verdict = verdict_of(likelihood, values([1.0, 2.0], [200.0, 300.0]), values(2.0))
    assert re.fullmatch(r"exp at \S+ underflowed float32 to 0, where the result of neg holds -200", verdict.cause)
    assert verdict.hints[0].startswith("0/0") and "from" not in verdict.hints[0]


def test_a_zero_is_followed_back_to_a_divisor_that_overflowed():
    def by_hand(scores):
        weights = scores.exp()
        return -(weights[0] / weights.sum()).log()

    scores = values(11.0, 11.0, dtype=torch.float16)
    verdict = verdict_of(by_hand, scores)
    assert re.fullmatch(r"sum at \S+ overflowed float16, and dividing by its inf made a 0", verdict.cause)
    assert "log_softmax" in verdict.advice and verdict_of(lambda a: -a.log_softmax(0)[0], scores) is None
    assert "overflow" not in hints(lambda a: -(a / torch.full((1,), math.inf)).log(), values(1.0))


def test_a_shape_error_is_not_put_down_to_a_label_that_would_be_out_of_range():
    data = torch.utils.data.TensorDataset(torch.ones(4, 2, 9), torch.full((4, 2), 8))
    model = nn.Linear(9, 9)

    def step():
        with fxdebug.watch():
            scores, labels = next(iter(torch.utils.data.DataLoader(data, 4)))
            F.cross_entropy(model(scores), labels)

    assert "came in with the data" not in "\n".join(failure_of(step, error=RuntimeError).failure.hints)


def test_a_row_that_was_unpacked_goes_by_its_tensors_name():
    def gather(table, edges):
        return [table[nodes] for nodes in edges]

    assert verdict_of(gather, torch.ones(3), torch.tensor([[0], [7]])).cause.startswith("edges[1] holds 7")


def test_an_underflow_is_followed_back_to_the_tiny_value():
    cause = verdict_of(lambda scale, x: x / ((scale * 2).square() * x), values(1e-30, 1.0), values(3.0)).cause
    assert re.fullmatch(r"square at .* holds 2e-30; that goes back to the input scale, which holds 1e-30", cause)


@needs_saved_tensors
def test_an_infinite_slope_is_followed_back_to_an_underflow():
    cause = verdict_of(lambda x: (x.half() * 2).sqrt(), leaf(1.0, 1e-9), backward=True).cause
    assert re.fullmatch(r"half at \S+ underflowed float16 to 0, where x holds 1e-09", cause)


@pytest.mark.parametrize(
    "divisor",
    [
        lambda x: x * 0,
        lambda x: x * False,
        lambda x: x * np.float32(0),
        lambda x: x.mul(other=0),
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: x * (x - x),
        lambda x: x.exp() * values(0.0),
        lambda x: (x - math.inf).exp() * 2,
    ],
)
def test_a_true_zero_is_no_underflow(divisor):
    assert re.fullmatch(r"division by zero(?!.*underflow).*", hints(lambda x: 1 / divisor(x), values(1e-3)), re.S)


def update(model, adv):
    (model(torch.ones(4, 4))[:, 0] * adv).mean().backward()


@pytest.mark.parametrize("way", ["trace", "run"])
@pytest.mark.parametrize("convert", [torch.from_numpy, lambda array: torch.from_numpy(array).float()])
def test_a_bad_array_goes_by_the_callers_name(way, convert, reports):
    model = mlp()
    advantages, unrelated = np.array([1, 2, np.nan, 4]), np.array([np.nan, 2, 3, 4])
    with checking(way, model):
        update(model, convert(advantages))
    assert re.match(r"(the variable )?advantages ", loaded(reports)[0].verdict.cause) and unrelated.size


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_list_goes_by_its_name_in_the_source(bad, reports):
    model, advantages = mlp(), [1, 2, bad, 4]
    with checking("run", model):
        update(model, torch.tensor(advantages))
    assert re.match("advantages already held (NaN|inf) before it became a tensor", loaded(reports)[0].verdict.cause)


def test_of_two_like_arrays_the_source_tells_which_was_passed():
    model = fxdebug.checked(mlp())
    returns, advantages = np.full((2, 4), np.nan, "f")
    with pytest.raises(fxdebug.NonFiniteError):
        model(torch.from_numpy(advantages))
    assert fxdebug.last_report().verdict.cause.startswith("advantages already held NaN when it was passed in as")
    assert "returns" not in said(failure_of(model, torch.from_numpy(returns + advantages)))


@pytest.mark.parametrize("way", ["trace", "guard", "run"])
def test_a_weight_that_an_update_spoiled_is_put_down_to_that_update(way):
    model = mlp()
    with checking(way, model, on_nonfinite="raise"):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        regress(model, optimiser, 2)
        with contextlib.suppress(fxdebug.NonFiniteError):
            (model(torch.ones(4)) * 0).sqrt().backward()
        optimiser.step()
        del optimiser
        report = failure_of(lambda: model(torch.ones(4)).backward())
    assert report.verdict.cause == "SGD.step made this weight non-finite in training step 3"
    assert "never initialised" not in said(report)


def test_a_weight_that_was_loaded_since_is_not():
    model = mlp().half()
    with checking("trace", model):
        regress(model, torch.optim.Adam(model.parameters(), eps=1e-30, betas=(0.9, 1 - 1e-9)), 1)
    assert not model[0].weight.isfinite().all()
    model.load_state_dict({name: weight * math.nan for name, weight in model.state_dict().items()})
    assert "a checkpoint" in failure_of(fxdebug.checked(model), torch.ones(4).half()).verdict.cause


def train_in_stretches(model, *, detaches=False, **options):
    optimiser, state = torch.optim.SGD(model.parameters(), 0.1), None
    for _ in range(3):
        out, state = model(torch.ones(3, 2, 4), state)
        optimiser.zero_grad()
        out.sum().backward(**options)
        optimiser.step()
        if detaches:
            state = tuple(part.detach() for part in state)


@pytest.mark.parametrize("way", ["trace", "guard", "run"])
@pytest.mark.parametrize("retains", [False, True])
def test_a_carried_state_is_to_be_detached(way, retains):
    model = nn.LSTM(4, 4)
    with checking(way, model):
        report = failure_of(train_in_stretches, model, retain_graph=retains, error=RuntimeError)
        assert re.match(r"detach (the )?state ", report.verdict.advice)
        assert "pass retain_graph" not in "\n".join(report.failure.hints)
        train_in_stretches(model, detaches=True)
    assert fxdebug.last_report() is report and all(weight.isfinite().all() for weight in model.parameters())


def test_a_result_that_two_losses_share_is_no_carried_state():
    generator, critic = fxdebug.checked(mlp(4)), fxdebug.checked(mlp())

    def step(for_the_critic):
        fake = generator(torch.ones(4))
        critic(for_the_critic(fake)).backward()
        (generator[0].weight.square().sum() - critic(fake)).backward()

    verdict = failure_of(step, lambda fake: fake, error=RuntimeError).verdict
    assert verdict.cause.startswith("fake was computed before an earlier backward") and "detach() it" in verdict.advice
    step(torch.detach)
