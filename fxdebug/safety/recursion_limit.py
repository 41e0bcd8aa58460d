"""Room on the stack for our own frames, so that a module that calls itself gets as deep as it does in a plain run.

A module's call takes four frames, and up to seven when it is checked. So while anything is checked, Python's real
limit is twice the one that the program sets and sees.
"""

import sys
from sys import getrecursionlimit, setrecursionlimit

_MOST_ADDED = 4000  # frames. Many more could overflow the C stack, where the program would get a RecursionError.
_LARGEST = 2**31 - 1

_added = 0


def _get() -> int:
    return getrecursionlimit() - _added


def _set(limit: int, /) -> None:
    global _added
    added = min(limit, _MOST_ADDED, _LARGEST - limit)
    setrecursionlimit(limit + added)
    _added = added


def put_in() -> None:
    if sys.getrecursionlimit is getrecursionlimit:
        _set(_get())
        sys.getrecursionlimit, sys.setrecursionlimit = _get, _set


def take_out() -> None:
    global _added
    if sys.getrecursionlimit is _get:
        sys.getrecursionlimit, sys.setrecursionlimit = getrecursionlimit, setrecursionlimit
        limit, _added = _get(), 0
        setrecursionlimit(limit)
