import dataclasses
import random

import pytest

from fxdebug.analysis import trends
from fxdebug.analysis.finding import Rank
from fxdebug.analysis.onset import dated, find_onset
from fxdebug.schema.data import Failure, History, Run

CALM, RISING = [1.0] * 40, [3.0**n for n in range(1, 11)]


def history(**series):
    steps = tuple(range(1, len(series["loss"]) + 1))
    return History(steps, {name: tuple(curve) for name, curve in series.items()}, None)


def findings(kind="divergence", optimiser="SGD", groups=(), **series):
    found = history(**{"loss": CALM + RISING, "lr": [0.1] * 50} | series)
    found = dataclasses.replace(found, optimiser=optimiser, param_groups=groups)
    failure = Failure(kind, "update", None, (), "Divergence", "", ())
    return trends.findings(Run("Net", failure, (), (), history=dated(found, has_diverged=kind == "divergence")))


def cause(**series):
    first = findings(**series)[0]
    assert first.rank == Rank.ROOT and first.advice
    return first.text


@pytest.mark.parametrize("seed", range(10))
def test_the_onset_is_where_the_rise_began_and_noise_has_none(seed):
    generator = random.Random(seed)
    noise = [generator.lognormvariate(0, 0.3) for _ in range(50)]
    assert 39 <= find_onset(history(loss=[a * b for a, b in zip(CALM + RISING, noise, strict=True)])) <= 43
    assert find_onset(history(loss=[*noise, "nan"])) is None


@pytest.mark.parametrize("loss", [[*CALM, 1e30, "inf"], [*CALM, 1e6, 1e3, 10, *CALM, "nan"], [1.0, "nan"]])
def test_a_sudden_failure_has_none_even_after_a_spike(loss):
    assert find_onset(history(loss=loss)) is None


def test_an_overflow_counts_as_a_step_of_the_rise_that_led_to_it():
    assert find_onset(history(loss=[*CALM, 60, 3e12, "inf"])) == 41
    assert find_onset(history(loss=[*CALM, 60, 70, "nan"])) is None


def test_a_loss_that_only_comes_back_from_a_low_has_none():
    assert find_onset(history(loss=[5.0, *[1e-4] * 40, *CALM, "nan"])) is None


def test_a_rise_in_stages_began_with_the_first():
    assert find_onset(history(loss=[*CALM, *[1e3] * 30, *[1e6] * 9])) == 41


def test_the_gradient_norm_can_give_it():
    assert find_onset(history(loss=[1.0] * 50, grad_norm=CALM + RISING)) == 41


@pytest.mark.parametrize("rest", [[4e13, 5e33, "inf"], [2e4, 1e4, 3e4, 1e9], [1e4] * 30])
@pytest.mark.parametrize("calm", [1, 2, 3])
def test_a_rise_in_the_first_steps_is_dated_to_its_first_high_loss(calm, rest):
    assert find_onset(history(loss=[*[3.5] * calm, 1.6e4, *rest])) == calm + 1


def test_a_mild_rise_has_an_onset_only_if_it_is_known_to_be_a_divergence():
    mild = history(loss=CALM + [4.0, 5.0] * 20)
    assert [dated(mild, has_diverged=known).onset for known in (True, False)] == [41, None]


@pytest.mark.parametrize(
    ("rates", "phrase"),
    [
        ([0.1] * 39 + [9.0] * 11, "jumped from 0.1 to 9 at step 40; check"),
        ([0.1] * 35 + [1.0] * 4 + [9.0] * 11, "jumped from 0.1 to 1 at step 36"),
        ([0.1] * 39 + [0.2] * 11, "jumped from 0.1 to 0.2"),
        ([9.0] * 5 + [0.1] * 34 + [9.0] * 11, "jumped from 0.1 to 9 at step 40, in a restart"),
        ([n / 10 for n in range(50)], "was rising, and stood at 3.9"),
        ([0.1] * 45 + [9.0] * 5, "unstable at a learning rate of 0.1"),
        ([0.1] * 50, "unstable at a learning rate of 0.1"),
    ],
)
def test_the_learning_rate_is_described_as_it_was_before_the_turn(rates, phrase):
    assert phrase in cause(lr=rates)


def test_the_first_steps_of_a_warm_up_are_no_jump():
    assert "was rising" in cause(loss=CALM[:5] + RISING, lr=[1e-8 + n / 10 for n in range(15)])


@pytest.mark.parametrize(
    ("inputs", "phrase"),
    [
        ([3.0] * 39 + [80.0] * 11, "the inputs changed at step 40: their largest value went from 3 to 80"),
        ([3.0] * 33 + [80.0] * 17, "the inputs changed at step 34: their largest value went from 3 to 80"),
        ([3.0] * 39 + [80.0] + [3.0] * 10, "the batch of step 40 held 80, where the inputs had stayed within 3"),
        ([3 * 1.1**n for n in range(50)], "the inputs had grown: their largest value went from 4.39"),
        ([3.0] * 39 + [4.0] * 11, "the training became unstable"),
        ([3.0] * 29 + [80.0] + [3.0] * 20, "the training became unstable"),
        ([3.0] * 46 + [80.0] * 4, "the training became unstable"),
    ],
)
def test_inputs_are_named_only_if_they_changed_in_time(inputs, phrase):
    assert cause(input_max=inputs).startswith(phrase)


