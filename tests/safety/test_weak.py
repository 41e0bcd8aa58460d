import sys

from fxdebug.safety.weak import WeakTable


class Key:
    __hash__ = None  # keys count by identity


def test_an_entry_goes_with_its_key_and_no_python_runs_for_it():
    table, key, calls = WeakTable(), Key(), []
    table[key] = "item"
    assert (table[key], table.setdefault(key, "other"), table.get(Key())) == ("item", "item", None)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    del key
    sys.setprofile(None)
    assert (len(table), calls) == (0, [])


def test_dropping_an_entry_may_end_anothers_key():
    table, first, second, third = WeakTable(), Key(), Key(), Key()
    table[first], table[second], table[third] = second, None, None
    del second
    table.keep_latest(1)
    assert (len(table), third in table) == (1, True)
    table.keep_latest(0)
    assert not table
