"""`python -m benchmarks [PART...]`: print the tables, in Markdown."""

import argparse
import dataclasses
import math
import platform
from collections.abc import Callable, Iterator, Sequence

import torch

from benchmarks import comparing, journal, launches, memory, mutations, passes, repeating, rows, scaling, start, steps
from benchmarks.contestants import CONTESTANTS

Table = Iterator[Sequence[str]]


def _timing(known: dict[str, rows.Row], device: str, options: argparse.Namespace) -> Table:
    chosen = [row for name, row in known.items() if not options.rows or name in options.rows]
    if options.contestants:
        chosen = [dataclasses.replace(row, contestants=tuple(options.contestants)) for row in chosen]
    if options.steps:
        chosen = [dataclasses.replace(row, steps=options.steps, seconds=math.inf) for row in chosen]
    return steps.table(chosen, device, profiles=options.profile)


def _gpu(options: argparse.Namespace) -> Table:
    if not torch.cuda.is_available():
        print("The GPU's table is skipped: torch sees no CUDA device.")
        return
    print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}\n")
    yield from _timing(rows.GPU, "cuda", options)


_PARTS: dict[str, Callable[[argparse.Namespace], Table]] = {
    "journal": lambda options: journal.table(),  # first, since it forks this process
    "steps": lambda options: _timing(rows.CPU, "cpu", options),
    "start": lambda options: start.table(),
    "device": lambda options: launches.table(),
    "repeating": lambda options: repeating.table(),
    "peak": lambda options: memory.peak_table(),
    "growth": lambda options: memory.growth_table(options.steps or memory.LONG_JOB),
    "growth-loops": lambda options: memory.loops_table(),
    "scaling": lambda options: scaling.table(),
    "comparing": lambda options: comparing.table(),
    "mutations": lambda options: mutations.table(),
    "passes": lambda options: passes.table(),
    "passes-time": lambda options: passes.time_table(),
    "gpu": _gpu,
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(_PARTS)}; all by default")
    timing = parser.add_argument_group("for steps and gpu", "With one of these and no PART, only steps runs.")
    timing.add_argument("--rows", nargs="+", choices=rows.CPU, metavar="ROW", help="any of %(choices)s")
    timing.add_argument("--contestants", nargs="+", choices=CONTESTANTS, metavar="NAME", help="any of %(choices)s")
    timing.add_argument("--steps", type=int, help="timed steps for each contestant; also the length of growth's job")
    timing.add_argument("--profile", action="store_true", help="print a profile of each contestant's timed steps")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(_PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")
    is_narrowed = options.rows or options.contestants or options.steps or options.profile
    options.parts = options.parts or (["steps"] if is_narrowed else list(_PARTS))
    return options


def main() -> None:
    options = _options()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, one thread")
    for name in options.parts:
        print()
        for index, row in enumerate(_PARTS[name](options)):
            print(f"| {' | '.join(row)} |" + ("" if index else "\n" + "|---" * len(row) + "|"), flush=True)


if __name__ == "__main__":
    main()