def leap(at, **series):
    calm = at - 1
    usual = {"loss": [*CALM[:calm], 1e10, 1e17, "inf"], "grad_norm": [*CALM[:calm], 1e5, 1e15], "lr": [0.1] * (at + 1)}
    return [finding.text for finding in findings("nonfinite", **usual | series)]


@pytest.mark.parametrize(
    ("at", "series"),
    [(4, {}), (41, {"lr": [n / 100 for n in range(42)]}), (41, {"input_elements": [8] * 35 + [64] * 7})],
    ids=["early", "in a warm-up", "after larger batches"],
)
def test_a_loss_that_leaps_by_itself_is_the_only_cause(at, series):
    (said,) = leap(at, **series)
    assert said.startswith(f"the loss leapt from 1 to 1e+10 at step {at},")


@pytest.mark.parametrize(
    ("series", "phrase"),
    [
        ({"lr": [0.1] * 39 + [9.0] * 3}, "the learning rate jumped"),
        ({"input_max": [3.0] * 40 + [1e5, 3.0]}, "the batch of step 41"),
        ({"input_elements": [8] * 40 + [4096] * 2}, "the inputs changed at step 41"),
        ({"grad_norm": [*CALM[:39], 50.0, 1e5, 1e15]}, "the training became unstable"),
    ],
)
def test_a_leap_that_something_brought_about_is_put_down_to_that(series, phrase):
    assert leap(41, **series)[0].startswith(phrase)


@pytest.mark.parametrize(("between", "first"), [(4.0, "the learning rate jumped"), (300.0, "the batch of step 41")])
def test_a_bad_batch_is_the_cause_only_if_the_job_did_not_survive_it(between, first):
    loss = [6.0, *[0.2] * 39, 500.0, *[between] * 5, 3e3, 5e9, 1e30, "inf"]
    found = findings("nonfinite", loss=loss, lr=[0.02] * 45 + [2.0] * 5, input_max=[3.0] * 40 + [24.0] + [3.0] * 9)
    assert found[0].text.startswith(first)
    assert any("jumped from 0.02 to 2" in finding.text for finding in found)


def test_a_noisy_negative_loss_has_no_floor_but_one_that_turns_upwards_has():
    assert "without bound" in cause(kind="nonfinite", loss=[*[-6.0] * 40, -23, -22, -140, -8e3, -4e11, "-inf"])
    assert "unstable" in cause(kind="nonfinite", loss=[1.0, *[-500.0] * 39, -400, 9e3, 1e6, 4e11, "inf"])


@pytest.mark.parametrize(
    ("optimiser", "groups"),
    [
        ("SGD", [{"momentum": 0.99}]),
        ("SGD", [{"maximize": 0.0}, {"maximize": 1.0}]),
        ("SGD", [{"lr": 0.1, "weight_decay": 5.0}]),
        ("SGD", [{"lr": 1e3, "weight_decay": 0.1}]),
        ("Adam", [{"lr": 0.1, "weight_decay": 120.0}]),
    ],
)
def test_settings_that_prove_nothing_are_not_blamed(optimiser, groups):
    assert "unstable" in cause(optimiser=optimiser, groups=tuple(groups))


def test_clipping_is_advised_only_where_there_is_none_and_it_would_bound_the_step():
    assert "nothing clips" in cause()
    assert "clip" not in cause(max_norm=[1.0] * 50) + cause(optimiser="AdamW")


def test_a_loss_that_has_only_grown_does_not_explain_a_nan():
    grown = [*CALM, *[15.0] * 9, "nan"]
    assert {finding.rank for finding in findings("nonfinite", loss=grown, lr=[0.1] * 39 + [1.0] * 11)} == {Rank.DETAIL}
    assert "unstable" in cause(kind="nonfinite", loss=[*CALM, *RISING[:9], "nan"])


@pytest.mark.parametrize(("norms", "calm"), [([12.0 * n for n in range(1, 16)], None), ([0.01] * 14 + [1e9], 14)])
def test_a_weight_that_blows_up_explains_a_sudden_nan_and_one_that_grows_from_zero_does_not(norms, calm):
    found = history(loss=[*CALM[:15], "nan"], lr=[0.1] * 15)
    found = dataclasses.replace(found, weight_norms={"w": tuple(norms)}, first_weight_norms={"w": 0.0})
    found = dated(found, has_diverged=False)
    run = Run("Net", Failure("nonfinite", "forward", None, (), "", "", ()), (), (), history=found)
    assert (found.onset, found.calm_until, bool(trends.findings(run))) == (None, calm, calm is not None)


@pytest.mark.parametrize(("peak", "goes_on"), [(99, True), (42, False)])
def test_a_warm_up_is_said_to_go_on_only_if_it_does(peak, goes_on):
    said = cause(lr=[min(step, peak) / 10 for step in range(1, 51)])
    assert "was rising" in said and ("still rising" in said) == ("a warm-up that ends there" in said) == goes_on
