import math
import random

import pytest

from fxdebug.observers.divergence import LossTrend


def alarms(losses, is_wild=False):
    trend = LossTrend()
    return [step for step, loss in enumerate(losses, 1) if trend.has_just_diverged(loss, lambda: is_wild)]


def noisy(levels, seed=0):
    generator = random.Random(seed)
    return [level * generator.lognormvariate(0, 0.4) for level in levels]


@pytest.mark.parametrize(
    "losses",
    [
        [2.0] * 50 + [1e6] * 200,
        [2.0] * 50 + [2 * 1.6**n for n in range(100)],
        [2.0] + [1e9] * 60,
        [2.0] * 50 + [math.nan] + [1e6] * 60,
    ],
    ids=["a jump", "a runaway", "from the second step", "past a NaN"],
)
def test_a_loss_that_shoots_up_and_stays_is_reported_once(losses):
    assert len(alarms(noisy(losses))) == 1


def test_a_second_divergence_after_a_recovery_is_another():
    assert len(alarms(([2.0] * 50 + [1e6] * 50) * 2)) == 2


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "losses",
    [
        [2.0] * 50 + [1e6] + [2.0] * 50,
        [2.0] * 50 + [2 + 1e8 * 0.7**n for n in range(100)],
        [30 * math.sin(n / 9) + 0.001 for n in range(500)],
        [0.5 + (n / 5) ** 2 for n in range(2000)],
        [1.003**n for n in range(4000)],
        [1e-6] * 50 + [1e-2] * 50,
        [-(1.5**n) for n in range(60)],
    ],
    ids=["a spike", "a slow recovery", "swings", "growing returns", "smooth growth", "tiny", "falling"],
)
def test_a_healthy_loss_is_not(losses, seed):
    assert not alarms(noisy(losses, seed))


def falls(sizes, gradients_grow=True):
    """How often a negative loss of these sizes is reported."""
    trend, count = LossTrend(), 0
    for size in sizes:
        trend.has_gradient_jumped(size if gradients_grow else 1.0)
        count += trend.has_just_diverged(-size, lambda: False)
    return count


@pytest.mark.parametrize(
    "sizes", [[math.exp(n * n / 150) for n in range(60)], [(1 + n / 8) ** 6 for n in range(250)]], ids=["faster", "far"]
)
def test_a_negative_loss_that_runs_away_is_reported_once_if_its_gradients_grow_too(sizes):
    assert (falls(noisy(sizes)), falls(noisy(sizes), gradients_grow=False)) == (1, 0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "sizes",
    [
        [min((1 + n / 8) ** 6, 1e7) for n in range(300)],
        [min((1 + n) ** 4, 1e7) for n in range(300)],
        [1 + n**2.3 for n in range(1000)],
        [1.0] * 50 + [1e6] * 100,
    ],
    ids=["an actor", "a fast actor", "a critic", "a new weight"],
)
def test_one_that_slows_down_is_not(sizes, seed):
    assert not falls(noisy(sizes, seed))


def test_a_loss_that_stays_a_few_times_too_high_is_reported_only_if_the_updates_are_wild():
    losses = noisy([3.5] * 10 + [30.0] * 100)
    assert (len(alarms(losses, is_wild=True)), len(alarms(losses))) == (1, 0)


@pytest.mark.parametrize("later", [[3.5 + 300 * 0.93**n for n in range(100)], [5.0] * 100, [30.0] * 20 + [1.0] * 80])
def test_wild_updates_are_not_reported_if_the_loss_recovers_or_stays_near_its_start(later):
    assert not alarms([3.5] * 10 + later, is_wild=True)
