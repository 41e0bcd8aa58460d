"""What `fxdebug run` adds to a short script's time, in fresh processes that take turns."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

_ROUNDS = 15
_MOMENTS = ("its first line after `import torch`", "the end of its first step", "its exit")
_SCRIPT = """\
import time
import torch
print(time.time())
model = torch.nn.Sequential(*(layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.ReLU())))
optimiser = torch.optim.SGD(model.parameters(), 1e-4)
torch.nn.functional.mse_loss(model(torch.randn(32, 64)), torch.randn(32, 64)).backward()
optimiser.step()
print(time.time())
"""
_PLAIN, _UNDER_RUN = ("train.py",), ("-m", "fxdebug", "run", "train.py")


def _seconds_to_each_moment(arguments: Sequence[str], folder: str) -> list[float]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    start = time.time()
    printed = subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment)
    return [moment - start for moment in (*map(float, printed.split()), time.time())]


def table() -> Iterator[Sequence[str]]:
    seconds: dict[Sequence[str], list[list[float]]] = {_PLAIN: [], _UNDER_RUN: []}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_SCRIPT)
        _seconds_to_each_moment(_UNDER_RUN, folder)  # which caches the bytecode
        for turn in range(_ROUNDS):
            for arguments in (_PLAIN, _UNDER_RUN) if turn % 2 else (_UNDER_RUN, _PLAIN):
                seconds[arguments].append(_seconds_to_each_moment(arguments, folder))
    yield [f"From a script's launch, median of {_ROUNDS}", "python", "fxdebug run", "added (quartiles)"]
    for index, moment in enumerate(_MOMENTS):
        plain, under_run = ([times[index] for times in seconds[arguments]] for arguments in (_PLAIN, _UNDER_RUN))
        low, middle, high = statistics.quantiles(own - base for own, base in zip(under_run, plain, strict=True))
        medians = (f"{statistics.median(times):.2f} s" for times in (plain, under_run))
        yield [f"to {moment}", *medians, f"{middle:.2f} s ({low:.2f} to {high:.2f})"]
