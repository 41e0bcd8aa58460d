"""`fxdebug inspect`: browse or search saved tensors."""

import argparse
from pathlib import Path

from fxdebug.commands.errors import BadInput

SUMMARY = "Look into saved tensors."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a .safetensors file or a .npy dump")
    parser.add_argument("--tensor", metavar="NAME", help="only this tensor of the file")
    parser.add_argument(
        "--check",
        metavar="CHECKER",
        help="print the matching coordinates, with no prompt: nan, inf, positive_inf, negative_inf, "
        "abnormal, finite, normal, negative, positive or zero",
    )


def execute(options: argparse.Namespace) -> int:
    from fxdebug.commands.tensors import browse, print_matches, read_tensors  # which imports torch
    from fxdebug.probes.checkers import CHECKERS

    if options.check is not None and options.check not in CHECKERS:
        raise BadInput(f"unknown checker {options.check!r}; choose from {', '.join(CHECKERS)}")
    tensors = read_tensors(options.file, options.tensor)
    if options.check is None:
        browse(tensors)
    else:
        print_matches(tensors, options.check)
    return 0
