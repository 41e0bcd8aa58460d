"""`fxdebug passes`: run fx passes on a graph, and show the first that breaks it."""

import argparse

from fxdebug.commands import compare, render

SUMMARY = "Find the first fx pass that breaks a graph."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("graph", metavar="GRAPH", help="a .pt2, file.py:name or package.module:name")
    add("passes", metavar="PASS", nargs="+", help="file.py:name of a pass, a list of passes or a PassManager")
    render.add_picture_arguments(parser, backward="check the gradients too, and draw their flow")
    compare.add_tolerance(parser)


def execute(options: argparse.Namespace) -> int:
    """Check them, and return 1 unless all are right. Right ones get a picture only if one is asked for."""
    render.check_output(options.output)
    from fxdebug.commands.models import check_passes_on

    report = check_passes_on(options.graph, options.passes, options.input, options.backward, options.tolerance)
    return compare.conclude(report, options)
