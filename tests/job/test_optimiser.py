import gc
import itertools
import weakref

import pytest
import torch

import fxdebug
from fxdebug.job.job import Job
from fxdebug.job.optimiser import TrackedOptimiser
from tests.jobs import checking, mlp, regress
from tests.support import failure_of, program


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


def test_a_live_optimiser_keeps_no_later_ones_history():
    first, model = mlp(), mlp()
    with program():
        kept = torch.optim.SGD(first.parameters(), 0.01)
        regress(first, kept, 5)
        later = []
        for _ in range(6):
            optimiser = torch.optim.SGD(model.parameters(), 0.01)
            regress(model, optimiser, 3)
            later.append(weakref.ref(Job.current.optimisers.track(optimiser)))
    gc.collect()
    assert [ref() for ref in later[:-1]] == [None] * 5


def test_a_report_before_the_optimisers_state_is_loaded_does_not_fix_its_count(without_pictures):
    model = mlp()
    earlier, resumed = (torch.optim.Adam(model.parameters()) for _ in range(2))
    regress(model, earlier, 20)
    state = earlier.state_dict()
    del earlier
    gc.collect()
    with checking("trace", model):
        model(torch.full((2, 4), torch.nan))
        resumed.load_state_dict(state)
        regress(model, resumed, 3)
        assert failure_of(model, torch.ones(2, 5), error=RuntimeError).training_step == 24


def test_steps_count_from_the_first_even_if_its_weights_were_made_on_the_tape(without_pictures):
    with program():
        weight = torch.ones(3, requires_grad=True)
        optimiser = torch.optim.SGD([weight], 0.001)
        for step in range(1, 9):
            optimiser.zero_grad()
            (weight - (9 if step == 8 else 0)).log().sum().backward()
            optimiser.step()
    assert fxdebug.last_report().training_step == 8
