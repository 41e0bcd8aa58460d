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
from fxdebug.checking.ledger import Check, Ledger
from fxdebug.gc_pause import collector_paused
from fxdebug.report import Report, as_report, remember

held_back: list[tuple[Report, Blame, BaseException | None]] | None = None


def make_report(tape: Tape, name: str, blame: Blame | None) -> Report:
    from fxdebug.analysis.diagnose import diagnose
    from fxdebug.blame.build import build_run

    run = build_run(tape, name, blame)
    with faults.contained("work out the hints"):
        run = diagnose(run)
    rank, world_size = ranks.place()
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    step = tape.check.step if tape.check else None
    report = as_report(dataclasses.replace(run, step=step, rank=rank, world_size=world_size, time=now))
    remember(report)
    return report


def report_nonfinite(blame: Blame) -> NonFiniteError | None:
    """Report an escaped value as the options say. Returns the error to raise, if they say so."""
    policy = blame.tape.check.ledger.options.on_nonfinite
    if policy == "ignore":
        return None
    error = NonFiniteError(blame.message.replace("{leaf}", "a leaf")) if policy == "raise" else None
    report_failure(blame, error)
    return error


def report_failure(blame: Blame, error: BaseException | None) -> None:
    check: Check = blame.tape.check
    ledger = check.ledger
    _add_history(blame, check)
    check.failed, ledger.finite_step = True, None
    with faults.contained("report this failure"), unrecorded(), collector_paused():
        # Under `pytest --fxdebug` the test's outcome decides, unless the user chose a folder for this check.
        is_held = held_back is not None and ledger.options.out_dir is None
        if not is_held and next(ledger.reports) > ledger.options.max_reports:
            _mention(blame, ledger, error)
            return
        report = _describe(blame, ledger, error)
        if held_back is not None and is_held:
            held_back.append((report, blame, error))
        else:
            publish(report, blame, error, sys.stderr)


def publish(report: Report, blame: Blame, error: BaseException | None, stream: TextIO) -> None:
    """Save the files, print the summary and add the note. Each is done even if another fails."""
    from fxdebug.render import display, save, terminal

    options = blame.tape.check.ledger.options
    saved = save.save_all(report, options.folder)
    extras: Sequence[Path] = ()
    if options.save_tensors and saved.stem is not None and blame.call is not None:
        with faults.contained("save the failing op's inputs"):
            from fxdebug.reproducer.script import save_reproducer

            call, raised = blame.call, error if blame.kind == "exception" else None
            context = {"autocast": call.autocast, "grad_enabled": call.grad_enabled}
            extras = save_reproducer(saved.stem, call.func, call.args, call.kwargs, error=raised, **context)  # type: ignore[arg-type]
    if error is not None:
        _add_note(error, f"see {saved.paths[0]}" if saved.paths else "the report could not be saved")
    with faults.contained("print the summary"):
        terminal.print_summary(report, (*saved.paths, *extras), stream)
    display.show_failure(report)


def _describe(blame: Blame, ledger: Ledger, error: BaseException | None) -> Report:
    if ledger.options.save_tensors and blame.call is None:
        blame.notes.append("No tensors were saved: only those of an op that failed in the forward pass are at hand.")
    report = make_report(blame.tape, ledger.name, blame)
    if error is not None and blame.kind == "nonfinite" and report.failure is not None:
        from fxdebug.render.terminal import headline

        error.args = (f"{headline(report)}: {report.failure.message}",)
    return report


def _mention(blame: Blame, ledger: Ledger, error: BaseException | None) -> None:
    """Past `max_reports`: one line. A run that goes on may fail at every step, so it is spared the report."""
    from fxdebug.render.terminal import headline
    from fxdebug.text import visible

    what = f"{ledger.name} failed again: {blame.message.replace('{leaf}', 'a leaf')}"
    if error is not None:
        what = headline(_describe(blame, ledger, error))
        _add_note(error, f"no picture saved, since max_reports={ledger.options.max_reports} was reached")
    print(f"fxdebug: {visible(what)}; not saved (max_reports={ledger.options.max_reports})", file=sys.stderr)


def _add_note(error: BaseException, text: str) -> None:
    try:
        error.add_note(NOTE_PREFIX + text)
    except (AttributeError, TypeError):  # a frozen dataclass, or a `__notes__` of the user's own
        return


def _add_history(blame: Blame, check: Check) -> None:
    is_parameter = isinstance(blame.red, Value) and blame.red.is_parameter and blame.phase == "forward"
    if isinstance(blame.red, Value) and blame.red.path and blame.red.gradient_slot and blame.phase == "forward":
        blame.hints.append(
            "this input was computed by code that isn't checked; to see where it went bad, put"
            " @fxdebug.checked on the function that makes both calls, or use fxdebug.watch()"
        )
    last, step = check.ledger.finite_step, check.step
    if is_parameter and last is not None and step is not None and last < step:
        blame.hints.append(
            f"the gradients of step {last} were finite, so this parameter went bad between steps {last} and {step}:"
            " look at the optimiser, or at a checkpoint that was loaded in between"
        )
