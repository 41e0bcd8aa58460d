"""The command line: parse the arguments, run one command, and turn bad input into one line and status 2."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from fxdebug.commands import compare, inspect, passes, render, run, show
from fxdebug.commands.errors import BadInput, complain

_COMMANDS = {"render": render, "show": show, "inspect": inspect, "run": run, "compare": compare, "passes": passes}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see {self.prog} --help)")


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: Any, **more: Any) -> NoReturn:
        from importlib import metadata  # slow, and needed nowhere else

        try:
            print(f"fxdebug {metadata.version('fxdebug')}")
        except metadata.PackageNotFoundError:
            print("fxdebug (not installed, so its version is unknown)")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    try:
        options = _parser().parse_args(argv)
        command = _COMMANDS[options.command]
        # The program under `run` owns its interrupts and its stdout.
        return run.execute(options) if command is run else _execute_quietly(command, options)
    except BadInput as problem:
        complain(problem)
        return 2


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: they would break when a flag is added, and would catch a script's own flags.
    parser = _Parser("fxdebug", description="See where and why a PyTorch model failed.", allow_abbrev=False)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        job = command.SUMMARY
        command.add_arguments(commands.add_parser(name, help=job, description=job, allow_abbrev=False))
    return parser


def _execute_quietly(command: Any, options: argparse.Namespace) -> int:
    """Run the command, with no traceback for Ctrl-C or for a reader such as `head` that has seen enough."""
    try:
        status: int = command.execute(options)
        print(end="", flush=True)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 141
    return status
