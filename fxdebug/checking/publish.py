"""What happens on a failure: the report is built, saved and printed, and the exception gets its note.

The modules that build and draw a report are imported on the first failure, so a healthy run never loads them.
"""

import dataclasses
import datetime
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from fxdebug import faults
from fxdebug.blame.blame import Blame
from fxdebug.capture.context import unrecorded
from fxdebug.capture.tape import Tape, Value
from fxdebug.checking import ranks
from fxdebug.checking.errors import NOTE_PREFIX, NonFiniteError
from fxdebug.checking.ledger import Check
from fxdebug.checking.options import Options
from fxdebug.gc_pause import collector_paused
from fxdebug.interrupts import Steps, switch
from fxdebug.report import Report, as_report, remember
from fxdebug.schema.data import Flag
from fxdebug.text import visible


@dataclasses.dataclass(frozen=True)
class Unpublished:
    """A failure's report, and all else that it takes to tell of it."""

    report: Report
    blame: Blame
    error: BaseException | None  # None if the failure is only warned of
    options: Options

    def publish(self, stream: TextIO) -> None:
        """Save the files, print the summary and add the note. Each is done even if another fails."""
        from fxdebug.render import display, save, terminal

        saved = save.save_all(self.report, self.options.folder)
        extras: Sequence[Path] = ()
        if self.options.save_tensors and saved.stem is not None:
            with faults.contained("save the failing op's inputs"):
                extras = self._save_inputs(saved.stem)
        if self.error is not None:
            _add_note(self.error, f"see {saved.paths[0]}" if saved.paths else "the report could not be saved")
        with faults.contained("print the summary"):
            terminal.print_summary(self.report, (*saved.paths, *extras), stream)
        display.show_failure(self.report)

    def _save_inputs(self, stem: Path) -> Sequence[Path]:
        from fxdebug.reproducer.script import save_reproducer

        call = self.blame.call
        if call is None:
            return ()
        raised = self.error if self.blame.kind == "exception" else None
        return save_reproducer(
            stem,
            call.func,
            call.args,
            call.kwargs,
            error=raised,
            autocast=call.autocast,
            grad_enabled=call.grad_enabled,
        )


_held_back: list[Unpublished] | None = None


@switch
def holding_back(reports: list[Unpublished]) -> Steps[None]:
    """Collect the block's reports instead of publishing them, but for checks whose user chose a folder."""
    global _held_back
    outer = _held_back
    try:
        _held_back = reports
        yield
    finally:
        _held_back = outer


def make_report(
    tape: Tape, name: str, blame: Blame | None, gradients: dict[Value, Flag | None], step: int | None = None
) -> Report:
    from fxdebug.analysis.diagnose import diagnose
    from fxdebug.blame.build import build_run

    run = build_run(tape, name, blame, gradients)
    with faults.contained("work out the hints"):
        run = diagnose(run)
    rank, world_size = ranks.place()
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    report = as_report(dataclasses.replace(run, step=step, rank=rank, world_size=world_size, time=now))
    remember(report)
    return report


def report_nonfinite(check: Check, blame: Blame) -> NonFiniteError | None:
    """Report an escaped value as the options say. Returns the error to raise, if they say so."""
    choice = check.ledger.options.on_nonfinite
    if choice == "ignore":
        return None
    error = NonFiniteError(blame.sentence()) if choice == "raise" else None
    report_failure(check, blame, error)
    return error


def report_failure(check: Check, blame: Blame, error: BaseException | None) -> None:
    ledger, options = check.ledger, check.ledger.options
    _add_history(check, blame)
    check.failed, ledger.finite_step = True, None
    held_back = _held_back if options.out_dir is None else None
    with faults.contained("report this failure"), unrecorded(), collector_paused():
        if held_back is None and next(ledger.reports) > options.max_reports:
            _mention(check, blame, error)
            return
        unpublished = Unpublished(_describe(check, blame, error), blame, error, options)
        if held_back is None:
            unpublished.publish(sys.stderr)
        else:
            held_back.append(unpublished)


def _describe(check: Check, blame: Blame, error: BaseException | None) -> Report:
    if check.ledger.options.save_tensors and blame.call is None:
        blame.notes.append("No tensors were saved: only those of an op that failed in the forward pass are at hand.")
    if check.name_inputs is not None:
        check.name_inputs()
    report = make_report(blame.tape, check.ledger.name, blame, blame.gradients, check.step)
    if error is not None and blame.kind == "nonfinite" and report.failure is not None:
        from fxdebug.render.wording import headline

        error.args = (f"{headline(report)}: {report.failure.message}",)
    return report


def _mention(check: Check, blame: Blame, error: BaseException | None) -> None:
    """Past `max_reports`: one line. A run that goes on may fail at every step, so it is spared the report."""
    from fxdebug.render.wording import headline

    limit = f"max_reports={check.ledger.options.max_reports}"
    what = f"{check.ledger.name} failed again: {blame.sentence()}"
    if error is not None:
        what = headline(_describe(check, blame, error))
        _add_note(error, f"no picture saved, since {limit} was reached")
    print(f"fxdebug: {visible(what)}; not saved ({limit})", file=sys.stderr)


def _add_note(error: BaseException, text: str) -> None:
    try:
        error.add_note(NOTE_PREFIX + text)
    except (AttributeError, TypeError):  # a frozen dataclass, or a `__notes__` of the user's own
        return


def _add_history(check: Check, blame: Blame) -> None:
    """Hints on a value that came in bad, from what the tape can't know."""
    red = blame.red
    if not isinstance(red, Value) or blame.phase != "forward":
        return
    if red.path and red.gradient_slot:
        blame.hints.append(
            "this input was computed by code that isn't checked; to see where it went bad, put"
            " @fxdebug.checked on the function that makes both calls, or use fxdebug.watch()"
        )
    last, step = check.ledger.finite_step, check.step
    if red.is_parameter and last is not None and last < step:
        blame.hints.append(
            f"the gradients of step {last} were finite, so this parameter went bad between steps {last} and {step}:"
            " look at the optimiser, or at a checkpoint that was loaded in between"
        )
