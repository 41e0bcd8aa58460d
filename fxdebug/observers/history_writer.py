"""Writing each update into its optimiser's history."""

from array import array

from fxdebug.job.history import Row
from fxdebug.job.observer import Observer, Update


class HistoryWriter(Observer):
    def update_ended(self, update: Update) -> None:
        tracked, norms, step = update.tracked, update.norms, update.step
        if tracked.is_ignored:
            return
        if norms is None:
            row = Row(update.number, update.series)
        else:
            reads = tracked.weight_check.reads
            gradients = array("d", norms.grad_norms)  # a quarter of a list's memory
            row = Row(update.number, update.series, norms.ids, reads.norms, gradients, not reads.has_skipped)
        tracked.log.add(row, step.peaks)
        if step.outlier is not None:
            step.outlier.step = update.number
            tracked.outlier = step.outlier
