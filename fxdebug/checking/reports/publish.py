"""What happens on a failure: it is counted under its incident, or its report is saved, printed and logged."""

import dataclasses
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from torch import Tensor

from fxdebug import faults
from fxdebug.blame.blame import Blame
from fxdebug.blame.exception import causes
from fxdebug.capture.context import unrecorded
from fxdebug.capture.random_state import keeping_pythons_stream
from fxdebug.checking import ranks
from fxdebug.checking.errors import NOTE_PREFIX, NonFiniteError, is_reported
from fxdebug.checking.ledger import Check
from fxdebug.checking.options import Options
from fxdebug.checking.reports import exit_summary
from fxdebug.checking.reports.describe import Moment, describe, moment_of
from fxdebug.gc_pause import collector_paused
from fxdebug.interrupts import Steps, switch
from fxdebug.report import Report
from fxdebug.text import visible
from fxdebug.training.incidents import Incident
from fxdebug.training.step import latest_step

_logger = logging.getLogger("fxdebug")
_logger.addHandler(logging.NullHandler())


@dataclasses.dataclass(frozen=True)
class Unpublished:
    """A failure's report, and all else that it takes to tell of it."""

    report: Report
    blame: Blame
    error: BaseException | None  # None if the failure is only warned of
    options: Options
    beginning: dict[str, Tensor]  # the call's inputs and random state, for `save_tensors`

    def publish(self, stream: TextIO) -> str:
        """Save the files, print the summary and add the note, each even if another fails. Returns the picture."""
        from fxdebug.render import display, save, terminal

        saved = save.save_all(self.report, self.options.folder)
        extras: Sequence[Path] = ()
        if self.options.save_tensors and saved.stem is not None:
            with faults.contained("save the tensors"):
                extras = self._save_tensors(saved.stem)
        if self.error is not None:
            _add_note(self.error, f"see {saved.paths[0]}" if saved.paths else "the report could not be saved")
        with faults.contained("print the summary"):
            terminal.print_summary(self.report, (*saved.paths, *extras), stream)
        picture = str(saved.paths[0]) if saved.paths else ""
        with faults.contained("log the report"):
            _log(self.report, picture)
        display.show_failure(self.report)
        return picture

    def _save_tensors(self, stem: Path) -> Sequence[Path]:
        from fxdebug.reproducer.script import save_beginning, save_reproducer

        call, beginning = self.blame.call, save_beginning(stem, self.beginning)
        if call is None:
            return beginning
        raised = self.error if self.blame.kind == "exception" else None
        modes = {"autocast": call.autocast, "grad_enabled": call.grad_enabled}
        return (*save_reproducer(stem, call.func, call.args, call.kwargs, error=raised, **modes), *beginning)  # type: ignore[arg-type]


_held_back: list[Unpublished] | None = None
_unsaved: tuple[str, Unpublished] | None = None  # the latest error past `max_reports`, known by its note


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


def report_nonfinite(check: Check, blame: Blame, *, may_raise: bool = True) -> NonFiniteError | None:
    """Report an escaped value as the options say. Returns the error to raise, if they say so."""
    choice = check.ledger.options.on_nonfinite
    if choice == "ignore":
        return None
    if check.presumed is not None:
        check.count_under(check.presumed)
        return None
    error = NonFiniteError(blame.sentence()) if choice == "raise" and may_raise else None
    report_failure(check, blame, error)
    return error


def report_failure(
    check: Check, blame: Blame, error: BaseException | None, moment: Moment | None = None, *, is_last: bool = False
) -> None:
    """`is_last` is for the exception that ends a program, which `max_reports` doesn't hold back."""
    incidents = check.ledger.incidents
    with faults.contained("report this failure"), unrecorded(), collector_paused():
        cause = incidents.behind(blame)
        known = (cause or incidents.repeated_by(blame)) if error is None else None
        if known is not None:
            check.count_under(known, blame, moment.step if moment else None)
        else:
            if cause is not None:
                blame.hints.insert(0, f"this follows from the failure in {cause.began}: {cause.headline}")
            with keeping_pythons_stream():
                _tell(check, blame, error, moment or moment_of(check, blame.tape), is_last)
    check.failed, check.ledger.finite_step = blame.phase != "update", None


