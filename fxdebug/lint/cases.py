"""Keeping each finding until it is proved or refuted, and reporting the proved ones."""

import copy
import dataclasses
import math
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxdebug.blame.blame import Blame
from fxdebug.calls import ranks
from fxdebug.capture.source import Sources
from fxdebug.capture.tape import Tape, Value
from fxdebug.job.check import Check
from fxdebug.job.history import Log
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.lint.findings import Finding, own_line
from fxdebug.lint.job_facts import JobFacts
from fxdebug.lint.lint_lines import LintLines
from fxdebug.lint.symptoms import VANISHED, Progress, has_lasted, is_flat
from fxdebug.lint.weights import WatchedWeights
from fxdebug.reporting import publish
from fxdebug.reporting.describe import Moment
from fxdebug.schema.data import Mistake, Weight
from fxdebug.schema.wording import rough

# A suspect may be a warm-up. In a job that goes on, it is reported after so many steps with a flat loss, or without.
_PATIENCE, _LONG_PATIENCE = 500, 5000
_LEAST_STEPS = 40  # for a symptom to show in a job that ends sooner
_MAX_OTHERS = 2  # further mistakes that one report names


@dataclass
class Scene:
    """What a report shows beside its finding."""

    check: Check
    tape: Tape
    losses: Sequence[Value] = ()
    weights: Sequence[Weight] = ()
    weight_values: dict[str, Value] = field(default_factory=dict)
    rank: int | None = field(default_factory=lambda: ranks.place()[0])  # a job may have left its group by its end
    process: int = field(default_factory=os.getpid)  # a forked child inherits the case


@dataclass
class Case:
    finding: Finding
    scene: Scene
    seen: int = 1
    missed: int = 0  # inspected steps since it was last seen


class Training:
    """The open cases of one optimiser, or of the backward passes that no optimiser follows."""

    def __init__(self, job: JobFacts, first_pass: int) -> None:
        self.job = job
        self.first_pass = first_pass
        self.log = Log()  # of its losses, where the job's history has none
        self.cases: dict[Hashable, Case] = {}
        self.memory: dict[Hashable, Any] = {}  # what the rules carry from step to step
        self.fewest_fed = math.inf  # weights that got a gradient in one step
        self.peak_rate = 0.0
        self._told: set[str] = set()
        self._first_loss: float | None = None

    def add_step(self, found: Iterable[tuple[Finding, Scene]], lines: LintLines) -> None:
        """Take in an inspected step's findings, in the order of their rules, and drop those that have stopped."""
        earlier, self.cases = self.cases, {}
        for finding, scene in found:
            if finding.key not in self.cases:
                before = earlier.pop(finding.key, None)
                case = self.cases[finding.key] = Case(finding, scene, before.seen + 1 if before else 1)
                if case.seen >= finding.times:
                    tell_lint(finding, scene.check, lines)
        self.cases |= {key: dataclasses.replace(case, missed=1) for key, case in earlier.items() if not case.missed}

    def judge(self, tracked: TrackedOptimiser | None, weights: WatchedWeights, *, is_over: bool) -> None:
        """Report the cases that are proved by now, all in one report."""
        log = self.log if tracked is None or tracked.is_ignored else tracked.log
        progress = Progress(log.rows.entries(), self._first_loss)
        if progress.steps >= 10:
            self._first_loss = progress.first_loss
        cases = [case for case in self.cases.values() if case.finding.wording not in self._told]
        weights.measure(w for case in cases for one in case.finding.unmoved if (w := one.ref()) is not None)
        proved = [case for case in cases if _is_proved(case, progress, is_over=is_over)]
        if proved:
            self._told.update(case.finding.wording for case in proved)
            report([case.finding for case in proved], proved[0].scene, tracked, log, progress)


def _is_proved(case: Case, progress: Progress, *, is_over: bool) -> bool:
    finding = case.finding
    if case.seen < finding.times or any(weight.has_moved for weight in finding.unmoved):
        return False
    if finding.starved and progress.has_trained({weight.id for weight in finding.starved}):
        return False
    if finding.symptom is None:
        return True
    is_explained = case.scene.check.incidents.reports > 0  # an earlier failure may be behind any symptom
    patience = _PATIENCE if is_flat(progress) and not finding.may_be_a_long_start else _LONG_PATIENCE
    return progress.steps >= (_LEAST_STEPS if is_over else patience) and not is_explained and finding.symptom(progress)


def tell_lint(finding: Finding, check: Check, lines: LintLines) -> None:
    if check.options.lint and finding.is_a_lint:
        from fxdebug.analysis.mistakes import WORDINGS

        words = WORDINGS[finding.wording]
        message = f"{words.cause}; {words.advice}".format(**finding.names)
        lines.tell(words.rule, Sources().frames(own_line(finding.stack)), message)


def report(
    findings: Sequence[Finding], scene: Scene, tracked: TrackedOptimiser | None, log: Log, progress: Progress
) -> None:
    """Report the first finding, and name the others with it. Every rank has the same, so only the first reports."""
    from fxdebug.analysis.mistakes import WORDINGS

    finding, *others = findings
    if scene.process != os.getpid() or (scene.rank and not finding.is_of_this_rank):
        return
    # The first mistake explains a loss that doesn't fall, which is then no proof of another.
    others = [other for other in others if other.symptom in (None, has_lasted)][:_MAX_OTHERS]
    words, red = WORDINGS[finding.wording], finding.red
    tape = copy.copy(scene.tape)
    tape.losses = scene.losses if tape.is_block or tape.losses else ()
    blame = Blame(tape, "mistake", words.phase, red, "", "Mistake", related=list(finding.related))
    blame.sequel = [] if red is None or red in tape.ops else [red]
    blame.circumstances["mistakes"] = [(one.wording, _numbers(progress) | one.names) for one in (finding, *others)]
    blame.mistake = Mistake(words.rule, "", tuple(scene.weights))
    blame.weights = scene.weight_values
    history = log.history(None, {}, {})
    blame.history = history if history.steps else None
    publish.report_mistake(scene.check, blame, None if tracked is None else Moment(tracked, max(tracked.steps, 1)))


def _numbers(progress: Progress) -> dict[str, object]:
    """What any wording may say of the whole training."""
    return {
        "steps": f"{progress.steps:,}",
        "peak_rate": rough(progress.peak_rate),
        "vanished_from": f"{progress.vanished_from(VANISHED * progress.peak_rate) or 1:,}",
    }
