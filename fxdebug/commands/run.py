"""`fxdebug run`: run a program, unchanged, with all of it checked."""

import argparse
import contextlib
import sys
from pathlib import Path

from fxdebug.calls.options import parse
from fxdebug.commands.checking import Settings, checking_this_process
from fxdebug.commands.errors import BadInput
from fxdebug.commands.program import Program, find_module, find_script
from fxdebug.journal import reports
from fxdebug.safety import faults
from fxdebug.safety.tracebacks import drop_own_frames
from fxdebug.trackers.tensorboard import TensorBoard, lasting_folder
from fxdebug.trackers.wandb import WeightsAndBiases

SUMMARY = "Run a program, unchanged, and explain its first failure: in a model, the loss, the update or the data."

_OPTIONS = ("out_dir", "name", "on_nonfinite", "mode", "max_reports", "verbose", "save_tensors", "lint")
_STALL_AFTER = 300
_FOR_EVER = 1e12  # seconds. A journal holds no infinite number.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "fxdebug run [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    add = parser.add_argument
    add("--out-dir", metavar="FOLDER", help="where reports go (default: $FXDEBUG_DIR, else fxdebug-reports)")
    add("--name", help="the reports' title and file stem (default: the model's class)")
    add("--on-nonfinite", choices=("raise", "warn", "ignore"), help="at a NaN or inf (default: warn)")
    add("--mode", choices=("auto", "trace", "guard"), help="trace every call, none, or the first (default: auto)")
    add("--max-reports", metavar="N", type=int, help="later failures get one line and no files (default: 10)")
    add("--verbose", action="store_true", default=None, help="print each node as it runs")
    add("--save-tensors", action="store_true", default=None, help="save the inputs of the failing call and op")
    add("--lint", action="store_true", default=None, help="also print what may be a mistake, at once")
    add(
        "--stall-after",
        metavar="SECONDS",
        type=_seconds,
        default=_STALL_AFTER,
        help=f"report a hang after so long a wait for a batch or for other ranks (default: {_STALL_AFTER})",
    )
    add("--tensorboard", metavar="FOLDER", help="also send each report to TensorBoard, in this folder")
    add("--wandb", action="store_true", help="also send each report to the program's own Weights & Biases run")
    add("-m", dest="as_module", action="store_true", help="run a module, as python -m does")
    add("program", metavar="SCRIPT ARGS", nargs=argparse.REMAINDER, help="all that follows SCRIPT is its own")


def execute(options: argparse.Namespace) -> int:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise BadInput("run needs a script, or -m and a module (see fxdebug run --help)")
    target, *arguments = words
    script = None if options.as_module else find_script(target)
    try:
        given = {name: value for name in _OPTIONS if (value := getattr(options, name)) is not None}
        folder = parse(given).folder
        tensorboard = None if options.tensorboard is None else lasting_folder(options.tensorboard)
        if tensorboard is not None:
            TensorBoard.require_library()
        if options.wandb:
            WeightsAndBiases.require_library()
    except (TypeError, ValueError, ModuleNotFoundError) as error:
        raise BadInput(str(error)) from None
    with faults.contained("read the journals of earlier jobs"):
        reports.tell_of_earlier_deaths(folder)
    name = target if options.as_module else Path(target).stem
    return _run(
        script, target, arguments, Settings(given, name, float(options.stall_after), tensorboard, options.wandb)
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return min(float(text), _FOR_EVER)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _run(script: Program | None, target: str, arguments: list[str], settings: Settings) -> int:
    try:
        with checking_this_process(settings):
            # Finding a module imports its packages, which are the user's code too.
            program = script or find_module(target, arguments)
            program.run(arguments)
    except (SystemExit, BadInput):
        raise
    except BaseException as error:
        _hide_own_frames(error, set())
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        if not isinstance(error, KeyboardInterrupt):
            return 1
        # Python ends itself by the signal, which is what stops a shell's loop. The traceback is out already.
        sys.excepthook = lambda *unused: None
        raise
    return 0


def _hide_own_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    drop_own_frames(error)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *members):
        _hide_own_frames(other, seen)