def mention_spread(check: Check, moment: Moment) -> None:
    """An update has put a failure that has its report into the weights. A checkpoint may be saved next."""
    incident, (rank, _) = check.ledger.incidents.latest, ranks.place()
    if _held_back is not None or (incident is not None and incident.has_spread):
        return
    if incident is not None:
        incident.has_spread = True
    what = "this" if check.presumed is None or check.rests_on_weights else "a NaN or inf, taken for a repeat of this,"
    where = "" if rank is None else f" on rank {rank}"
    print(f"fxdebug: the update of training step {moment.step:,} spread {what} to the weights{where}", file=sys.stderr)


def has_report(error: BaseException) -> bool:
    """Whether this exception, or one that it re-raises, has a report: given out, or held back."""
    held = [unpublished.error for unpublished in _held_back or ()]
    return any(is_reported(cause) or any(cause is other for other in held) for cause in causes(error))


def save_after_all(error: BaseException) -> None:
    """If this exception, which ends the program, was past `max_reports`, give it its files."""
    if _unsaved is None:
        return
    note, unpublished = _unsaved
    for cause in causes(error):
        notes = getattr(cause, "__notes__", [])
        if any(entry is note for entry in notes) and unpublished.options.max_reports:
            notes.remove(note)
            with unrecorded():
                dataclasses.replace(unpublished, error=cause).publish(sys.stderr)


def _tell(check: Check, blame: Blame, error: BaseException | None, moment: Moment | None, is_last: bool) -> None:
    from fxdebug.render.wording import headline

    ledger, options = check.ledger, check.ledger.options
    ledger.incidents.told += 1
    held_back = _held_back if options.out_dir is None else None
    report, model = describe(check, blame, error, moment)
    latest_step().has_raised |= error is not None
    beginning = check.beginnings.get(model) or next(reversed(check.beginnings.values()), {})
    unpublished = Unpublished(report, blame, error, options, beginning)
    picture = ""
    if held_back is not None:
        held_back.append(unpublished)
    elif next(ledger.incidents.reports) <= options.max_reports or (is_last and options.max_reports):
        picture = unpublished.publish(sys.stderr)
    else:
        _mention(unpublished, headline(report))
    if error is None:
        step = moment.step if moment else report.step or 1
        incident = Incident(headline(report), moment.course if moment else None, step, step, picture)
        incident.is_nonfinite = blame.kind == "nonfinite"
        if ledger.incidents.add(blame, incident) and held_back is None:
            exit_summary.add(incident)


def _mention(unpublished: Unpublished, what: str) -> None:
    """Past `max_reports`: one line."""
    global _unsaved
    limit = f"max_reports={unpublished.options.max_reports}"
    if unpublished.error is not None:
        note = _add_note(unpublished.error, f"no picture saved, since {limit} was reached")
        bare = dataclasses.replace(unpublished.blame, call=None)  # which would keep the op's tensors
        _unsaved = note, dataclasses.replace(unpublished, error=None, blame=bare, beginning={})
    print(f"fxdebug: {visible(what)}; not saved ({limit})", file=sys.stderr)


def _add_note(error: BaseException, text: str) -> str:
    note = NOTE_PREFIX + text
    try:
        error.add_note(note)
    except (AttributeError, TypeError):  # a frozen dataclass, or a `__notes__` of the user's own
        return ""
    return note


def _log(report: Report, picture: str) -> None:
    """The summary has just been printed, so a handler of the root's that prints there too leaves this out."""
    from fxdebug.render.wording import headline

    for handler in logging.root.handlers:
        if getattr(handler, "stream", None) is sys.stderr:
            handler.addFilter(_is_of_another_logger)
    _logger.error("%s%s", headline(report), f"; see {picture}" * bool(picture), extra={"report": report})


def _is_of_another_logger(record: logging.LogRecord) -> bool:
    return record.name != _logger.name
