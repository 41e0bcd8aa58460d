"""Keeping work that is done at every step to a small share of the job's time."""

import time


class Budget:
    """Ask `has_time`, and after the work call `spend`. Slow steps all get their turn, and quick ones some of them."""

    _began = 0.0
    _spent_before = 0.0
    _earned_at = 0.0  # the time by which the job has earned what was spent

    def __init__(self, share: float, allowance: float = 0.02) -> None:
        """`allowance` is the seconds that the work may take at once."""
        self._share, self._allowance = share, allowance

    def has_time(self) -> bool:
        self._began = time.perf_counter()
        return (self._earned_at - self._began) * self._share < self._allowance

    def spend(self) -> None:
        """Charge the work. One slow turn is forgiven, since the system may have paused the process in it."""
        spent = time.perf_counter() - self._began
        charged = spent if spent < self._allowance else min(spent, self._spent_before)
        self._spent_before = spent
        self._earned_at = max(self._earned_at, self._began) + charged / self._share
