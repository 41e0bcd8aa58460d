"""`fxdebug compare`: run two models on the same inputs, and show where they first differ."""

import argparse
import math
import sys

from fxdebug.commands import render
from fxdebug.schema.data import Run

SUMMARY = "Find the first op at which a model differs from its reference."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="REFERENCE", help="a .pt2, file.py:name or package.module:name")
    add("candidate", metavar="CANDIDATE", help="the same, for the model in doubt")
    render.add_picture_arguments(parser, backward="compare the gradients too, and draw their flow")
    add_tolerance(parser)


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tolerance", metavar="X", type=_tolerance, help="the relative error that counts as rounding")


def execute(options: argparse.Namespace) -> int:
    """Compare them, and return 1 unless they agree. Two that do get a picture only if one is asked for."""
    render.check_output(options.output)
    from fxdebug.commands.models import compare_sources

    report = compare_sources(options.reference, options.candidate, options.input, options.backward, options.tolerance)
    return conclude(report, options)


def conclude(report: Run, options: argparse.Namespace) -> int:
    """Print the summary, draw the picture and give the exit status."""
    from fxdebug.render.terminal import print_summary

    print_summary(report, file=sys.stdout)
    if report.failure is not None or options.output is not None:
        render.write_picture(report, options)
    return int(report.failure is not None)


def _tolerance(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more")
