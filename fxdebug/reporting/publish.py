"""What happens on a failure: it is counted under its incident, or its report is saved, printed and logged."""

import dataclasses
import logging
import sys
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TextIO

from torch import Tensor

from fxdebug.blame.blame import Blame
from fxdebug.blame.exception import causes, make_room_for_a_report
from fxdebug.calls import ranks
from fxdebug.calls.errors import NOTE_PREFIX, NonFiniteError, is_reported
from fxdebug.calls.options import Options
from fxdebug.capture.context import unrecorded
from fxdebug.capture.isolation.streams import private_python_stream
from fxdebug.capture.tape import Call
from fxdebug.job.check import Check
from fxdebug.job.failure_keys import key_of
from fxdebug.job.incidents import Incident
from fxdebug.job.job import Job, latest_step
from fxdebug.report import Report
from fxdebug.reporting import unsaved_errors
from fxdebug.reporting.describe import Moment, describe, moment_of, stamped
from fxdebug.safety import faults
from fxdebug.safety.gc_pause import collector_paused
from fxdebug.schema.data import Run
from fxdebug.text import visible
from fxdebug.trackers.handler import LOGGER, trackers


@dataclasses.dataclass(frozen=True)
class Unpublished:
    """A failure's report, and all else that it takes to tell of it."""

    report: Report
    call: Call | None  # of the red op, for `save_tensors`
    error: BaseException | None  # None if the failure is only warned of
    options: Options
    inputs: dict[str, Tensor]  # the call's inputs and random state, for `save_tensors`

    def publish(self, stream: TextIO) -> str:
        """Print the summary, save the files and add the note, each even if another fails. Returns the picture."""
        from fxdebug.render import terminal

        # Drawing takes a while, and NCCL's watchdog may end the process before it is done.
        with faults.contained("print the summary"):
            terminal.print_summary(self.report, file=stream)
        from fxdebug.render import display, save

        saved = save.save_all(self.report, self.options.folder)
        extras: Sequence[Path] = ()
        if self.options.save_tensors and saved.stem is not None:
            with faults.contained("save the tensors"):
                extras = self._save_tensors(saved.stem)
        if self.error is not None:
            _add_note(self.error, f"see {saved.paths[0]}" if saved.paths else "the report could not be saved")
        with faults.contained("print the summary"):
            terminal.print_saved((*saved.paths, *extras), stream)
        picture = str(saved.paths[0]) if saved.paths else ""
        with faults.contained("log the report"), private_python_stream():
            _log(self.report, picture)
        display.show_failure(self.report)
        return picture

    def _save_tensors(self, stem: Path) -> Sequence[Path]:
        from fxdebug.reproducer.script import save_beginning, save_reproducer

        call = self.call
        input_files = save_beginning(stem, self.inputs)
        if call is None:
            return input_files
        raised = self.error if self.report.failure and self.report.failure.kind == "exception" else None
        modes = {"autocast": call.autocast, "grad_enabled": call.grad_enabled}
        return (*save_reproducer(stem, call.func, call.args, call.kwargs, error=raised, **modes), *input_files)  # type: ignore[arg-type]


def report_nonfinite(check: Check, blame: Blame, *, may_raise: bool = True) -> NonFiniteError | None:
    """Report an escaped value as the options say. Returns the error to raise, if they say so."""
    choice = check.options.on_nonfinite
    if choice == "ignore":
        return None
    if check.presumed_repeat is not None:
        check.count_repeat(check.presumed_repeat)
        return None
    error = NonFiniteError(blame.sentence()) if choice == "raise" and may_raise else None
    report_failure(check, blame, error)
    return error


def report_failure(check: Check, blame: Blame, error: BaseException | None, moment: Moment | None = None) -> None:
    """Report a failure, or only count it if it is no news. `error` is what the caller gets, if anything."""
    if error is not None:
        make_room_for_a_report(error)
        check.is_abandoned = True
    check.explained |= {id(blame.facts.get("nonfinite_operand_born_in", blame.red))}
    with faults.contained("report this failure"), unrecorded(), collector_paused():
        cause = check.incidents.behind(blame)
        key = key_of(blame, is_raised=error is not None)
        known = cause or check.incidents.by_key.get(key)
        if known is not None and error is None:
            check.count_repeat(known, blame, moment.step if moment else None)
        else:  # an error that repeats gets a report too, for `last_report` and in case it ends the job
            if cause is not None:
                blame.circumstances["follows_from"] = cause.began, cause.headline
            with private_python_stream():
                _report(check, blame, error, moment or moment_of(check, blame.tape), key)
    check.model.finite_call = None
    if blame.phase != "update":
        check.mark_failed()


def report_mistake(check: Check, blame: Blame, moment: Moment | None) -> None:
    """Report a mistake, unless it has had its report. It is never raised, and fails no check."""
    with faults.contained("report this mistake"), unrecorded(), collector_paused(), private_python_stream():
        key = key_of(blame, is_raised=False)
        if key not in check.incidents.by_key:
            _report(check, blame, None, moment, key)


