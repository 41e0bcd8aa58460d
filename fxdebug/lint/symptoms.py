"""What a training's history shows. A suspect that some people mean is reported only with one of these symptoms."""

import math
from collections.abc import Callable, Collection, Sequence
from statistics import fmean, pstdev

from fxdebug.job.history import Row

VANISHED = 1e-3  # of the highest learning rate so far
_NEGLIGIBLE_RATE = 1e-9  # ReduceLROnPlateau stops above this
_LONG = 200  # steps
_SOLVED = 1e-4  # a loss


class Progress:
    """One training's steps so far."""

    def __init__(self, rows: Sequence[Row], first_loss: float | None = None) -> None:
        """`first_loss` is that of an earlier `Progress`, since a long history has lost most of its first rows."""
        self._rows = rows
        self.steps = rows[-1].step - rows[0].step + 1 if rows else 0
        losses = [loss for row in rows if math.isfinite(loss := row.series.get("loss", math.nan))]
        self.late_losses = losses[-max(len(losses) // 4, 1) :]
        self.last_loss = fmean(self.late_losses) if losses else math.nan
        if first_loss is None:
            first_loss = max(fmean(losses[:3]), fmean(losses[:10])) if losses else math.nan
        self.first_loss = first_loss
        self.rates = [(row.step, row.series["lr"]) for row in rows if "lr" in row.series]
        self.peak_rate = max((rate for _, rate in self.rates), default=0.0)

    def has_trained(self, weights: Collection[int]) -> bool:
        """Whether any of the weights with these ids has had a gradient in the last quarter of the steps."""
        late = self._rows[-max(len(self._rows) // 4, 1) :]
        return any(
            norm and key in weights for row in late for key, norm in zip(row.parameters, row.grad_norms, strict=True)
        )

    def vanished_from(self, limit: float) -> int | None:
        """The step from which the learning rate has stayed at or below the limit, if that is most of the run."""
        first = None
        for step, rate in reversed(self.rates):
            if not rate <= limit:
                break
            first = step
        return first if first is not None and self.rates[-1][0] - first > self.steps / 2 else None


Symptom = Callable[[Progress], bool]


def has_lasted(progress: Progress) -> bool:
    """The symptom of a suspect that only has to last, and so be no warm-up."""
    return True


def never(progress: Progress) -> bool:
    """The symptom of a suspect that is too often meant to be reported. It is only a lint."""
    return False


def is_unsolved(progress: Progress) -> bool:
    return abs(progress.last_loss) > _SOLVED


def is_flat(progress: Progress) -> bool:
    """Whether the loss has fallen by under 5%, or by under 25% and no more than its noise explains."""
    if not is_unsolved(progress):
        return False
    fall, size = progress.first_loss - progress.last_loss, abs(progress.first_loss)
    return fall < 0.05 * size or fall < min(1.5 * pstdev(progress.late_losses), 0.25 * size)


def is_flat_or_long(progress: Progress) -> bool:
    """The symptom of a suspect that only wastes time, which a short job that learns can spare."""
    return is_flat(progress) or progress.steps >= _LONG


def is_stuck(progress: Progress) -> bool:
    """Whether the loss is still above a fifth of where it began. Learning only the mean may take it that far."""
    return is_flat(progress) or (is_unsolved(progress) and progress.last_loss > progress.first_loss / 5 > 0)


def has_not_halved(progress: Progress) -> bool:
    return is_flat(progress) or (is_unsolved(progress) and progress.last_loss > progress.first_loss / 2 > 0)


def is_constant(progress: Progress) -> bool:
    first = progress.first_loss
    return is_unsolved(progress) and all(math.isclose(loss, first, rel_tol=1e-3) for loss in progress.late_losses)


def has_collapsed(progress: Progress) -> bool:
    """Whether every recent loss is small, so that no batch has held a surprise."""
    return bool(progress.late_losses) and max(progress.late_losses) < progress.first_loss / 10


def has_no_rate(progress: Progress) -> bool:
    return progress.vanished_from(min(VANISHED * progress.peak_rate, _NEGLIGIBLE_RATE)) is not None


def has_lost_its_rate_early(progress: Progress) -> bool:
    """Whether the rate was gone, or nearly so, for most of the run, with much still to learn."""
    is_tiny = progress.vanished_from(VANISHED * progress.peak_rate) is not None
    return has_no_rate(progress) or (is_tiny and is_stuck(progress))
