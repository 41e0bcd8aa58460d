"""`python -m benchmarks [PART...]`: print the tables, in Markdown."""

import argparse
import platform

import torch

from benchmarks import memory, scaling, steps


def main() -> None:
    parts = {
        "steps": lambda: steps.table(options.rounds),
        "repeating": steps.repeating_table,
        "peak": memory.peak_table,
        "growth": memory.growth_table,
        "scaling": scaling.table,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--rounds", type=int, default=41, help="interleaved rounds per workload")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, one thread")
    for name in options.parts or parts:
        print()
        for index, row in enumerate(parts[name]()):
            print(f"| {' | '.join(row)} |" + ("" if index else "\n" + "|---" * len(row) + "|"), flush=True)


if __name__ == "__main__":
    main()
