"""Writing each update into its optimiser's history."""

from fxdebug.job.history import Row
from fxdebug.job.observer import Observer, Update


class HistoryWriter(Observer):
    def update_ended(self, update: Update) -> None:
        tracked, norms, step = update.tracked, update.norms, update.step
        if tracked.is_ignored:
            return
        row = Row(update.number, update.series)
        if norms is not None:
            row.parameters = list(map(id, norms.weights))
            row.weight_norms = norms.weight_norms
            row.grad_norms = norms.grad_norms
        tracked.log.add(row, step.peaks)
        if step.outlier is not None:
            step.outlier.step = update.number
            tracked.outlier = step.outlier
