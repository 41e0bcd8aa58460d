"""The observer that reports memory which grows because a variable keeps each step's graph."""

from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture import specs
from fxdebug.capture.tape import Op
from fxdebug.job.job import Job
from fxdebug.job.memory_log import UPDATES_KEPT, Gauge
from fxdebug.job.observer import Observer, Update
from fxdebug.job.trained_models import TrainedModel
from fxdebug.lint import cases
from fxdebug.lint.findings import Finding
from fxdebug.lint.symptoms import Progress

_LEAST = 64 << 20  # bytes. A sum of a small model's losses keeps graphs too, and does no harm.


class KeptGraphs(Observer):
    _reading: object = None
    _due = _LEAST  # the growth at which it searches next
    _has_reported = False

    def update_ended(self, update: Update) -> None:
        log = Job.current.memory
        if log.at_updates.latest is self._reading:
            return
        self._reading, trained = log.at_updates.latest, update.trained
        if self._has_reported or trained is None or len(log.updates) < UPDATES_KEPT:
            return
        series = max(log.at_updates.latest, key=log.at_updates.readings.growth)
        growth = log.at_updates.readings.growth(series)
        if growth >= self._due and (Job.current.seeks_mistakes or trained.check.options.lint):
            self._due = int(1.25 * growth)
            self._search(update, trained, log.at_updates, series)

    def _search(self, update: Update, trained: TrainedModel, gauge: Gauge, series: str) -> None:
        from fxdebug.analysis import memory
        from fxdebug.memory import holders, lines

        log, around = Job.current.memory, Surroundings()
        piles = holders.piles_in(
            around.variables(), log.updates[0], log.updates[-1], on_the_host=series == "host_memory"
        )
        pile = next((pile for pile in piles if pile.oldest_node is not None and not pile.is_bounded), None)
        growth = memory.growth_in(update.tracked.log.of_series([series]), series)
        if pile is None or growth is None or pile.size < max(_LEAST / 2, gauge.readings.growth(series) / 4):
            return
        self._has_reported = True
        tape = trained.recorded() or trained.tape()
        maker, keeping = lines.maker_of(pile, [tape]), lines.line_that_keeps(pile, around.codes())
        holder = lines.holder_of(pile, maker, keeping)
        red = maker if maker in tape.ops else Op(specs.MARKER, tape.root, keeping)
        names = {"growth": growth, "holds": memory.what_it_holds(holder), "advice": memory.how_to_let_go(holder)}
        finding = Finding("kept-graphs", red, keeping, dict(names))
        rows = update.tracked.log.rows.entries()
        cases.report(
            [finding], cases.Scene(trained.check, tape, tape.losses), update.tracked, update.tracked.log, Progress(rows)
        )
