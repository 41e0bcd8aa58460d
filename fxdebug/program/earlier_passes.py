"""Keeping the guarded calls of a tape that has ended, since a later loss of the same step may use a NaN of theirs."""

from collections import deque

from fxdebug.capture.recorder import Recorder
from fxdebug.capture.values import Carried
from fxdebug.program.step_reporter import StepReporter

_KEPT = 4  # tapes. A call holds its model and its inputs, and can't be replayed after the model's update anyway.


class EarlierPasses:
    def __init__(self) -> None:
        # For each recent tape None, or its reporter and the recorder which that holds only weakly
        self._latest: deque[tuple[StepReporter, Recorder] | None] = deque()

    @property
    def keeps_any(self) -> bool:
        return any(self._latest)

    def add(self, reporter: StepReporter, recorder: Recorder, carried: Carried) -> None:
        """Take over from a recorder whose tape is ending, if a call's NaN outlives that tape's backward pass."""
        origins = [value.faults[0] for _, tape, value in carried.values() if tape is recorder.tape]
        if reporter.has_run_backward and any(map(reporter.folded_behind, origins)):
            host = Recorder()
            host.join(recorder)
            self._latest.append((reporter, host))
            reporter.move_to(host)
        else:
            self._latest.append(None)
        self._keep_latest(_KEPT)

    def let_go(self) -> None:
        self._keep_latest(0)

    def _keep_latest(self, count: int) -> None:
        while len(self._latest) > count:
            if (oldest := self._latest.popleft()) is not None:
                oldest[0].let_go()
