import re
import signal

import pytest

import fxdebug
from tests.support import saved

# One script covers all that a program can tell about how it was started, since each run imports torch.
CURIOUS = """
import atexit, multiprocessing, pickle, sys

class Point:
    pass

def child(point):
    print("child got", type(point).__name__, flush=True)

if __name__ == "__main__":
    print(sys.argv, sys.path, __file__, __package__, __spec__ and __spec__.name, type(__loader__), flush=True)
    atexit.register(lambda: print("at exit", type(pickle.loads(pickle.dumps(Point()))) is Point))
    process = multiprocessing.get_context("spawn").Process(target=child, args=[Point()])
    process.start()
    process.join()
    sys.exit(7)
"""

BROKEN = """
import torch

def train():
    try:
        torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(1, 3))
    except RuntimeError as error:
        raise ValueError("training failed") from error

train()
"""


@pytest.mark.parametrize("start", [["app/__main__.py"], ["-m", "app"], ["app"]], ids=" ".join)
def test_the_program_cannot_tell_it_from_python(start, python, tmp_path):
    (tmp_path / "app").mkdir()
    # Spawn can't find a class in a package's __main__, under Python either, so only the script tries.
    source = CURIOUS if start[0].endswith(".py") else CURIOUS.replace("args=[Point()]", "").replace("child, ", "int")
    (tmp_path / "app" / "__main__.py").write_text(source)
    words = [*start, "--verbose", "--", "-m", "--help", "--mode=x", ""]
    plain = python(*words)
    assert plain.status == 7 and "at exit True" in plain.out and not plain.err
    assert python("-m", "fxdebug", "run", *words) == plain


def test_a_failure_is_reported_and_its_traceback_has_no_frame_of_ours(python, tmp_path):
    (tmp_path / "train.py").write_text(BROKEN)
    outcome = python("-m", "fxdebug", "run", "--out-dir", "out", "--name=Toy", "--save-tensors", "train.py")
    assert outcome.status == 1 and outcome.err.endswith("ValueError: training failed\n")
    files = re.findall(r'File "(.*?)"', outcome.err)
    assert files[0] == files[-1] == str(tmp_path / "train.py")
    assert not [file for file in files if "runpy" in file or file.startswith(fxdebug.__path__[0])]
    assert {"Toy.svg", "Toy-repro.py"} <= {path.name for path in (tmp_path / "out").iterdir()}


def test_an_interrupt_ends_the_process_as_under_python(python, tmp_path):
    (tmp_path / "stop.py").write_text("raise KeyboardInterrupt")
    plain = python("stop.py")
    assert plain.status == -signal.SIGINT and python("-m", "fxdebug", "run", "stop.py") == plain


def test_a_report_at_exit_leaves_an_interrupted_process_its_signal(python, tmp_path):
    (tmp_path / "stop.py").write_text(
        "import torch\n"
        "body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)\n"
        "optimiser = torch.optim.SGD([*body.parameters(), *head.parameters()], 1e-4)\n"
        "for _ in range(60):\n"
        "    optimiser.zero_grad()\n"
        "    (head(body(torch.randn(64, 4)).detach()) - 5).square().mean().backward()\n"
        "    optimiser.step()\n"
        "raise KeyboardInterrupt\n"
    )
    outcome = python("-m", "fxdebug", "run", "stop.py")
    assert "not learning" in outcome.err.partition("KeyboardInterrupt")[2]
    assert outcome.status == -signal.SIGINT


def test_every_option_is_a_flag_and_none_is_passed_unasked(command, monkeypatch):
    given = []
    monkeypatch.setattr(fxdebug, "set_debug", lambda on, **options: given.append(options))
    flags = "--out-dir o --name n --on-nonfinite raise --mode guard --max-reports 0 --verbose --save-tensors --lint"
    command("run", *flags.split(), "-m", "absent")
    command("run", "-m", "absent", "--verbose")
    expected = {"out_dir": "o", "name": "n", "on_nonfinite": "raise", "mode": "guard", "max_reports": 0}
    assert given == [expected | {"verbose": True, "save_tensors": True, "lint": True}, {}]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "run needs a script"),
        ("none.py", "none.py: no such file"),
        (".", "holds no __main__.py"),
        ("-m no.such", "no module named 'no.such'"),
        ("-m none.py", "leave out the .py"),
        ("-m email", "no module named 'email.__main__'"),
        ("-m sys", "has no Python code"),
        ("--mode fast x.py", "invalid choice: 'fast'"),
        ("--max-reports -1 -m absent", "max_reports"),
    ],
)
def test_bad_usage_gets_one_line(words, cause, command):
    try:
        assert command("run", *words.split()).refused(cause)
    finally:
        fxdebug.set_debug(False)


def test_the_program_can_set_what_torch_reads_on_import(python, tmp_path, reports):
    setting = "import importlib.util, os\nimportlib.util.find_spec('torch')\nos.environ['OMP_NUM_THREADS'] = '2'\n"
    printing = "import torch\nprint(torch.get_num_threads())\n"
    expected = python("-c", setting + printing).out
    for first in ("import torch", "from fxdebug import Probe"):
        (tmp_path / "app.py").write_text(f"{setting}{first}\n{printing}{BROKEN}")
        assert python("-m", "fxdebug", "run", "app.py").out == expected
    assert saved(reports, ".svg") == ["Sequential-2.svg", "Sequential.svg"]


NOISY = """
import warnings
import library
warnings.warn("past the first frame", stacklevel=2)
warnings.warn("far past it", DeprecationWarning, stacklevel=9)
warnings.warn("in __main__", DeprecationWarning)
open(__file__).read()
for _ in range(2):
    library.old(1), library.old(2), library.old(3)
    warnings.warn("repeated")
warnings.filterwarnings("ignore", module="__main__")
warnings.warn("filtered")
"""


@pytest.mark.parametrize("flags", [[], ["-W", "always"], ["-W", "error::DeprecationWarning"]], ids=" ".join)
def test_the_warnings_are_those_that_python_prints(flags, python, tmp_path):
    (tmp_path / "library.py").write_text(
        "import warnings\ndef old(level):\n    warnings.warn(f'old {level}', DeprecationWarning, level)"
    )
    (tmp_path / "noisy.py").write_text(NOISY)
    plain = python(*flags, "noisy.py")
    assert "past the first frame" in plain.err
    assert python(*flags, "-m", "fxdebug", "run", "noisy.py") == plain


HEALTHY = """
import gc, sys
import torch
print(gc.isenabled())
torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
print(*sys.modules)
"""
ONLY_FOR_A_FAILURE = {"fxdebug.analysis", "fxdebug.render", "fxdebug.reproducer", "rich", "pygraphviz"}


def test_a_healthy_start_imports_nothing_that_explains_or_draws_and_leaves_the_collector_on(python, tmp_path):
    (tmp_path / "train.py").write_text(HEALTHY)
    is_collecting, *modules = python("-m", "fxdebug", "run", "train.py").out.split()
    assert is_collecting == "True"
    assert "fxdebug.program.recorder" in modules
    assert (ONLY_FOR_A_FAILURE | {"torch._dynamo", "sympy"}) & set(modules) == set()
