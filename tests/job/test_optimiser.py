import itertools

import pytest
import torch

from fxdebug.job.optimiser import TrackedOptimiser


def tracked():
    return TrackedOptimiser(torch.optim.SGD([torch.zeros(1, requires_grad=True)]))


def numbers(turns, before=None):
    """The step that is under way as each turn begins. A letter is an optimiser."""
    optimisers = {name: tracked() for name in turns}
    found = []
    for name in turns:
        found.append(optimisers[name].under_way)
        optimisers[name].count_step(before)
        before = optimisers[name]
    return found


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ("aaaa", [1, 2, 3, 4]),
        ("abababab", [1, 1, 2, 2, 3, 3, 4, 4]),
        ("abcabcabc", [1, 1, 1, 2, 2, 2, 3, 3, 3]),
        ("aaabbb", [1, 2, 3, 1, 2, 3]),  # one job after another
    ],
)
def test_optimisers_that_take_turns_share_their_steps(turns, expected):
    assert numbers(turns) == expected


def test_one_that_takes_every_third_turn_goes_by_its_leaders_count():
    assert numbers("aaab" * 4)[-4:] == [10, 11, 12, 12]


def test_an_earlier_job_does_not_shift_the_count():
    earlier = tracked()
    for _ in range(50):
        earlier.count_step(earlier)
    assert numbers("ab" * 6, earlier)[6:] == list(itertools.chain(*zip(range(4, 7), range(4, 7), strict=True)))