def publish_run(run: Run, options: Options, error: BaseException | None = None) -> None:
    """Tell of a failure that belongs to no check: a hang, or a DataLoader's error."""
    with private_python_stream():
        from fxdebug.render import terminal

        report = stamped(run)
        incident = Incident(terminal.headline(report), None, 0, 0, rank=report.rank)
        Job.current.add_reported(incident)
        if options.max_reports:
            unpublished = Unpublished(report, None, error, dataclasses.replace(options, save_tensors=False), {})
            incident.picture = unpublished.publish(sys.stderr)
            return
        terminal.print_summary(report)
    if error is not None:
        _add_note(error, "no picture saved, since max_reports=0")


def mention_spread(check: Check, step: int) -> None:
    """Say that an update has put a reported failure into the weights, since a checkpoint may be saved next."""
    incident = check.incidents.open[-1] if check.incidents.open else None
    if Job.current.held_back is not None or (incident is not None and incident.has_spread):
        return
    if incident is not None:
        incident.has_spread = True
    where = ranks.on_rank(ranks.place()[0])
    print(f"fxdebug: the update of training step {step:,} spread this to the weights{where}", file=sys.stderr)


def has_report(error: BaseException) -> bool:
    """Whether this exception, or one that it re-raises, has a report: given out, or held back."""
    held = [unpublished.error for unpublished in Job.current.held_back or ()]
    return any(is_reported(cause) or any(cause is other for other in held) for cause in causes(error))


def _report(check: Check, blame: Blame, error: BaseException | None, moment: Moment | None, key: Hashable) -> None:
    """Build the report, publish it or hold it back, and make it an incident."""
    from fxdebug.render.wording import headline

    job, incidents = Job.current, check.incidents
    incidents.reports += 1
    report, model_id = describe(check, blame, error, moment)
    if error is not None:
        latest_step().has_raised = True
    inputs = check.saved_inputs.get(model_id) or next(reversed(check.saved_inputs.values()), {})
    unpublished = Unpublished(report, blame.call, error, check.options, inputs)

    step = moment.step if moment else report.step or 1
    incident = Incident(headline(report), moment.optimiser if moment else None, step, step, rank=report.rank)
    incident.is_nonfinite = blame.kind == "nonfinite" and error is None
    incident.is_a_mistake = blame.kind == "mistake"

    held_back = job.held_back if check.options.out_dir is None else None  # who chose a folder wants the files
    if held_back is not None:
        held_back.append(unpublished)
        if error is not None:
            return  # whoever holds it back picks the one that was not caught
    elif (first := incidents.by_key.get(key)) is not None:
        check.add_to_steps_of(first, moment.step if moment else None)
        job.add_reported(first, is_survived=True)
        where = f"see {first.picture}" if first.picture else "no picture of it was saved"
        _leave_unsaved(unpublished, incident, f"this repeats the failure in {first.began}; {where}")
        return
    elif next(incidents.saved) <= check.options.max_reports:
        incident.picture = unpublished.publish(sys.stderr)
    else:
        limit = f"max_reports={check.options.max_reports}"
        _leave_unsaved(unpublished, incident, f"no picture saved, since {limit} was reached")
        print(f"fxdebug: {visible(headline(report))}; not saved ({limit})", file=sys.stderr)

    incidents.add(key, blame, incident)
    if held_back is None:
        job.add_reported(incident, is_survived=error is None)  # only its repeat shows that the job survived an error


def _leave_unsaved(unpublished: Unpublished, incident: Incident, text: str) -> None:
    """Give an error this note in place of files, which it gets only if it turns out to end the job."""
    if unpublished.error is None:
        return
    note = _add_note(unpublished.error, text)
    bare = dataclasses.replace(unpublished, error=None, call=None, inputs={})  # these would keep tensors

    def publish(error: BaseException) -> None:
        incident.picture = dataclasses.replace(bare, error=error).publish(sys.stderr)
        Job.current.add_reported(incident)

    if unpublished.options.max_reports:
        unsaved_errors.keep(note, publish)


def _add_note(error: BaseException, text: str) -> str:
    note = NOTE_PREFIX + text
    try:
        error.add_note(note)
    except (AttributeError, TypeError):  # a frozen dataclass, or a `__notes__` of the user's own
        return ""
    return note


def _log(report: Report, picture: str) -> None:
    """Log the headline. A root handler that writes to stderr leaves it out, since the summary is there already."""
    from fxdebug.render.wording import headline

    for handler in logging.root.handlers:
        if getattr(handler, "stream", None) is sys.stderr:
            handler.addFilter(_is_of_another_logger)
    where = f"; see {picture}" if picture else ""
    extra = {"report": report, "picture": picture}
    LOGGER.error("%s%s", headline(report), where, extra=extra)
    # `dictConfig` and `logging.disable` are meant to silence text, and a tracker was asked for by name.
    if not LOGGER.isEnabledFor(logging.ERROR):
        for tracker in trackers():
            tracker.handle(logging.makeLogRecord(extra))


def _is_of_another_logger(record: logging.LogRecord) -> bool:
    return record.name != LOGGER.name
