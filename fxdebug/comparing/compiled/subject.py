"""The side whose compiled code is checked, and how its eager code comes out."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fxdebug import compat
from fxdebug.capture.random_state import keeping_the_streams
from fxdebug.comparing import results
from fxdebug.comparing.compiled.outcomes import Outcome, outcome_of
from fxdebug.comparing.compiled.rounding import FEW, Baseline, Rounding
from fxdebug.comparing.sides import Side, SideRun

_BEYOND_CHANCE = 2.5  # times the difference that other draws make


@dataclass
class Subject:
    side: Side
    ran: SideRun  # its recorded run
    backward: bool
    rounding: Rounding

    @functools.cached_property
    def baseline(self) -> Baseline:
        return Baseline(self._eagerly, self.rounding)

    @property
    def eager(self) -> Outcome:
        return self.baseline.outcome

    def is_beyond_chance(self, outcome: Outcome) -> bool:
        """Whether some result is much further from the eager one than other random numbers would take it."""
        with keeping_the_streams():
            for device in {value.device for op in self.ran.tape.ops for value in op.outputs} | {torch.device("cpu")}:
                torch.rand(1, device=device)
            by_chance = results.errors_between(self._eagerly().results, self.eager.results)
        least = self.rounding.least_tolerance(0)
        return any(
            error > max(least, _BEYOND_CHANCE * by_chance[place])
            for place, error in results.errors_between(outcome.results, self.eager.results).items()
            if place in by_chance and (not by_chance[place] or self.eager.results[place].data.numel() >= FEW)
        )

    def _eagerly(self, **options: Any) -> Outcome:
        with compat.forced_eager():
            return outcome_of(self.side, backward=self.backward, reach=self.ran.reach, **options)
