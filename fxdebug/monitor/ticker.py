"""A thread that does one thing at intervals, unseen by the job."""

import _thread
import contextlib
import queue
import signal
from collections.abc import Callable

from fxdebug.safety import faults

_LAST_TICK = 30  # seconds that one may take to finish, as when it draws a report


class Ticker:
    """`threading` doesn't know of its thread, so a job that joins all of its threads doesn't wait for this one."""

    def __init__(self, tick: Callable[[], None], period: float) -> None:
        self._tick, self._period = tick, period
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()  # each says whether to go on
        self._is_alive = _thread.allocate_lock()
        self._is_alive.acquire()
        _thread.start_new_thread(self._run, ())

    def tick_now(self) -> None:
        self._calls.put(True)

    def stop(self) -> None:
        self._calls.put(False)
        self._is_alive.acquire(timeout=_LAST_TICK)

    def _run(self) -> None:
        try:
            if hasattr(signal, "pthread_sigmask"):  # signals from outside are for the job's own threads
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while self._goes_on():
                with faults.contained("watch the job"):
                    self._tick()
        finally:
            self._is_alive.release()

    def _goes_on(self) -> bool:
        with contextlib.suppress(queue.Empty):
            return self._calls.get(timeout=self._period)
        return True


def period_for(stall_after: float) -> float:
    """Seconds between two looks at a job."""
    return min(max(stall_after / 4, 0.05), 1)
