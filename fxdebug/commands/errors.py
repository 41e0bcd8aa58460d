"""What a command says when it can't do its job."""

import sys

from fxdebug.text import visible


class BadInput(Exception):
    """The usage or an input is wrong. The message names the cause, and the exit status is 2."""


def complain(problem: object) -> None:
    """Print one line on stderr."""
    print(f"fxdebug: {visible(str(problem))}", file=sys.stderr)


def in_brief(error: BaseException) -> str:
    """Someone else's exception as part of one line."""
    message = " ".join(str(error).split())
    if len(message) > 300:
        message = f"{message[:300]}..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def unreadable(path: object, error: OSError) -> BadInput:
    """The complaint about a file that wouldn't open."""
    reason = "no such file" if isinstance(error, FileNotFoundError) else f"can't be read: {error.strerror}"
    return BadInput(f"{path}: {reason}")
