import itertools

from hypothesis import given
from hypothesis import strategies as st

from fxdebug.job.history import Thinned


@given(st.integers(1, 20), st.integers(1, 3000))
def test_recent_entries_are_kept_in_full_and_older_ones_evenly_from_the_first(size, count):
    thinned = Thinned(size)
    for entry in range(count):
        thinned.append(entry)
    entries = thinned.entries()
    assert len(entries) <= 2 * size and entries[0] == 0
    assert entries[-size:] == list(range(count))[-size:]
    assert len({b - a for a, b in itertools.pairwise(entries[:-size])}) <= 1
