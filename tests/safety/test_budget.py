import types

import pytest

from fxdebug.safety import budget


@pytest.mark.parametrize(("durations", "has_time"), [([1e-5, 1, 1e-5], True), ([1e-5, 1, 1], False)])
def test_one_stall_is_forgiven_and_a_slow_disk_is_not(monkeypatch, durations, has_time):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(budget, "time", clock)
    work = budget.Budget(0.001)
    for seconds in durations:
        assert work.has_time()
        clock.now += seconds
        work.spend()
    assert work.has_time() == has_time
