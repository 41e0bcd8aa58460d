"""Which process a journal is of, and whether that still lives."""

import functools
import os
import socket

import psutil

from fxdebug.safety.interrupts import suppress
from fxdebug.schema.journal import Identity

_SLACK = 2  # seconds. The start of a process is reckoned from that of the machine, which moves with its clock.


def own_identity() -> Identity:
    return Identity(*_host(), os.getpid(), psutil.Process().create_time(), os.getppid())


def is_on_this_host(identity: Identity) -> bool:
    name, started = _host()
    return identity.host == name and abs(identity.host_started - started) < _SLACK


def is_alive(identity: Identity) -> bool:
    """Ask this only of a process on this host."""
    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(identity.pid)
        return abs(process.create_time() - identity.started) < _SLACK and process.status() != psutil.STATUS_ZOMBIE
    return False


@functools.cache
def _host() -> tuple[str, float]:
    with suppress(psutil.Error):
        return socket.gethostname(), psutil.Process(1).create_time()
    return socket.gethostname(), psutil.boot_time()
