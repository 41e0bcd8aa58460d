import random

import pytest

from fxdebug.analysis import trends
from fxdebug.schema.data import Failure, History, Run

CALM, RISING = [1.0] * 40, [3.0**n for n in range(1, 11)]


def history(**series):
    steps = tuple(range(1, len(series["loss"]) + 1))
    return History(steps, {name: tuple(curve) for name, curve in series.items()}, None)


def hints(**series):
    found = history(loss=CALM + RISING, **series)
    found = History(found.steps, found.series, trends.find_onset(found))
    failure = Failure("divergence", "update", None, (), "Divergence", "", ())
    return "\n".join(finding.text for finding in trends.findings(Run("Net", failure, (), (), history=found)))


@pytest.mark.parametrize("seed", range(10))
def test_the_onset_is_where_the_rise_began_and_noise_has_none(seed):
    generator = random.Random(seed)
    noise = [generator.lognormvariate(0, 0.3) for _ in range(50)]
    assert 39 <= trends.find_onset(history(loss=[a * b for a, b in zip(CALM + RISING, noise, strict=True)])) <= 43
    assert trends.find_onset(history(loss=[*noise, "nan"])) is None


@pytest.mark.parametrize("loss", [[*CALM, 1e30, "inf"], [*CALM, 1e6, 1e3, 10, *CALM, "nan"], [1.0, "nan"]])
def test_a_sudden_failure_has_none_even_after_a_spike(loss):
    assert trends.find_onset(history(loss=loss)) is None


def test_an_overflow_counts_as_a_step_of_the_rise_that_led_to_it():
    assert trends.find_onset(history(loss=[*CALM, 60, 3e12, "inf"])) == 41
    assert trends.find_onset(history(loss=[*CALM, 60, 70, "nan"])) is None


def test_a_loss_that_only_comes_back_from_a_low_has_none():
    assert trends.find_onset(history(loss=[5.0, *[1e-4] * 40, *CALM, "nan"])) is None


def test_a_rise_in_stages_began_with_the_first():
    assert trends.find_onset(history(loss=[*CALM, *[1e3] * 30, *[1e6] * 9])) == 41


def test_the_gradient_norm_can_give_it():
    assert trends.find_onset(history(loss=[1.0] * 50, grad_norm=CALM + RISING)) == 41


@pytest.mark.parametrize(
    ("rates", "phrase"),
    [
        ([0.1] * 39 + [9.0] * 11, "jumped from 0.1 to 9"),
        ([n / 10 for n in range(50)], "was rising"),
        ([0.1] * 50, "stood at 0.1"),
    ],
)
def test_the_learning_rate_is_described_as_it_was(rates, phrase):
    assert hints(lr=rates).startswith(f"the learning rate {phrase}")


@pytest.mark.parametrize(("after", "is_named"), [(80.0, True), (4.0, False)])
def test_inputs_are_named_only_if_they_changed(after, is_named):
    assert ("the inputs changed" in hints(lr=[0.1] * 50, input_max=[3.0] * 39 + [after] * 11)) == is_named


def test_clipping_is_missed_only_where_there_is_none():
    assert "not in use" in hints(lr=[0.1] * 50) and "not in use" not in hints(lr=[0.1] * 50, max_norm=[1.0] * 50)
