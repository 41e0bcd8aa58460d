"""Talk to the person at the terminal, one thread at a time."""

import os
import sys
import threading

from fxdebug.safety.interrupts import let_through

_lock = threading.RLock()


def floor() -> threading.RLock:
    """The lock that a thread holds for as long as it uses the prompt."""
    return _lock


def say(text: str) -> None:
    """Print to stdout in one write, so that threads never split each other's lines."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(f"{text}\n".encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def ask(prompt: str) -> str | None:
    """One line of input, or None when no more can come."""
    try:
        return input(prompt).strip()
    # A closed or captured stdin, none at all, and a notebook without a front end all mean "nobody there".
    except (EOFError, OSError, ValueError, RuntimeError) as error:
        let_through(error)
        say("")
        return None


def _renew_lock() -> None:
    """Give a forked child a lock of its own, since the thread that held the old one stayed in the parent."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
