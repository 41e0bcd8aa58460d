"""What the journal costs, how its reading scales, and whether it survives a kill at any moment."""

import contextlib
import io
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import workloads
from benchmarks.contestants import FIRST_STEPS, journal, without_a_journal
from fxdebug import cli
from fxdebug.job.job import Job
from fxdebug.journal import folder, launches, reports
from fxdebug.monitor import lifetime
from fxdebug.schema import codec
from fxdebug.schema.data import Frame, History
from fxdebug.schema.journal import Entry, Identity

_PAIRS, _STEPS = 10_000, 4
_KILLS, _HEALTHY = 200, 100
_JOB = """\
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimiser = torch.optim.SGD(model.parameters(), 0.05)
for _ in range(int(sys.argv[1])):
    x = torch.randn(8, 16)
    optimiser.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    optimiser.step()
"""


def _cost() -> tuple[str, str]:
    """What the journal takes on the job's own thread, and on its other one, each over the time of the steps.

    The first is far below a machine's noise, so blocks of a few steps with and without it take turns many times.
    That overstates it, since the blocks without it leave their share of time for records to the others.
    """
    workload, order = workloads.build(workloads.mlp), random.Random(0)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    with without_a_journal(workload.models), journal():
        keeper, observers = lifetime.current(), Job.current.observers
        for _ in range(FIRST_STEPS):
            workload.step()
        elsewhere = time.process_time() - time.thread_time()
        for _ in range(_PAIRS):
            for is_kept in order.sample([True, False], 2):
                observers.remove(keeper)
                if is_kept:
                    observers.add(keeper)
                workload.step()  # which pays for the switch
                start = time.perf_counter()
                for _ in range(_STEPS):
                    workload.step()
                seconds[is_kept].append(time.perf_counter() - start)
        elsewhere = time.process_time() - time.thread_time() - elsewhere
    total = sum(seconds[False])
    more = [kept - plain for kept, plain in zip(seconds[True], seconds[False], strict=True)]
    error = 2 * statistics.stdev(more) * math.sqrt(_PAIRS) / total
    running = (total + sum(seconds[True])) * (_STEPS + 1) / _STEPS
    median = statistics.median(more) / statistics.median(seconds[False])
    return f"{median:.2%}; {sum(more) / total:.2%} ± {error:.2%}", f"{elsewhere / running:.2%}"


def _seconds_to_show(ranks: int) -> float:
    """Each journal has a full history, and one rank is in a barrier."""
    history = History(tuple(range(256)), dict.fromkeys("abcde", tuple(step / 7 for step in range(256))), None)
    text = codec.encode(history)
    with tempfile.TemporaryDirectory() as out:
        now, odd = time.time(), ranks * 3 // 5
        for rank in range(ranks):
            identity = Identity(f"node{rank // 8}", 0.0, rank, now - 900, 0)
            place = {"activity": "backward", "collective": "the gradients' all-reduce", "passes": 100}
            if rank == odd:
                place = {"activity": "collective", "collective": "barrier", "passes": 99}
            state = {"rank": rank, "world_size": ranks, "waited": 400.0, "stack": (Frame("train.py", 9, "main"),)}
            path = folder.path_of(Path(out), identity)
            folder.make_room(path)
            folder.write(path, Entry("train", identity, "/", (), 300.0, now, **state, **place), text)
        times = []
        for _ in range(5):
            with contextlib.redirect_stdout(io.StringIO()) as shown:
                start = time.perf_counter()
                cli.main(["show", out])
                times.append(time.perf_counter() - start)
            if f"hangs, because rank {odd} " not in shown.getvalue():
                raise RuntimeError(f"show did not name rank {odd}: {shown.getvalue()}")
    return statistics.median(times)


def _run(steps: int, seconds: float | None) -> Path:
    """Run the job in a fork. With `seconds`, kill it so long after its journal has appeared."""
    out = Path(tempfile.mkdtemp(dir=".")) / "reports"
    # So short a time for a hang has the journal written twenty times a second, so that kills land in writes too.
    arguments = ["run", "--out-dir", str(out), "--stall-after", "0.2", "job.py", str(steps)]
    process = multiprocessing.get_context("fork").Process(target=cli.main, args=(arguments,))
    process.start()
    if seconds is not None:
        while process.is_alive() and not folder.journals_in(out):
            time.sleep(0.001)
        time.sleep(seconds)
        process.kill()
    process.join()
    return out


def _opens(out: Path) -> bool:
    found, problems = launches.read(out)
    return not problems and len(found) == 1 and found[0].has_died and reports.of_a_death(found[0]).failure is not None


def _endings() -> tuple[int, int]:
    moments = random.Random(0)
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        Path("job.py").write_text(_JOB, encoding="utf-8")
        opened = sum(_opens(_run(10**9, moments.uniform(0, 1))) for _ in range(_KILLS))
        clean = sum(not os.listdir(_run(moments.randrange(300), None).parent) for _ in range(_HEALTHY))
    return opened, clean


def table() -> Iterator[Sequence[str]]:
    yield ["The journal", "Result"]
    opened, clean = _endings()  # first, while this process has checked nothing that a fork would inherit
    yield ["Jobs killed by SIGKILL at a random moment whose journal opens", f"{opened} of {_KILLS}"]
    yield ["Healthy jobs that leave nothing", f"{clean} of {_HEALTHY}"]
    few, many = _seconds_to_show(128), _seconds_to_show(1024)
    yield ["`fxdebug show` on 1,024 ranks over 128", f"{many / few:.1f} ({many:.2f} and {few:.3f} s)"]
    own, other = _cost()
    yield ["Time that it adds to the MLP's step under `run`: the median; the mean with two standard errors", own]
    yield ["Processor time of its thread, over that of those steps", other]
