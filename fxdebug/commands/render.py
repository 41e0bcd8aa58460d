"""`fxdebug render`: draw a saved report, an exported program, or a model that it runs once."""

import argparse
import os
import sys
from pathlib import Path

from fxdebug.commands.errors import BadInput
from fxdebug.commands.sources import is_exported, named_model, read_folder, read_report
from fxdebug.console import say
from fxdebug.files import create_first, file_stem, numbered
from fxdebug.schema.data import Run
from fxdebug.schema.wording import is_a_victim
from fxdebug.text import visible

SUMMARY = "Draw a saved report, an exported program or a live model."

_SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".html", ".json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a .json report, a folder of reports, a .pt2, file.py:name or package.module:name",
    )
    add_picture_arguments(parser, backward="draw the gradient's flow; a live model also runs backward")


def add_picture_arguments(parser: argparse.ArgumentParser, backward: str) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", type=Path, help=f"ends in {', '.join(_SUFFIXES)} (default: NAME.svg)")
    add(
        "--input",
        metavar="SPEC",
        action="append",
        default=[],
        help="a random input such as 'f32[2,3]', or 'mask=bool[2,3]' for a keyword; repeat it for each",
    )
    add("--depth", metavar="N", type=_depth, help="unfold modules down to this depth")
    add("--focus", metavar="MODULE", help="show this module in detail")
    add("--full", action="store_true", help="fold nothing")
    add("--backward", action="store_true", help=backward)


def execute(options: argparse.Namespace) -> int:
    from fxdebug.render.terminal import print_summary

    check_output(options.output)
    if named_model(options.source) or is_exported(options.source):
        from fxdebug.commands.models import record_source  # which imports torch

        run = record_source(options.source, options.input, options.backward)
        # The summary comes first, so that a picture that can't be written doesn't take the finding with it.
        if run.failure is not None:
            print_summary(run, file=sys.stdout)
    else:
        run = _latest_in(Path(options.source)) if os.path.isdir(options.source) else read_report(options.source)
        if options.input:
            raise BadInput(f"{options.source}: is a saved report, which can't be run on --input")
    write_picture(run, options)
    return 0


def _latest_in(folder: Path) -> Run:
    """The folder's latest failure, which may be that of a job that has died. A rank's that only followed gives way."""
    runs = [saved.run for saved in read_folder(folder)[0]]
    if not runs:
        raise BadInput(f"{folder}: holds no failure to draw, and its job is still running")
    return max(runs, key=lambda run: (not is_a_victim(run), run.time))


def write_picture(run: Run, options: argparse.Namespace) -> None:
    """Write the picture, and print its path."""
    if options.output is not None:
        path = _write(run, options.output, options)
    else:
        path = _write_beside_others(run, options)
    say(visible(str(path)))


def _depth(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def check_output(path: Path | None) -> None:
    """Refuse a bad output path, before a large model has been built and run."""
    if path is None:
        return
    if path.suffix.lower() not in _SUFFIXES:
        raise BadInput(f"{path}: the suffix must be one of {', '.join(_SUFFIXES)}")
    if os.path.isdir(path):
        raise BadInput(f"{path}: is a folder")


def _write_beside_others(run: Run, options: argparse.Namespace) -> Path:
    try:
        with create_first(numbered(Path(), file_stem(run.name), ".svg")) as (path, placeholder):
            placeholder.close()
            return _write(run, path, options)
    except OSError as error:
        raise BadInput(f"can't write in the current folder: {error.strerror}") from None


def _write(run: Run, path: Path, options: argparse.Namespace) -> Path:
    from fxdebug.render.picture.run_graphviz import LayoutError
    from fxdebug.render.save import write

    try:
        write(run, path, depth=options.depth, focus=options.focus, full=options.full, backward=options.backward)
    except OSError as error:
        raise BadInput(f"{path}: can't be written: {error.strerror or error}") from None
    except (ValueError, LayoutError) as error:
        raise BadInput(str(error)) from None
    return path
